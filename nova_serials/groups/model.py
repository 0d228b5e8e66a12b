"""What the groups file asks for, and what the drives hold."""

import collections
from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Sequence
import dataclasses

from nova_serials.flavors import allocator
from nova_serials.groups import errors
from nova_serials.groups import extents
from nova_serials.host import hardware as devices
from nova_serials.host.qemu.access import Cluster

MIB = allocator.MIB
#: For those who store a volume's parts, and do no arithmetic on them.
Part = extents.Extent

#: The states of a volume.
READY = 'ready'
ERASING = 'erasing'
LOST = 'lost'
FOREIGN = 'foreign'
#: It came back with its drive, after it had been recreated or deleted.
STALE = 'stale'
#: A move is filling it. Only listings use this state.
COPY = 'copy'

#: What a volume's ``device`` is.
BLOCK = 'block'
FILE = 'file'
NETWORK = 'network'

#: The problem of a drive that is not there.
MISSING = 'is missing'
#: The problem of a drive that can be read, and is not written to any more.
FAILING = (
    'has failed a write; drain it and release it, or repair it and run '
    '"nova-serials group retest"'
)

#: The problem of a shared group's pool.
NOVAS_POOL = (
    "is Nova's own [libvirt] images_rbd_pool, which Nova cleans by itself; "
    'give the group a pool of its own'
)

#: What a plan does with a disk.
CLAIM = 'claim'
ADOPT = 'adopt'
KEEP = 'keep'
SKIP = 'skip'

#: Which drive of a group takes a new volume.
PACK = 'pack'
SPREAD = 'spread'


@dataclasses.dataclass(frozen=True)
class Speed:
    """What one drive can do in a second. 0 is a figure that is not given."""

    iops: int = 0
    #: In bytes.
    bandwidth: int = 0

    def __bool__(self) -> bool:
        return bool(self.iops or self.bandwidth)


@dataclasses.dataclass(frozen=True)
class GroupSpec:
    """One entry of the groups file."""

    name: str
    policy: str
    patterns: tuple[str, ...]
    node_label: str = ''
    #: Take only disks that rotate, or only those that do not.
    rotational: bool | None = None
    #: What ``re`` names in place of drives, such as a directory.
    places: tuple[str, ...] = ()
    #: Or the pools that every host reaches, and their room in bytes times
    #: copies.
    pools: tuple[str, ...] = ()
    capacity: int = 0
    speed: Speed = Speed()
    placement: str = PACK

    @property
    def shared(self) -> bool:
        return bool(self.pools)

    @property
    def re(self) -> tuple[str, ...]:
        """As the groups file has it."""
        return self.patterns + self.places + self.pools


@dataclasses.dataclass(frozen=True)
class GroupsFile:
    groups: tuple[GroupSpec, ...] = ()
    #: Seconds between rescans; 0 turns them off.
    scan_interval: int = 300
    strategy: str = 'spreadout'
    warnings: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that an operation on the drives needs to know."""

    #: The groups whose node label this host has.
    groups: tuple[GroupSpec, ...]
    devices: tuple[str, ...]
    lock_path: str
    #: Also see the groups that are on the drives and not in the file.
    unlisted: bool
    #: Free space is zeroed before any volume needs it.
    erase_ahead: bool
    state_path: str
    #: The transports that the operator has added to the local ones.
    also_local: tuple[str, ...]
    #: These three are Nova's options, and are read only for a shared group.
    host: str = ''
    cluster: Cluster = Cluster()  # noqa: RUF009
    novas_pool: str = ''
    #: Returns ``groups`` as the file has them by now.
    reread: Callable[[], tuple[GroupSpec, ...]] | None = dataclasses.field(
        default=None, compare=False, repr=False
    )

    def now(self) -> 'Settings':
        """For work that takes so long that it must follow the file."""
        groups = self.reread() if self.reread else self.groups
        return dataclasses.replace(self, groups=groups)

    @property
    def shared(self) -> tuple[GroupSpec, ...]:
        return tuple(spec for spec in self.groups if spec.shared)

    def shared_group(self, name: str) -> GroupSpec | None:
        same = (s for s in self.shared if s.name.lower() == name.lower())
        return next(same, None)


@dataclasses.dataclass(frozen=True)
class Words:
    """How messages speak of a group's storage."""

    member: str = 'drive'
    #: What an empty group lacks.
    members: str = 'drives'
    #: What a lost volume has lost.
    holder: str = 'drive'
    #: The other way to empty a member, before "delete them first".
    or_drain: str = 'drain the drive, or '
    #: The manual's page for a member that cannot be used.
    page: str = 'A drive has failed'
    #: What to do about a lost volume.
    if_lost: str = 'Bring its {holder} back, or {replace}.'


@dataclasses.dataclass(frozen=True)
class Drive:
    """A member of a group: a drive, or a place such as a directory."""

    #: Written on the drive, so it outlives a kernel name.
    id: str
    #: The device's path, or None if the drive is missing.
    disk: str | None
    #: The bytes that volumes can use.
    size: int = 0
    free: tuple[extents.Extent, ...] = ()
    #: Free space that is known to read as zeros.
    clean: tuple[extents.Extent, ...] = ()
    #: How many more volumes it takes, if there is a limit.
    slots: int | None = None
    #: Why it cannot be used.
    problem: str | None = None
    #: The byte of the device from which extents count, if that is known.
    start: int | None = None
    #: As it is, or as it was last seen.
    hardware: devices.Hardware = devices.Hardware()  # noqa: RUF009
    #: Its device is still there, though ``disk`` is None.
    failed: bool = False
    #: It keeps its volumes, and takes no more.
    cordoned: bool = False
    #: Of a directory: equal for all that share their free space. See
    #: ``mounts.room_of``.
    file_system: str = ''
    #: What an operator should look into, though the drive can be used.
    remarks: tuple[str, ...] = ()
    #: Free space that still has a deleted volume's data.
    owed: tuple[extents.Extent, ...] = ()
    #: Its copy of a pool's metadata has missed a change.
    behind: bool = False
    #: The free bytes of a member that has no extents. They read as zeros.
    room: int = 0

    @property
    def physical(self) -> str:
        """It is equal for all members that one device or file system has."""
        return self.file_system or self.hardware.device or self.id

    @property
    def failing(self) -> bool:
        return self.problem == FAILING

    @property
    def where(self) -> str | None:
        """The path of its device, whether that works or not."""
        return self.hardware.disk if self.failed else self.disk

    @property
    def state(self) -> str:
        if self.failing:
            return 'failing'
        if self.disk:
            return 'unusable' if self.problem else 'ok'
        return 'failed' if self.failed else 'missing'

    @property
    def gaps(self) -> tuple[int, ...]:
        """The size of each piece of free space."""
        return tuple(filter(None, (*(p.size for p in self.free), self.room)))

    @property
    def empty(self) -> bool:
        return sum(self.gaps) == self.size


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """A volume that is about to be made."""

    name: str
    parts: tuple[extents.Extent, ...]
    exclusive: bool = False
    single_drive: bool = False
    state: str = READY
    #: It is a placeholder that will be written with other bytes than zeros.
    scratch: bool = False

    @property
    def stays_clean(self) -> bool:
        """Tell whether those of its bytes that are zeros will remain so."""
        return self.state == ERASING and not self.scratch

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)


@dataclasses.dataclass(frozen=True)
class Volume:
    name: str
    group: str
    size: int
    #: The block device or the file, or None until the volume is activated.
    device: str | None
    #: The paths of the disks that it lies on.
    disks: tuple[str, ...]
    #: Where its bytes are, in their order.
    parts: tuple[extents.Extent, ...]
    state: str = READY
    exclusive: bool = False
    single_drive: bool = False
    #: The backend's own identifier.
    id: str = ''
    #: Of a volume that is being erased, the parts that read as zeros by now.
    erased: tuple[extents.Extent, ...] = ()
    #: It is being erased for a volume that will take its place.
    reserved: bool = False
    #: It is lost, and only the host's record knows of it.
    remembered: bool = False
    #: The id of the other copy in its move. See ``rivals``.
    rival: str = ''
    #: It is deleted, and only the host's record says so.
    unwanted: bool = False
    #: It is deleted, and a failing drive keeps it from being erased.
    unerasable: bool = False
    #: What ``device`` is.
    medium: str = BLOCK
    #: In place of ``parts``: its bytes on each member that has no extents.
    shares: tuple[tuple[str, int], ...] = ()

    @property
    def drives(self) -> tuple[str, ...]:
        """The ids of the drives that it lies on."""
        return tuple(dict(self.pieces))

    @property
    def pieces(self) -> list[tuple[str, int]]:
        """The drive and the size of each of its parts or shares."""
        return [*((p.drive, p.size) for p in self.parts), *self.shares]

    @property
    def place(self) -> object:
        """What tells it from a retired namesake, whatever its state."""
        return extents.merge(self.parts) or self.id


@dataclasses.dataclass(frozen=True)
class Place:
    """One of the pools that a shared group names."""

    name: str
    #: Or 0, if that is not known.
    copies: int = 0
    #: The same on every host, and unlike that of any other cluster's pool.
    id: str = ''
    #: Why it takes no new volume, and what to do.
    problem: str | None = None


@dataclasses.dataclass(frozen=True)
class Stock:
    """A shared group's room in the whole cloud, in bytes times copies."""

    total: int = 0
    used: int = 0
    #: The part of ``used`` that placement must reserve, since no flavor pays
    #: for it: operators' own volumes, old images and added copies.
    unpaid: int = 0
    #: Of retired images. It is not in ``used``.
    to_remove: int = 0

    @property
    def free(self) -> int:
        return max(self.total - self.used, 0)


@dataclasses.dataclass(frozen=True)
class Group:
    name: str
    policy: str
    #: A volume may be made of several extents, on several drives.
    pooled: bool
    drives: tuple[Drive, ...] = ()
    volumes: tuple[Volume, ...] = ()
    #: The groups file has it, for this host.
    configured: bool = True
    #: False for a pool of the group's name that is yet to be adopted.
    adopted: bool = True
    #: Why the whole group cannot be used.
    broken: str | None = None
    #: Its one drive is a directory, and its volumes are regular files.
    in_directory: bool = False
    #: That of its volumes.
    medium: str = BLOCK
    #: Other hosts use its volumes too, so leaving this host removes nothing.
    shared: bool = False
    words: Words = Words()
    #: Equal for all groups that take their room from one store, or empty.
    store: str = ''
    #: A shared group has these in place of drives. Its volumes are in
    #: ``Overview.shared``.
    places: tuple[Place, ...] = ()
    stock: Stock = Stock()
    #: Of each drive, as the groups file says.
    speed: Speed = Speed()
    placement: str = PACK

    @property
    def state(self) -> str:
        if self.broken:
            return 'unavailable' if self.shared else 'broken'
        if not (self.drives or self.places):
            return 'empty'
        return 'degraded' if self.problem else 'ok'

    @property
    def problem(self) -> str | None:
        problems = [
            f'{self.words.member} {drive.where or drive.id} {drive.problem}'
            for drive in self.drives
            if drive.problem
        ] + [f'pool {p.name} {p.problem}' for p in self.places if p.problem]
        return self.broken or '; '.join(problems) or None

    @property
    def is_whole(self) -> bool:
        """Whether each drive is there, and can at least be read."""
        return all(d.failing or not d.problem for d in self.drives)

    @property
    def devices(self) -> tuple[Drive, ...]:
        """The members that are this host's own drives."""
        return self.drives if self.medium == BLOCK else ()

    def volumes_on(self, drives: Collection[Drive]) -> list[Volume]:
        """Return the volumes that the policy itself lists on these drives."""
        ids = {drive.id for drive in drives}
        return [
            v for v in self.volumes if ids & {*v.drives} and not v.remembered
        ]

    def failing_among(self, drives: Collection[str]) -> list[Drive]:
        return [d for d in self.drives if d.failing and d.id in drives]

    @property
    def owed(self) -> tuple[extents.Extent, ...]:
        return tuple(part for drive in self.drives for part in drive.owed)

    @property
    def open_drives(self) -> tuple[Drive, ...]:
        """The drives that can take a new volume."""
        stopped = self.broken or (self.pooled and not self.is_whole)
        if stopped or not (self.configured and self.adopted):
            return ()
        return tuple(
            drive
            for drive in self.drives
            if not (drive.problem or drive.cordoned or drive.slots == 0)
        )

    @property
    def clean(self) -> tuple[extents.Extent, ...]:
        return tuple(part for drive in self.drives for part in drive.clean)

    @property
    def _shared_devices(self) -> dict[str, str]:
        """The device of each drive that does not have one to itself."""
        here = {d.id: d.hardware.device for d in self.drives if d.disk}
        counts = collections.Counter(filter(None, here.values()))
        return {key: each for key, each in here.items() if counts[each] > 1}

    def sharing(self, drives: Collection[str]) -> set[str]:
        """Return these drives, and all that would fail together with one."""
        shared = self._shared_devices
        hit = {shared[key] for key in drives if key in shared}
        return {*drives, *(key for key in shared if shared[key] in hit)}

    @property
    def offered(self) -> tuple[Place, ...]:
        """The places that can take a new volume."""
        usable = (place for place in self.places if not place.problem)
        return () if self.broken else tuple(usable)

    @property
    def largest(self) -> int:
        """The largest volume that fits, with the most copies on offer."""
        copies = max((place.copies for place in self.offered), default=1)
        return self.capacity.largest // copies

    @property
    def capacity(self) -> allocator.Capacity:
        if self.shared:
            room = allocator.DriveSpace(self.name, (self.stock.free,), False)
            rooms = (room,) if self.offered else ()
            return allocator.Capacity(self.stock.total, True, rooms, False)
        shared = self._shared_devices
        spaces = tuple(
            allocator.DriveSpace(
                d.id, d.gaps, d.empty, d.slots, shared.get(d.id, '')
            )
            for d in self.open_drives
        )
        total = sum(drive.size for drive in self.drives if drive.disk)
        mirrors = self.medium == BLOCK
        spread = self.placement == SPREAD
        return allocator.Capacity(total, self.pooled, spaces, mirrors, spread)

    @property
    def remarks(self) -> list[str]:
        return [
            f'{drive.where}: {remark}'
            for drive in self.drives
            for remark in drive.remarks
        ]


@dataclasses.dataclass(frozen=True)
class Step:
    """What happens to one disk, and why."""

    disk: str
    size: int
    action: str
    group: str | None
    reason: str


@dataclasses.dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...] = ()
    warnings: tuple[str, ...] = ()
    #: What went wrong while it was applied.
    failures: tuple[str, ...] = ()


def place_for(
    group: str, places: Sequence[Place], copies: int | None
) -> Place:
    """Return the pool with so many copies, or else the one with the most.

    One that cannot be used never gives way to one with fewer.
    """
    ranked = sorted(places, key=lambda p: (p.copies > 0, -p.copies))
    place = next((p for p in ranked if copies in (None, p.copies)), None)
    if place is None:
        known = sorted({p.copies for p in places if p.copies})
        raise errors.NoSpace(
            f'Group {group} has no pool with {format_copies(copies or 0)}; '
            f'ask for {" or ".join(map(str, known)) or "none"}, or see '
            '"nova-serials group plan"'
        )
    if place.problem:
        raise errors.NoSpace(
            f'Pool {place.name} of group {group} {place.problem}'
        )
    return place


def not_configured(group: Group) -> str:
    return (
        f'Group {group.name} takes no new volumes: the groups file has no '
        f'{group.policy} group of that name for this host'
    )


def format_copies(count: int) -> str:
    return f'{count} {"copy" if count == 1 else "copies"}'


def format_size(size: int) -> str:
    """Write a size exactly, so that two that differ never look equal."""
    for shift, unit in ((40, 'TiB'), (30, 'GiB'), (20, 'MiB')):
        if size and size % (1 << shift) == 0:
            return f'{size >> shift} {unit}'
    return f'{size} bytes'
