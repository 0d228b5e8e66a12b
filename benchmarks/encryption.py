"""Encrypted volumes: their I/O, and their create and delete.

For the I/O, qemu-nbd serves each disk with the options that the domain's XML
gives QEMU, since qemu-img bench takes no key. The peer is the same format as
bare qemu-img makes it, on the same drive. Raw LUKS is the form not chosen.

Volumes of 1 and 100 GiB are created and deleted on a drive that writes 16 MiB
a second, and has never been erased.
"""

import contextlib
import os
import subprocess

from benchmarks.harness import places
from benchmarks.harness import qemu_io
from nova_serials.groups import spec
from nova_serials.host import retry
from nova_serials.host.qemu import qemu_images
from tests.rigs.drives import encrypted
from tests.rigs.drives.loop_devices import run

NEEDS = ('root',)
PARTS = ('io', 'create')
SIZE_MIB = qemu_io.SIZE_MIB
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


def input_and_output(bench):
    with places.loop_host() as host, contextlib.ExitStack() as stack:
        enter = stack.enter_context
        (drive,) = host.make_group('fast', 'RAW', 6 * SIZE_MIB)
        places.use_direct_io(drive)
        door, disk = host.door, encrypted.new_spec(SIZE_MIB)
        other = encrypted.new_spec(SIZE_MIB)
        door.create([disk, other])
        bare, raw, plain = (
            door.ensure(spec.VolumeSpec(name, 'fast', disk.stored.size)).device
            for name in ('bare', 'raw', 'plain')
        )
        image, second = (
            enter(qemu_images.opened(access, door.passphrase))
            for access in door.activate([disk.name, other.name])
        )
        keys = (*image.descriptors, *second.descriptors)
        arguments = {
            'bare': made_by_qemu(bare, 'qcow2', 'encrypt.'),
            'encrypted': (*image.arguments, image.name),
            'copy_on_read': (
                *second.arguments,
                qemu_io.behind_the_filter(second.options),
            ),
            'raw_luks': made_by_qemu(raw, 'luks', ''),
            'plain': ('--format=raw', plain),
        }
        contenders = {
            name: enter(
                served(host.directory / str(n), *each, descriptors=keys)
            )
            for n, (name, each) in enumerate(arguments.items())
        }
        qemu_io.compare(bench, contenders, rounds=31, scale=16)


def create_and_delete(bench):
    sizes = {'small': 1 << 10, 'large': bench.size(100, 2) << 10}
    create, delete = bench.case('create'), bench.case('delete')
    with places.loop_host() as host:
        mib = int(sizes['large'] * 1.01) + 32
        (drive,) = host.make_group('fast', 'RAW', mib, slow=True)
        host.slow[drive].throttle()
        door = host.door
        for _ in range(bench.rounds(9)):
            for name, mib in sizes.items():
                disk = encrypted.new_spec(mib)
                create.time(name, door.create, [disk])
                delete.time(name, door.retire, [disk.name])
                assert not host.states()
    for case in create, delete:
        case.compare('large', 'small')


def measure(bench):
    for part in bench.options.parts:
        {'io': input_and_output, 'create': create_and_delete}[part](bench)
