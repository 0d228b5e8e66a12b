"""Have the release write the samples that it does not have yet.

As root, in a clone with history, after ``tools/test upgrade``::

    .tox/upgrade/bin/python -m tests.upgrade.make [KIND...]

The release is the one that ``tests/rigs/released/released.py`` names.
Samples that exist are never written again: they stand for what users have
stored.
"""

import argparse
import json
import os
import pathlib
import shutil
import subprocess
import sys
import tarfile
import tempfile

from tests.rigs.released import released
from tests.upgrade import samples

_MAKERS = {
    'raw': 'make_volumes',
    'lvm-and-mirrors': 'make_volumes',
    'moves': 'make_volumes',
    'directory': 'make_volumes',
    'servers': 'make_servers',
}
_HERE = pathlib.Path(__file__).resolve().parent
_CHECKOUT = _HERE.parents[1]


def install(site):
    """Install the release with its own rigs, which know its private names."""
    released.install(site)
    (origin,) = site.glob('nova_serials-*/direct_url.json')
    commit = json.loads(origin.read_text())['vcs_info']['commit_id']
    rigs = subprocess.check_output(
        ['git', 'archive', commit, 'tests', 'docs'], cwd=_CHECKOUT
    )
    subprocess.run(['tar', '--extract'], input=rigs, cwd=site, check=True)
    shutil.copytree(_HERE, site / 'tests/upgrade', dirs_exist_ok=True)


def check_no_paths(directory, paths):
    with tarfile.open(directory / 'drives.tar.xz') as archive:
        # As stored, without the holes.
        archive.fileobj.seek(0)
        stored = archive.fileobj.read()
    sample = (directory / 'sample.json').read_bytes()
    stored += b''.join(
        [sample, *samples.state_text(json.loads(sample)).values()]
    )
    for path in paths:
        if os.fsencode(path) in stored:
            sys.exit(f'The sample {directory.name} mentions {path}')


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('kind', nargs='*', help=', '.join(_MAKERS))
    kinds = parser.parse_args().kind or _MAKERS
    if unknown := set(kinds) - _MAKERS.keys():
        parser.error(f'no such kind: {", ".join(sorted(unknown))}')
    stored = samples.DIRECTORY / released.COMMIT
    missing = [kind for kind in kinds if not (stored / kind).exists()]
    if not missing:
        sys.exit(f'{stored} has these samples already')
    with tempfile.TemporaryDirectory() as scratch:
        site = pathlib.Path(scratch, 'site')
        install(site)
        programs = os.path.dirname(sys.executable)
        environment = os.environ | {
            'PYTHONPATH': str(site),
            'PATH': f'{programs}:{os.environ["PATH"]}:/usr/sbin:/sbin',
            'TMPDIR': scratch,
        }
        for kind in missing:
            made = pathlib.Path(scratch, kind)
            made.mkdir()
            module = f'tests.upgrade.{_MAKERS[kind]}'
            subprocess.run(
                [sys.executable, '-m', module, site, made],
                cwd=site,
                env=environment,
                check=True,
            )
            check_no_paths(made, [scratch, _CHECKOUT, sys.prefix])
            shutil.copytree(made, stored / kind)
            print(f'Wrote {stored / kind}')


if __name__ == '__main__':
    main()
