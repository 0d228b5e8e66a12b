"""The whole cloud: what starts, and in which order."""

import contextlib
import functools
import importlib.util
import json
import os
import pathlib
import secrets
import shlex
import shutil

from tests.rigs import manual_settings
from tests.rigs.cloud import backups
from tests.rigs.cloud import ceph
from tests.rigs.cloud import client
from tests.rigs.cloud import compute
from tests.rigs.cloud import control
from tests.rigs.cloud import node
from tests.rigs.cloud import settings
from tests.rigs.cloud import ssh
from tests.rigs.guests import tiny_guest

_PROGRAMS = (
    *('genisoimage', 'ip', 'libvirtd', 'mariadbd', 'nsenter', 'scp', 'sshd'),
    *('qemu-img', 'qemu-system-x86_64', 'setpriv', 'sudo', 'unshare'),
    *('restic', str(control.RABBITMQ)),
)
_PACKAGES = ('glance', 'keystone', 'libvirt', 'nova', 'placement', 'pymysql')
_CATALOG = ('compute', 'image', 'network', 'placement')
_GROUPS_FILE = '/etc/nova/disk-groups.yaml'


def check_machine():
    if os.geteuid():
        raise node.CloudError('the cloud makes namespaces; run it as root')
    lacks = [p for p in _PROGRAMS if not shutil.which(p, path=node.PATH)]
    if lacks:
        raise node.CloudError(
            f'the cloud needs {", ".join(lacks)}; install the packages in '
            'bindep.txt'
        )
    lacks = [p for p in _PACKAGES if not importlib.util.find_spec(p)]
    if lacks:
        raise node.CloudError(
            f'the cloud needs {", ".join(lacks)}; install the "cloud" '
            'dependency group'
        )


class Cloud:
    """The cloud whose state is in a directory, be it running or not."""

    def __init__(self, directory):
        self.directory = pathlib.Path(directory).absolute()
        self.control = control.Control(self.directory, 'control')
        self.hosts = {
            name: compute.Host(self.directory, name, self.control)
            for name in ('host1', 'host2')
        }
        self.nodes = {'control': self.control, **self.hosts}
        self._facts_file = self.directory / 'cloud.json'

    @property
    def facts(self):
        """The ``urls`` of the APIs, the ``password`` and the ``image`` id."""
        return json.loads(self._facts_file.read_text())

    @property
    def exists(self):
        return self._facts_file.exists()

    def _remember(self, **facts):
        known = self.facts if self.exists else {}
        self._facts_file.write_text(json.dumps(known | facts))

    @functools.cached_property
    def client(self):
        return client.Client(self.facts['urls'], self.facts['password'])

    @functools.cached_property
    def ceph(self):
        """Its ``Cluster``, if it was started ``with_ceph``."""
        return ceph.of(self.control)

    @property
    def environment(self):
        """The variables that point the ``openstack`` client at the cloud."""
        return {
            'OS_AUTH_URL': self.facts['urls']['identity'],
            'OS_USERNAME': 'admin',
            'OS_PASSWORD': self.facts['password'],
            'OS_PROJECT_NAME': 'admin',
            'OS_USER_DOMAIN_ID': 'default',
            'OS_PROJECT_DOMAIN_ID': 'default',
            'OS_COMPUTE_API_VERSION': client.MICROVERSION,
            'no_proxy': '127.0.0.1',
        }

    def up(
        self,
        extra=None,
        detached=False,
        like_kolla=True,
        with_ceph=False,
        with_backups=False,
    ):
        """Start in a new directory, or else leave nothing running.

        ``extra`` has more settings for Nova, by node (``host1``) or by
        service (``nova-scheduler``). Unless ``detached``, the cloud ends with
        this process, however that ends. With ``like_kolla``, any user must be
        able to reach the directory's parent. ``with_ceph`` gives both hosts
        the group "ceph", and ``with_backups`` the group "files" and one place
        for backups.
        """
        check_machine()
        self.directory.mkdir(mode=0o700)
        self._remember(with_ceph=with_ceph, with_backups=with_backups)
        if not like_kolla:
            (self.directory / 'as-root').touch()
        try:
            self._prepare(extra or {}, detached)
            self._start_foundations()
            self._start_nova(extra or {})
        except BaseException:
            self.down()
            raise

    def down(self):
        """End every process. The directory stays, with the logs."""
        for machine in reversed(self.nodes.values()):
            machine.power_off()

    def lose(self, name):
        """Cut a host's power, and tell Nova, so that it may evacuate."""
        self.hosts[name].power_off()
        self.client.force_down(name, True)

    @contextlib.contextmanager
    def hosts_apart(self):
        """Drop all packets between the hosts. Both reach the control node."""

        def isolate(switch, retries):
            for host in self.hosts.values():
                host.run('sysctl', f'net.ipv4.tcp_retries2={retries}')
                self.control.run(
                    *('bridge', 'link', 'set', 'dev', host.name),
                    *('isolated', switch),
                )

        # A connection then breaks in 13 seconds, and not in 15 minutes.
        isolate('on', 5)
        try:
            yield
        finally:
            isolate('off', 15)

    def _prepare(self, extra, detached):
        password = secrets.token_hex(16)
        self.control.boot(detached)
        self.control.start_network()
        self._remember(password=password, urls=self.control.start_gateway())
        self.control.write_configuration(password)
        ssh.create_key(self.directory / 'key')
        for host in self.hosts.values():
            host.boot(detached)
            host.write_configuration(password)
        if self.facts['with_backups']:
            backups.configure(self)
            self._add_group(backups.GROUP)
            for host in self.hosts.values():
                # nova-compute marks no directory.
                host.run('nova-serials', 'group', 'apply')
        if self.facts['with_ceph']:
            ceph.start(self)
            self._add_group(ceph.GROUP)
        for name, machine in self.nodes.items():
            machine.configure(extra.get(name, {}))
        exports = [
            f'export {name}={shlex.quote(value)}\n'
            for name, value in self.environment.items()
        ]
        exports.append(f'export PATH={shlex.quote(str(node.BIN))}:"$PATH"\n')
        (self.directory / 'openrc').write_text(''.join(exports))

    def _add_group(self, group):
        groups = [*self.facts.get('groups', ()), group]
        self._remember(groups=groups)
        for host in self.hosts.values():
            host.write(_GROUPS_FILE, json.dumps({'diskSelector': groups}))
            # No drive of the machine matches.
            options = {'groups_file': _GROUPS_FILE, 'devices': 'none'}
            host.configure({'disk_groups': options})
        filters = manual_settings.read('install', 'filter_scheduler')
        self.control.configure({'filter_scheduler': filters})

    def _start_foundations(self):
        self.control.start_rabbitmq()
        self.control.start_mariadb()
        control.in_parallel(
            tiny_guest.image,
            self._start_identity,
            self.control.create_cells,
            self.control.start_glance,
            self.control.start_placement,
            self.control.start_neutron,
            *(host.start_daemons for host in self.hosts.values()),
        )
        self.control.wait_for_port('rabbitmq', 5672)
        if self.facts['with_ceph']:
            for host in self.hosts.values():
                self.ceph.define_secret(host.libvirtd)

    def _start_identity(self):
        urls, password = self.facts['urls'], self.facts['password']
        self.control.start_keystone(password, urls['identity'])
        create = self.client.create_identity
        project = create('project', name='service', domain_id='default')
        user = create('user', name='service', password=password)
        for role in self.client.identity.get('/roles').json()['roles']:
            if role['name'] in ('admin', 'service'):
                self.client.identity.put(
                    f'/projects/{project}/users/{user}/roles/{role["id"]}'
                )
        for api in _CATALOG:
            service = create('service', name=api, type=api)
            endpoints = {'public': urls[api], 'internal': settings.url(api)}
            for interface, url in endpoints.items():
                create(
                    'endpoint',
                    service_id=service,
                    interface=interface,
                    region_id='RegionOne',
                    url=url,
                )

    def _start_nova(self, extra):
        services = [(self.control, name) for name in control.NOVA_SERVICES]
        services += [(host, 'nova-compute') for host in self.hosts.values()]
        control.in_parallel(
            *(
                functools.partial(machine.restart, name, extra.get(name))
                for machine, name in services
            )
        )
        for host in self.hosts.values():
            host.check_threads()
        self.control.run('nova-manage', 'cell_v2', 'discover_hosts')
        image = self.client.create_image('tiny', tiny_guest.image())
        self._remember(image=image)
        self.client.create_flavor(
            'small', tiny_guest.MEMORY_MB, disk=1, ephemeral=2, swap=16
        )
        self.client.create_flavor(
            'large', tiny_guest.MEMORY_MB, disk=2, ephemeral=2, swap=32
        )
        if self.facts['with_ceph']:
            ceph.create_flavor(self.client)
        if self.facts['with_backups']:
            backups.create_flavor(self.client)
