"""Making sure that an encrypted disk fits its volume, however full it gets.

A crash leaks clusters of the image, and a guest on an older QEMU may have
freed some. QEMU passes over a gap that is smaller than the write, and never
comes back. But writes of single clusters fill the gaps in turn.
"""

import itertools
import logging
import os

from nova_serials.flavors import encryption
from nova_serials.groups import errors
from nova_serials.host.qemu import qemu_images
from nova_serials.host.qemu.qemu_images import CLUSTER
from nova_serials.servers.access import contents
from nova_serials.volumes import api
from nova_serials.volumes import shared

LOG = logging.getLogger(__name__)


def close(volumes: api.Volumes, name: str) -> None:
    """No guest may have the disk open. What it holds stays the same.

    If the volume has grown, the image grows to fill it.
    """
    (access,) = volumes.activate([name])
    if access.shared:
        # After a crash, a repair would have to wait for the dead QEMU's watch.
        usage = contents.with_qemu(volumes, name, qemu_images.usage)
        if usage.size >= access.size and not _too_many(usage):
            return
        _wait_until_closed(volumes, name)

    def fit(image: qemu_images.Image) -> qemu_images.Usage:
        usage = qemu_images.free_leaks(image)
        if usage.size >= access.size:
            return usage
        qemu_images.grow(image, access.size)
        return qemu_images.free_leaks(image)

    usage = contents.change(volumes, name, fit)
    if not _too_many(usage):
        return
    LOG.warning('Filling %d gaps in volume %s', _too_many(usage), name)
    zeros = contents.with_qemu(volumes, name, qemu_images.zero_clusters)
    # Some of these have a place already, so they fill no gap.
    for doubling in itertools.count():
        batch = list(itertools.islice(zeros, _too_many(usage) << doubling))
        if not batch:
            return
        with contents.opened(volumes, name, usage.size, os.O_RDWR) as disk:
            for offset in batch:
                disk.write(memoryview(bytes(CLUSTER)), offset)
        usage = contents.change(volumes, name, qemu_images.free_leaks)


def _wait_until_closed(volumes: api.Volumes, name: str) -> None:
    """On Ceph, no lock of QEMU's keeps a tool from a guest's disk."""
    if not shared.until_closed(lambda: not volumes.in_use(name)):
        raise errors.Busy(f'Volume {name} is open in another program')


def _too_many(usage: qemu_images.Usage) -> int:
    """Count the clusters that would not fit behind the image's end."""
    # The tables take one byte in 6,553.
    tables = usage.size // 6000 + 16 * CLUSTER
    room = encryption.stored_size(usage.size) - usage.end - tables
    return max(usage.unplaced - max(room // CLUSTER, 0), 0)
