"""Comparing the replicas of a running set. It only reads.

md's own check counts differences and cannot say which replica is the odd one.
While it runs, it also keeps a failed replica from being replaced.
"""

from collections.abc import Callable
from collections.abc import Iterable
from collections.abc import Mapping
from concurrent import futures
import dataclasses
import hashlib
import time

from nova_serials.host import throttle
from nova_serials.host.devices import blockio
from nova_serials.replicas.record import copies
from nova_serials.replicas.rules import model

CHUNK = 4 << 20
BLOCK = 4096
# A write reaches one replica before another, but not by so long.
_QUIET_SECONDS = 35
_GLANCE_SECONDS = 0.5

#: The digest of one block on each replica, or None if it cannot be read.
Block = dict[str, bytes | None]


@dataclasses.dataclass(frozen=True)
class Comparison:
    #: The path of each replica's volume, by the replica's id.
    devices: Mapping[str, str]
    size: int
    #: Tells whether any write to the replicas is under way.
    is_writing: Callable[[], bool]
    #: Tells whether md lists a replica's block as bad, by its offset.
    is_bad: Callable[[str, int], bool] = lambda replica_id, offset: False
    #: Each replica is read at this pace.
    allowed: throttle.Throttle = throttle.NONE

    def suspects(self, offset: int) -> dict[int, Block]:
        """Return the blocks of a chunk that differ just now, by offset."""
        size = min(CHUNK, self.size - offset)
        chunks = self._chunks(offset, size)
        first, *others = chunks.values()
        if first and all(other == first for other in others):
            return {}
        blocks = {
            offset + at: {
                # One bad sector fails the whole chunk.
                i: None
                if self.is_bad(i, offset + at)
                else _digest(
                    data[at : at + BLOCK]
                    if data
                    else _read(
                        self.devices[i], offset + at, self.allowed.take(BLOCK)
                    )
                )
                for i, data in chunks.items()
            }
            for at in range(0, size, BLOCK)
        }
        return {at: block for at, block in blocks.items() if _differs(block)}

    def _chunks(self, offset: int, size: int) -> dict[str, bytes | None]:
        with futures.ThreadPoolExecutor(len(self.devices)) as pool:

            def read(piece: slice) -> list[bytes | None]:
                span = offset + piece.start, piece.stop - piece.start
                devices = self.devices.values()
                return list(pool.map(lambda d: _read(d, *span), devices))

            read_of_each = zip(
                *map(read, self.allowed.pieces(size)), strict=True
            )
        return {
            i: b''.join(pieces) if all(pieces) else None
            for i, pieces in zip(self.devices, read_of_each, strict=True)
        }

    def confirmed(self, suspects: dict[int, Block]) -> dict[int, Block]:
        """Leave out the blocks that differed because they were written."""
        deadline = time.monotonic() + _QUIET_SECONDS
        quiet = False
        while suspects and not quiet:
            time.sleep(_GLANCE_SECONDS)
            quiet = not self.is_writing() or time.monotonic() > deadline
            chunks = {offset - offset % CHUNK for offset in suspects}
            suspects = {
                offset: block
                for chunk in sorted(chunks)
                for offset, block in self.suspects(chunk).items()
                if suspects.get(offset) == block
            }
        return suspects


def counted(check: model.Check, blocks: Mapping[int, Block]) -> model.Check:
    """Return a check that has these differences too."""
    camps = check.camps
    unreadable = set(check.unreadable)
    for block in blocks.values():
        unreadable.update(i for i, digest in block.items() if digest is None)
        camps = tuple(part for camp in camps for part in _split(camp, block))
    return dataclasses.replace(
        check,
        camps=tuple(sorted(camps, key=lambda camp: (-len(camp), camp))),
        unreadable=tuple(sorted(unreadable)),
        differing=check.differing + BLOCK * len(blocks),
        first=min(blocks, default=None)
        if check.first is None
        else check.first,
    )


def _split(camp: tuple[str, ...], block: Block) -> Iterable[tuple[str, ...]]:
    """A replica that cannot read a block does not contradict the others."""
    usual = next(filter(None, map(block.get, camp)), None)
    parts: dict[bytes | None, tuple[str, ...]] = {}
    for replica_id in camp:
        digest = block[replica_id] or usual
        parts[digest] = (*parts.get(digest, ()), replica_id)
    return parts.values()


def _differs(block: Block) -> bool:
    digests = set(block.values())
    return len(digests) > 1 or None in digests


def _digest(data: bytes | None) -> bytes | None:
    return hashlib.sha256(data).digest() if data else None


def _read(device: str, offset: int, size: int) -> bytes | None:
    # Opened each time, or it could not be removed for as long as this takes.
    try:
        with blockio.opened(device) as descriptor, blockio.idle_priority():
            return blockio.read(descriptor, model.HEADER_SIZE + offset, size)
    except OSError as error:
        if copies.is_dead(error):
            return None
        raise
