"""One machine of the cloud: a set of namespaces, and the processes in it.

The namespaces have no names and the mounts are private. So two clouds cannot
clash, and when a node's first process ends the kernel removes all the rest.
A node's state is in its directory, and any process can take it over.
"""

import contextlib
import json
import os
import pathlib
import subprocess
import sysconfig
import time

import psutil

from tests.rigs.kernel import kernel_package

BIN = pathlib.Path(sysconfig.get_path('scripts'))
PATH = f'{BIN}:/usr/sbin:/usr/bin:/sbin:/bin'
ADDRESSES = {
    'control': '192.0.2.10',
    'host1': '192.0.2.11',
    'host2': '192.0.2.12',
}
TIMEOUT = 600

_NAMESPACES = ('--ipc', '--mount', '--net', '--pid', '--uts')
_ENVIRONMENT = {'PATH': PATH, 'HOME': '/var/lib/nova', 'LANG': 'C.UTF-8'}

# Overlays let a node have its own /etc/hosts, /etc/nova and /var/lib/nova,
# and leave no trace on the machine. Without the cgroup mounts under /sys,
# libvirt makes no cgroups, which would outlive the node.
_BOOT = """
set -e
umount --lazy /sys
mount -t sysfs sysfs /sys
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs tmpfs /dev/shm
mkdir -m 1777 /run/lock
for lower in /etc /var/lib /var/log /var/cache; do
    layer=/run/overlay$lower
    mkdir -p $layer/upper $layer/work
    mount -t overlay overlay $lower \
        -o lowerdir=$lower,upperdir=$layer/upper,workdir=$layer/work
done
for kept in $KEPT; do
    mkdir -p .$kept $kept
    mount --bind .$kept $kept
done
hostname $NAME
ip link set lo up
echo ready
# The shell reaps orphans while it waits for its owner to close the pipe.
read -r _ || true
[ -z "$DETACHED" ] || while :; do sleep 1d; done
"""


class CloudError(kernel_package.RigError):
    """The cloud cannot do what was asked."""


def wait_until(condition, what, timeout=TIMEOUT, interval=0.5):
    """Return the first true value of ``condition()``."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise CloudError(f'waited {timeout} s for {what}')
        time.sleep(interval)
    return result


class Node:
    #: Directories that are in the node's own directory, under the same path.
    #: They start empty, and survive a power cut.
    kept = (
        *('/etc/ceph', '/etc/nova'),
        *('/var/lib/files', '/var/lib/libvirt', '/var/lib/nova'),
    )

    def __init__(self, cloud_directory, name):
        self.name = name
        self.address = ADDRESSES[name]
        self.directory = cloud_directory / name
        self._children = []

    def boot(self, detached):
        """Make the namespaces. Unless detached, they end with this process."""
        (self.directory / 'log').mkdir(parents=True, exist_ok=True)
        if detached:
            (self.directory / 'detached').touch()
        options = [*_NAMESPACES, '--kill-child', '--mount-proc']
        with self.log('boot').open('a') as log:
            unshare = subprocess.Popen(
                ['unshare', *options, 'bash', '-c', _BOOT],
                cwd=self.directory,
                env={
                    **_ENVIRONMENT,
                    'DETACHED': 'yes' if detached else '',
                    'KEPT': ' '.join(self.kept),
                    'NAME': self.name,
                },
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )
        self._children.append(unshare)
        with unshare.stdout:
            if not unshare.stdout.readline():
                raise self._died('boot')
        [init] = psutil.Process(unshare.pid).children()
        (self.directory / 'init').write_text(_identify(init.pid))
        lines = [f'{ip} {name}\n' for name, ip in ADDRESSES.items()]
        self.write('/etc/hosts', ''.join(['127.0.0.1 localhost\n', *lines]))
        self.write('/etc/nsswitch.conf', 'hosts: files\n')

    def power_off(self):
        """End every process at once, guests included, as a power cut does."""
        if pid := self._init_pid():
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(pid).kill()
            wait_until(
                lambda: not self.is_up, f'{self.name} to end', interval=0.1
            )
        while self._children:
            self._children.pop().communicate()
        for stale in self.directory.glob('*.pid'):
            stale.unlink()

    @contextlib.contextmanager
    def frozen(self):
        """Stop every process, guests included, and let all continue after."""
        network, stopped = network_of(self.pid), {}
        assert network and network != network_of('self')
        try:
            # A process may have made another before it stopped.
            while new := set(processes_in(network)) - stopped.keys():
                for pid in new:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        stopped[pid] = psutil.Process(pid)
                        stopped[pid].suspend()
            yield
        finally:
            # Children first: nsenter and sudo stop again for a stopped child.
            for pid in sorted(stopped, reverse=True) * 2:
                with contextlib.suppress(psutil.NoSuchProcess):
                    stopped[pid].resume()

    @property
    def is_up(self):
        return self._init_pid() is not None

    @property
    def is_detached(self):
        return (self.directory / 'detached').exists()

    @property
    def pid(self):
        """The machine's id of the node's first process."""
        pid = self._init_pid()
        if pid is None:
            raise CloudError(f'{self.name} is off; run "tools/cloud up"')
        return pid

    def _init_pid(self):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            identity = (self.directory / 'init').read_text()
            pid = int(identity.split()[0])
            # A dead node's process id may have gone to another.
            if _identify(pid) == identity:
                return pid
        return None

    def path(self, path):
        """Return the name by which the caller reaches a file of the node."""
        return pathlib.Path(f'/proc/{self.pid}/root{path}')

    def write(self, path, text, mode=0o644):
        target = self.path(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        # A link would be followed from the machine's root, not the node's.
        target.unlink(missing_ok=True)
        target.write_text(text)
        target.chmod(mode)

    @property
    def variables(self):
        """More environment variables, for the processes that start later."""
        file = self.directory / 'variables'
        return json.loads(file.read_text()) if file.exists() else {}

    @variables.setter
    def variables(self, values):
        (self.directory / 'variables').write_text(json.dumps(values))

    def command(self, *argv):
        """Return a command line that runs ``argv`` in the node."""
        environment = _ENVIRONMENT | self.variables
        variables = [f'{key}={value}' for key, value in environment.items()]
        enter = ['nsenter', f'--target={self.pid}', *_NAMESPACES]
        return [*enter, 'env', '-i', *variables, *map(str, argv)]

    def run(self, *argv, check=True, **options):
        """Run a command in the node, and return its CompletedProcess."""
        if 'input' not in options:
            options['stdin'] = subprocess.DEVNULL
        result = subprocess.run(
            self.command(*argv),
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
            **options,
        )
        if check and result.returncode:
            raise CloudError(
                f'{argv[0]} failed on {self.name}: '
                f'{(result.stdout + result.stderr)[-3000:].strip()}'
            )
        return result

    def log(self, service):
        return self.directory / 'log' / f'{service}.log'

    def start(self, service, *argv, pass_fds=()):
        """Run a command in the background, under a service's name."""
        pid_file = self.directory / f'{service}.pid'
        launch = ['sh', '-c', 'echo $$ >"$0"; exec "$@"', pid_file]
        pid_file.write_text('')
        with self.log(service).open('a') as log:
            # A service leads a process group, so that its workers end with it.
            child = subprocess.Popen(
                self.command('setsid', *launch, *argv),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=pass_fds,
                start_new_session=True,
            )
        self._children.append(child)
        wait_until(pid_file.read_text, f'{service} to start', interval=0.05)

    def stop(self, service):
        """End a service abruptly. Guests are not libvirtd's: they run on."""
        if self.is_running(service):
            self.run('kill', '-KILL', '--', f'-{self._service_pid(service)}')
            wait_until(lambda: not self.is_running(service), f'{service}: end')
        (self.directory / f'{service}.pid').unlink(missing_ok=True)

    def is_running(self, service):
        pid = self._service_pid(service)
        return bool(pid) and self.path(f'/proc/{pid}').exists()

    def _service_pid(self, service):
        pid_file = self.directory / f'{service}.pid'
        return pid_file.read_text().strip() if pid_file.exists() else None

    def wait_for(self, service, condition):
        """Wait for a condition, but not on a service that has died."""

        def met():
            if not self.is_running(service):
                raise self._died(service)
            return condition()

        return wait_until(met, f'{service}; see {self.log(service)}')

    def wait_for_port(self, service, port):
        self.wait_for(service, lambda: self._listens_on(port))

    def _listens_on(self, port):
        table = pathlib.Path(f'/proc/{self.pid}/net/tcp').read_text()
        return f':{port:04X} 00000000:0000 0A' in table

    def _died(self, service):
        tail = self.log(service).read_text(errors='replace')[-3000:]
        return CloudError(f'{service} failed on {self.name}: {tail.strip()}')


def network_of(pid):
    try:
        return os.readlink(f'/proc/{pid}/ns/net')
    except OSError:
        return None


def processes_in(network):
    return [pid for pid in psutil.pids() if network_of(pid) == network]


def _identify(pid):
    """Return what tells a live process from any other with its id."""
    proc = pathlib.Path('/proc')
    stat = (proc / f'{pid}/stat').read_text()
    state, *fields = stat.rpartition(')')[2].split()
    if state == 'Z':
        return None
    boot = (proc / 'sys/kernel/random/boot_id').read_text()
    return f'{pid} {fields[18]} {boot}'
