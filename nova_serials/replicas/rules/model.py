"""A replica set, in cStor's terms."""

import dataclasses

from nova_serials.flavors import allocator
from nova_serials.flavors import flavor_specs

MAX_REPLICAS = flavor_specs.MAX_REPLICAS
HEADER_SIZE = allocator.REPLICA_HEADER
#: What is left of a volume's 128 characters beside a replica's id.
MAX_NAME_LENGTH = 93
ARRAY_PREFIX = 'md_nova_'

#: The phases of a set, and the states of a replica.
INIT = 'Init'
HEALTHY = 'Healthy'
DEGRADED = 'Degraded'
OFFLINE = 'Offline'
DELETING = 'Deleting'
PENDING = 'Pending'
REBUILDING = 'Rebuilding'
FAILED = 'Failed'
REMOVED = 'Removed'

#: The types of event.
NORMAL = 'Normal'
WARNING = 'Warning'

_MAX_EVENTS = 50
_MAX_MESSAGE = 500

#: Pairs of a replica's id and its guid, in the order of the ids.
Known = tuple[tuple[str, str], ...]


@dataclasses.dataclass(frozen=True)
class Event:
    #: Seconds since 1970, when it last happened.
    time: float
    type: str
    reason: str
    message: str
    count: int = 1


def replica_size(size: int) -> int:
    """Return the bytes that one replica of a volume takes in its group."""
    return size + HEADER_SIZE


def majority(replicas: int) -> int:
    return replicas // 2 + 1


def ids(known: Known) -> set[str]:
    return {replica_id for replica_id, _ in known}


@dataclasses.dataclass(frozen=True)
class Spec:
    desired: int
    replication_factor: int
    consistency_factor: int
    known: Known = ()


@dataclasses.dataclass(frozen=True)
class Replica:
    #: Empty for a copy that a shared pool keeps.
    id: str
    state: str = PENDING
    #: The id of its drive.
    drive: str | None = None
    # The rest is never stored.
    volume: str = ''
    group: str = ''
    #: The bytes that it takes in the group, or 0 if its volume is not there.
    size: int = 0
    disk: str | None = None
    #: How many percent of its rebuild are done.
    progress: int | None = None


@dataclasses.dataclass(frozen=True)
class Status:
    phase: str
    known: Known = ()
    #: The known replicas, and the newcomers that do not count yet.
    replicas: tuple[Replica, ...] = ()
    #: Writes are held for lack of a quorum.
    paused: bool = False
    #: Somebody has let writes continue until the quorum is back.
    waived: bool = False


@dataclasses.dataclass(frozen=True)
class Edit:
    """A spec, and the version of the set that its author was looking at."""

    uid: str
    revision: int
    spec: Spec


@dataclasses.dataclass(frozen=True)
class Check:
    """One comparison of the replicas. Times are seconds since 1970."""

    started: float
    #: The ids of the replicas, together where they are equal. Largest first.
    camps: tuple[tuple[str, ...], ...]
    #: The volume is swap, where a page may change while it is written.
    swap: bool = False
    #: How many bytes are compared, and how many of those differ.
    done: int = 0
    differing: int = 0
    #: The first byte that differs.
    first: int | None = None
    #: The ids of the replicas that could not read some block.
    unreadable: tuple[str, ...] = ()
    finished: float | None = None

    @property
    def replicas(self) -> set[str]:
        return {replica_id for camp in self.camps for replica_id in camp}

    @property
    def is_harmful(self) -> bool:
        return bool(self.unreadable or (self.differing and not self.swap))

    @property
    def suspects(self) -> tuple[str, ...]:
        """The replicas that cannot be read, or that a majority is against."""
        if self.swap or len(self.camps) == 1:
            return self.unreadable
        agreeing = self.camps[0]
        if len(agreeing) < majority(len(self.replicas)):
            return ()
        return tuple(sorted(self.replicas.difference(agreeing)))

    @property
    def result(self) -> str:
        if self.is_harmful:
            return 'Different'
        if not self.finished:
            return 'Unfinished'
        return 'Harmless' if self.differing else 'Equal'


@dataclasses.dataclass(frozen=True)
class ReplicaSet:
    name: str
    #: 32 hex digits, which are the md array's uuid too.
    uid: str
    group: str
    size: int
    exclusive: bool
    #: How many replicas it was created with.
    initial_replicas: int
    spec: Spec
    status: Status
    #: Rises at a forced start, to outrank the replicas that were left out.
    epoch: int = 0
    #: Counts the times that the record was stored.
    generation: int = 0
    #: Counts the changes of the spec.
    revision: int = 1
    events: tuple[Event, ...] = ()
    # The rest is never stored in the record.
    #: The block device, while the set is running.
    device: str | None = None
    #: Every replica that was up to date is on a missing drive.
    lost: bool = False
    check: Check | None = None
    #: A check has found differences, and no replica was dropped since.
    differs: bool = False

    @property
    def array(self) -> str:
        """The kernel's name for the md device."""
        return ARRAY_PREFIX + self.uid[:16]

    @property
    def version(self) -> tuple[int, int]:
        return self.epoch, self.generation

    @property
    def states(self) -> dict[str, str]:
        return {replica.id: replica.state for replica in self.status.replicas}

    @property
    def leaving(self) -> str | None:
        """The replica that a scale-down is removing."""
        return min(ids(self.status.known) - ids(self.spec.known), default=None)

    @property
    def newcomers(self) -> list[str]:
        known = ids(self.status.known) | {''}
        return [
            replica.id
            for replica in self.status.replicas
            if replica.id not in known and replica.state != REMOVED
        ]

    @property
    def healthy(self) -> int:
        """How many replicas count towards the quorum."""
        counted = ids(self.spec.known) | {''}
        replicas = (r for r in self.status.replicas if r.id in counted)
        return sum(replica.state == HEALTHY for replica in replicas)

    @property
    def cannot_read(self) -> bool:
        """A replica that still counts could not read in the last check."""
        unreadable = self.check.unreadable if self.check else ()
        return not ids(self.status.known).isdisjoint(unreadable)

    @property
    def disks(self) -> tuple[str, ...]:
        return tuple(
            replica.disk
            for replica in self.status.replicas
            if replica.disk and replica.state != REMOVED
        )

    def with_spec(self, spec: Spec) -> 'ReplicaSet':
        return dataclasses.replace(self, spec=spec, revision=self.revision + 1)

    def with_status(self, **changes: object) -> 'ReplicaSet':
        status = dataclasses.replace(self.status, **changes)  # type: ignore[arg-type]
        return dataclasses.replace(self, status=status)

    def with_replica(self, replica_id: str, **changes: str) -> 'ReplicaSet':
        return self.with_status(
            replicas=tuple(
                dataclasses.replace(r, **changes) if r.id == replica_id else r  # type: ignore[arg-type]
                for r in self.status.replicas
            )
        )

    def without_replica(self, replica_id: str) -> 'ReplicaSet':
        others = (r for r in self.status.replicas if r.id != replica_id)
        return self.with_status(replicas=tuple(others))

    def with_event(
        self, now: float, kind: str, reason: str, message: str
    ) -> 'ReplicaSet':
        event = Event(now, kind, reason, message[:_MAX_MESSAGE])
        events = list(self.events)
        if events and events[-1].message == event.message:
            event = dataclasses.replace(event, count=events.pop().count + 1)
        events.append(event)
        return dataclasses.replace(self, events=tuple(events[-_MAX_EVENTS:]))


@dataclasses.dataclass(frozen=True)
class Leg:
    """A member of the running array."""

    member: str
    #: The replica that it is, or None if it is faulty or cannot be read.
    id: str | None
    guid: str = ''
    in_sync: bool = False
    faulty: bool = False
    bad_blocks: bool = False


@dataclasses.dataclass(frozen=True)
class KernelState:
    """What the kernel is doing with a set."""

    size: int
    slots: int
    legs: tuple[Leg, ...]
    syncing: bool = False
    writes_held: bool = False

    def leg(self, replica_id: str) -> Leg | None:
        return next((leg for leg in self.legs if leg.id == replica_id), None)
