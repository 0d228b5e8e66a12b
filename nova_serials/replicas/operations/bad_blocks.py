"""Sectors that no replica can read.

md copies such a sector's place on the bad-block list to each new replica, so
no replica is healthy again until the sector is written.
"""

import functools
import os

from nova_serials.groups import errors as groups_errors
from nova_serials.groups import extents
from nova_serials.host import sysfs
from nova_serials.host.devices import blockio
from nova_serials.host.devices import mdadm
from nova_serials.replicas.operations import reconciler
from nova_serials.replicas.rules import model


def listed(array: mdadm.Array, member: str) -> tuple[extents.Extent, ...]:
    """Return the bytes of the volume that md does not read from a member."""
    return extents.merge(
        extents.Extent('', start - model.HEADER_SIZE, size)
        for start, size in mdadm.bad_ranges(array.name, member)
    )


def lost(array: mdadm.Array) -> tuple[extents.Extent, ...]:
    """Return the bytes that every replica lists as bad."""
    lists = [listed(array, m.name) for m in array.members if m.in_sync]
    whole = (extents.Extent('', 0, array.size),)
    return functools.reduce(extents.within, lists, whole) if lists else ()


def zero(work: reconciler.Reconciler) -> tuple[extents.Extent, ...]:
    """Write zeros over the lost bytes, and return where they are."""
    record, array = work.record, work.stored.array
    assert array
    if not lost(array):
        return ()
    # A guest could write such a sector just before we do.
    if user := reconciler.user_of(record):
        raise groups_errors.Busy(
            f'Volume {record.name} is {user}; stop using it first'
        )
    flags = os.O_RDWR | os.O_EXCL
    with blockio.opened(sysfs.node(array.name), flags) as descriptor:
        parts = lost(array)
        for part in parts:
            blockio.write_zeros(descriptor, part.start, part.size)
    return parts
