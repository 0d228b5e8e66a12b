"""What the kernel rig's guest boots: an initramfs and the host's files."""

import os
import pathlib
import shlex
import subprocess
import sys

from tests.rigs.kernel import kernel_package

MARKER = 'nova_serials.rig'
#: Without these, LVM and mdadm wait for a udev that is not running.
WITHOUT_UDEV = {'DM_DISABLE_UDEV': '1', 'MDADM_NO_UDEV': '1'}
COMMAND_LINE = (
    f'console=ttyS0 loglevel=5 panic=-1 {MARKER} '
    # Emulation is several times faster without page-table isolation, and
    # when a program's translated code stays valid from one run to the next.
    'mitigations=off norandmaps '
    # QEMU does not see virtiofsd fill a page, and would keep running the code
    # that it had translated from there. Zeroing the page first discards that.
    'init_on_alloc=1 '
    # A busy host makes the emulated timers look broken.
    'no_timer_check tsc=reliable nowatchdog rcupdate.rcu_cpu_stall_suppress=1 '
    'cryptomgr.notests audit=0 apparmor=0'
)

_AGENT = pathlib.Path(__file__).resolve().with_name('kernel_agent.py')
_MODULES = (
    *('virtio_pci', 'virtio_console', 'virtiofs', 'overlay', 'virtio_blk'),
    *('virtio_scsi', 'ahci', 'sd_mod', 'loop', 'dm_mod', 'raid1'),
)
# The shell stays as process 1 to reap orphans, until it is asked to give
# its place to systemd.
_INIT = """#!/bin/sh
set -e
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
modprobe -a $(cat /etc/modules)
mkdir /host /changes
mount -t virtiofs -o ro host /host
mount -t tmpfs changes /changes
mkdir /changes/files /changes/work
mount -t overlay root /mnt \\
    -o lowerdir=/host,upperdir=/changes/files,workdir=/changes/work
for path in run var/tmp etc/lvm etc/mdadm etc/systemd/system; do
    mkdir -p /mnt/$path
    mount -t tmpfs -o mode=755 tmpfs /mnt/$path
done
chmod 1777 /mnt/var/tmp
mkdir -p /mnt/run/lock /dev/pts /dev/shm
rm -f /mnt/etc/fstab /mnt/etc/crypttab /mnt/.dockerenv
mount -t devpts devpts /dev/pts
mount -t tmpfs shm /dev/shm
ln -s /proc/self/fd /dev/fd
mkdir -p /mnt/lib/modules/{version}
mount --bind /mnt/{modules} /mnt/lib/modules/{version}
hostname kernel-rig
ip link set lo up
until port=$(grep -l agent /sys/class/virtio-ports/*/name); do sleep 0.1; done
port=/dev/$(basename $(dirname $port))
for path in dev proc sys; do mount --move /$path /mnt/$path; done
exec switch_root /mnt /bin/sh -c '
    trap "exec /lib/systemd/systemd --unit=rig.target" USR1
    (env "$@"; echo b > /proc/sysrq-trigger) &
    while :; do wait; done' init {agent} $port
"""
# Starts the units that it is given, and little that has no bearing on disks.
START_SYSTEMD = """
cd /etc/systemd/system
cat > rig-coldplug.service <<END
[Unit]
DefaultDependencies=no
Wants=systemd-journald.service systemd-udevd.service
After=systemd-udevd.service
[Service]
Type=oneshot
ExecStart=udevadm trigger -c add -s block
END
cat > rig.target <<END
[Unit]
Wants=rig-coldplug.service $*
After=rig-coldplug.service $*
END
find /lib/systemd/system-generators/ -type f ! -name '*fstab*' -delete
kill -USR1 1
until test -e /run/systemd/private; do sleep 1; done
systemctl start rig.target
"""


def write_initramfs(kernel, output):
    python = pathlib.Path(sys.executable)
    environment = {
        'PATH': f'{python.parent}:/usr/sbin:/usr/bin:/sbin:/bin',
        'HOME': '/root',
        'LANG': 'C.UTF-8',
        'TMPDIR': '/var/tmp',
        **WITHOUT_UDEV,
        **{
            name: value
            for name, value in os.environ.items()
            if name.startswith('NOVA_SERIALS_')
        },
    }
    agent = [f'{name}={value}' for name, value in environment.items()]
    agent += [str(python), '-I', '-S', str(_AGENT)]
    init = _INIT.format(
        version=kernel.version,
        modules=shlex.quote(str(kernel.modules.resolve())),
        agent=shlex.join(agent),
    )
    kernel_package.build_initramfs(kernel, output, init, _MODULES)


def _virtiofsd():
    for path in ('/usr/lib/qemu/virtiofsd', '/usr/libexec/virtiofsd'):
        if os.access(path, os.X_OK):
            return path
    return kernel_package.which('virtiofsd')


def _mount_points(paths):
    """List the file systems that hold some paths, parents first."""
    resolved = [pathlib.Path(path).resolve() for path in paths]
    return sorted(
        {
            str(directory)
            for path in resolved
            for directory in (path, *path.parents)
            if directory.is_mount()
        }
    )


def share_host(kernel, listener, view, log):
    """Start virtiofsd on a listening socket.

    It serves read-only bind mounts, made under the empty directory ``view``
    in a mount namespace of its own, so no guest can change the host.
    """
    if os.geteuid():
        raise kernel_package.RigError('The kernel rig must run as root.')
    needed = [sys.prefix, sys.base_prefix, _AGENT, kernel.root, '/usr', view]
    steps = [
        ['mount', '--bind', '-o', 'ro', source, f'{view}{source}']
        for source in _mount_points(needed)
    ]
    server = ['exec', _virtiofsd(), f'--fd={listener.fileno()}']
    server += ['-o', f'source={view}', '-o', 'cache=always']
    return subprocess.Popen(
        [
            *(kernel_package.which('unshare'), '--mount', 'sh', '-ec'),
            '\n'.join(map(shlex.join, [*steps, server])),
        ],
        pass_fds=[listener.fileno()],
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )
