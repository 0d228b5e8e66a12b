"""Telling a blank disk from one that holds data with no signature."""

from collections.abc import Sequence
from concurrent import futures

from nova_serials.host import sysfs
from nova_serials.host import threads
from nova_serials.host.devices import blockio

_SIZE = 64 << 10
# Each end of a disk is read whole, up to this size.
_END = 4 << 20
# Where data was last found on each disk. Reading that sample first makes a
# disk that waits for its operator cost each rescan one seek.
_found: dict[str, int] = {}


def not_blank(disks: Sequence[sysfs.Disk], spread: int = 1024) -> set[str]:
    """Return the paths of the disks on which a sample is not zeros.

    The places never change, or a later rescan could miss what this one found.
    A hard disk needs seconds for them, so all disks are read side by side.
    """
    with futures.ThreadPoolExecutor(len(disks) or 1) as pool:
        blank = pool.map(
            lambda disk: threads.offload(_is_blank, disk, spread), disks
        )
        return {d.path for d, ok in zip(disks, blank, strict=True) if not ok}


def _offsets(size: int, spread: int) -> list[int]:
    places = {
        *range(0, _END, _SIZE),
        *range(size - _END, size, _SIZE),
        size - 1,
        # Data tends to begin at a round number, and to lie near the start.
        *(1 << shift for shift in range(size.bit_length())),
        *(size * number // spread for number in range(spread)),
    }
    return sorted({at - at % _SIZE for at in places if 0 <= at < size})


def _is_blank(disk: sysfs.Disk, spread: int) -> bool:
    offsets = (_found.pop(disk.path, 0), *_offsets(disk.size, spread))
    offset = 0
    try:
        with blockio.opened(disk.path) as descriptor:
            for offset in offsets:
                sample = blockio.read(descriptor, offset, _SIZE)
                if sample != bytes(len(sample)):
                    break
            else:
                return True
    except OSError:
        # What cannot be read may be data.
        pass
    _found[disk.path] = offset
    return False
