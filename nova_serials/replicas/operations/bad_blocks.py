"""Sectors that no replica can read.

md copies such a sector's place on the bad-block list to each new replica, so
no replica is healthy again until the sector is written.
"""

from collections.abc import Iterable
import itertools
import os

from nova_serials.groups import errors as groups_errors
from nova_serials.host import sysfs
from nova_serials.host.devices import blockio
from nova_serials.host.devices import mdadm
from nova_serials.replicas.operations import reconciler
from nova_serials.replicas.rules import model


def listed(array: mdadm.Array, member: str) -> list[range]:
    """Return the bytes of the volume that md does not read from a member."""
    return [
        range(start - model.HEADER_SIZE, start - model.HEADER_SIZE + size)
        for start, size in mdadm.bad_ranges(array.name, member)
    ]


def lost(array: mdadm.Array) -> list[range]:
    """Return the bytes that every replica lists as bad."""
    lists = [listed(array, m.name) for m in array.members if m.in_sync]
    common = [range(array.size)] if lists else []
    for each in lists:
        common = _joined(
            range(max(a.start, b.start), min(a.stop, b.stop))
            for a, b in itertools.product(common, each)
        )
    return common


def _joined(ranges: Iterable[range]) -> list[range]:
    joined: list[range] = []
    for each in sorted(filter(None, ranges), key=lambda each: each.start):
        if joined and each.start <= joined[-1].stop:
            last = joined.pop()
            each = range(last.start, max(last.stop, each.stop))
        joined.append(each)
    return joined


def zero(work: reconciler.Reconciler) -> list[range]:
    """Write zeros over the lost bytes, and return where they are."""
    record, array = work.record, work.stored.array
    assert array
    if not lost(array):
        return []
    # A guest could write such a sector just before we do.
    if user := reconciler.user_of(record):
        raise groups_errors.in_use(record.name, user)
    flags = os.O_RDWR | os.O_EXCL
    with blockio.opened(sysfs.node(array.name), flags) as descriptor:
        parts = lost(array)
        for part in parts:
            blockio.write_zeros(descriptor, part.start, len(part))
    return parts
