"""Finding a set's volumes in the disk groups, and describing the set."""

from collections.abc import Collection
from collections.abc import Iterable
from collections.abc import Iterator
import dataclasses
import logging

from nova_serials import exceptions
from nova_serials.groups import errors
from nova_serials.groups import model as groups_model
from nova_serials.groups import naming
from nova_serials.groups.pools import lookup
from nova_serials.groups.reading import survey
from nova_serials.host import process
from nova_serials.host import sysfs
from nova_serials.host.devices import mdadm
from nova_serials.replicas.record import checks
from nova_serials.replicas.record import copies
from nova_serials.replicas.record import records
from nova_serials.replicas.rules import model
from nova_serials.replicas.rules import status

LOG = logging.getLogger(__name__)


class Inventory:
    """The sets of this host, as one operation sees them."""

    def __init__(
        self,
        settings: records.SetSettings,
        known: survey.Known | None = None,
    ) -> None:
        self.settings = settings
        self.survey = survey.Survey(settings.groups, known)
        self._on_host = copies.HostCopies(settings.state_path)

    def look_again(self, name: str) -> None:
        """Forget what was read before the set's lock was ours."""
        on_host = self._on_host.read(name)
        record = on_host.record() if on_host else None
        if record and mdadm.read(record.array):
            known = (v.name for g in self.survey.found for v in g.volumes)
            near = {v for v in known if naming.mirror_of(v) == name}
            near.update(naming.replica(name, i) for i in record.states)
            with self.survey.locked(*near, shared=True):
                return
        # A set may be started only from all the replicas that there are.
        self.survey.outdate()

    def _replicas(self) -> Iterator[tuple[str, groups_model.Volume]]:
        gone = (groups_model.FOREIGN, groups_model.ERASING, groups_model.STALE)
        for group in self.survey.groups:
            for volume in group.volumes:
                owner = naming.mirror_of(volume.name)
                if owner and volume.state not in gone:
                    yield owner, volume

    def names(self) -> list[str]:
        owners = (owner for owner, _ in self._replicas())
        return sorted(self._on_host.names().union(owners))

    def has_record(self, name: str) -> bool:
        return self._on_host.has(name)

    def is_mirror(self, name: str) -> bool:
        return self.has_record(name) or bool(self.volumes(name))

    def volumes(self, name: str) -> dict[str, groups_model.Volume]:
        """Return the volumes of a set's replicas, by the replicas' ids."""
        return {
            naming.parse(volume.name).id: volume
            for owner, volume in self._replicas()
            if owner == name
        }

    def removed(self, record: model.ReplicaSet) -> set[str]:
        """Return the ids of the replicas that a set no longer knows.

        A drive from another host may bring those of a set of the same name.
        """
        unknown = {
            replica_id: volume
            for replica_id, volume in self.volumes(record.name).items()
            if replica_id not in record.states
        }
        headers = self._peek(unknown.values())
        return unknown.keys() - {
            naming.parse(header.volume).id
            for header in headers.values()
            if header.uid != record.uid
        }

    def _peek(self, found: Iterable[groups_model.Volume]) -> records.Headers:
        """Read headers by their volumes' names, and activate nothing."""
        drives = {d.id: d for g in self.survey.groups for d in g.drives}
        headers = {}
        for volume in found:
            drive, start = drives.get(volume.drives[0]), volume.parts[0].start
            if volume.state == groups_model.LOST:
                header = None
            elif volume.device:
                header = copies.read_header(volume.device)
            elif drive and drive.disk and drive.start is not None:
                header = copies.read_header(drive.disk, drive.start + start)
            else:
                header = None
            if header:
                headers[volume.name] = header
        return headers

    def devices(self, name: str) -> dict[str, str]:
        """Activate the replicas that are present, and return their paths."""
        devices = {}
        for replica_id, volume in self.volumes(name).items():
            if volume.state == groups_model.READY and not volume.device:
                try:
                    (volume,) = lookup.activate(self.survey, [volume.name])
                except (exceptions.Error, OSError) as error:
                    LOG.warning('Cannot activate %s: %s', volume.name, error)
            if volume.state == groups_model.READY and volume.device:
                devices[replica_id] = volume.device
        return devices

    def unmap_dead(self, name: str) -> None:
        """Deactivate the logical volumes whose drives have been out."""
        for device in self.devices(name).values():
            mapped = sysfs.kernel_name(device)
            if sysfs.has_lost_a_drive(mapped):
                self.survey.outdate()
                process.run(['dmsetup', 'remove', sysfs.node(mapped)])

    def headers(self, name: str) -> records.Headers:
        return records.read_headers(self.devices(name).values())

    def _stored(self, name: str) -> records.StoredSet | None:
        on_host = self._on_host.read(name)
        record = on_host.record() if on_host else None
        # A running set's members are enough, and a failed drive may hang.
        if record is None or not mdadm.read(record.array):
            headers = self._peek(self.volumes(name).values())
            record = records.newest(on_host, headers)
        return records.StoredSet(self.settings, record) if record else None

    def observe(self, name: str) -> model.ReplicaSet | None:
        """Describe a set as it is now, and change nothing."""
        stored = self._stored(name)
        if stored is None:
            return None
        stored.observe(self.survey.unresponsive)
        return self.describe(stored)

    def observe_all(self) -> tuple[model.ReplicaSet, ...]:
        found = []
        for name in self.names():
            try:
                found.append(self.observe(name))
            except (exceptions.Error, OSError) as error:
                LOG.warning('Cannot read the replica set %s: %s', name, error)
        return tuple(filter(None, found))

    def find(self, name: str) -> records.StoredSet | None:
        """Return a set, whose record is brought up to date."""
        if not self.has_record(name):
            # Some policies let a header be read only from an active volume.
            self.devices(name)
        stored = self._stored(name)
        if stored:
            stored.refresh()
        return stored

    def get(self, name: str) -> records.StoredSet:
        found = self.find(name)
        if found is None:
            raise not_found(name)
        return found

    def retire(self, name: str, replica_ids: Collection[str]) -> None:
        """Retire the volumes of those replicas that are present."""
        found = self.volumes(name)
        devices = self.devices(name)
        for replica_id in sorted(found.keys() & set(replica_ids)):
            volume = found[replica_id]
            if any(g.failing_among(volume.drives) for g in self.survey.groups):
                stop_strays([volume.device] if volume.device else [])
            elif replica_id in devices:
                _take_from_md(devices[replica_id])
            lookup.retire(self.survey, volume.name)

    def drop_released(self, described: model.ReplicaSet) -> model.ReplicaSet:
        """Forget the removed replicas whose drives have left their group."""
        drives = {d.id for group in self.survey.groups for d in group.drives}
        for replica in described.status.replicas:
            if replica.state == model.REMOVED and replica.drive not in drives:
                self.retire(described.name, [replica.id])
                described = described.without_replica(replica.id)
        return described

    def describe(self, stored: records.StoredSet) -> model.ReplicaSet:
        """Return the record, with all that is not stored."""
        record = (
            stored.record if stored.array else status.stopped(stored.record)
        )
        found = self.volumes(record.name)
        removed = (
            model.Replica(replica_id, model.REMOVED)
            for replica_id in sorted(self.removed(record))
        )
        replicas = tuple(
            _described(replica, stored, found.get(replica.id))
            for replica in (*record.status.replicas, *removed)
        )
        running = stored.array and record.status.phase != model.INIT
        kept = checks.load_all(self.settings.state_path, record)
        differs = checks.is_unresolved(kept, record)
        if differs and record.status.phase == model.HEALTHY:
            record = record.with_status(phase=model.DEGRADED)
        return dataclasses.replace(
            record.with_status(replicas=replicas),
            lost=survey.is_readable(self.survey.groups, record.group)
            and _is_lost(record, found),
            check=kept[-1] if kept else None,
            differs=differs,
            device=sysfs.node(record.array) if running else None,
            size=stored.array.size if stored.array else record.size,
        )


def _is_lost(
    record: model.ReplicaSet, found: dict[str, groups_model.Volume]
) -> bool:
    """Tell whether not even a forced start would find a replica."""
    return record.status.phase not in (model.INIT, model.DELETING) and not any(
        found[i].state == groups_model.READY
        for i in model.ids(record.status.known) & found.keys()
    )


def stop_strays(devices: Collection[str]) -> None:
    """Stop what udev or an initramfs has made of some replicas."""
    process.settle()
    for device in devices:
        for array in mdadm.holding(device):
            if not array.startswith(model.ARRAY_PREFIX):
                mdadm.stop(array)


def _take_from_md(device: str) -> None:
    """Keep udev from assembling a replica again while it is being erased."""
    stop_strays([device])
    if not mdadm.holding(device):
        copies.try_wipe_superblock(device)
        stop_strays([device])


def not_found(name: str) -> errors.VolumeNotFound:
    return errors.VolumeNotFound(
        f'There is no mirrored volume {name}; "nova-serials replica list" '
        'shows those that there are'
    )


def _described(
    replica: model.Replica,
    stored: records.StoredSet,
    volume: groups_model.Volume | None,
) -> model.Replica:
    replica = dataclasses.replace(
        replica,
        volume=naming.replica(stored.record.name, replica.id),
        group=volume.group if volume else stored.record.group,
        progress=_progress(replica, stored),
    )
    if volume is None:
        return replica
    return dataclasses.replace(
        replica,
        drive=next(iter(volume.drives), replica.drive),
        disk=next(iter(volume.disks), None),
        size=volume.size,
    )


def _progress(replica: model.Replica, stored: records.StoredSet) -> int | None:
    if replica.state in (model.HEALTHY, model.DEGRADED):
        return 100
    if replica.state not in (model.PENDING, model.REBUILDING):
        return None
    leg = stored.kernel.leg(replica.id) if stored.kernel else None
    members = stored.array.members if stored.array else ()
    if leg and any(m.rebuilding and m.name == leg.member for m in members):
        return mdadm.progress(stored.record.array)
    return 0
