"""A Ceph with cephx: one monitor, one manager, and three hosts of one OSD.

It keeps everything in one directory and takes free ports, so several can run
side by side. Any process can take it over by that directory.
"""

import contextlib
import fcntl
import json
import os
import pathlib
import shlex
import signal
import socket
import struct
import subprocess
import sys
import uuid

import psutil

from nova_serials.host import retry
from tests.rigs.ceph import modules
from tests.rigs.ceph import settings
from tests.rigs.kernel import kernel_package

#: The pools of a group, by their number of copies.
POOLS = {3: 'copies3', 2: 'copies2', 1: 'copies1'}
#: For Nova's own ``images_rbd_pool``. It has three copies.
NOVAS_POOL = 'vms'
#: The user may use these too, which ``Cluster.pool`` makes.
SPARE_POOLS = ('spare', 'spare2')
MONITOR, MANAGER = 'mon.a', 'mgr.a'
OSDS = tuple(f'osd.{number}' for number in settings.OSDS)

_ADMIN = pathlib.Path(__file__).with_name('admin.py')
_KEEPER = pathlib.Path(__file__).parents[1] / 'guests/keeper.py'
_DAEMONS = (MONITOR, MANAGER, *OSDS)
_FLOCK = struct.Struct('hhqqi4x')
_TIMEOUT = 300


def group(name='ceph', capacity='100G', copies=(3, 2, 1)):
    """Return an entry for the groups file's ``diskSelector``."""
    pools = [POOLS[count] for count in copies]
    return {'name': name, 'policy': 'RBD', 're': pools, 'capacity': capacity}


def _new_pool(name, size, min_size=None, rule='replicated_rule'):
    values = {'size': size, 'min_size': min_size or size // 2 + 1}
    sure = {'pool': name, 'yes_i_really_mean_it': True}
    return [
        {
            'prefix': 'osd pool create',
            'pool': name,
            'pg_num': 8,
            'pool_type': 'replicated',
            'rule': rule,
        },
        *(
            {'prefix': 'osd pool set', 'var': var, 'val': str(value), **sure}
            for var, value in values.items()
        ),
        {'prefix': 'osd pool application enable', 'app': 'rbd', **sure},
    ]


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(
                socket.create_server(('127.0.0.1', 0))
            ).getsockname()[1]
            for _ in range(count)
        ]


class Cluster:
    """As a context manager, it starts in a new directory and stops.

    :param address: where the daemons listen.
    :param prefix: a command that enters the namespaces of that address. The
        daemons then end with those namespaces, and not with this process.
    """

    def __init__(self, directory, address='127.0.0.1', prefix=()):
        self.directory = pathlib.Path(directory).absolute()
        #: The user's ceph.conf, and the administrator's.
        self.conf = self.directory / 'ceph.conf'
        self.admin_conf = self.directory / 'admin.conf'
        self._address = address
        self._prefix = list(prefix)
        self._keepers = []

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.stop()

    @property
    def facts(self):
        """The ``fsid``, the ``monitor``, and the user's ``key``."""
        return json.loads((self.directory / 'facts.json').read_text())

    @property
    def options(self):
        """What Nova's ``[libvirt]`` needs to reach the cluster."""
        return {
            'images_rbd_ceph_conf': str(self.conf),
            'rbd_user': settings.USER,
            'rbd_secret_uuid': self.facts['fsid'],
        }

    def client_files(self, directory):
        """Return the user's files by path, for a directory of any host."""
        facts = self.facts
        keyring = f'{directory}/ceph.client.{settings.USER}.keyring'
        conf = settings.client(facts['fsid'], facts['monitor'], keyring)
        key = {f'client.{settings.USER}': {'key': facts['key']}}
        return {
            f'{directory}/ceph.conf': settings.render(conf),
            keyring: settings.render(key),
        }

    def define_secret(self, libvirtd):
        """Give a ``Libvirtd`` the user's key. It outlasts a restart."""
        secret = self.options['rbd_secret_uuid']
        xml, key = self.directory / 'secret.xml', self.directory / 'secret.key'
        xml.write_text(
            f'<secret ephemeral="no" private="no"><uuid>{secret}</uuid>'
            f'<usage type="ceph"><name>{secret}</name></usage></secret>'
        )
        key.write_text(self.facts['key'])
        libvirtd.virsh(
            f'secret-define {xml}; secret-set-value {secret} --file {key}'
        )

    def start(self):
        modules.install()
        self._write_configuration()
        try:
            self._create()
        except BaseException:
            self.stop()
            raise

    def stop(self):
        self._signal(_DAEMONS, signal.SIGKILL)
        while self._keepers:
            self._keepers.pop().communicate()

    def _write_configuration(self):
        (self.directory / 'mgr').mkdir(parents=True)
        fsid, key = str(uuid.uuid4()), settings.new_key()
        ports = (3300, 6789) if self._prefix else _free_ports(2)
        new, old = (f'{self._address}:{port}' for port in ports)
        monitor = f'[v2:{new},v1:{old}]'
        pools = [*POOLS.values(), NOVAS_POOL, *SPARE_POOLS]
        (self.directory / 'facts.json').write_text(
            json.dumps({'fsid': fsid, 'monitor': monitor, 'key': key})
        )
        (self.directory / 'all.keyring').write_text(
            settings.render(settings.keyring(key, pools))
        )
        self.admin_conf.write_text(
            settings.render(
                settings.daemons(self.directory, fsid, self._address, monitor)
            )
        )
        for path, text in self.client_files(self.directory).items():
            pathlib.Path(path).write_text(text)

    def _create(self):
        ids = {name: str(uuid.uuid4()) for name in OSDS}
        formats = []
        for name, osd_id in ids.items():
            (self.directory / name.replace('.', '')).mkdir()
            argv = ['--mkfs', '--no-mon-config', f'--osd-uuid={osd_id}']
            formats.append(self._spawn(name, *self._program(name), *argv))
        monmap, facts = self.directory / 'monmap', self.facts
        self._run(
            *('monmaptool', '--create', '--fsid', facts['fsid']),
            *('--addv', 'a', facts['monitor'], monmap),
            '--enable-all-features',
        )
        self._run(
            *self._program(MONITOR),
            *('--mkfs', '--monmap', monmap),
            *('--keyring', self.directory / 'all.keyring'),
        )
        self._start(MONITOR)
        self._start(MANAGER)
        self._admin(
            'commands',
            *(
                {'prefix': 'osd new', 'uuid': ids[name], 'id': number}
                for number, name in enumerate(OSDS)
            ),
            {'prefix': 'osd set', 'key': 'noscrub'},
            {'prefix': 'osd set', 'key': 'nodeep-scrub'},
            *(
                {'prefix': 'health mute', 'code': code, 'sticky': True}
                for code in ('MGR_MODULE_ERROR', 'OSDMAP_FLAGS')
            ),
            *(c for n, pool in POOLS.items() for c in _new_pool(pool, n)),
            *_new_pool(NOVAS_POOL, 3),
        )
        for name, process in zip(OSDS, formats, strict=True):
            if process.wait(_TIMEOUT):
                raise self._failed(name)
        self.heal()

    def _program(self, name):
        kind, _, daemon_id = name.partition('.')
        program = kernel_package.which(f'ceph-{kind}')
        return [program, '-c', str(self.admin_conf), '-i', daemon_id]

    def _spawn(self, name, *argv):
        with (self.directory / f'{name}.log').open('a') as log:
            process = subprocess.Popen(
                [*self._prefix, *argv],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._keepers.append(process)
        return process

    def _start(self, name):
        pid_file = f'--pid-file={self.directory}/{name}.pid'
        argv = [*self._program(name), '-d', pid_file]
        if not self._prefix:
            argv = [sys.executable, '-I', str(_KEEPER), shlex.join(argv)]
        process = self._spawn(name, *argv)
        retry.until(
            lambda: self._pid(name) or process.poll() is not None, _TIMEOUT
        )
        if not self._pid(name):
            raise self._failed(name)

    def _failed(self, name):
        log = (self.directory / f'{name}.log').read_text(errors='replace')
        return kernel_package.RigError(f'{name} failed: {log[-2000:]}')

    def _pid(self, name):
        """A daemon locks its pid file, so this is never another process."""
        question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
        with (self.directory / f'{name}.pid').open('a') as file:
            answer = fcntl.fcntl(file, fcntl.F_GETLK, question)
        kind, *_, pid = _FLOCK.unpack(answer)
        return None if kind == fcntl.F_UNLCK else pid

    def _signal(self, names, number):
        for pid in filter(None, map(self._pid, names)):
            with contextlib.suppress(psutil.NoSuchProcess):
                daemon = psutil.Process(pid)
                parent = daemon.parent()
                daemon.send_signal(number)
                # nsenter stops with its child, and would never reap it.
                if self._prefix and number != signal.SIGSTOP:
                    parent.resume()

    def kill(self, *names):
        """End daemons at once: ``kill(*OSDS[:2])``, ``kill(MONITOR)``."""
        self._signal(names, signal.SIGKILL)
        assert retry.until(lambda: not any(map(self._pid, names)), _TIMEOUT)
        osds = [name for name in names if name in OSDS]
        if osds and self._pid(MONITOR) and not self._is_frozen.exists():
            self.command('osd down', ids=osds, definitely_dead=True)

    @property
    def _is_frozen(self):
        return self.directory / f'{MONITOR}.frozen'

    def freeze(self, *names):
        """Let daemons answer nothing. For a minute, an OSD counts as up."""
        for name in names:
            (self.directory / f'{name}.frozen').touch()
        self._signal(names, signal.SIGSTOP)

    def revive(self, *names):
        """Thaw or start daemons, and do not wait for the cluster."""
        self._signal(names, signal.SIGCONT)
        for name in names:
            (self.directory / f'{name}.frozen').unlink(missing_ok=True)
            if not self._pid(name):
                self._start(name)

    def heal(self):
        """Revive every daemon, and wait until all is ``active+clean``."""
        self.revive(*_DAEMONS)
        self._admin('wait_until_clean')

    @contextlib.contextmanager
    def killed(self, *names):
        self.kill(*names)
        try:
            yield
        finally:
            self.heal()

    @contextlib.contextmanager
    def frozen(self, *names):
        self.freeze(*names)
        try:
            yield
        finally:
            self.heal()

    def reset(self):
        """Leave the next test a healthy cluster with empty pools."""
        self.heal()
        self._admin('empty', *POOLS.values(), NOVAS_POOL)

    @contextlib.contextmanager
    def pool(self, size, min_size=None, domain='host', name=SPARE_POOLS[0]):
        """Yield the name of one more pool, which may be a faulty one."""
        rule = {
            'prefix': 'osd crush rule create-replicated',
            'name': f'by-{domain}',
            'root': 'default',
            'type': domain,
        }
        self._admin(
            'commands', rule, *_new_pool(name, size, min_size, rule['name'])
        )
        try:
            self._admin('wait_until_clean')
            yield name
        finally:
            self.command(
                'osd pool rm',
                pool=name,
                pool2=name,
                yes_i_really_really_mean_it=True,
            )

    def _run(self, *argv):
        return kernel_package.run(
            *self._prefix, *argv, timeout=_TIMEOUT, stdin=subprocess.DEVNULL
        )

    def _admin(self, function, *arguments):
        program = (sys.executable, '-I', _ADMIN, self.admin_conf)
        return json.loads(self._run(*program, function, json.dumps(arguments)))

    def command(self, prefix, **arguments):
        """Ask the monitor, as the administrator: ``command('osd dump')``."""
        return self._admin('commands', {'prefix': prefix, **arguments})[0]

    def run(self, program, *arguments):
        """Run ``ceph``, ``rbd`` or ``rados`` as the administrator."""
        return self._run(program, '-c', self.admin_conf, *arguments)

    def images(self, *pools):
        """Return each ``POOL/IMAGE``; by default, of a group's pools."""
        return self._admin('images', *pools or POOLS.values())

    def objects(self, *pools):
        """Return each ``POOL/OBJECT``, but for RBD's own lists of images."""
        return self._admin('objects', *pools or POOLS.values())

    def mentions(self, text):
        """Return the objects that have a text in their name or their keys."""
        return self._admin('mentions', text, *POOLS.values())

    def read(self, image, offset, size):
        return bytes.fromhex(self._admin('read', image, offset, size))

    def used(self, image):
        """Return the bytes of ``POOL/IMAGE`` that take room, for one copy."""
        return self._admin('used', image)

    def fenced(self):
        """Return the time until which each address is blocklisted."""
        return self.command('osd dump')['blocklist']
