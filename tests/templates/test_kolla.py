"""Kolla writes its Dockerfiles from the manual's files. Nothing is built."""

import pathlib
import re
import shlex
import subprocess

from kolla.common import config as kolla_config
from kolla.image import kolla_worker
from oslo_config import cfg
import pytest

from tests.rigs.cloud import kolla as rig
from tests.templates import manual

VENV = '/var/lib/kolla/venv'
PACKAGES = {
    'rocky': {'systemd-udev'},
    'ubuntu': {'fdisk', 'udev'},
}


@pytest.fixture(scope='module', params=PACKAGES)
def build(request, tmp_path_factory):
    """Run the manual's command, and return Kolla's view of the result."""
    work = tmp_path_factory.mktemp(request.param)
    for name, mark in (
        ('kolla-build.conf', '#'),
        ('template-overrides.j2', '{#'),
    ):
        (work / name).write_text(manual.block('deployment', f'{mark} {name}'))
    _, *command = shlex.split(manual.block('deployment', '$ kolla-build'))
    command += ['--template-only', '--base', request.param]
    command += ['--work-dir', str(work)]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(work)
        # Kolla greets the engine even when it only writes templates.
        patch.setenv('DOCKER_HOST', f'unix://{work}/no-engine')
        subprocess.run(command, check=True)
        config = cfg.ConfigOpts()
        kolla_config.parse(config, command[1:])
        worker = kolla_worker.KollaWorker(config)
        worker.working_dir = str(work / 'docker')
        worker.find_dockerfiles()
        worker.build_image_list()
        worker.find_parents()
        yield worker


def image(build, name):
    (found,) = (each for each in build.images if each.name == name)
    return found


def read(build, name, file='Dockerfile'):
    text = pathlib.Path(image(build, name).path, file).read_text()
    return text.replace('\\\n', '')


def test_the_plugin_goes_into_novas_venv_under_the_constraints(build):
    plugins = {p['name']: p for p in image(build, 'nova-base').plugins}
    ours = plugins['nova-base-plugin-serials']

    assert (ours['type'], ours['enabled']) == ('local', True)
    assert ours['source'].endswith('.tar.gz')
    assert re.search(
        r'pip .*-c /requirements/upper-constraints.txt /plugins/\*',
        read(build, 'nova-base'),
    )
    assert re.search(
        f'ENV PATH[ =]"?{VENV}/bin:', read(build, 'openstack-base')
    )
    assert f'= {VENV}/bin/nova-serials ' in manual.block(
        'deployment', '# /etc/kolla/config/nova/nova-compute.conf'
    )


def test_each_service_that_needs_the_plugin_inherits_it(build):
    for name in ('nova-api', 'nova-compute', 'nova-scheduler', 'nova-ssh'):
        assert image(build, name).parent is image(build, 'nova-base')
        assert image(build, name).canonical_name.endswith(':serials')


def test_nova_compute_gets_the_programs_for_its_distribution(build):
    lines = re.findall(r'-y install.*', read(build, 'nova-compute'))
    installed = set(' '.join(lines).split())

    assert {'lvm2', 'mdadm', 'smartmontools'} <= installed
    assert (
        installed & {'fdisk', 'udev', 'systemd-udev'} == PACKAGES[build.base]
    )


def test_the_cloud_rig_has_kollas_user_and_sudo_rule(build):
    rule = read(build, 'nova-base', 'nova_sudoers').strip()

    assert rule.replace(f'{VENV}/bin', str(rig.node.BIN)) in rig._SUDOERS
    assert build.get_users()['nova']['uid'] == rig.UID
