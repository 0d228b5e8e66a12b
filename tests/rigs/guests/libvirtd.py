"""A private libvirtd and virtlogd, which leave the machine's own alone.

For root they are system daemons in a mount namespace, where libvirt's
directories are ours. For anybody else they are session daemons with a home
of their own.
"""

import contextlib
import json
import os
import pathlib
import shlex
import socket
import subprocess
import sys
import time

from nova_serials.host import retry
from tests.rigs.kernel import kernel_package

_KEEPER = pathlib.Path(__file__).with_name('keeper.py')
_START_TIMEOUT = 180

_LIBVIRTD_CONF = {'auth_unix_ro': 'none', 'auth_unix_rw': 'none'}
_QEMU_CONF = {'security_driver': 'none'}
_SYSTEM_QEMU_CONF = {
    'user': 'root',
    'group': 'root',
    'dynamic_ownership': 0,
    'remember_owner': 0,
    'namespaces': [],
    'cgroup_controllers': [],
}

# libvirtd looks up its packaged user before it reads qemu.conf, and only the
# package that also starts the system's own libvirtd creates that user.
# Without cgroups in sight, it leaves none behind.
_ENTER_NAMESPACE = """
home=$1
shift
for path in /etc /run /var/cache /var/lib /var/log; do
    mkdir -p "$path/libvirt" "$home$path/libvirt"
    mount --bind "$home$path/libvirt" "$path/libvirt"
done
provide() {
    getent "$1" "$2" >/dev/null && return
    { cat "/etc/$1"; echo "$2:x:$3"; } >"$home/$1.$2"
    mount --bind "$home/$1.$2" "/etc/$1"
}
provide passwd libvirt-qemu 64055:64055::/nonexistent:/bin/false
provide group libvirt-qemu 64055:
provide group kvm 64056:
umount --lazy /sys/fs/cgroup 2>/dev/null || true
exec "$@"
"""
# libvirtd has the path of its CPU models built in. Its I/O helper stays the
# machine's, for it starts with no LD_LIBRARY_PATH.
_USE_UNPACKED = """
mount --bind "$0/usr/share/libvirt" /usr/share/libvirt
libraries=$0/usr/lib/x86_64-linux-gnu
export LD_LIBRARY_PATH="$libraries"
export LIBVIRT_DRIVER_DIR="$libraries/libvirt/connection-driver"
export LIBVIRT_STORAGE_FILE_DIR="$libraries/libvirt/storage-file"
exec "$@"
"""
# It waits while the file $0 exists.
_RESPAWN = 'while :; do test -e "$0" || "$@"; sleep 0.1; done'


class Libvirtd:
    """The daemons, as a context manager; ``uri`` reaches them.

    Stopping kills the guests too, as a power cut would, and so does the death
    of this process. Starting again finds the domains still defined.

    :param directory: holds all state, and ``daemons.log``. Keep it short,
        for there are sockets in it.
    :param settings: more of libvirtd.conf, such as ``host_uuid``.
        ``listen_tcp`` makes the daemon listen.
    :param qemu_settings: more of qemu.conf.
    :param prefix: a command that enters a host's namespaces and execs its
        arguments, such as ``nsenter``. Without one, root's daemons get an
        empty network namespace.
    :param detach: outlive this process, until SIGTERM is sent to ``pid``.
    :param path: directories in which the daemons look for QEMU first.
    :param respawn: start libvirtd again when it ends, for ``crash``.
    :param unpacked: the root of another libvirt's files, whose daemons run
        in place of the machine's. This needs root.
    """

    def __init__(
        self,
        directory,
        settings=None,
        qemu_settings=None,
        prefix=(),
        detach=False,
        path=(),
        respawn=False,
        unpacked=None,
    ):
        assert not unpacked or os.geteuid() == 0, 'Another libvirt needs root'
        self._unpacked = unpacked
        self._respawn = respawn
        self.directory = pathlib.Path(directory).absolute()
        self.log = self.directory / 'daemons.log'
        self._system = os.geteuid() == 0
        self._settings = {**_LIBVIRTD_CONF, **(settings or {})}
        self._qemu_settings = {
            **_QEMU_CONF,
            **(_SYSTEM_QEMU_CONF if self._system else {}),
            **(qemu_settings or {}),
        }
        self._prefix = list(prefix)
        self._detach = detach
        self._path = [*map(str, path), *os.get_exec_path(), '/usr/sbin:/sbin']
        self._keeper = None

    @property
    def socket(self):
        return self.directory / 'run/libvirt/libvirt-sock'

    @property
    def uri(self):
        path = 'system' if self._system else 'session'
        return f'qemu+unix:///{path}?socket={self.socket}'

    @property
    def pid(self):
        return self._keeper.pid

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.stop()

    def start(self):
        self._write_configuration()
        self.socket.unlink(missing_ok=True)
        with self.log.open('a') as log:
            self._keeper = subprocess.Popen(
                self._command(),
                env=self._environment(),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                # Ctrl-C is for our caller, who may still need the daemons.
                start_new_session=True,
            )
        try:
            self._wait_until_ready()
        except BaseException:
            self.stop()
            raise

    def stop(self):
        if self._keeper:
            self._keeper.stdin.close()
            self._keeper.terminate()
            self._keeper.wait()
            self._keeper = None

    def crash(self):
        """Kill libvirtd alone. The guests continue, and it comes back."""
        self._kill('run/libvirtd.pid')
        self._wait_until_back()

    def freeze(self):
        """Leave each call unanswered, until ``crash``."""
        script, pid = 'kill -STOP "$0"', self._pid('run/libvirtd.pid')
        kernel_package.run(*self._prefix, 'sh', '-c', script, pid)

    def crash_guest(self, uuid):
        name = self.virsh('domname', uuid).strip()
        self._kill(f'run/libvirt/qemu/{name}.pid')

    def pivot_unseen(self, uuid):
        """End a block copy as if libvirtd had died after asking for it."""
        name = self.virsh('domname', uuid).strip()
        monitors = self.directory.glob(f'var/lib/libvirt/qemu/*-{name}')
        with self.absent():
            _complete_the_job(max(monitors, key=os.path.getmtime))

    @contextlib.contextmanager
    def absent(self):
        """Kill libvirtd, and keep it away until the block ends."""
        hold = self.directory / 'hold'
        hold.touch()
        try:
            self._kill('run/libvirtd.pid')
            yield
        finally:
            hold.unlink()
        self._wait_until_back()

    def _wait_until_back(self):
        try:
            retry.call(lambda: self.virsh('version'), attempts=200)
        except kernel_package.RigError as error:
            log = self.log.read_text()[-3000:]
            # Without this, each later test would wait for its timeouts.
            self.stop()
            self.start()
            raise kernel_package.RigError(
                f'libvirtd did not come back ({error}):\n{log}'
            ) from None

    def _pid(self, pid_file):
        return int((self.directory / pid_file).read_text())

    def _kill(self, pid_file):
        # The id holds only in the daemons' own namespace.
        script = 'kill -KILL "$0" && while [ -e /proc/$0 ]; do sleep 0.1; done'
        kernel_package.run(
            *self._prefix, 'sh', '-c', script, self._pid(pid_file), timeout=60
        )

    def virsh(self, *args):
        """Run virsh against these daemons and return its output."""
        return kernel_package.run(
            'virsh', '--connect', self.uri, *args, timeout=_START_TIMEOUT
        )

    def ask_for_password(self, user, password):
        """Start again, with Kolla's SASL on the read-only socket."""
        database = self.directory / 'passwd.db'
        kernel_package.run(
            *('saslpasswd2', '-cp', '-a', 'libvirt', '-f', database, user),
            input=password,
        )
        (self.directory / 'libvirt.conf').write_text(
            f'mech_list: DIGEST-MD5\nsasldb_path: {database}\n'
        )
        self._settings['auth_unix_ro'] = 'sasl'
        self.stop()
        self.start()

    def _write_configuration(self):
        etc = self.directory / 'etc/libvirt'
        etc.mkdir(parents=True, exist_ok=True)
        (self.directory / 'run').mkdir(exist_ok=True)
        for name, settings in (
            ('libvirtd.conf', self._settings),
            ('qemu.conf', self._qemu_settings),
        ):
            lines = (f'{k} = {_conf_value(v)}\n' for k, v in settings.items())
            (etc / name).write_text(''.join(lines))

    def _daemon(self, name):
        # The default pid file is in /run itself, which is not private.
        pid_file = self.directory / f'run/{name}.pid'
        program = kernel_package.which(name)
        if self._unpacked:
            program = f'{self._unpacked}/usr/sbin/{name}'
        return [program, f'--pid-file={pid_file}']

    def _command(self):
        kernel_package.which('qemu-system-x86_64')
        libvirtd = self._daemon('libvirtd')
        if self._settings.get('listen_tcp'):
            libvirtd.append('--listen')
        if self._respawn:
            libvirtd[:0] = ['sh', '-c', _RESPAWN, self.directory / 'hold']
        keeper = [
            *(sys.executable, '-I', _KEEPER),
            *(['--detach'] if self._detach else []),
            shlex.join(self._daemon('virtlogd')),
            shlex.join(map(str, libvirtd)),
        ]
        if not self._system:
            return [*self._prefix, *keeper]
        if self._unpacked:
            keeper[:0] = ['sh', '-ec', _USE_UNPACKED, self._unpacked]
        return [
            *(self._prefix or ['unshare', '--net']),
            # A slave, so that what is mounted outside later still shows.
            *('unshare', '--mount', '--propagation', 'slave'),
            *('sh', '-ec', _ENTER_NAMESPACE, 'sh', self.directory),
            *keeper,
        ]

    def _environment(self):
        # On the real bus, libvirtd would register guests with systemd.
        no_bus = f'unix:path={self.directory}/no-bus'
        return {
            'PATH': os.pathsep.join(self._path),
            'HOME': str(self.directory),
            'SASL_CONF_PATH': str(self.directory),
            'XDG_CONFIG_HOME': str(self.directory / 'etc'),
            'XDG_RUNTIME_DIR': str(self.directory / 'run'),
            'DBUS_SYSTEM_BUS_ADDRESS': no_bus,
            'DBUS_SESSION_BUS_ADDRESS': no_bus,
        }

    def _wait_until_ready(self):
        deadline = time.monotonic() + _START_TIMEOUT
        try:
            while not self.socket.exists():
                if self._keeper.poll() is not None:
                    raise kernel_package.RigError('it exited')
                if time.monotonic() > deadline:
                    raise kernel_package.RigError('it made no socket')
                time.sleep(0.1)
            self.virsh('version')
        except kernel_package.RigError as error:
            raise kernel_package.RigError(
                f'libvirtd did not start ({error}); its log ends with '
                f'{self.log.read_text()[-1000:]!r}'
            ) from None


def _complete_the_job(directory):
    with socket.socket(socket.AF_UNIX) as monitor:
        monitor.settimeout(60)
        monitor.connect(str(directory / 'monitor.sock'))
        replies = map(json.loads, monitor.makefile())

        def call(command, **arguments):
            request = {'execute': command, 'arguments': arguments}
            monitor.sendall(json.dumps(request).encode())
            return next(r for r in replies if {'return', 'error'} & set(r))[
                'return'
            ]

        call('qmp_capabilities')
        (job,) = call('query-jobs')
        call('job-complete', id=job['id'])
        retry.until(lambda: call('query-jobs')[0]['status'] == 'concluded', 60)


def _conf_value(value):
    return json.dumps(int(value) if isinstance(value, bool) else value)
