"""The released code, out of the repository's history."""

import pathlib
import subprocess
import sys

COMMIT = 'a6e29ae'
VERSION = '0.1.0'

_CHECKOUT = pathlib.Path(__file__).parents[3]


def requirement(commit=COMMIT):
    """Name a commit of this clone, as pip takes it."""
    found = subprocess.run(
        ['git', 'rev-parse', '--verify', '--quiet', f'{commit}^{{commit}}'],
        cwd=_CHECKOUT,
        capture_output=True,
        text=True,
    )
    if found.returncode:
        raise RuntimeError(
            f'This needs a clone whose history has the commit {commit}'
        )
    return f'git+file://{_CHECKOUT}@{found.stdout.strip()}'


def install(site):
    """Install the release in a directory that can go first on PYTHONPATH."""
    subprocess.run(
        [
            *(sys.executable, '-m', 'pip', 'install', '--quiet', '--no-deps'),
            *('--no-build-isolation', '--target', site, requirement()),
        ],
        check=True,
    )
