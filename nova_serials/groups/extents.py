"""Arithmetic on ranges of drives."""

from collections.abc import Iterable
from collections.abc import Sequence
import dataclasses


@dataclasses.dataclass(frozen=True, order=True)
class Extent:
    """A range of bytes on the drive with this id."""

    drive: str
    start: int
    size: int

    @property
    def end(self) -> int:
        return self.start + self.size


def merge(extents: Iterable[Extent]) -> tuple[Extent, ...]:
    """Sort extents, and join those that touch."""
    merged: list[Extent] = []
    for extent in sorted(extents):
        last = merged[-1] if merged else None
        if last and last.drive == extent.drive and extent.start <= last.end:
            size = max(last.end, extent.end) - last.start
            merged[-1] = Extent(last.drive, last.start, size)
        else:
            merged.append(extent)
    return tuple(merged)


def subtract(
    extents: Iterable[Extent], holes: Iterable[Extent]
) -> tuple[Extent, ...]:
    """Return what the holes leave of the extents."""
    ordered = sorted(holes)
    left = []
    for extent in extents:
        drive, at = extent.drive, extent.start
        for hole in ordered:
            if hole.drive == drive and hole.start < extent.end:
                if hole.start > at:
                    left.append(Extent(drive, at, hole.start - at))
                at = max(at, hole.end)
        if at < extent.end:
            left.append(Extent(drive, at, extent.end - at))
    return tuple(left)


def largest(extents: Iterable[Extent], count: int) -> list[Extent]:
    return sorted(merge(extents), key=lambda extent: -extent.size)[:count]


def within(
    extents: Iterable[Extent], bounds: Iterable[Extent]
) -> tuple[Extent, ...]:
    """Return what the extents have in common with the bounds."""
    extents = tuple(extents)
    return subtract(extents, subtract(extents, bounds))


def total(extents: Iterable[Extent]) -> int:
    return sum(extent.size for extent in extents)


def offsets_outside(
    volume: Sequence[Extent], holes: Sequence[Extent]
) -> list[tuple[int, Extent]]:
    """Return each part that is in no hole, after its offset in the volume."""
    found = []
    offset = 0
    for extent in volume:
        for part in subtract([extent], holes):
            found.append((offset + part.start - extent.start, part))
        offset += extent.size
    return found
