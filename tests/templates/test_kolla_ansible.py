"""Kolla-Ansible's own tasks write nova.conf from the manual's files."""

import json
import os
import pathlib
import subprocess
import sys

import pytest
import yaml

from nova_serials.host import state
from tests.rigs.cloud import kolla as rig
from tests.templates import manual

SHARE = pathlib.Path(sys.prefix, 'share/kolla-ansible')
ANSIBLE = SHARE / 'ansible'
ROLES = {'nova': 'nova_services', 'nova-cell': 'nova_cell_services'}
FACTS = {
    'hostname': 'compute1',
    'nodename': 'compute1',
    'architecture': 'x86_64',
    'os_family': 'Debian',
    'processor_vcpus': 2,
    'eth0': {'active': True, 'ipv4': {'address': '192.0.2.1'}},
}


def play(role, work):
    """Take the role's task that writes nova.conf, and no other."""
    path = ANSIBLE / 'roles' / role
    (task,) = (
        task
        for task in yaml.safe_load((path / 'tasks/config.yml').read_text())
        if task.get('merge_configs', {}).get('dest', '')
        == '{{ node_config_directory }}/{{ item.key }}/nova.conf'
    )
    services = {
        'content': f'{{{{ {ROLES[role]} | to_json }}}}',
        'dest': f'{work}/{role}.json',
    }
    return {
        'hosts': 'localhost',
        'gather_facts': False,
        'vars': {'role_path': str(path)},
        'vars_files': [str(path / 'defaults/main.yml')],
        'tasks': [{**task, 'become': False}, {'copy': services}],
    }


@pytest.fixture(scope='module')
def work(tmp_path_factory):
    work = tmp_path_factory.mktemp('kolla')
    for name in (
        'globals.yml',
        'config/nova/nova-compute.conf',
        'config/nova/nova-scheduler.conf',
    ):
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text(
            manual.block('deployment', f'# /etc/kolla/{name}')
        )
    for name in (
        'api',
        'compute',
        'conductor',
        'metadata',
        'novncproxy',
        'scheduler',
    ):
        (work / f'nova-{name}').mkdir()
    for name in ('action_plugins', 'filter_plugins', 'group_vars'):
        (work / name).symlink_to(ANSIBLE / name)
    (work / 'site.yml').write_text(json.dumps([play(r, work) for r in ROLES]))
    passwords = (SHARE / 'etc_examples/kolla/passwords.yml').read_text()
    site = {
        **dict.fromkeys(yaml.safe_load(passwords), 'secret'),
        'ansible_facts': FACTS,
        'ansible_python_interpreter': sys.executable,
        'kolla_internal_vip_address': '192.0.2.2',
        # Its default needs a collection that does not come with the package.
        'kolla_same_external_internal_vip': True,
        'node_config': str(work),
        'node_config_directory': str(work),
    }
    subprocess.run(
        [
            *('ansible-playbook', '-i', ANSIBLE / 'inventory/all-in-one'),
            *('-e', '@globals.yml', '-e', json.dumps(site), 'site.yml'),
        ],
        cwd=work,
        env={
            **os.environ,
            'ANSIBLE_HOME': str(work),
            'ANSIBLE_REMOTE_TMP': str(work),
        },
        stdin=subprocess.DEVNULL,
        check=True,
    )
    return work


def service(work, name, role='nova-cell'):
    return json.loads((work / f'{role}.json').read_text())[name]


def mounts(work, name):
    """Map each path in the container to what is mounted there."""
    volumes = filter(None, service(work, name)['volumes'])
    parts = (volume.split(':') for volume in volumes)
    return {target.rstrip('/'): source for source, target, *_ in parts}


def test_nova_compute_gets_the_driver_and_its_groups_file(work):
    config = manual.parse(work / 'nova-compute/nova.conf')
    directory = os.path.dirname(config.disk_groups.groups_file)

    assert config.compute_driver == 'serials.LibvirtDriver'
    assert config.grouped_disks.receive_command.startswith('/var/lib/kolla/')
    assert mounts(work, 'nova-compute')[directory] == directory


def test_the_scheduler_keeps_both_lines_of_available_filters(work):
    options = manual.parse(work / 'nova-scheduler/nova.conf').filter_scheduler

    assert len(options.available_filters) == 2
    assert dict(options) == manual.scheduler_options(work)


def test_the_containers_run_the_images_that_were_built(work):
    for role, names in {
        'nova': ('nova-api', 'nova-scheduler'),
        'nova-cell': ('nova-compute', 'nova-ssh'),
    }.items():
        for name in names:
            assert service(work, name, role)['image'].endswith(':serials')


@pytest.mark.parametrize('name', ['nova-compute', 'nova-libvirt'])
def test_compute_and_libvirt_see_the_same_drives_and_links(work, name):
    config = manual.parse(work / 'nova-compute/nova.conf')
    links = os.path.dirname(config.grouped_disks.links_path)
    found = mounts(work, name)

    assert service(work, name)['privileged']
    assert (found['/dev'], found[links]) == ('/dev', links)


def test_the_records_are_on_a_volume(work):
    directory = os.path.dirname(state.IN_A_CONTAINER)

    assert mounts(work, 'nova-compute')[directory] == 'libvirtd'


def test_nova_ssh_is_confined_as_in_the_cloud_rig(work):
    found = mounts(work, 'nova-ssh')
    instances = mounts(work, 'nova-compute')['/var/lib/nova']

    assert not service(work, 'nova-ssh').get('privileged')
    assert found.keys().isdisjoint({'/dev', '/run', '/etc/nova'})
    assert found['/var/lib/nova'] == instances
    # With no nova.conf, "volume receive" relies on this path.
    text = (work / 'nova-compute/nova.conf').read_text()
    assert 'state_path = /var/lib/nova\n' in text
    assert 'instances_path' not in text


def test_qemu_has_the_user_that_it_has_in_the_cloud_rig():
    text = (ANSIBLE / 'roles/nova-cell/templates/qemu.conf.j2').read_text()

    for key in ('user', 'group'):
        assert f'{key} = "{rig.QEMU_CONF[key]}"' in text.splitlines()
