"""The users, rights and mounts that Kolla-Ansible gives a compute host.

A node stands for the container nova_compute: it has the machine's /dev, and a
root that is an overlay. nova-compute and QEMU run as "nova", and reach root
only through sudo, rootwrap and privsep. sshd is confined as nova_ssh is.
"""

import os
import pathlib
import sys

from tests.rigs.cloud import node

UID = 42436
AS_NOVA = ('setpriv', '--reuid=nova', '--regid=nova', '--init-groups')
QEMU_CONF = {
    'user': 'nova',
    'group': 'nova',
    'dynamic_ownership': 1,
    'namespaces': ['mount'],
}
LIBVIRTD_CONF = {'unix_sock_rw_perms': '0777'}
#: It has no drives, no /run of the host's, no nova.conf, and no way to root.
AS_NOVA_SSH = (
    *('unshare', '--mount', 'sh', '-ec'),
    """
    for path in /dev /run /etc/nova; do
        mount -t tmpfs -o mode=755 tmpfs $path
    done
    mknod -m 666 /dev/null c 1 3
    mknod -m 666 /dev/urandom c 1 9
    mkdir /run/sshd
    exec setpriv --no-new-privs --bounding-set=-sys_admin,-mknod "$@"
    """,
    'sh',
)
_KVM = pathlib.Path('/dev/kvm')
_ROOTWRAP = '/etc/nova/rootwrap.conf'
_SUDOERS = f"""\
Defaults secure_path="{node.PATH}"
nova ALL = (root) NOPASSWD: {node.BIN}/nova-rootwrap {_ROOTWRAP} *
"""


def prepare(host):
    """Run this after each boot of the node."""
    with host.path('/etc/group').open('a') as file:
        file.write(f'nova:x:{UID}:\n')
        # libvirtd probes QEMU again for every call, if it has found a KVM that
        # QEMU's user may not open. The guests are emulated all the same.
        if _KVM.exists() and (group := _KVM.stat().st_gid):
            file.write(f'nova-kvm:x:{group}:nova\n')
    host.write('/etc/sudoers', _SUDOERS, 0o440)
    host.write(
        _ROOTWRAP,
        f'[DEFAULT]\nfilters_path = {sys.prefix}/etc/nova/rootwrap.d\n'
        f'exec_dirs = {node.PATH.replace(":", ",")}\n',
    )
    for path in (host.directory.parent, host.path('/var/lib/nova')):
        os.chown(path, UID, UID)
    _open_the_way(host, pathlib.Path(sys.prefix))


def _open_the_way(host, path):
    """Let "nova" reach a checkout in a private home, inside the node only."""
    closed = [d for d in reversed(path.parents) if not d.stat().st_mode & 1]
    if closed:
        layers = 'upperdir=/run/way/upper,workdir=/run/way/work'
        host.run('mkdir', '-p', '/run/way/upper', '/run/way/work')
        host.run(
            *('mount', '-t', 'overlay', 'overlay', closed[0]),
            f'-olowerdir={closed[0]},{layers}',
        )
        host.run('chmod', 'o+x', *closed)
