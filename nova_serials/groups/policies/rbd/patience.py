"""Whether QEMU would wait for a sick cluster, or give its guest I/O errors."""

import contextlib

from nova_serials.groups.policies.rbd import client as clients
from nova_serials.host.qemu.access import Cluster

OPTION = 'rados_osd_op_timeout'
# The domain names no file, so QEMU reads this one.
_QEMUS_FILE = '/etc/ceph/ceph.conf'


def limited_by(cluster: Cluster) -> str | None:
    """Say where Nova's user gets a time limit for its writes, if it does."""
    rados = clients.module('rados')
    seconds = str(clients.HURRIED_SECONDS)
    own = {'client_mount_timeout': seconds, 'admin_socket': '', 'log_file': ''}
    for path in dict.fromkeys((_QEMUS_FILE, cluster.conf or _QEMUS_FILE)):
        # The group's own check names a file or a login that fails.
        with contextlib.suppress(rados.Error), contextlib.ExitStack() as stack:
            client = rados.Rados(cluster.user or None, conffile=path, conf=own)
            stack.callback(client.shutdown)
            if float(client.conf_get(OPTION)):
                return path
            if path == (cluster.conf or _QEMUS_FILE):
                client.connect()
                if float(client.conf_get(OPTION)):
                    return 'the settings of "ceph config"'
    return None
