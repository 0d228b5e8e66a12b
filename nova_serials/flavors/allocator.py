"""Where a volume goes. Pure, so that the scheduler can ask as well."""

from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Iterable
from collections.abc import Sequence
import dataclasses
import json
import operator
import random
from typing import NamedTuple

MIB = 1 << 20
#: The start of each replica, for md's superblock and bitmap and our record.
REPLICA_HEADER = MIB
_FORMAT = 1
# A scheduler that does not know this kind of group takes it for a pool.
_POOL_WITHOUT_MIRRORS = 2
# One that does not know this kind packs the drives. What fits then fits here.
_SPREAD_DRIVES = None
# It begins the free extents of a drive that fails together with the one before
# it. A scheduler that does not know this takes it for an extent of no size.
_SAME_DEVICE = False


class DriveSpace(NamedTuple):
    """The room on one drive."""

    id: str
    #: The size of each free extent.
    free: tuple[int, ...]
    empty: bool
    #: How many more volumes the drive takes, if there is a limit.
    slots: int | None = None
    #: Equal for drives that fail together, and else empty.
    device: str = ''


class Request(NamedTuple):
    size: int
    exclusive: bool = False
    #: So many volumes of this size, each on a drive of its own.
    copies: int = 1
    single_drive: bool = False


class Piece(NamedTuple):
    """The first ``size`` bytes of a drive's free extent number ``extent``."""

    drive: str
    extent: int
    size: int


_Pick = Callable[[Sequence[Piece]], Piece]


@dataclasses.dataclass(frozen=True)
class Capacity:
    """The room in a group, in bytes."""

    total: int
    #: A volume may be made of several extents, on several drives.
    pooled: bool
    #: The drives that can take a volume now.
    drives: tuple[DriveSpace, ...] = ()
    #: Its volumes can be replicas.
    mirrors: bool = True
    #: A volume goes to the drive with the most room, as it does in any pool.
    spread: bool = False

    @property
    def free(self) -> int:
        return sum(sum(drive.free) for drive in self.drives)

    @property
    def largest(self) -> int:
        """The biggest volume that can be made now."""
        if self.pooled:
            return self.free
        return max((size for d in self.drives for size in d.free), default=0)

    @property
    def empty_disks(self) -> int:
        return sum(drive.empty for drive in self.drives)

    def dumps(self) -> str:
        """Return a short text for ``loads``. Drives lose their ids."""
        drives, last = [], ''
        for d in sorted(self.drives, key=lambda drive: drive.device):
            mark = [_SAME_DEVICE] if d.device and d.device == last else []
            free = [*mark, *(size // MIB for size in d.free)]
            drives.append([free, int(d.empty), d.slots])
            last = d.device
        kind: int | None
        kind = int(self.pooled) if self.mirrors else _POOL_WITHOUT_MIRRORS
        if self.spread and not self.pooled:
            kind = _SPREAD_DRIVES
        document = [_FORMAT, self.total // MIB, kind, drives]
        return json.dumps(document, separators=(',', ':'))

    @classmethod
    def loads(cls, text: str) -> 'Capacity':
        try:
            version, total, kind, drives = json.loads(text)
            if version != _FORMAT:
                raise ValueError(f'format {version} is unknown; upgrade')
            spaces: list[DriveSpace] = []
            for number, (free, empty, slots) in enumerate(drives):
                device = ''
                if spaces and free and free[0] is _SAME_DEVICE:
                    device, free = spaces[-1].device or str(number), free[1:]
                    spaces[-1] = spaces[-1]._replace(device=device)
                sizes = tuple([int(size) * MIB for size in free])
                spaces.append(
                    DriveSpace(str(number), sizes, bool(empty), slots, device)
                )
            return cls(
                int(total) * MIB,
                bool(kind),
                tuple(spaces),
                mirrors=kind != _POOL_WITHOUT_MIRRORS,
                spread=kind is _SPREAD_DRIVES,
            )
        except (TypeError, ValueError) as error:
            raise ValueError(f'Unreadable group capacity: {error}') from None


def place(
    capacity: Capacity,
    request: Request,
    avoid: Collection[str] = (),
    pick: _Pick = random.choice,
) -> list[Piece]:
    """Return where one copy goes, or nothing. ``pick`` breaks ties."""
    drives = [drive for drive in capacity.drives if drive.id not in avoid]
    return _place(capacity, drives, request, pick)


def fits(capacity: Capacity, requests: Iterable[Request]) -> bool:
    """Tell whether all the volumes could be created, in this order."""
    return remaining(capacity, requests) is not None


def remaining(
    capacity: Capacity, requests: Iterable[Request]
) -> Capacity | None:
    """Return the room that the volumes leave, or None if they do not fit.

    Volumes that do not fit when they are spread are packed.
    """
    wanted = tuple(requests)
    left = _remaining(capacity, wanted)
    if not left and capacity.spread:
        left = _remaining(dataclasses.replace(capacity, spread=False), wanted)
    return left and dataclasses.replace(capacity, drives=left.drives)


def _remaining(
    capacity: Capacity, requests: Iterable[Request]
) -> Capacity | None:
    drives = {drive.id: drive for drive in capacity.drives}
    first = operator.itemgetter(0)
    for request in requests:
        allowed = dict(drives)
        for _ in range(request.copies):
            pieces = _place(capacity, allowed.values(), request, first)
            if not pieces:
                return None
            for piece in pieces:
                allowed.pop(piece.drive, None)
                if device := drives[piece.drive].device:
                    allowed = {
                        key: d
                        for key, d in allowed.items()
                        if d.device != device
                    }
                drives[piece.drive] = _after(
                    drives[piece.drive], piece, request.exclusive
                )
    return dataclasses.replace(capacity, drives=tuple(drives.values()))


def _after(drive: DriveSpace, piece: Piece, exclusive: bool) -> DriveSpace:
    slots = None if drive.slots is None else drive.slots - 1
    if exclusive or slots == 0:
        return DriveSpace(drive.id, (), False, 0, drive.device)
    free = list(drive.free)
    free[piece.extent] -= piece.size
    return DriveSpace(drive.id, tuple(free), False, slots, drive.device)


def _place(
    capacity: Capacity,
    drives: Collection[DriveSpace],
    request: Request,
    pick: _Pick,
) -> list[Piece]:
    if request.single_drive and not capacity.mirrors:
        return []
    if capacity.pooled:
        return [] if request.exclusive else _from_pool(drives, request)
    # An exclusive volume has no neighbours, and the smallest drive will do.
    order = _spread if capacity.spread and not request.exclusive else _packed
    fitting = [
        ((order(drive), size), Piece(drive.id, number, request.size))
        for drive in drives
        if drive.empty or not request.exclusive
        for number, size in enumerate(drive.free)
        if size >= request.size
    ]
    if not fitting:
        return []
    best = min(fitting)[0]
    return [pick([piece for rank, piece in fitting if rank == best])]


def _packed(drive: DriveSpace) -> tuple[int, ...]:
    """Partitioned drives come first, to keep empty ones for exclusive use."""
    return (drive.empty,)


def _spread(drive: DriveSpace) -> tuple[int, ...]:
    """Only drives with the same gaps tie, so any choice leaves the same."""
    return (-sum(drive.free), drive.empty, *sorted(filter(None, drive.free)))


def _from_pool(
    drives: Collection[DriveSpace], request: Request
) -> list[Piece]:
    # The roomiest first: it spreads the load, keeps a volume on as few
    # drives as possible, and leaves room for copies on distinct ones.
    ordered = sorted(drives, key=lambda drive: -sum(drive.free))
    if request.single_drive or request.copies > 1:
        ordered = ordered[:1]
    pieces = []
    wanted = request.size
    for drive in ordered:
        for number, size in enumerate(drive.free):
            if size and wanted:
                pieces.append(Piece(drive.id, number, min(size, wanted)))
                wanted -= pieces[-1].size
    return [] if wanted else pieces
