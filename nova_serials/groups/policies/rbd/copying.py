"""Copying between two open images, and freeing the zeros of a copy."""

from collections.abc import Mapping
import concurrent.futures
import contextlib
import struct
from typing import Any

from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups.policies.rbd import client as clients

STEP = 64 * model.MIB
# A run of zeros that is this long takes no room in the target.
_GRAIN = 64 << 10
_ZEROS = bytes(_GRAIN)
# The smallest hole, and that an empty object stays: the object map lists it.
_SPARSIFY = struct.pack('<Q?', 4096, False)
_AT_ONCE = 4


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


def sparsify(
    image: Mapping[str, Any], start: int, end: int, context: Any
) -> None:
    """Have the OSDs drop the zeros of a range. Each object is one step.

    librbd sends this same request. But it would hand the whole image to the
    QEMU that has the lock, with no progress, no time limit and no way to stop.
    """
    rados, size = clients.module('rados'), image['obj_size']

    def one(number: int) -> None:
        name = f'{image["block_name_prefix"]}.{number:016x}'
        with (
            rados.WriteOpCtx() as operation,
            contextlib.suppress(rados.ObjectNotFound),
        ):
            operation.execute('rbd', 'sparsify', _SPARSIFY)
            context.operate_write_op(operation, name)

    with concurrent.futures.ThreadPoolExecutor(_AT_ONCE) as workers:
        list(workers.map(one, range(start // size, -(-end // size))))
