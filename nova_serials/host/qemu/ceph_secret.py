"""libvirt's secret with the key of Nova's Ceph user, which QEMU needs."""

from typing import Any

from nova_serials.host.qemu.access import Cluster


def obstacle(libvirt: Any, connection: Any, cluster: Cluster) -> str | None:
    """Say why no guest could log in to the cluster, and what to do."""
    if not cluster.secret_uuid:
        # Nova takes a cluster with no user for one without cephx, too.
        return (
            f'QEMU has no key for the user {cluster.user}; set [libvirt] '
            'rbd_secret_uuid'
            if cluster.user
            else None
        )
    try:
        connection.secretLookupByUUIDString(cluster.secret_uuid).value(0)
    except libvirt.libvirtError as error:
        # This is the answer for a private one, which may well have a key.
        if error.get_error_code() != libvirt.VIR_ERR_INVALID_SECRET:
            return (
                f'libvirt has no key in the secret {cluster.secret_uuid} '
                f'({error}); run "virsh secret-define" and "virsh '
                'secret-set-value"'
            )
    return None
