"""The cloud keeps to itself, and a person can use it."""

import json
import os
import pathlib
import signal
import subprocess
import sys

import psutil

from tests.rigs.cloud import control
from tests.rigs.cloud import node

CHECKOUT = pathlib.Path(__file__).parents[2]

_OWNER = """
import pathlib, sys, time
from tests.rigs.cloud import node
machine = node.Node(pathlib.Path(sys.argv[1]), 'control')
machine.boot(detached=False)
machine.start('daemon', 'sh', '-c', 'setsid --fork sleep 1h; sleep 1h')
print(flush=True)
time.sleep(3600)
"""


def tools_cloud(directory, *arguments):
    return subprocess.run(
        [CHECKOUT / 'tools/cloud', '--directory', directory, *arguments],
        env={**os.environ, 'NOVA_SERIALS_CLOUD_VENV': sys.prefix},
        capture_output=True,
        text=True,
    )


def test_a_node_ends_with_its_killed_owner(tmp_path):
    with subprocess.Popen(
        [sys.executable, '-c', _OWNER, tmp_path],
        cwd=CHECKOUT,
        stdout=subprocess.PIPE,
    ) as owner:
        try:
            owner.stdout.readline()
            namespace = node.network_of(node.Node(tmp_path, 'control').pid)
            assert len(node.processes_in(namespace)) > 2
        finally:
            owner.send_signal(signal.SIGKILL)

    node.wait_until(lambda: not node.processes_in(namespace), 'the end', 60)


def test_the_network_keeps_its_address_when_a_host_leaves(tmp_path):
    machine = control.Control(tmp_path, 'control')

    def address():
        shown = machine.run('ip', '-json', 'link', 'show', 'lan').stdout
        return json.loads(shown)[0]['address']

    try:
        machine.boot(detached=False)
        machine.start_network()
        machine.run(
            'ip', 'link', 'add', 'host', 'master', 'lan', 'type', 'veth'
        )
        before = address()

        machine.run('ip', 'link', 'delete', 'host')

        assert address() == before
    finally:
        machine.power_off()


def test_the_machine_sees_only_loopback_ports(cloud):
    ports = {
        int(url.split(':')[2].split('/')[0])
        for url in cloud.facts['urls'].values()
    }
    namespaces = {
        node.network_of(machine.pid) for machine in cloud.nodes.values()
    }
    ours = {pid for name in namespaces for pid in node.processes_in(name)}

    listening = {
        tuple(socket.laddr)
        for socket in psutil.net_connections()
        if socket.pid in ours and socket.status == psutil.CONN_LISTEN
    }

    assert listening == {('127.0.0.1', port) for port in ports}
    assert str(cloud.directory) not in pathlib.Path('/proc/mounts').read_text()


def test_the_openstack_client_works_with_openrc(cloud):
    command = 'openstack compute service list --service nova-compute -f json'

    output = subprocess.check_output(
        ['sh', '-c', f'. "$0" && {command}', cloud.directory / 'openrc']
    )

    states = {row['Host']: row['State'] for row in json.loads(output)}
    assert states == {'host1': 'up', 'host2': 'up'}


def test_the_hosts_find_our_commands_over_ssh(cloud):
    result = tools_cloud(
        cloud.directory,
        *('run', 'host1', 'ssh', 'host2', 'hostname; command -v nova-serials'),
    )

    assert result.stdout.split() == ['host2', str(node.BIN / 'nova-serials')]


def test_down_spares_a_directory_that_is_not_a_cloud(tmp_path):
    (tmp_path / 'precious').touch()

    result = tools_cloud(tmp_path, 'down')

    assert result.returncode == 1
    assert result.stderr.count('\n') == 1
    assert 'is not a cloud' in result.stderr
    assert (tmp_path / 'precious').exists()
