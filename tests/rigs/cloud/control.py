"""The control node: database, message queue, APIs, conductor, scheduler."""

from concurrent import futures
import contextlib
import functools
import pathlib
import socket

import pymysql

from tests.rigs.cloud import mariadb
from tests.rigs.cloud import node
from tests.rigs.cloud import nova_node
from tests.rigs.cloud import settings

NOVA_SERVICES = (
    'nova-api',
    'nova-metadata',
    'nova-conductor',
    'nova-scheduler',
)
_APIS = {
    'keystone': ('keystone.wsgi.api', 'identity'),
    'glance': ('glance.wsgi.api', 'image'),
    'placement': ('placement.wsgi.api', 'placement'),
    'nova-api': ('nova.wsgi.osapi_compute', 'compute'),
    'nova-metadata': ('nova.wsgi.metadata', 'metadata'),
}
RABBITMQ = pathlib.Path('/usr/lib/rabbitmq/bin/rabbitmq-server')


def in_parallel(*jobs):
    """Run functions at once, and raise the first failure as it happens."""
    pool = futures.ThreadPoolExecutor(len(jobs))
    try:
        for job in futures.as_completed([pool.submit(job) for job in jobs]):
            job.result()
    finally:
        # After a failure the others end when the cloud is taken down.
        pool.shutdown(wait=False)


def _script(name):
    path = pathlib.Path(__file__).with_name('programs') / name
    return ['python', '-I', path]


class Control(nova_node.NovaNode):
    kept = (
        *nova_node.NovaNode.kept,
        *('/etc/glance', '/etc/keystone', '/etc/placement', '/etc/rabbitmq'),
        *('/var/lib/glance', '/var/lib/mysql', '/var/lib/rabbitmq'),
    )

    def start_network(self):
        # With no hardware address of its own, a bridge borrows a port's. That
        # host's power cut would then cut the other host off too.
        self.run(
            *('ip', 'link', 'add', 'name', 'lan', 'up'),
            *('address', '02:00:00:00:00:10', 'type', 'bridge'),
        )
        self.run('ip', 'address', 'add', f'{self.address}/24', 'dev', 'lan')

    def start_gateway(self):
        """Give each API a free port on the machine's loopback: its URL."""
        with contextlib.ExitStack() as stack:
            sockets = {
                api: stack.enter_context(
                    socket.create_server(('127.0.0.1', 0))
                )
                for api in settings.PORTS
            }
            ports = {s.fileno(): settings.PORTS[a] for a, s in sockets.items()}
            pairs = [f'{fd}:{port}' for fd, port in ports.items()]
            self.start(
                'gateway', *_script('gateway.py'), *pairs, pass_fds=list(ports)
            )
            return {
                api: settings.url(api, *listener.getsockname())
                for api, listener in sockets.items()
            }

    def write_configuration(self, password):
        for path, content in {
            '/etc/keystone/keystone.conf': settings.keystone(),
            '/etc/glance/glance-api.conf': settings.glance(password),
            '/etc/placement/placement.conf': settings.placement(password),
            nova_node.NOVA_CONF: settings.nova(password, self),
        }.items():
            self.write(path, settings.render(content))
        self.configure(settings.nova_control())
        paste = node.BIN.parent / 'etc/nova/api-paste.ini'
        self.write('/etc/nova/api-paste.ini', paste.read_text())

    def start_rabbitmq(self):
        self.write('/etc/rabbitmq/rabbitmq.conf', 'loopback_users = none\n')
        self.start(
            'rabbitmq',
            'env',
            'HOME=/var/lib/rabbitmq',
            'RABBITMQ_LOGS=-',
            'RABBITMQ_NODE_IP_ADDRESS=0.0.0.0',
            'RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS=+S 1:1 +stbt u',
            RABBITMQ,
        )

    def start_mariadb(self):
        checkout = pathlib.Path(__file__).parents[3]
        self.start(
            'mariadb',
            *('env', f'--chdir={checkout}', 'TMPDIR=/var/lib/mysql'),
            *('python', '-m', mariadb.__name__),
        )
        self.wait_for('mariadb', self.path(mariadb.SOCKET).is_symlink)

    def query(self, database, statement):
        """Return the rows of an SQL statement, as lists of strings."""
        result = self.run(
            *('mariadb', '--no-defaults', '--batch', '--skip-column-names'),
            *(f'--socket={mariadb.SOCKET}', database),
            input=statement,
        )
        return [row.split('\t') for row in result.stdout.splitlines()]

    def rows(self, database, statement, **values):
        """Return the rows as dictionaries, cheaply enough to poll."""
        path = self.path(self.path(mariadb.SOCKET).readlink())
        connection = pymysql.connect(
            unix_socket=str(path),
            user='root',
            database=database,
            ssl_disabled=True,
        )
        with connection, connection.cursor(pymysql.cursors.DictCursor) as rows:
            rows.execute(statement, values or None)
            return list(rows)

    def start_keystone(self, password, public_url):
        self.run('keystone-manage', 'db_sync')
        self.run(
            *('keystone-manage', 'fernet_setup'),
            *('--keystone-user=root', '--keystone-group=root'),
        )
        self.run(
            *('keystone-manage', 'bootstrap'),
            f'--bootstrap-password={password}',
            '--bootstrap-region-id=RegionOne',
            f'--bootstrap-public-url={public_url}',
            f'--bootstrap-internal-url={settings.url("identity")}',
        )
        self._start_api('keystone')

    def start_glance(self):
        self.run('glance-manage', 'db', 'sync')
        self._start_api('glance')

    def start_placement(self):
        self.run('placement-manage', 'db', 'sync')
        self._start_api('placement')

    def start_neutron(self):
        port = settings.PORTS['network']
        self.start('neutron', *_script('neutron.py'), port)
        self.wait_for_port('neutron', port)

    def create_cells(self):
        manage = functools.partial(self.run, 'nova-manage')
        manage('api_db', 'sync')
        cell0 = mariadb.url('nova_cell0')
        manage('cell_v2', 'map_cell0', '--database_connection', cell0)
        manage('cell_v2', 'create_cell', '--name=cell1')
        manage('db', 'sync')

    def _start_api(self, service):
        self.start(service, *self.program(service))
        self.wait_until_ready(service, None)

    def program(self, service):
        if service not in _APIS:
            return super().program(service)
        module, api = _APIS[service]
        return [*_script('serve.py'), module, settings.PORTS[api]]

    def wait_until_ready(self, service, has_joined):
        if service in _APIS:
            self.wait_for_port(service, settings.PORTS[_APIS[service][1]])
        else:
            super().wait_until_ready(service, has_joined)
