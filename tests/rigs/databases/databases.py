"""Private MariaDB, PostgreSQL and SQLite databases with Nova's real schema.

::

    with databases.mariadb() as server:
        cell_url = server.create_database(schema='cell')
        api_url = server.create_database('nova_api', schema='api')
        empty_url = server.create_database('keystone')

A server listens on a unix socket in a directory of its own and on no port.
Leaving the block stops it and removes its files.
"""

import contextlib
import glob
import itertools
import os
import pathlib
import pwd
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time

import sqlalchemy as sa

USER = 'nova'
PASSWORD = 'rig-s3cret'

_TIMEOUT = 300
_SYNC_ARGUMENTS = {
    'cell': ['db', 'sync', '--local_cell'],
    'api': ['api_db', 'sync'],
    'placement': ['db', 'sync'],
}


def write_nova_conf(path, database=None, api_database=None, placement=None):
    """Write the least nova.conf that nova-manage needs; return its path."""
    lines = ['[DEFAULT]', 'my_ip = 127.0.0.1', 'transport_url = fake:/']
    for group, url in (
        ('database', database),
        ('api_database', api_database),
        ('placement_database', placement),
    ):
        if url:
            lines += [f'[{group}]', f'connection = {url}', 'max_retries = 1']
    path.write_text('\n'.join(lines) + '\n')
    return path


def sync_schema(url, schema):
    """Have Nova or placement itself create a schema."""
    program = 'placement-manage' if schema == 'placement' else 'nova-manage'
    with tempfile.TemporaryDirectory() as directory:
        conf = pathlib.Path(directory, 'nova.conf')
        write_nova_conf(conf, url, url, url)
        manage = pathlib.Path(sys.executable).with_name(program)
        run_to_end([manage, '--config-file', conf, *_SYNC_ARGUMENTS[schema]])


@contextlib.contextmanager
def connect(url):
    """Yield a connection that commits each statement."""
    engine = sa.create_engine(
        url, poolclass=sa.NullPool, isolation_level='AUTOCOMMIT'
    )
    with engine.connect() as connection:
        yield connection


class _Server:
    def __init__(self, directory):
        self.directory = directory
        self.log = directory / 'log'
        self._numbers = itertools.count(1)
        self._templates = set()

    def create_database(self, name=None, schema=None):
        """Make a database and return its URL.

        :param schema: ``'cell'``, ``'api'``, ``'placement'``, or None for no
            tables.
        """
        name = name or f'nova{next(self._numbers)}'
        if schema is None:
            self._create(name)
            return self.url(name)
        template = f'template_{schema}'
        if template not in self._templates:
            sync_schema(self.create_database(template), schema)
            self._templates.add(template)
        self._clone(template, name)
        return self.url(name)

    def execute(self, *statements):
        """Run statements as the administrator."""
        with connect(self.admin_url) as connection:
            for statement in statements:
                connection.exec_driver_sql(statement)

    def _create(self, name):
        self.execute(f'CREATE DATABASE {name}')


class MariaDB(_Server):
    kind = 'mariadb'

    @property
    def socket(self):
        return self.directory / 'socket'

    @property
    def admin_url(self):
        return f'mysql+pymysql://root@localhost/?unix_socket={self.socket}'

    def url(self, name):
        return (
            f'mysql+pymysql://{USER}:{PASSWORD}@localhost/{name}'
            f'?unix_socket={self.socket}'
        )

    def create_account(self):
        self.execute(
            f"CREATE USER {USER}@localhost IDENTIFIED BY '{PASSWORD}'",
            f'GRANT ALL ON *.* TO {USER}@localhost',
        )

    def _clone(self, template, name):
        self._create(name)
        with connect(self.url(name)) as connection:
            run = connection.exec_driver_sql
            run('SET foreign_key_checks = 0')
            for table in run(f'SHOW TABLES IN {template}').scalars().all():
                run(run(f'SHOW CREATE TABLE {template}.{table}').one()[1])
                run(f'INSERT INTO {table} SELECT * FROM {template}.{table}')


class PostgreSQL(_Server):
    kind = 'postgresql'

    @property
    def socket(self):
        return self.directory / '.s.PGSQL.5432'

    @property
    def admin_url(self):
        return self.url('postgres')

    def url(self, name):
        return (
            f'postgresql+psycopg2://{USER}:{PASSWORD}@/{name}'
            f'?host={self.directory}&port=5432'
        )

    def _clone(self, template, name):
        self.execute(f'CREATE DATABASE {name} TEMPLATE {template}')


class SQLite(_Server):
    kind = 'sqlite'

    def url(self, name):
        return f'sqlite:///{self.directory / name}'

    def _create(self, name):
        (self.directory / name).touch(exist_ok=False)

    def _clone(self, template, name):
        shutil.copy(self.directory / template, self.directory / name)


@contextlib.contextmanager
def mariadb(*options, durable=False):
    """Run a MariaDB server.

    :param options: more arguments for mariadbd.
    :param durable: sync commits to disk, as a production server does.
    """
    with private_directory() as directory, data_directory(durable) as data:
        server = MariaDB(directory)
        common = [
            '--no-defaults',
            f'--datadir={data}',
            f'--tmpdir={directory}',
            *(['--user=root'] if os.geteuid() == 0 else []),
        ]
        if not durable:
            common += [
                '--debug-no-sync',
                '--innodb-file-per-table=0',
                '--innodb-flush-log-at-trx-commit=0',
                '--innodb-flush-method=nosync',
                '--innodb-stats-persistent=0',
            ]
        install = [
            program('mariadb-install-db', 'mariadb-server'),
            *common,
            '--auth-root-authentication-method=normal',
            '--skip-name-resolve',
            '--skip-test-db',
        ]
        run_to_end(install)
        command = [
            program('mariadbd', 'mariadb-server'),
            *common,
            f'--socket={server.socket}',
            '--skip-networking',
            '--character-set-server=utf8',
            '--max-connections=500',
            *options,
        ]
        with serving(server, command, signal.SIGKILL):
            server.create_account()
            yield server


@contextlib.contextmanager
def postgresql(*options, durable=False):
    """Run a PostgreSQL server; the arguments are those of ``mariadb``."""
    with private_directory() as directory, data_directory(durable) as data:
        server = PostgreSQL(directory)
        (directory / 'password').write_text(PASSWORD)
        # PostgreSQL refuses to run as root.
        account = unprivileged(directory, data, directory / 'password')
        install = [
            program('initdb', 'postgresql'),
            f'--pgdata={data}',
            f'--username={USER}',
            f'--pwfile={directory}/password',
            '--auth=md5',
            '--encoding=UTF8',
            '--no-locale',
            '--no-sync',
        ]
        run_to_end(install, **account)
        command = [
            program('postgres', 'postgresql'),
            *('-D', data, '-k', directory, '-p', '5432'),
            '--listen_addresses=',
            f'--fsync={"on" if durable else "off"}',
            *options,
        ]
        with serving(server, command, signal.SIGQUIT, **account):
            yield server


@contextlib.contextmanager
def sqlite():
    """Offer SQLite files through the interface of the servers."""
    with data_directory(durable=False) as directory:
        yield SQLite(directory)


@contextlib.contextmanager
def private_directory(parent=None):
    # Not pytest's tmp_path: a socket's path holds about 100 bytes.
    with tempfile.TemporaryDirectory(
        prefix='nova-serials-db-', dir=parent
    ) as name:
        yield pathlib.Path(name)


def data_directory(durable):
    # Making and removing thousands of files on a disk is most of a test run.
    roomy = shutil.disk_usage('/dev/shm').free > 4 * 2**30
    return private_directory('/dev/shm' if roomy and not durable else None)


def unprivileged(directory, *paths):
    """Return Popen's arguments for an owner of these paths who is not root."""
    if os.geteuid() != 0:
        return {'cwd': directory}
    nobody = pwd.getpwnam('nobody')
    for path in directory, *paths:
        os.chown(path, nobody.pw_uid, nobody.pw_gid)
    return {'cwd': directory, 'user': nobody.pw_uid, 'group': nobody.pw_gid}


def program(name, package):
    directories = [
        *os.get_exec_path(),
        '/usr/sbin',
        *sorted(glob.glob('/usr/lib/postgresql/*/bin'), reverse=True),
    ]
    path = shutil.which(name, path=os.pathsep.join(directories))
    if path is None:
        raise RuntimeError(f'{name} is missing: install {package}')
    return path


def run_to_end(command, **kwargs):
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=_TIMEOUT, **kwargs
    )
    if result.returncode:
        raise RuntimeError(
            f'{command[0]} failed:\n{result.stdout}{result.stderr}'
        )


@contextlib.contextmanager
def serving(server, command, stop_signal, **kwargs):
    # A killed test run takes its servers with it. The kernel ties that to
    # the starting thread, so only the main thread may ask for it.
    if threading.current_thread() is threading.main_thread():
        command = ['setpriv', '--pdeathsig', stop_signal.name[3:], *command]
    with server.log.open('w') as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, **kwargs
        )
    try:
        deadline = time.monotonic() + _TIMEOUT
        while not _answers(server):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(
                    f'{server.kind} did not start:\n{server.log.read_text()}'
                )
            time.sleep(0.1)
        yield process
    finally:
        process.send_signal(stop_signal)
        process.wait(_TIMEOUT)


def _answers(server):
    try:
        server.execute('SELECT 1')
    except sa.exc.OperationalError:
        return False
    return True
