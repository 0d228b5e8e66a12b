"""Encrypted volumes: their I/O, and their create and delete. Needs root.

    python benchmarks/encryption.py

For the I/O, qemu-nbd serves each disk with the options that the domain's XML
gives QEMU, since qemu-img bench takes no key. The peer is the same format as
bare qemu-img makes it, on the same drive. Raw LUKS is the form not chosen.

The create and the delete are on a drive that writes 16 MiB a second, and has
never been zeroed. Contenders take turns, and each figure is a median.
"""

import collections
import contextlib
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

sys.path.append(str(pathlib.Path(__file__).parents[1]))

import disk_io

from nova_serials.groups import spec
from nova_serials.host import retry
from nova_serials.host.qemu import qemu_images
from nova_serials.servers.access import contents
from tests.rigs.drives import encrypted
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import run

SIZE_MIB = disk_io.SIZE_MIB
SMALL, LARGE = 1, 100
ROUNDS = 9
KEY = ('--object', 'secret,id=key,data=passphrase')


@contextlib.contextmanager
def served(address, *arguments, descriptors=()):
    server = subprocess.Popen(
        [
            *('qemu-nbd', '--persistent', '--cache=none', '--aio=native'),
            *(f'--socket={address}', *arguments),
        ],
        pass_fds=descriptors,
    )
    try:
        assert retry.until(lambda: os.path.exists(address), 60)
        yield f'nbd+unix://?socket={address}', 'raw'
    finally:
        server.terminate()
        server.wait()


def made_by_qemu(device, image_format, prefix):
    argv = (
        *('qemu-img', 'create', *KEY, '-f', image_format, '-o'),
        f'{prefix}key-secret=key,{prefix}iter-time=1'
        + ',encrypt.format=luks' * bool(prefix),
        *(device, f'{SIZE_MIB}M'),
    )
    # QEMU times its key derivation, which fails now and then.
    retry.call(lambda: run(*argv), AssertionError, attempts=10)
    options = f'driver={image_format},file.filename={device}'
    return *KEY, '--image-opts', f'{options},{prefix}key-secret=key'


def input_and_output(directory):
    with loop_devices.Host(directory) as host, contextlib.ExitStack() as stack:
        enter = stack.enter_context
        (drive,) = host.make_group('fast', 'RAW', 6 * SIZE_MIB)
        run('losetup', '--direct-io=on', drive)
        door, disk = host.door, encrypted.new_spec(SIZE_MIB)
        other = encrypted.new_spec(SIZE_MIB)
        ours, filtered = door.create([disk, other])
        bare, raw, plain = (
            host.door.ensure(
                spec.VolumeSpec(name, 'fast', disk.stored.size)
            ).device
            for name in ('bare', 'raw', 'plain')
        )
        passphrase = contents.passphrase(door, disk.name)
        image = enter(qemu_images.encrypted(ours.device, passphrase))
        passphrase = contents.passphrase(door, other.name)
        second = enter(qemu_images.encrypted(filtered.device, passphrase))
        keys = (*image.descriptors, *second.descriptors)
        arguments = {
            'bare qcow2 with LUKS': made_by_qemu(bare, 'qcow2', 'encrypt.'),
            'encrypted volume': (*image.arguments, image.name),
            'with copy_on_read': (
                *second.arguments,
                disk_io.behind_the_filter(second.options),
            ),
            'raw LUKS': made_by_qemu(raw, 'luks', ''),
            'plain volume': ('--format=raw', plain),
        }
        contenders = {
            name: enter(served(f'{directory}/{n}', *each, descriptors=keys))
            for n, (name, each) in enumerate(arguments.items())
        }
        print("Rates, as a ratio to bare QEMU's qcow2 with LUKS")
        disk_io.compare(contenders, rounds=31, scale=16)


def create_and_delete(directory):
    samples = collections.defaultdict(list)
    with loop_devices.Host(directory) as host:
        (drive,) = host.make_group('fast', 'RAW', LARGE * 1030, slow=True)
        host.slow[drive].throttle()
        door = host.door
        for _ in range(ROUNDS):
            for gib in (SMALL, LARGE):
                disk = encrypted.new_spec(gib << 10)
                for what, act, argument in (
                    ('create', door.create, disk),
                    ('delete', door.retire, disk.name),
                ):
                    start = time.perf_counter()
                    act([argument])
                    samples[what, gib].append(time.perf_counter() - start)
                assert not host.states()
    for what in ('create', 'delete'):
        small, large = (
            statistics.median(samples[what, gib]) for gib in (SMALL, LARGE)
        )
        print(
            f'{what}: {SMALL} GiB {small:.2f} s, {LARGE} GiB {large:.2f} s, '
            f'ratio {large / small:.2f}'
        )


if __name__ == '__main__':
    for measure in (input_and_output, create_and_delete):
        with tempfile.TemporaryDirectory(dir='/var/tmp') as scratch:
            measure(scratch)
