"""This host's record of its drives, and of the volumes on each.

The drives say what they hold. The record says which of them are ours, and
what a drive held once it cannot say so any more. It is changed under the
host's lock.
"""

from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Sequence
import dataclasses
import functools
import os

from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import spec as specs
from nova_serials.host import documents
from nova_serials.host import files
from nova_serials.host import hardware
from nova_serials.host import process
from nova_serials.host import sysfs

# The version that each of these lists needs, unless it is empty. A release
# that would ignore one must refuse the record.
_SINCE = {'moves': 2, 'kept_out': 3, 'failing': 3, 'cordoned': 3}
_FILE_NAME = 'drives.json'

#: From this state of a move on, the copy is the volume.
SWITCHED = 'switched'


@dataclasses.dataclass(frozen=True)
class Drive:
    id: str
    group: str
    policy: str
    size: int
    hardware: hardware.Hardware
    #: It is being released, so it is not missed once its label is gone.
    leaving: bool = False


@dataclasses.dataclass(frozen=True)
class KeptOut:
    """A released drive that joins no group until it is adopted."""

    #: Its id as a member. The label may still be on it.
    id: str
    hardware: hardware.Hardware
    #: See ``hardware.place``. Empty if it was missing.
    place: str = ''

    def is_on(self, disk: sysfs.Disk) -> bool:
        """Only a drive with no serial is known by where it is attached."""
        if self.hardware.serial or self.hardware.wwn:
            return self.hardware.is_same(hardware.of(disk))
        return self.place == hardware.place(disk)


@dataclasses.dataclass(frozen=True)
class RecordedVolume:
    id: str
    name: str
    group: str
    policy: str
    #: A share of a member with no extents is stored as if it began at 0.
    parts: tuple[model.Part, ...]
    exclusive: bool

    @property
    def drives(self) -> set[str]:
        return {part.drive for part in self.parts}


@dataclasses.dataclass(frozen=True)
class Discarded:
    """A volume that was lost or moved, and must not be used again."""

    id: str
    name: str
    drives: tuple[str, ...]
    #: Its data may still be wanted, so it is not erased.
    kept: bool


@dataclasses.dataclass(frozen=True)
class Move:
    """The journal's entry for a volume that is on its way to another drive."""

    name: str
    #: The id of the volume, or of the replica, that is to leave.
    source: str
    #: The name under which the new volume is made.
    copy: str
    state: str = 'planned'
    #: The copy's id, from just before it takes the volume's name.
    target: str = ''
    #: The path by which a running QEMU is given the copy, and its libvirt.
    link: str = ''
    libvirt_uri: str = ''
    #: The move has paused the guest, and has yet to resume it.
    paused: bool = False

    @property
    def switched(self) -> bool:
        return self.state == SWITCHED

    @property
    def shared(self) -> bool:
        """Its copy is a ``POOL/IMAGE``, which no volume can be called."""
        return '/' in self.copy


@dataclasses.dataclass(frozen=True)
class Record:
    drives: tuple[Drive, ...] = ()
    volumes: tuple[RecordedVolume, ...] = ()
    #: The discarded volumes, under the format's name for them.
    given_up: tuple[Discarded, ...] = ()
    #: The blank volumes that replace lost ones, until they are formatted.
    recreated: tuple[specs.VolumeSpec, ...] = ()
    #: Every version of the format has it. Nothing reads it.
    awaited: tuple[str, ...] = ()
    moves: tuple[Move, ...] = ()
    kept_out: tuple[KeptOut, ...] = ()
    #: The ids of the members that have failed a write.
    failing: tuple[str, ...] = ()
    #: The ids of the members whose cordon could not be written on them.
    cordoned: tuple[str, ...] = ()

    def with_failing(self, drive: str, failing: bool = True) -> 'Record':
        ids = _with(self.failing, drive, failing)
        return dataclasses.replace(self, failing=ids)

    def with_cordon(self, drive: str, cordoned: bool = True) -> 'Record':
        ids = _with(self.cordoned, drive, cordoned)
        return dataclasses.replace(self, cordoned=ids)

    def keeping_out(self, drive: KeptOut) -> 'Record':
        others = self.letting_in([drive.id]).kept_out
        return dataclasses.replace(self, kept_out=(*others, drive))

    def letting_in(self, drives: Collection[str]) -> 'Record':
        others = (out for out in self.kept_out if out.id not in drives)
        return dataclasses.replace(self, kept_out=tuple(others))

    @property
    def discarded_ids(self) -> set[str]:
        return {old.id for old in self.given_up}

    def switching(self, move: Move) -> 'Record':
        switched = dataclasses.replace(move, state=SWITCHED)
        return self.taking_back(move.target).moving(switched)

    def moving(self, move: Move) -> 'Record':
        others = self.moved(move.name).moves
        return dataclasses.replace(self, moves=(*others, move))

    def moved(self, name: str) -> 'Record':
        others = (move for move in self.moves if move.name != name)
        return dataclasses.replace(self, moves=tuple(others))

    def leaving(self, *ids: str) -> 'Record':
        drives = (
            dataclasses.replace(d, leaving=True) if d.id in ids else d
            for d in self.drives
        )
        return dataclasses.replace(self, drives=tuple(drives))

    def without(self, *ids: str) -> 'Record':
        return updated(self.leaving(*ids), (), ())

    def discarding(self, volume: model.Volume, kept: bool) -> 'Record':
        old = Discarded(id_of(volume), volume.name, volume.drives, kept)
        return self.with_discarded(old)

    def with_discarded(self, old: Discarded) -> 'Record':
        return dataclasses.replace(
            self,
            volumes=tuple(v for v in self.volumes if v.id != old.id),
            given_up=(*self.taking_back(old.id).given_up, old),
        )

    def taking_back(self, volume_id: str) -> 'Record':
        others = (old for old in self.given_up if old.id != volume_id)
        return dataclasses.replace(self, given_up=tuple(others))

    def recreating(self, spec: specs.VolumeSpec) -> 'Record':
        others = self.formatted(spec.name).recreated
        return dataclasses.replace(self, recreated=(*others, spec))

    def formatted(self, name: str) -> 'Record':
        others = (spec for spec in self.recreated if spec.name != name)
        return dataclasses.replace(self, recreated=tuple(others))

    def unwanted(self, chosen: Callable[[str], bool]) -> 'Record':
        """Have the old copies of these names erased, once they come back."""
        discarded = (
            dataclasses.replace(old, kept=False) if chosen(old.name) else old
            for old in self.given_up
        )
        return dataclasses.replace(self, given_up=tuple(discarded))


def _with(ids: Sequence[str], drive: str, listed: bool) -> tuple[str, ...]:
    return tuple(sorted({*ids, drive} if listed else set(ids) - {drive}))


def id_of(volume: model.Volume) -> str:
    """A policy need not give its volumes ids."""
    return volume.id or f'{volume.name}@{volume.drives[0]}'


def updated(
    record: Record, found: Sequence[model.Group], read: Collection[str]
) -> Record:
    """Take over what the drives with the ids in ``read`` have just said."""
    staying = tuple(drive for drive in record.drives if not drive.leaving)
    record = dataclasses.replace(record, drives=staying)
    for group in found:
        here = {d.id for d in group.drives if d.disk and d.id in read}
        if here and group.adopted:
            record = _with_volumes(
                _with_drives(record, group, here), group, here
            )
    members = {drive.id for drive in record.drives}
    return dataclasses.replace(
        record,
        failing=tuple(d for d in record.failing if d in members),
        cordoned=tuple(d for d in record.cordoned if d in members),
    )


def _with_drives(record: Record, group: model.Group, here: set[str]) -> Record:
    listed = {drive.id for drive in group.drives}
    drives = {
        drive.id: drive
        for drive in record.drives
        # Each drive of a pool knows all the others.
        if drive.id in listed
        or not group.pooled
        or (drive.group, drive.policy) != (group.name, group.policy)
    } | {
        d.id: Drive(d.id, group.name, group.policy, d.size, d.hardware)
        for d in group.drives
        if d.id in here
    }
    ordered = tuple(drives[key] for key in sorted(drives))
    return dataclasses.replace(record, drives=ordered)


def _with_volumes(
    record: Record, group: model.Group, here: set[str]
) -> Record:
    there = {
        id_of(volume): volume
        for volume in group.volumes
        if volume.drives and (group.pooled or here.issuperset(volume.drives))
    }
    live = {
        key: RecordedVolume(
            key, v.name, group.name, group.policy, _parts(v), v.exclusive
        )
        for key, v in there.items()
        if v.state in (model.READY, model.LOST)
    }
    discarded = tuple(
        old
        for old in record.given_up
        if old.id in live or not here.issuperset(old.drives)
    )
    volumes = {
        volume.id: volume
        for volume in record.volumes
        if volume.id not in there and not here.issuperset(volume.drives)
    } | {key: live[key] for key in live.keys() - {old.id for old in discarded}}
    ordered = tuple(volumes[key] for key in sorted(volumes))
    return dataclasses.replace(record, volumes=ordered, given_up=discarded)


def _parts(volume: model.Volume) -> tuple[model.Part, ...]:
    return volume.parts + tuple(model.Part(d, 0, n) for d, n in volume.shares)


def stamp(state_path: str) -> object:
    """Return what changes whenever the file is written or put back."""
    return documents.stamp(os.path.join(state_path, _FILE_NAME))


def load(state_path: str) -> Record | None:
    """Return None on a host that has never written one."""
    path = os.path.join(state_path, _FILE_NAME)
    try:
        with open(path, 'rb') as file:
            return _parse(file.read())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except documents.Damaged as cause:
        raise errors.Unavailable(
            f'{path} is damaged: {cause}; restore it, or move it away and run '
            '"nova-serials group apply"'
        ) from None
    except documents.UnknownVersion as version:
        raise errors.Unavailable(
            f"This host's record of its drives is in format {version}; "
            'upgrade nova-serials'
        ) from None


@functools.lru_cache(maxsize=4)
def _parse(data: bytes) -> Record:
    document = documents.parse(data)
    documents.check_version(document, {1, *_SINCE.values()})
    del document['version']
    return documents.shaped({key: [] for key in _SINCE} | document, Record)


def save(state_path: str, record: Record) -> None:
    lists = {k: v for k, v in vars(record).items() if v or k not in _SINCE}
    data = documents.encode(max(_SINCE.get(key, 1) for key in lists), lists)
    try:
        os.makedirs(state_path, exist_ok=True)
        files.replace(os.path.join(state_path, _FILE_NAME), data, 0o600)
    except OSError as error:
        raise process.HostError(
            f'Cannot write in {state_path}: {error.strerror}; repair it, or '
            'set [replicas] state_path'
        ) from error
