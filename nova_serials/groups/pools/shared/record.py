"""What a shared pool records of one server's volumes. Pure.

The record is the only truth: no host and no image can say which image is a
volume's current one. An operator's own volume has a record to itself.
"""

from collections.abc import Collection
from collections.abc import Iterable
import dataclasses
import secrets

from nova_serials.flavors import encryption
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import naming

VERSION = 1

#: No guest has had it, and its content may be incomplete.
FILLING = 'filling'
#: It is one of the server's disks now.
CURRENT = 'current'
#: A resize has replaced it, and a revert would bring it back.
KEPT = 'kept'

# Those of earlier starts on the same host have long ended.
_MOST_ADDRESSES = 8


@dataclasses.dataclass(frozen=True)
class Image:
    """It is never renamed, and its name is never used again."""

    pool: str
    name: str
    copies: int

    @property
    def place(self) -> str:
        return f'{self.pool}/{self.name}'

    @classmethod
    def new(cls, volume: str, pool: str, copies: int) -> 'Image':
        # Nova deletes the images that begin with a server's uuid.
        return cls(pool, f'serials.{volume}.{secrets.token_hex(4)}', copies)


@dataclasses.dataclass(frozen=True)
class Change:
    """A copy to another image, which a host is making."""

    image: Image
    host: str
    state: str


@dataclasses.dataclass(frozen=True)
class Event:
    #: Seconds since 1970, when it last happened.
    time: float
    type: str
    reason: str
    message: str
    count: int = 1


@dataclasses.dataclass(frozen=True)
class Entry:
    """One volume."""

    name: str
    #: As the reader's groups file calls it.
    group: str
    #: The bytes of each image, with what encryption adds.
    size: int
    image: Image
    #: The part of ``used`` that a flavor pays for, if there is one.
    paid: int
    #: The last host that took it.
    host: str
    state: str = FILLING
    #: That host has not let go, so its QEMU may still write.
    held: bool = True
    #: Rises each time that a host takes it.
    term: int = 1
    #: Of the clients that had it open in this term.
    addresses: tuple[str, ...] = ()
    #: What it had before a change. They stay until an operator deletes them.
    old: tuple[Image, ...] = ()
    change: Change | None = None
    #: Rises with each change of its copies.
    revision: int = 1
    events: tuple[Event, ...] = ()
    #: The tag of the snapshot that a resize has asked for, if any.
    snapshot: str = ''
    #: The image is on its way back to that snapshot, and is not to be used.
    rolling_back: bool = False
    #: The addresses of our own tools that have begun to write, and not ended.
    writers: tuple[str, ...] = ()

    @property
    def images(self) -> tuple[Image, ...]:
        target = (self.change.image,) if self.change else ()
        return (self.image, *target, *self.old)

    @property
    def guest_size(self) -> int:
        return encryption.guest_size(self.size, naming.is_encrypted(self.name))

    @property
    def used(self) -> int:
        """Its room, as the guest's bytes times the copies of all images."""
        return self.guest_size * sum(image.copies for image in self.images)

    @property
    def unpaid(self) -> int:
        return max(self.used - self.paid, 0)

    def is_held_by(self, host: str) -> bool:
        return self.held and self.host == host

    def is_held_elsewhere(self, host: str) -> bool:
        """No guest has an operator's own volume, so any host may change it."""
        is_servers = naming.owner_of(self.name) is not None
        return is_servers and self.held and self.host != host

    def require_not_elsewhere(self, host: str) -> None:
        if self.is_held_elsewhere(host):
            raise self.elsewhere()

    def elsewhere(self) -> errors.HeldElsewhere:
        return errors.HeldElsewhere(
            f'Volume {self.name} was last taken by {self.host}, and was left '
            'alone; act on the host that has its server'
        )

    def opened_by(self, addresses: Iterable[str]) -> 'Entry':
        every = _latest(self.addresses, addresses)
        return dataclasses.replace(self, addresses=every)

    def written_by(self, addresses: Iterable[str]) -> 'Entry':
        every = _latest(self.writers, addresses)
        return dataclasses.replace(self, writers=every)

    def without_writers(self, addresses: Collection[str]) -> 'Entry':
        left = tuple(each for each in self.writers if each not in addresses)
        return dataclasses.replace(self, writers=left)

    def taken_by(self, host: str) -> 'Entry':
        """Another host's change cannot go on, so its target is retired."""
        return dataclasses.replace(
            self,
            host=host,
            held=True,
            term=self.term + 1,
            addresses=(),
            change=None,
        )


@dataclasses.dataclass(frozen=True)
class Retired:
    """An image that is to be removed. It may be open, or never made."""

    volume: str
    image: Image
    size: int
    #: The host that is to remove it, and since when. Later, any host may.
    host: str
    since: float


@dataclasses.dataclass(frozen=True)
class Record:
    #: See ``owner_of``.
    owner: str
    entries: tuple[Entry, ...] = ()
    retired: tuple[Retired, ...] = ()
    #: The uuid of the cold move that last switched its volumes.
    move: str = ''
    #: New with each write, so that a write that comes late finds it changed.
    stamp: str = ''

    @property
    def hosts(self) -> set[str]:
        return {entry.host for entry in self.entries}

    @property
    def to_remove(self) -> int:
        # One of unknown size or copies must wake the eraser too.
        return sum(max(r.size * r.image.copies, 1) for r in self.retired)

    def entry(self, name: str) -> Entry | None:
        return next((e for e in self.entries if e.name == name), None)

    def having(self, *entries: Entry) -> 'Record':
        """Add entries, or replace those of the same names."""
        every = {entry.name: entry for entry in (*self.entries, *entries)}
        return dataclasses.replace(self, entries=tuple(every.values()))

    def without(self, names: Collection[str]) -> 'Record':
        left = tuple(e for e in self.entries if e.name not in names)
        return dataclasses.replace(self, entries=left)

    def retiring(self, before: 'Record', host: str, now: float) -> 'Record':
        """Retire each image that a volume had before, and none has now."""
        kept = {image for entry in self.entries for image in entry.images}
        dropped = (
            Retired(entry.name, image, entry.size, host, now)
            for entry in before.entries
            for image in entry.images
            if image not in kept
        )
        return dataclasses.replace(self, retired=(*self.retired, *dropped))


@dataclasses.dataclass(frozen=True)
class Totals:
    """The sums of a group's records, in bytes times copies."""

    used: int = 0
    #: The part of that for which no flavor pays.
    unpaid: int = 0
    #: Of retired images. It is not in ``used``.
    to_remove: int = 0

    def require_room(self, group: model.GroupSpec, more: int) -> None:
        free = model.Stock(group.capacity, self.used).free
        if more > free:
            raise errors.NoSpace(
                f'Group {group.name} has only {model.format_size(free)} free, '
                f'and {model.format_size(more)} is needed for all copies; '
                'delete a volume, or raise its capacity in the groups file'
            )

    def after(self, old: Record, new: Record) -> 'Totals':
        signed = [(-1, e) for e in old.entries] + [(1, e) for e in new.entries]
        return Totals(
            self.used + sum(sign * entry.used for sign, entry in signed),
            self.unpaid + sum(sign * entry.unpaid for sign, entry in signed),
            self.to_remove + new.to_remove - old.to_remove,
        )


def _latest(old: Iterable[str], new: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*old, *new)))[-_MOST_ADDRESSES:]


def owner_of(volume: str) -> str:
    owner = naming.owner_of(volume)
    return of_server(owner.instance) if owner else f'volume.{volume}'


def of_server(instance: str) -> str:
    return f'server.{instance}'
