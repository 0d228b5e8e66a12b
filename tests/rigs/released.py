"""The released code, out of the repository's history."""

import pathlib
import subprocess
import sys

COMMIT = 'f1df38e'

_CHECKOUT = pathlib.Path(__file__).parents[2]


def install(site):
    """Install the release in a directory that can go first on PYTHONPATH."""
    found = subprocess.run(
        ['git', 'rev-parse', '--verify', '--quiet', f'{COMMIT}^{{commit}}'],
        cwd=_CHECKOUT,
        capture_output=True,
        text=True,
    )
    if found.returncode:
        raise RuntimeError(
            f'This needs a clone whose history has the commit {COMMIT}'
        )
    subprocess.run(
        [
            *(sys.executable, '-m', 'pip', 'install', '--quiet', '--no-deps'),
            *('--no-build-isolation', '--target', site),
            f'git+file://{_CHECKOUT}@{found.stdout.strip()}',
        ],
        check=True,
    )
