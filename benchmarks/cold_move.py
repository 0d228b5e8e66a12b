"""A cold move of a full disk beside dd over the same SSH.

The drives are loop devices with direct I/O, and hold random data. Both ends
run under eventlet, as in nova-compute, with the relay between them. Every
clock starts when SSH has logged in and the volume is reserved. Contenders take
turns, and each figure is a median.
"""

import contextlib
import functools
import json
import os
import pathlib
import shutil
import socket
import subprocess
import sys
import time
import uuid

from oslo_config import cfg

from benchmarks import harness
from benchmarks.harness import figures
from benchmarks.harness import places
from nova_serials import conf
from nova_serials.groups import spec
from nova_serials.moves import transfer
from nova_serials.moves.hosts import relay
from nova_serials.moves.hosts import transfer_stream
from nova_serials.moves.move import Move
from nova_serials.servers.access import contents
from nova_serials.volumes import api
from tests.rigs.cloud import ssh as ssh_rig
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import run

NEEDS = ('root',)
VOLUME = f'nova-{uuid.UUID(int=1)}-0123abcd-disk'

READ = 'dd if={} bs=4M iflag=direct status=none'
WRITE = 'dd of={} bs=4M iflag=fullblock conv=fsync status=none'
#: What each peer adds to the source's dd, and to the read-back's.
PEERS = {
    'dd': ('', 'of=/dev/null'),
    'dd_and_sha256': (
        '| tee >(openssl sha256 >/dev/null)',
        '| openssl sha256',
    ),
}

# Runs a function of this file in a new process, which eventlet patches first.
UNDER_EVENTLET = f"""
import eventlet; eventlet.monkey_patch()
import sys; sys.path.append({str(harness.FOLDER.parent)!r})
from benchmarks import cold_move
getattr(cold_move, sys.argv[1])(*sys.argv[2:])
"""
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
    receive = (
        f'{places.NOVA_SERIALS} volume receive --config-file {config_file}'
    )
    sender = transfer_stream.Sender(
        [*ssh, f'echo $$ >{pid_file}; exec {receive}'],
        '127.0.0.1',
        {'disk': spec.VolumeSpec(VOLUME, 'g', size)},
    )
    volumes = volumes_of(config_file)
    sources = {'disk': contents.idle(volumes, 'source', size)}
    start = time.perf_counter()
    with Move('benchmark') as move:
        move.reserve(sender)
        reserved = time.perf_counter()
        move.copy(transfer.Stream(sources, sender))
        move.verify()
        results = {
            'move': time.perf_counter() - reserved,
            'reserve': reserved - start,
            'sender': figures.peak_mib('self'),
            'relay': figures.peak_mib(int(pid_file.read_text())),
        }
    print(json.dumps(results))


def ours(host, ssh, mib):
    script = (sys.executable, '-I', '-Wignore', '-c', UNDER_EVENTLET)
    with subprocess.Popen(
        [*script, 'serve', host.config_file], stdout=subprocess.PIPE
    ) as service:
        try:
            service.stdout.readline()
            printed = run(*script, 'send', mib, host.config_file, *ssh)
            receiver = figures.peak_mib(service.pid)
        finally:
            service.terminate()
    host.door.delete(VOLUME)
    return json.loads(printed) | {'receiver': receiver}


def peer(host, ssh, source, at_source, at_read_back):
    target = host.door.ensure(spec.VolumeSpec(VOLUME, 'g', source.size)).device
    remote = (
        f'echo && {WRITE.format(target)} && '
        f'{READ.format(target)} {at_read_back}'
    )
    with subprocess.Popen(
        [*ssh, remote], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as login:
        login.stdout.readline()
        start = time.perf_counter()
        local = ['bash', '-c', f'{READ.format(source.device)} {at_source}']
        subprocess.run(local, stdout=login.stdin, check=True)
        login.communicate()
        assert login.returncode == 0
        return time.perf_counter() - start


def full_volume(host, mib):
    drives = [host.add_disk(mib + 8) for _ in range(2)]
    places.use_direct_io(*drives)
    host.write_groups(old=('RAW', drives[:1]), g=('RAW', drives[1:]))
    host.configure(f'[DEFAULT]\ninstances_path = {host.directory}\n')
    assert not host.groups.apply().failures
    source = host.door.ensure(spec.VolumeSpec('source', 'old', mib * MIB))
    for offset in range(0, mib, 64):
        loop_devices.write(source.device, os.urandom(64 * MIB), offset * MIB)
    return source


def measure(bench):
    sizes = bench.size((64, 1024), (8, 64))
    peaks = {e: bench.case(e, 'peak') for e in ('sender', 'relay', 'receiver')}
    with places.loop_host() as host, sshd(host.directory) as ssh:
        source = full_volume(host, sizes[1])
        for _ in range(bench.rounds(3)):
            small, large = (ours(host, ssh, mib) for mib in sizes)
            bench.add(move=large['move'], reserve=large['reserve'])
            for end, case in peaks.items():
                case.add(small=small[end], large=large[end])
            for name, additions in PEERS.items():
                bench.add(**{name: peer(host, ssh, source, *additions)})
                host.door.delete(VOLUME)
    bench.report_medians('reserve')
    bench.compare('move', *PEERS)
    for case in peaks.values():
        case.compare('large', 'small', unit='mib')
