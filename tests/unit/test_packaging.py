"""What a user installs: the wheel, and the repository through pip."""

from importlib import metadata
import os
import pathlib
import shutil
import subprocess
import sys
import sysconfig
import zipfile

from packaging import requirements
from packaging import version
import pytest
import yaml

from tests.rigs.released import released

CHECKOUT = pathlib.Path(__file__).parents[2]
INSTALLED_AS = {
    'nova_serials': 'nova_serials',
    'alembic': 'nova_serials/alembic',
    'etc': 'nova_serials/etc',
    'shim': 'nova/virt',
}
LOAD = """
from nova.virt import driver
import nova_serials

loaded = driver.load_compute_driver(None, 'serials.LibvirtDriver')
print(type(loaded).__module__, nova_serials.__file__)
"""


def run(*command, **kwargs):
    result = subprocess.run(command, capture_output=True, text=True, **kwargs)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope='module')
def source(tmp_path_factory):
    """A repository of the checkout's files, with no leftovers of a build."""
    copy = tmp_path_factory.mktemp('source')
    for name in INSTALLED_AS:
        shutil.copytree(
            CHECKOUT / name,
            copy / name,
            ignore=shutil.ignore_patterns('__pycache__'),
        )
    for name in ('setup.cfg', 'pyproject.toml', 'README.rst', 'LICENSE'):
        shutil.copy(CHECKOUT / name, copy)
    author = ['-c', 'user.name=test', '-c', 'user.email=test@example.org']
    for command in (['init'], ['add', '.'], [*author, 'commit', '-m', 'All']):
        run('git', *command, cwd=copy)
    return copy


@pytest.fixture(scope='module')
def wheel(source, tmp_path_factory):
    built = tmp_path_factory.mktemp('dist')
    # Through the sdist, as a release is built.
    run(sys.executable, '-m', 'build', '--no-isolation', '-o', built, source)
    (path,) = built.glob('*.whl')
    return path


def install(requirement, site):
    run(
        *(sys.executable, '-m', 'pip', 'install', '--no-deps', '--no-compile'),
        *('--no-build-isolation', '--target', site, requirement),
    )


def python(site, code):
    """Run outside the checkout, with no path hooks to lead back to it."""
    path = f'{site}:{sysconfig.get_path("purelib")}'
    return run(
        *(sys.executable, '-S', '-c', code),
        cwd='/',
        env=os.environ | {'PYTHONPATH': path},
    ).split()


def nova_without_the_shim(site):
    """Make Nova appear to be installed in a site directory."""
    nova = pathlib.Path(sysconfig.get_path('purelib'), 'nova')
    (site / 'nova/virt').mkdir(parents=True, exist_ok=True)
    for part in [*nova.iterdir(), *(nova / 'virt').iterdir()]:
        if part.name not in ('virt', 'serials.py', '__pycache__'):
            (site / 'nova' / part.relative_to(nova)).symlink_to(part)


def test_the_wheel_has_every_module_and_nothing_of_novas(source, wheel):
    expected = {
        f'{installed}/{path.relative_to(source / name)}'
        for name, installed in INSTALLED_AS.items()
        for path in (source / name).rglob('*')
        if path.is_file() and path.name != 'config-generator.conf'
    }
    with zipfile.ZipFile(wheel) as archive:
        shipped = {n for n in archive.namelist() if '.dist-info/' not in n}

    assert shipped == expected
    assert {n for n in shipped if n.startswith('nova/')} == {
        'nova/virt/serials.py'
    }


@pytest.mark.parametrize('origin', ['wheel', 'git'])
def test_nova_loads_the_driver(source, wheel, tmp_path, origin):
    install(wheel if origin == 'wheel' else f'git+file://{source}', tmp_path)
    nova_without_the_shim(tmp_path)

    assert python(tmp_path, LOAD) == [
        'nova_serials.virt.driver',
        str(tmp_path / 'nova_serials/__init__.py'),
    ]


def test_the_wrapper_finds_the_driver_in_another_site(wheel, tmp_path):
    ours, novas = tmp_path / 'ours', tmp_path / 'novas'
    install(wheel, ours)
    nova_without_the_shim(novas)
    sites = f'{ours}:{novas}'
    doctor = (
        'from nova_serials.cmd import main\n'
        "main.main(['doctor', '-f', 'value'])"
    )
    wrapper = (
        'from nova.cmd import compute\n'
        f'compute.main = lambda: exec({LOAD!r})\n'
        'from nova_serials.cmd.compute import main\n'
        'main()'
    )

    assert 'nova-serials-compute.' in python(sites, doctor)
    assert python(sites, wrapper)[0] == 'nova_serials.virt.driver'


def test_pip_takes_the_wheel_for_newer_than_the_release(wheel):
    ours = wheel.name.split('-')[1]

    assert version.parse(ours) > version.parse(released.VERSION)
    kolla = (CHECKOUT / 'docs/deployment.rst').read_text()
    assert f'nova_serials-{ours}.tar.gz' in kolla


def test_the_sample_configuration_is_current():
    generated = run(
        pathlib.Path(sys.executable).with_name('oslo-config-generator'),
        '--config-file=etc/config-generator.conf',
        '--output-file=/dev/stdout',
        cwd=CHECKOUT,
    )
    sample = (CHECKOUT / 'etc/nova-serials.conf.sample').read_text()
    assert generated == sample, 'Run: tools/test genconfig'


def test_the_wheel_alone_sets_a_host_up(wheel, tmp_path):
    prefix, root = tmp_path / 'a 100% venv', tmp_path / 'root'
    root.mkdir()
    run(
        *(sys.executable, '-m', 'pip', 'install', '--no-deps', '--no-compile'),
        *('--ignore-installed', '--prefix', prefix, wheel),
    )
    (site,) = prefix.glob('**/*-packages')
    (command,) = prefix.glob('**/bin/nova-serials')

    python(
        site,
        'from nova_serials.cmd import main\n'
        f'main.main(["host", "install", "--root", {str(root)!r}])',
    )

    unit = root / 'etc/systemd/system/nova-serials-replica-watch.service'
    escaped = str(command).replace('%', '%%')
    assert f'ExecStart="{escaped}" replica watch\n' in unit.read_text()
    # It fails if systemd would not find the program.
    run('systemd-analyze', 'verify', '--recursive-errors=no', unit)
    printed = python(
        site,
        'from nova_serials.cmd import main\n'
        'main.main(["guest", "user-data"])\n'
        'main.main(["guest", "user-data", "--windows"])',
    )
    assert {'#cloud-config', '#ps1_sysnative'} < set(printed)


def test_no_library_that_a_release_pins_would_change():
    pins = yaml.safe_load((CHECKOUT / 'tests/unit/pins.yaml').read_text())
    ours = map(requirements.Requirement, metadata.requires('nova-serials'))
    specifiers = {each.name: each.specifier for each in ours}

    assert specifiers.keys() - pins.keys() == {'nova', 'setuptools', 'tqdm'}
    for name, versions in pins.items():
        assert list(specifiers[name].filter(versions)) == versions, name
