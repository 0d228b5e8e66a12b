"""pip puts today's wheel in the place of the release's."""

from importlib import metadata
import subprocess
import sys
import venv

from tests.rigs.released import released


def test_pip_install_upgrades_the_release(tmp_path):
    def pip(*arguments):
        subprocess.run([sys.executable, '-m', 'pip', *arguments], check=True)

    venv.create(tmp_path / 'venv')
    (site,) = tmp_path.glob('venv/lib/*/site-packages')
    versions = []
    for commit in (released.COMMIT, 'HEAD'):
        wheels = tmp_path / commit
        pip(
            *('wheel', '--no-deps', '--no-build-isolation', '-w', wheels),
            released.requirement(commit),
        )
        pip(
            *('--python', tmp_path / 'venv', 'install', '--no-deps'),
            *('--no-compile', *wheels.iterdir()),
        )
        (found,) = metadata.distributions(path=[str(site)])
        versions.append(found.version)

    assert versions == [released.VERSION, metadata.version('nova-serials')]
    assert len(set(versions)) == 2
