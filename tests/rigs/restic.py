"""Places for backups: a directory, and an S3 server on the loopback."""

import contextlib
import os
import shutil
import socket
import subprocess

from nova_serials.backups import settings
from nova_serials.host import retry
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
    with socket.create_server(('127.0.0.1', 0)) as spare:
        port = spare.getsockname()[1]
    (top / 's3.env').write_text(
        f'AWS_ACCESS_KEY_ID=nova\nAWS_SECRET_ACCESS_KEY={SECRET_KEY}\n'
    )

    def answers():
        with socket.socket() as client:
            return not client.connect_ex(('127.0.0.1', port))

    argv = [
        *(current() / 'rclone', 'serve', 's3', top / 's3', '--quiet'),
        *(f'--addr=127.0.0.1:{port}', f'--auth-key=nova,{SECRET_KEY}'),
        f'--config={os.devnull}',
    ]
    with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as server:
        try:
            assert retry.until(answers, 60)
            options = {
                'place': f's3:http://127.0.0.1:{port}/bucket/nova',
                'environment_file': f'{top}/s3.env',
            }
            yield server, options
        finally:
            server.kill()
