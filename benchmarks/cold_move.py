"""A cold move of a full disk beside dd over the same SSH. Needs root.

    python benchmarks/cold_move.py

The drives are loop devices with direct I/O, and hold random data. Both ends
run under eventlet, as in nova-compute, with the relay between them. Every
clock starts when SSH has logged in and the volume is reserved. Contenders take
turns, and each figure is a median.
"""

import sys

if sys.argv[1:2] in (['--send'], ['--serve']):
    import eventlet

    eventlet.monkey_patch()

import collections
import contextlib
import functools
import json
import os
import pathlib
import re
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
import uuid

sys.path.append(str(pathlib.Path(__file__).parents[1]))

from oslo_config import cfg

from nova_serials import conf
from nova_serials.groups import spec
from nova_serials.moves import transfer
from nova_serials.moves.hosts import relay
from nova_serials.moves.hosts import transfer_stream
from nova_serials.moves.move import Move
from nova_serials.volumes import api
from tests.rigs.cloud import ssh as ssh_rig
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import run

ROUNDS = 3
SMALL_MIB, LARGE_MIB = 64, 1024
VOLUME = f'nova-{uuid.UUID(int=1)}-0123abcd-disk'
NOVA_SERIALS = pathlib.Path(sys.executable).with_name('nova-serials')

READ = 'dd if={} bs=4M iflag=direct status=none'
WRITE = 'dd of={} bs=4M iflag=fullblock conv=fsync status=none'
#: What each peer adds to the source's dd, and to the read-back's.
PEERS = {
    'dd, read back': ('', 'of=/dev/null'),
    'dd, read back, SHA-256 at both ends': (
        '| tee >(openssl sha256 >/dev/null)',
        '| openssl sha256',
    ),
}

# Its own mounts give sshd its directory, and keep root's real home out of it.
SSHD = """
mount -t tmpfs tmpfs /run && mkdir /run/sshd &&
mount --bind passwd /etc/passwd && exec "$0" -D -f sshd_config
"""


@contextlib.contextmanager
def sshd(home):
    """Start a server on 127.0.0.1, and yield the command that logs in."""
    with socket.create_server(('127.0.0.1', 0)) as probe:
        port = probe.getsockname()[1]
    key = home / 'key'
    ssh_rig.create_key(key)
    (home / 'known_hosts').write_text(f'* {(home / "key.pub").read_text()}')
    (home / 'passwd').write_text(
        f'root:*:0:0::{home}:/bin/sh\nsshd:*:100:65534::/run/sshd:/bin/false\n'
    )
    (home / 'sshd_config').write_text(
        f'ListenAddress 127.0.0.1:{port}\nHostKey {key}\nPidFile none\n'
        f'AuthorizedKeysFile {key}.pub\nAuthenticationMethods publickey\n'
        'StrictModes no\n'
    )
    ssh = [
        *('ssh', '-T', '-F', 'none', '-p', str(port), '-i', str(key)),
        *('-oBatchMode=yes', '-oConnectionAttempts=10'),
        *(f'-oUserKnownHostsFile={home}/known_hosts', 'root@127.0.0.1'),
    ]
    program = shutil.which('sshd') or '/usr/sbin/sshd'
    argv = ['unshare', '--mount', 'sh', '-c', SSHD, program]
    with subprocess.Popen(argv, cwd=home) as server:
        try:
            run(*ssh, 'true')
            yield ssh
        finally:
            server.terminate()


def peak_mib(pid):
    status = pathlib.Path(f'/proc/{pid}/status').read_text()
    return int(re.search(r'VmHWM:\s*(\d+)', status)[1]) / 1024


def volumes_of(config_file):
    config = cfg.ConfigOpts()
    conf.register_opts(config)
    config([f'--config-file={config_file}'])
    return api.Volumes(config)


def serve(config_file):
    """Be the destination's nova-compute, until this process is ended."""
    intake = functools.partial(transfer.Intake, volumes_of(config_file))
    receive = functools.partial(transfer_stream.receive, admit=intake)
    relay.Listener(os.path.dirname(config_file), 'there', receive).start()
    print(flush=True)
    time.sleep(3600)


def send(mib, config_file, *ssh):
    """Be the source, in a process whose peak memory is this move's alone."""
    size, pid_file = int(mib) * MIB, pathlib.Path(f'{config_file}.pid')
    receive = f'{NOVA_SERIALS} volume receive --config-file {config_file}'
    sender = transfer_stream.Sender(
        [*ssh, f'echo $$ >{pid_file}; exec {receive}'],
        '127.0.0.1',
        {'disk': spec.VolumeSpec(VOLUME, 'g', size)},
    )
    volumes = volumes_of(config_file)
    sources = {'disk': transfer.IdleVolume(volumes, 'source', size)}
    start = time.perf_counter()
    with Move('benchmark') as move:
        move.reserve(sender)
        reserved = time.perf_counter()
        move.copy(transfer.Stream(sources, sender))
        move.verify()
        figures = {
            'move': time.perf_counter() - reserved,
            'reserve': reserved - start,
            'sender': peak_mib('self'),
            'relay': peak_mib(int(pid_file.read_text())),
        }
    print(json.dumps(figures))


def ours(host, ssh, mib):
    script = (sys.executable, __file__)
    with subprocess.Popen(
        [*script, '--serve', host.config_file], stdout=subprocess.PIPE
    ) as service:
        try:
            service.stdout.readline()
            figures = run(*script, '--send', mib, host.config_file, *ssh)
            return json.loads(figures) | {'receiver': peak_mib(service.pid)}
        finally:
            service.terminate()


def peer(host, ssh, source, at_source, at_read_back):
    target = host.door.ensure(
        spec.VolumeSpec(VOLUME, 'g', LARGE_MIB * MIB)
    ).device
    remote = (
        f'echo && {WRITE.format(target)} && '
        f'{READ.format(target)} {at_read_back}'
    )
    with subprocess.Popen(
        [*ssh, remote], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as login:
        login.stdout.readline()
        start = time.perf_counter()
        local = ['bash', '-c', f'{READ.format(source)} {at_source}']
        subprocess.run(local, stdout=login.stdin, check=True)
        login.communicate()
        assert login.returncode == 0
        return time.perf_counter() - start


def measure(host, ssh):
    drives = [host.add_disk(LARGE_MIB + 8) for _ in range(2)]
    for disk in drives:
        # Or a read from the drive would be one from its file's page cache.
        run('losetup', '--direct-io=on', disk)
    host.write_groups(old=('RAW', drives[:1]), g=('RAW', drives[1:]))
    host.configure(f'[DEFAULT]\ninstances_path = {host.directory}\n')
    assert not host.groups.apply().failures
    source = host.door.ensure(
        spec.VolumeSpec('source', 'old', LARGE_MIB * MIB)
    ).device
    for offset in range(0, LARGE_MIB, 64):
        loop_devices.write(source, os.urandom(64 * MIB), offset * MIB)

    samples = collections.defaultdict(list)
    for _ in range(ROUNDS):
        for mib in (SMALL_MIB, LARGE_MIB):
            for name, figure in ours(host, ssh, mib).items():
                samples[name, mib].append(figure)
            host.door.delete(VOLUME)
        for name, additions in PEERS.items():
            samples[name].append(peer(host, ssh, source, *additions))
            host.door.delete(VOLUME)
    return samples


def report(samples):
    def seconds(key):
        spread = f'({min(samples[key]):.2f} to {max(samples[key]):.2f})'
        return f'{median[key]:6.2f} s {spread}'

    median = {key: statistics.median(each) for key, each in samples.items()}
    move = ('move', LARGE_MIB)
    print(f'A full disk of {LARGE_MIB} MiB')
    print(f'  {"log in and reserve, apart":38}{seconds(("reserve", move[1]))}')
    print(f'  {"copy and verify":38}{seconds(move)}')
    for name in PEERS:
        ratio = median[move] / median[name]
        print(f'  {name:38}{seconds(name)}   ratio {ratio:.2f}')
    print(f'Peak memory, with {SMALL_MIB} and with {LARGE_MIB} MiB')
    for end in ('sender', 'relay', 'receiver'):
        small, large = median[end, SMALL_MIB], median[end, LARGE_MIB]
        print(
            f'  {end:38}{small:6.1f} MiB {large:6.1f} MiB   '
            f'ratio {large / small:.2f}'
        )


def main():
    if sys.argv[1:2] == ['--send']:
        return send(*sys.argv[2:])
    if sys.argv[1:2] == ['--serve']:
        return serve(*sys.argv[2:])
    if sys.argv[1:]:
        sys.exit(__doc__)
    with (
        tempfile.TemporaryDirectory(dir='/var/tmp') as directory,
        loop_devices.Host(directory) as host,
        sshd(host.directory) as ssh,
    ):
        report(measure(host, ssh))


if __name__ == '__main__':
    main()
