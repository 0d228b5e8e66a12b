"""A full kernel in QEMU, for device-mapper, md and udev.

The guest sees the host's files, and so its programs and virtual environment,
through an overlay in memory: it may write anywhere, and only what it writes
to its disks outlives it. It has no network. ::

    disk = kernel.Disk.blank(tmp_path / 'a.img', 64 << 20, serial='a')
    with kernel.Machine([disk]) as machine:
        writer = machine.start(['python', script, '/dev/vda'])
        for line in writer.lines():
            ...
        machine.cut_power()
        machine.boot()
        machine.run('mdadm --assemble --scan')
"""

import contextlib
import dataclasses
import itertools
import json
import os
import pathlib
import queue
import signal
import socket
import subprocess
import tempfile
import threading
import time

from tests.rigs.kernel import kernel_boot
from tests.rigs.kernel import kernel_package

RigError = kernel_package.RigError
WITHOUT_UDEV = kernel_boot.WITHOUT_UDEV
TIMEOUT = 300

_DEVICES = {
    'virtio': {'driver': 'virtio-blk-pci'},
    'scsi': {'driver': 'scsi-hd', 'bus': 'scsi.0'},
    'sata': {'driver': 'ide-hd'},
}
_CONTROLLERS = {'scsi': 'virtio-scsi-pci,id=scsi', 'sata': 'ahci,id=sata'}


def inside():
    """Tell whether this process runs in the rig's guest."""
    words = pathlib.Path('/proc/cmdline').read_text().split()
    return kernel_boot.MARKER in words


@dataclasses.dataclass(frozen=True)
class Disk:
    """A raw image file, on the ``virtio``, ``scsi`` or ``sata`` bus."""

    path: os.PathLike
    bus: str = 'virtio'
    serial: str | None = None

    @classmethod
    def blank(cls, path, size, **options):
        with open(path, 'xb') as image:
            image.truncate(size)
        return cls(path, **options)


class Process:
    """A command that runs in the guest, in a process group of its own."""

    def __init__(self, command, send, echo):
        self.command = command
        self.stdout = self.stderr = ''
        #: None until the command ends, and for good if the guest stops first.
        self.returncode = None
        self._send = send
        self._echo = echo
        self._lines = queue.SimpleQueue()

    def lines(self, timeout=TIMEOUT):
        """Yield standard output as it comes, until the command ends."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            try:
                line = self._lines.get(timeout=1)
            except queue.Empty:
                continue
            if line is None:
                self._lines.put(None)
                return
            self.stdout += line
            yield line.removesuffix('\n')
        raise RigError(f'{self.command} ran over {timeout} s: {self.stderr}')

    def wait(self, timeout=TIMEOUT):
        for _ in self.lines(timeout):
            pass
        return self.returncode

    def write(self, text):
        """Write to standard input; None closes it."""
        self._send('write', text)

    def kill(self, signal_number=signal.SIGKILL):
        self._send('signal', signal_number)

    def receive(self, kind, value):
        if kind == 'stdout':
            self._lines.put(value)
        elif kind == 'stderr':
            self.stderr += value
            if self._echo:
                self._echo.write(value)
        else:
            self.returncode = value
            self._lines.put(None)


class _Agent:
    """The host's end of the connection to ``kernel_agent``."""

    def __init__(self, connection):
        self._connection = connection
        self._numbers = itertools.count()
        self._processes = {}
        self._lock = threading.Lock()
        self._settled = threading.Event()
        self._alive = False
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def wait_until_ready(self):
        return self._settled.wait(TIMEOUT) and self._alive

    def start(self, options, echo):
        number = next(self._numbers)

        def send(action, value):
            line = json.dumps([number, action, value], default=os.fspath)
            # The reader tells each process when the guest is gone.
            with self._lock, contextlib.suppress(OSError):
                self._connection.sendall(line.encode() + b'\n')

        process = Process(options['args'], send, echo)
        self._processes[number] = process
        if not self._alive:
            raise RigError('The guest has stopped.')
        send('start', options)
        return process

    def close(self):
        self._reader.join(TIMEOUT)
        self._connection.close()

    def _read(self):
        # A power cut may reset the connection, or tear the last line.
        with (
            contextlib.suppress(OSError, ValueError),
            self._connection.makefile('rb') as lines,
        ):
            for number, kind, value in map(json.loads, lines):
                if kind == 'ready':
                    self._alive = True
                    self._settled.set()
                else:
                    self._processes[number].receive(kind, value)
        self._alive = False
        self._settled.set()
        for process in list(self._processes.values()):
            process.receive('exit', process.returncode)


class _Monitor:
    """Just enough of QEMU's machine protocol to plug disks."""

    def __init__(self, connection):
        connection.settimeout(TIMEOUT)
        self._connection = connection
        self._stream = connection.makefile('rb')
        self._events = []
        self.call('qmp_capabilities')

    def call(self, command, arguments=None):
        request = {'execute': command, 'arguments': arguments or {}}
        self._connection.sendall(json.dumps(request).encode())
        while 'return' not in (reply := self._read()):
            if 'error' in reply:
                raise RigError(f'{command}: {reply["error"]["desc"]}')

    def wait_until_deleted(self, device):
        while ('DEVICE_DELETED', device) not in self._events:
            self._read()

    def close(self):
        self._stream.close()

    def _read(self):
        try:
            message = json.loads(self._stream.readline())
        except (OSError, ValueError) as error:
            raise RigError(f'QEMU does not answer: {error}') from error
        if 'event' in message:
            device = message.get('data', {}).get('device')
            self._events.append((message['event'], device))
        return message


class Machine:
    """A guest. ``disks`` are attached in order, at each boot."""

    def __init__(self, disks=(), memory_mib=2048, cpus=1, newer=False):
        self.disks = list(disks)
        self._memory_mib = memory_mib
        self._cpus = cpus
        self._newer = newer or bool(os.environ.get('NOVA_SERIALS_NEW_KERNEL'))
        self._running = contextlib.ExitStack()
        self._names = (f'disk{number}' for number in itertools.count())
        self._attached = {}
        self._directory = self._agent = self._monitor = None

    def __enter__(self):
        self.boot()
        return self

    def __exit__(self, *exception):
        self.cut_power()

    def boot(self):
        if self._agent:
            raise RigError('The guest is running: cut its power first.')
        try:
            self._launch()
            if not self._agent.wait_until_ready():
                raise RigError(f'The guest did not boot:\n{self.console()}')
        except BaseException:
            self.cut_power()
            raise

    def cut_power(self):
        """Kill QEMU. What the guest had not sent to its disks is lost."""
        self._running.close()
        self._attached.clear()
        self._agent = self._monitor = None

    def start(self, command, cwd='/', env=None, echo=None):
        """Start a list of arguments, or a shell script, and do not wait.

        :param env: variables to add to the environment.
        :param echo: a stream that gets standard error as it comes.
        """
        if not self._agent:
            raise RigError('The guest is not running: boot it first.')
        if isinstance(command, str):
            command = ['sh', '-ec', command]
        if env:
            command = ['env', *map('='.join, env.items()), *command]
        return self._agent.start({'args': command, 'cwd': cwd}, echo)

    def run(self, command, input='', check=True, timeout=TIMEOUT, **options):
        """Run a command to its end, and return its ``Process``."""
        process = self.start(command, **options)
        process.write(input)
        process.write(None)
        if process.wait(timeout) != 0 and check:
            raise RigError(
                f'{command} ended with {process.returncode}:\n'
                f'{process.stdout}{process.stderr}\n{self.console()}'
            )
        return process

    def start_udev(self):
        self.run(
            '/lib/systemd/systemd-udevd --daemon -N never >/dev/console 2>&1\n'
            'udevadm trigger --settle -c add -s block',
        )

    def start_systemd(self, *units):
        """Make systemd process 1, with udev, and wait for some more units.

        None of the host's enabled services starts, and its fstab is gone.
        """
        self.run(['sh', '-ec', kernel_boot.START_SYSTEMD, 'sh', *units])

    def attach(self, disk):
        """Hot-plug a virtio or SCSI disk; the guest finds it soon after."""
        backend, device = self._describe(disk)
        self._monitor.call('blockdev-add', backend)
        self._monitor.call('device_add', device)
        self.disks.append(disk)

    def detach(self, disk):
        """Pull a virtio or SCSI disk out, whoever is using it."""
        name = self._attached.pop(disk)
        self._monitor.call('device_del', {'id': name})
        self._monitor.wait_until_deleted(name)
        self.disks.remove(disk)

    def throttle(self, disk, rate):
        """Let a virtio disk take so many bytes a second. 0 is no limit."""
        limits = dict.fromkeys(
            ('bps', 'bps_rd', 'iops', 'iops_rd', 'iops_wr'), 0
        )
        device = f'{self._attached[disk]}/virtio-backend'
        self._monitor.call(
            'block_set_io_throttle', {'id': device, 'bps_wr': rate, **limits}
        )

    def console(self, lines=60):
        """Return the last of what the kernel, QEMU and virtiofsd said."""
        if not self._agent:
            return ''
        text = (self._directory / 'log').read_text(errors='replace')
        return '\n'.join(text.splitlines()[-lines:])

    def _describe(self, disk):
        name = self._attached[disk] = next(self._names)
        backend = {
            'driver': 'file',
            'node-name': name,
            'filename': os.path.abspath(disk.path),
            'discard': 'unmap',
            # The host never loses power, and QEMU may let go of a detached
            # image only after the same file has been attached again.
            'cache': {'no-flush': True},
            'locking': 'off',
        }
        device = {'id': name, 'drive': name, **_DEVICES[disk.bus]}
        if disk.bus == 'sata':
            port = [d for d in self.disks if d.bus == 'sata'].index(disk)
            device['bus'] = f'sata.{port}'
        if disk.serial is not None:
            device['serial'] = disk.serial
        return backend, device

    def _launch(self):
        own = self._running.enter_context
        kernel = kernel_package.fetch(self._newer)
        directory = own(tempfile.TemporaryDirectory(prefix='kernel-rig-'))
        self._directory = directory = pathlib.Path(directory)
        kernel_boot.write_initramfs(kernel, directory / 'initramfs')
        (directory / 'view').mkdir()
        log = own((directory / 'log').open('ab'))
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(directory / 'fs'))
            listener.listen()
            # Under eventlet no socket blocks, and virtiofsd needs it to.
            os.set_blocking(listener.fileno(), True)
            server = kernel_boot.share_host(
                kernel, listener, directory / 'view', log
            )
            self._running.callback(_kill, server)
        agent, agent_peer = socket.socketpair()
        monitor, monitor_peer = map(own, socket.socketpair())
        with agent_peer, monitor_peer:
            self._agent = _Agent(agent)
            self._running.callback(self._agent.close)
            descriptors = agent_peer.fileno(), monitor_peer.fileno()
            qemu = subprocess.Popen(
                self._qemu_command(kernel, *descriptors),
                cwd=directory,
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            self._running.callback(_kill, qemu)
        try:
            self._monitor = own(contextlib.closing(_Monitor(monitor)))
        except (OSError, RigError) as error:
            raise RigError(f'QEMU did not start:\n{self.console()}') from error

    def _qemu_command(self, kernel, agent, monitor):
        memory = f'{self._memory_mib}M'
        command = [
            kernel_package.which('qemu-system-x86_64'),
            *('-nodefaults', '-no-user-config', '-no-reboot', '-nic', 'none'),
            *('-display', 'none', '-serial', 'stdio', '-accel', 'tcg'),
            *('-cpu', 'Nehalem,+rdrand', '-smp', str(self._cpus)),
            *('-machine', 'pc,memory-backend=ram', '-m', memory),
            *('-object', f'memory-backend-memfd,id=ram,size={memory}'),
            *('-kernel', kernel.image, '-initrd', 'initramfs'),
            *('-append', kernel_boot.COMMAND_LINE),
            *('-chardev', 'socket,id=fs,path=fs'),
            *('-device', 'vhost-user-fs-pci,chardev=fs,tag=host'),
            *('-chardev', f'socket,id=agent,fd={agent}'),
            *('-device', 'virtio-serial-pci,max_ports=2'),
            *('-device', 'virtserialport,chardev=agent,name=agent'),
            *('-chardev', f'socket,id=monitor,fd={monitor}'),
            *('-mon', 'chardev=monitor,mode=control'),
        ]
        # Probing an idle SATA controller takes time.
        for bus in sorted({'scsi'} | {disk.bus for disk in self.disks}):
            if bus in _CONTROLLERS:
                command += ['-device', _CONTROLLERS[bus]]
        for backend, device in map(self._describe, self.disks):
            command += ['-blockdev', json.dumps(backend)]
            command += ['-device', json.dumps(device)]
        return command


def _kill(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
