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
import json
import os
from typing import Any

from nova_serials.groups import errors
from nova_serials.groups import extents
from nova_serials.groups import model
from nova_serials.groups import spec as specs
from nova_serials.host import files
from nova_serials.host import hardware
from nova_serials.host import process

_VERSION = 1
# A release that cannot finish a move must not use either copy.
_VERSION_WITH_MOVES = 2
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
class Volume:
    id: str
    name: str
    group: str
    policy: str
    parts: tuple[extents.Extent, ...]
    exclusive: bool

    @property
    def drives(self) -> set[str]:
        return {part.drive for part in self.parts}


@dataclasses.dataclass(frozen=True)
class GivenUp:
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


@dataclasses.dataclass(frozen=True)
class Record:
    drives: tuple[Drive, ...] = ()
    volumes: tuple[Volume, ...] = ()
    given_up: tuple[GivenUp, ...] = ()
    #: The blank volumes that replace lost ones, until they are formatted.
    recreated: tuple[specs.VolumeSpec, ...] = ()
    #: The groups of which the first record found no drive, and none since.
    awaited: tuple[str, ...] = ()
    moves: tuple[Move, ...] = ()

    def moving(self, move: Move) -> 'Record':
        others = self.moved(move.name).moves
        return dataclasses.replace(self, moves=(*others, move))

    def moved(self, name: str) -> 'Record':
        others = (move for move in self.moves if move.name != name)
        return dataclasses.replace(self, moves=tuple(others))

    def leaving(self, drive: str) -> 'Record':
        drives = (
            dataclasses.replace(d, leaving=True) if d.id == drive else d
            for d in self.drives
        )
        return dataclasses.replace(self, drives=tuple(drives))

    def giving_up(self, volume: model.Volume, kept: bool) -> 'Record':
        given_up = GivenUp(id_of(volume), volume.name, volume.drives, kept)
        return dataclasses.replace(
            self,
            volumes=tuple(v for v in self.volumes if v.id != given_up.id),
            given_up=(*self.taking_back(given_up.id).given_up, given_up),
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
        given_up = (
            dataclasses.replace(old, kept=False) if chosen(old.name) else old
            for old in self.given_up
        )
        return dataclasses.replace(self, given_up=tuple(given_up))


def id_of(volume: model.Volume) -> str:
    """A policy need not give its volumes ids."""
    return volume.id or f'{volume.name}@{volume.parts[0].drive}'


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
    return record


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
    awaited = tuple(name for name in record.awaited if name != group.name)
    return dataclasses.replace(record, drives=ordered, awaited=awaited)


def _with_volumes(
    record: Record, group: model.Group, here: set[str]
) -> Record:
    there = {
        id_of(volume): volume
        for volume in group.volumes
        if volume.parts and (group.pooled or here.issuperset(volume.drives))
    }
    live = {
        key: Volume(
            key, v.name, group.name, group.policy, v.parts, v.exclusive
        )
        for key, v in there.items()
        if v.state in (model.READY, model.LOST)
    }
    given_up = tuple(
        old
        for old in record.given_up
        if old.id in live or not here.issuperset(old.drives)
    )
    volumes = {
        volume.id: volume
        for volume in record.volumes
        if volume.id not in there and not here.issuperset(volume.drives)
    } | {key: live[key] for key in live.keys() - {old.id for old in given_up}}
    ordered = tuple(volumes[key] for key in sorted(volumes))
    return dataclasses.replace(record, volumes=ordered, given_up=given_up)


def load(state_path: str) -> Record | None:
    """Return None on a host that has never written one."""
    path = os.path.join(state_path, _FILE_NAME)
    try:
        with open(path, 'rb') as file:
            return _parse(file.read())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (KeyError, TypeError, ValueError, errors.InvalidRequest) as error:
        raise errors.Unavailable(
            f'{path} is damaged ({error!r}); move it away, and run '
            '"nova-serials group apply"'
        ) from None


@functools.lru_cache(maxsize=4)
def _parse(data: bytes) -> Record:
    document = json.loads(data)
    if document['version'] not in (_VERSION, _VERSION_WITH_MOVES):
        raise errors.Unavailable(
            f"This host's record of its drives is in format "
            f'{document["version"]}; upgrade nova-serials'
        )
    return Record(
        tuple(
            Drive(**d | {'hardware': hardware.Hardware(**d['hardware'])})
            for d in document['drives']
        ),
        tuple(
            Volume(
                **v | {'parts': tuple(extents.Extent(**p) for p in v['parts'])}
            )
            for v in document['volumes']
        ),
        tuple(
            GivenUp(**old | {'drives': tuple(old['drives'])})
            for old in document['given_up']
        ),
        tuple(specs.VolumeSpec(**spec) for spec in document['recreated']),
        tuple(document['awaited']),
        tuple(Move(**move) for move in document.get('moves', ())),
    )


def save(state_path: str, record: Record) -> None:
    document: dict[str, Any] = {'version': _VERSION, **vars(record)}
    if record.moves:
        document['version'] = _VERSION_WITH_MOVES
    else:
        del document['moves']
    try:
        os.makedirs(state_path, exist_ok=True)
        files.replace(
            os.path.join(state_path, _FILE_NAME),
            json.dumps(document, default=vars).encode(),
            0o600,
        )
    except OSError as error:
        raise process.HostError(
            f'Cannot write in {state_path}: {error.strerror}; repair it, or '
            'set [replicas] state_path'
        ) from error
