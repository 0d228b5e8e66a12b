"""A private MySQL 8.4, and a Galera cluster of three MariaDB nodes.

Both have the interface of the servers in ``databases``, and ``nodes`` that
can be killed and started again. Clients use unix sockets. Galera's nodes talk
to each other on 127.0.0.1.
"""

import contextlib
import itertools
import os
import shutil
import signal
import socket
import time

import pymysql

from tests.rigs.databases import databases
from tests.rigs.kernel import kernel_package

_GALERA = '/usr/lib/galera/libgalera_smm.so'
_TIMEOUT = 300


class _Node(databases.MariaDB):
    """One server process, whose files outlive it."""

    def __init__(self, directory):
        super().__init__(directory)
        self.process = None
        self._running = contextlib.ExitStack()
        self._options = [
            '--no-defaults',
            f'--datadir={directory}/data',
            f'--tmpdir={directory}',
            '--innodb-file-per-table=0',
        ]

    def kill(self):
        self._running.close()
        self.process = None

    def status(self, name):
        [(_, value)] = self.control(f"SHOW GLOBAL STATUS LIKE '{name}'")
        return value

    def control(self, statement):
        """Run a SET or a SHOW, on a node that refuses SQLAlchemy's too."""
        address = {'user': 'root', 'unix_socket': str(self.socket)}
        with pymysql.connect(**address) as client, client.cursor() as cursor:
            cursor.execute(statement)
            return cursor.fetchall()

    def _serve(self, command, **account):
        command = [*command, f'--socket={self.socket}', '--skip-networking']
        self.process = self._running.enter_context(
            databases.serving(self, command, signal.SIGKILL, **account)
        )


class _MySQLNode(_Node):
    kind = 'mysql'

    def __init__(self, directory):
        super().__init__(directory)
        base = kernel_package.cached('mysql-8.4', _download_mysql)
        self._command = [
            base / 'bin/mysqld',
            *self._options,
            f'--basedir={base}',
            '--performance-schema=OFF',
            *(['--user=root'] if os.geteuid() == 0 else []),
        ]
        databases.run_to_end([*self._command, '--initialize-insecure'])

    def start(self):
        self._serve([*self._command, '--mysqlx=OFF'])


def _download_mysql(prefix):
    if not shutil.which('micromamba'):
        raise RuntimeError(
            'micromamba is missing, and MySQL 8.4 comes from conda-forge: '
            "install micromamba on root's PATH"
        )
    databases.run_to_end(
        [
            *('micromamba', 'create', '--yes', '--quiet', '--prefix', prefix),
            # The downloads go away with the scratch directory.
            *('--root-prefix', prefix.with_name('downloads')),
            *('--override-channels', '--channel', 'conda-forge'),
            'mysql-server=8.4',
        ]
    )


class _GaleraNode(_Node):
    kind = 'galera'

    def __init__(self, directory, peers):
        directory.mkdir()
        super().__init__(directory)
        self._peers = peers
        self._address = None
        # Root's rsync daemon could not write the state that a node receives.
        self._account = databases.unprivileged(directory)
        self._options.append('--innodb-log-file-size=16M')
        databases.run_to_end(
            [
                databases.program('mariadb-install-db', 'mariadb-server'),
                *self._options,
                '--auth-root-authentication-method=normal',
                '--skip-name-resolve',
                '--skip-test-db',
            ],
            **self._account,
        )

    def start(self):
        """Join the nodes that run, or found the cluster if none does."""
        running = [peer._address for peer in self._peers if peer.process]
        self._address, increments, snapshots = _free_addresses(3)
        command = [
            databases.program('mariadbd', 'mariadb-server'),
            *self._options,
            '--character-set-server=utf8',
            '--binlog-format=ROW',
            '--innodb-autoinc-lock-mode=2',
            '--wsrep-on=ON',
            f'--wsrep-provider={_GALERA}',
            f'--wsrep-cluster-name={self.directory.parent.name}',
            f'--wsrep-cluster-address=gcomm://{",".join(running)}',
            f'--wsrep-node-name={self.directory.name}',
            f'--wsrep-node-address={self._address}',
            f'--wsrep-sst-receive-address={snapshots}',
            '--wsrep-provider-options='
            f'gmcast.listen_addr=tcp://{self._address};'
            f'ist.recv_addr={increments};gcache.size=32M',
        ]
        self._serve(command, **self._account)
        self.wait_until_synced()

    def wait_until_synced(self):
        deadline = time.monotonic() + _TIMEOUT
        while self.status('wsrep_local_state_comment') != 'Synced':
            if time.monotonic() > deadline:
                log = self.log.read_text()
                raise RuntimeError(f'A node did not join:\n{log}')
            time.sleep(0.1)


def _free_addresses(count):
    with contextlib.ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(('127.0.0.1', 0)))
            for _ in range(count)
        ]
        return [f'127.0.0.1:{each.getsockname()[1]}' for each in listeners]


class Service(databases.MariaDB):
    """Nodes behind one address, which leads to one of them as a proxy does."""

    def __init__(self, directory, nodes):
        super().__init__(directory)
        self.kind = nodes[0].kind
        self.log = nodes[0].log
        self.nodes = nodes
        self._contents = {}

    def lead_to(self, node):
        link = self.directory / 'next'
        link.symlink_to(node.socket)
        link.replace(self.socket)

    def reset(self):
        """Start what was killed, and hand out the same databases again.

        A hundred tables for each test would take most of the suite's time.
        """
        for node in self.nodes:
            if not node.process:
                node.start()
        self.lead_to(self.nodes[0])
        self._numbers = itertools.count(1)

    def _create(self, name):
        self.execute(f'DROP DATABASE IF EXISTS {name}')
        super()._create(name)

    def _clone(self, template, name):
        self.execute(f'CREATE DATABASE IF NOT EXISTS {name}')
        if template not in self._contents:
            self._contents[template] = self._tables(template)
        wanted, found = self._contents[template], self._tables(name)
        with databases.connect(self.url(name)) as connection:
            run = connection.exec_driver_sql
            run('SET foreign_key_checks = 0')
            for table, _ in found.items() - wanted.items():
                run(f'DROP TABLE {table}')
            for table, (definition, _) in wanted.items() - found.items():
                run(definition)
                run(f'INSERT INTO {table} SELECT * FROM {template}.{table}')

    def _tables(self, name):
        """Return each table's definition, and a checksum of its rows."""
        with databases.connect(self.url(name)) as connection:
            run = connection.exec_driver_sql
            tables = run('SHOW TABLES').scalars().all()
            if not tables:
                return {}
            sums = run(f'CHECKSUM TABLE {",".join(tables)}').scalars(1).all()
            return {
                table: (run(f'SHOW CREATE TABLE {table}').one()[1], checksum)
                for table, checksum in zip(tables, sums, strict=True)
            }


@contextlib.contextmanager
def mysql():
    """Run MySQL, which is downloaded into the cache on the first call."""
    with databases.data_directory(durable=False) as directory:
        (directory / 'node').mkdir()
        with _running(directory, [_MySQLNode(directory / 'node')]) as service:
            yield service


@contextlib.contextmanager
def galera():
    if not os.path.exists(_GALERA):
        raise RuntimeError(f'{_GALERA} is missing: install galera-4')
    with databases.data_directory(durable=False) as directory:
        databases.unprivileged(directory)
        nodes = []
        for number in 1, 2, 3:
            nodes.append(_GaleraNode(directory / f'node{number}', nodes))
        with _running(directory, nodes) as service:
            yield service


@contextlib.contextmanager
def _running(directory, nodes):
    service = Service(directory, nodes)
    try:
        service.reset()
        service.create_account()
        yield service
    finally:
        for node in nodes:
            node.kill()
