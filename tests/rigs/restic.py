"""Places for backups: a directory, and S3 and SFTP servers on the loopback."""

import contextlib
import os
import shutil
import socket
import subprocess

from nova_serials.backups import settings
from nova_serials.host import retry
from tests.rigs.cloud import ssh
from tests.rigs.kernel import kernel_package

PASSWORD = 'the pass phrase'
SECRET_KEY = 'secret/key+1'


def directory(top, **options):
    """Return the settings of a new place below a directory."""
    (top / 'place').mkdir()
    (top / 'password').write_text(f'{PASSWORD}\n')
    return settings.Settings(f'{top}/place', f'{top}/password', **options)


def _download(prefix):
    if not shutil.which('micromamba'):
        raise RuntimeError(
            'micromamba is missing, and the current restic comes from '
            'conda-forge: install micromamba on the PATH'
        )
    kernel_package.run(
        *('micromamba', 'create', '--yes', '--quiet', '--prefix', prefix),
        *('--root-prefix', prefix.with_name('downloads')),
        *('--override-channels', '--channel', 'conda-forge'),
        *('restic>=0.18', 'rclone'),
    )


def current():
    """Return the directory with conda-forge's restic and rclone."""
    return kernel_package.cached('restic-current', _download) / 'bin'


@contextlib.contextmanager
def s3(top):
    """Yield the server's process, and the options that lead to it."""
    (top / 's3/bucket').mkdir(parents=True)
    port = _free_port()
    (top / 's3.env').write_text(
        f'AWS_ACCESS_KEY_ID=nova\nAWS_SECRET_ACCESS_KEY={SECRET_KEY}\n'
    )
    argv = [
        *(current() / 'rclone', 'serve', 's3', top / 's3', '--quiet'),
        *(f'--addr=127.0.0.1:{port}', f'--auth-key=nova,{SECRET_KEY}'),
        f'--config={os.devnull}',
    ]
    options = {
        'place': f's3:http://127.0.0.1:{port}/bucket/nova',
        'environment_file': f'{top}/s3.env',
    }
    with _serving(argv, port) as server:
        yield server, options


@contextlib.contextmanager
def sftp(top):
    """Yield an sshd's process, and the options that lead to ``top/sftp``.

    They put an ``ssh`` on restic's path that uses only this server's key.
    """
    home, port = top / 'ssh', _free_port()
    home.mkdir()
    (top / 'sftp').mkdir()
    ssh.create_key(key := home / 'key')
    (home / 'known').write_text(f'* {key.with_suffix(".pub").read_text()}')
    (home / 'ssh').write_text(
        f'#!/bin/sh\nexec {shutil.which("ssh")} -F none -i {key} -p {port} '
        f'-o IdentitiesOnly=yes -o UserKnownHostsFile={home}/known "$@"\n'
    )
    (home / 'ssh').chmod(0o755)
    (home / 'env').write_text(f"PATH='{home}:{os.environ['PATH']}'\n")
    (home / 'config').write_text(
        f'ListenAddress 127.0.0.1:{port}\nHostKey {key}\nPidFile none\n'
        f'AuthorizedKeysFile {key}.pub\nStrictModes no\n'
        'AuthenticationMethods publickey\nSubsystem sftp internal-sftp\n'
    )
    # sshd needs an empty directory of this name.
    private = 'mount -t tmpfs -o mode=755 tmpfs /run && mkdir /run/sshd'
    argv = [
        *('unshare', '--mount', 'sh', '-c', f'{private} && exec "$@"', 'sh'),
        *(kernel_package.which('sshd'), '-D', '-e', '-f', home / 'config'),
    ]
    options = {
        'place': f'sftp:root@127.0.0.1:{top}/sftp',
        'environment_file': f'{home}/env',
    }
    with _serving(argv, port) as server:
        yield server, options


def _free_port():
    with socket.create_server(('127.0.0.1', 0)) as spare:
        return spare.getsockname()[1]


@contextlib.contextmanager
def _serving(argv, port):
    def answers():
        with socket.socket() as client:
            return not client.connect_ex(('127.0.0.1', port))

    with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as server:
        try:
            assert retry.until(answers, 60)
            yield server
        finally:
            server.kill()
