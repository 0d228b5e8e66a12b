"""How a disk is attached, and whether that makes it the host's own."""

from collections.abc import Collection
import re

#: Only such drives are claimed, unless the operator names more.
LOCAL = frozenset(
    (
        *('sata', 'sas', 'nvme', 'usb', 'mmc', 'pmem', 'loop'),
        *('virtio', 'xen', 'storvsc_host', 'vmw_pvscsi'),
        # RAID controllers, by the name of their driver.
        *('3w-9xxx', '3w-sas', 'aacraid', 'arcmsr', 'hpsa', 'megaraid_sas'),
        *('mpi3mr', 'mpt2sas', 'mpt3sas', 'mptsas', 'mptspi', 'smartpqi'),
    )
)
#: A compute host's Cinder volumes come this way, so these are never read.
NETWORK = 'network'

# By the device's place in sysfs. The first that matches counts.
_BY_PATH = {
    NETWORK: r'/(session\d+|rport-[^/]+|nvme-fabrics)/'
    r'|/(nbd|rbd|drbd|scini)[^/]*$',
    'usb': r'/usb\d+/',
    'sata': r'/ata\d+/',
    'sas': r'/end_device-[^/]+/',
    'nvme': r'/nvme(-subsystem)?/',
    'virtio': r'/virtio\d+/',
    'mmc': r'/mmc_host/',
    'pmem': r'/ndbus\d+/',
    'xen': r'/vbd-\d+/',
    'loop': r'/loop\d+$',
}


def of(path: str, scsi_driver: str, nvme_transports: Collection[str]) -> str:
    """Name a disk's transport, from its real path in sysfs."""
    # With native multipath, an NVMe namespace hangs off its subsystem.
    if set(nvme_transports) - {'', 'pcie'}:
        return NETWORK
    for transport, pattern in _BY_PATH.items():
        if re.search(pattern, path):
            return transport
    name = path.rpartition('/')[2]
    # PowerPath counts its devices with letters, and StorPool with digits.
    return scsi_driver or re.sub(r'(?<=^emcpower).*|[-_!]?\d.*', '', name)
