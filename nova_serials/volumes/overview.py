"""This host's groups, drives, volumes and mirrors at one moment.

Taking an overview changes nothing: it activates no volume, stores no record
and finishes no change.
"""

import dataclasses

from nova_serials.flavors import encryption
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups import shares
from nova_serials.groups import spec as specs
from nova_serials.groups.ownership import rivals
from nova_serials.groups.pools import journal
from nova_serials.groups.pools import space
from nova_serials.groups.pools.shared import finding
from nova_serials.groups.pools.shared import record as records
from nova_serials.groups.reading import progress
from nova_serials.groups.reading import survey
from nova_serials.host.qemu.access import Access
from nova_serials.host.qemu.access import Cluster
from nova_serials.host.qemu.access import Kind
from nova_serials.replicas.record import inventory
from nova_serials.replicas.rules import model as sets

UNERASED = 'unerased'


@dataclasses.dataclass(frozen=True)
class VolumeInfo:
    """A volume as its user sees it, whether plain or mirrored."""

    name: str
    group: str
    size: int
    #: The block device, or None until the volume is activated.
    device: str | None
    disks: tuple[str, ...]
    exclusive: bool
    state: str
    replicas: int | None = None
    #: It is new, and waits for zeros.
    reserved: bool = False
    #: It is deleted, and a failing drive keeps it from being erased.
    unerasable: bool = False
    #: What ``device`` is.
    medium: str = model.BLOCK
    #: What the record says of a shared volume, and where its image is.
    entry: records.Entry | None = None
    cluster: Cluster | None = None

    @property
    def shared(self) -> bool:
        return self.entry is not None

    @property
    def stored(self) -> Access:
        """Return the access to an active volume, below any encryption."""
        assert self.device
        kind = Kind(self.medium)
        return Access(
            self.name, self.size, kind, self.device, cluster=self.cluster
        )

    @property
    def shown_state(self) -> str:
        return UNERASED if self.unerasable else self.state

    @classmethod
    def of_shared(cls, entry: records.Entry, cluster: Cluster) -> 'VolumeInfo':
        """Its ``device`` is the place of its image, and is no path."""
        return cls(
            entry.name,
            entry.group,
            entry.guest_size,
            entry.image.place,
            (entry.image.pool,),
            exclusive=False,
            state=model.READY,
            replicas=entry.image.copies,
            medium=model.NETWORK,
            entry=entry,
            cluster=cluster,
        )

    @classmethod
    def of(cls, found: model.Volume | sets.ReplicaSet) -> 'VolumeInfo':
        if isinstance(found, model.Volume):
            state, count, reserved = found.state, None, found.reserved
        else:
            whole = found.healthy == len(found.spec.known)
            state = model.READY if whole and not found.differs else 'degraded'
            state = state if found.device else found.status.phase.lower()
            state = model.LOST if found.lost else state
            count, reserved = found.spec.replication_factor, False
        # Part of a retired volume may have gone to another.
        size = found.size
        if state != model.ERASING or reserved:
            size = encryption.guest_size(size, naming.is_encrypted(found.name))
        return cls(
            found.name,
            found.group,
            size,
            found.device,
            found.disks,
            found.exclusive,
            state,
            count,
            reserved,
            unerasable=isinstance(found, model.Volume) and found.unerasable,
            medium=getattr(found, 'medium', model.BLOCK),
        )


@dataclasses.dataclass(frozen=True)
class Backlog:
    """What is left to erase on one drive."""

    drive: str
    size: int
    #: In bytes a second, or None while nothing erases the drive.
    rate: int | None = None

    @property
    def seconds(self) -> int | None:
        return -(-self.size // self.rate) if self.rate else None


@dataclasses.dataclass(frozen=True)
class Overview:
    groups: tuple[model.Group, ...] = ()
    mirrors: tuple[sets.ReplicaSet, ...] = ()
    #: Of the drives that have something to erase.
    backlogs: tuple[Backlog, ...] = ()
    #: The paths of the disks that do not answer.
    unresponsive: tuple[str, ...] = ()
    #: ``Volumes.last_retired``, from before the drives were read.
    last_retired: int = 0
    #: Each disk whose label is not trusted, with the reason.
    untrusted: tuple[tuple[str, str], ...] = ()
    #: The volumes that replace lost ones, whether made yet or not.
    recreated: tuple[specs.VolumeSpec, ...] = ()
    moves: tuple[journal.Move, ...] = ()
    #: Each volume whose current copy is not known, with what to do.
    doubts: tuple[tuple[str, str], ...] = ()
    #: The paths among ``untrusted`` that this host has released.
    kept_out: tuple[str, ...] = ()
    #: The shared volumes that this host was the last to take. A group that is
    #: unavailable lists none.
    shared: tuple[VolumeInfo, ...] = ()

    def is_copy(self, name: str) -> bool:
        return any(move.copy == name for move in self.moves)

    def group(self, name: str) -> model.Group:
        return survey.select(self.groups, name)

    @property
    def volumes(self) -> list[VolumeInfo]:
        """The volumes, with each mirror in place of its replicas."""
        inside = {r.volume for m in self.mirrors for r in m.status.replicas}
        every = (volume for group in self.groups for volume in group.volumes)
        plain = [
            dataclasses.replace(volume, state=model.COPY)
            if self.is_copy(volume.name)
            else volume
            for volume in every
            if volume.name not in inside
        ]
        found = [*map(VolumeInfo.of, plain), *map(VolumeInfo.of, self.mirrors)]
        found += self.shared
        gone = (model.ERASING, model.STALE)
        made = {volume.name for volume in found if volume.state not in gone}
        # "volume recreate" was interrupted: the old volume is dropped, and the
        # new one does not exist yet.
        return found + [
            VolumeInfo(
                s.name,
                s.group,
                s.size,
                None,
                (),
                s.exclusive,
                model.LOST,
                s.replicas,
            )
            for s in self.recreated
            if s.name not in made and survey.is_readable(self.groups, s.group)
        ]

    @property
    def lost(self) -> list[VolumeInfo]:
        return [v for v in self.volumes if v.state == model.LOST]

    def division(self) -> shares.Division:
        """Work out the share of each volume, and what is left for the host."""
        moving = {move.copy: move.name for move in self.moves}
        return shares.divide(shares.drives_of(self.groups, moving))

    def backlog(self, drive: str) -> Backlog:
        found = (each for each in self.backlogs if each.drive == drive)
        return next(found, Backlog(drive, 0))


def with_shared(local: Overview, settings: model.Settings) -> Overview:
    """Add the shared groups. The caller does not hold the host's lock."""
    found = [finding.look(settings, spec) for spec in settings.shared]
    names = [spec.name for spec in settings.groups]
    groups = sorted(
        [*(group for group, _ in found), *local.groups],
        key=lambda g: names.index(g.name) if g.name in names else len(names),
    )
    volumes = (
        VolumeInfo.of_shared(entry, settings.cluster)
        for _, entries in found
        for entry in entries
    )
    return dataclasses.replace(
        local, groups=tuple(groups), shared=tuple(volumes)
    )


def take(view: inventory.Inventory) -> Overview:
    """Return the local groups alone."""
    settings = view.settings.groups
    last_retired = progress.last_retired(settings.lock_path)
    groups = tuple(map(space.now, view.survey.groups))
    backlogs = []
    worked_on = {
        drive
        for group in view.survey.groups
        for volume in group.volumes
        if volume.state == model.ERASING
        and view.survey.names.is_locked(volume.name)
        for drive in volume.drives
    }
    for group in groups:
        for drive in (drive.id for drive in group.drives if drive.disk):
            if size := space.backlog(group, drive, settings.erase_ahead):
                going = (
                    progress.read(settings.lock_path, drive)
                    if drive in worked_on
                    else None
                )
                # An erase is not over until its volume is gone.
                size = max(size - (going.unrecorded if going else 0), 1)
                backlogs.append(
                    Backlog(drive, size, going.rate if going else None)
                )
    unresponsive = tuple(sorted(view.survey.unresponsive))
    whole = view.survey.whole
    return Overview(
        groups,
        view.observe_all(),
        tuple(backlogs),
        unresponsive,
        last_retired,
        tuple((path, whole.refused[path]) for path in sorted(whole.untrusted)),
        view.survey.record.recreated,
        view.survey.record.moves,
        tuple(rivals.doubts(groups, view.survey.record)),
        tuple(filter(view.survey.kept_out, sorted(whole.untrusted))),
    )
