"""Copying between two open images, when no guest does it."""

from typing import Any

from nova_serials.groups import errors
from nova_serials.groups import model

STEP = 64 * model.MIB
# A run of zeros that is this long takes no room in the target.
_GRAIN = 64 << 10
_ZEROS = bytes(_GRAIN)


def copy(source: Any, target: Any, start: int, end: int) -> None:
    """Copy a range to a target that is blank there, and read it back."""
    extents: list[tuple[int, int]] = []

    def found(offset: int, length: int, exists: bool) -> None:
        if exists:
            extents.append((offset, length))

    source.diff_iterate(start, end - start, None, found, whole_object=True)
    for offset, length in extents:
        data = source.read(offset, length)
        for begin, stop in _runs(data):
            target.write(data[begin:stop], offset + begin)
        target.flush()
        if target.read(offset, length) != data:
            raise errors.Unavailable(
                f'The copy differs from its source near byte {offset}; see '
                '"ceph health detail"'
            )


def _runs(data: bytes) -> list[tuple[int, int]]:
    """Return where each stretch that is not zeros begins and ends."""
    runs: list[tuple[int, int]] = []
    for at in range(0, len(data), _GRAIN):
        if not _ZEROS.startswith(data[at : at + _GRAIN]):
            begin = runs.pop()[0] if runs and runs[-1][1] == at else at
            runs.append((begin, at + _GRAIN))
    return runs
