"""Finding a set's volumes in the disk groups, and describing the set."""

from collections.abc import Collection
import dataclasses
import logging

from nova_serials import exceptions
from nova_serials.groups import errors
from nova_serials.groups import model as groups_model
from nova_serials.groups import survey
from nova_serials.groups import volumes
from nova_serials.host import mdadm
from nova_serials.host import process
from nova_serials.host import sysfs
from nova_serials.replicas import copies
from nova_serials.replicas import model
from nova_serials.replicas import records
from nova_serials.replicas import status

LOG = logging.getLogger(__name__)


class Inventory:
    """The groups as they were when last scanned."""

    def __init__(self, settings: records.SetSettings) -> None:
        self.settings = settings
        self._groups: tuple[groups_model.Group, ...] | None = None

    def outdate(self) -> None:
        self._groups = None

    @property
    def groups(self) -> tuple[groups_model.Group, ...]:
        if self._groups is None:
            self._groups = survey.scan(self.settings.groups)
        return self._groups

    def group(self, name: str) -> groups_model.Group:
        return survey.select(self.groups, name)

    def all_volumes(self) -> list[groups_model.Volume]:
        return [volume for group in self.groups for volume in group.volumes]

    def names(self) -> list[str]:
        owners = (model.owner_of(v.name) for v in self.all_volumes())
        on_host = copies.HostCopies(self.settings.state_path).names()
        return sorted(on_host.union(filter(None, owners)))

    def volumes(self, name: str) -> dict[str, groups_model.Volume]:
        """Return the volumes of a set's replicas, by the replicas' ids."""
        return {
            model.id_of(volume.name): volume
            for volume in self.all_volumes()
            if model.owner_of(volume.name) == name
            and volume.state != groups_model.FOREIGN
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
        headers = records.read_headers(self._activate(unknown).values())
        return unknown.keys() - {
            model.id_of(header.volume)
            for header in headers.values()
            if header.uid != record.uid
        }

    def devices(self, name: str) -> dict[str, str]:
        """Activate the replicas that are present, and return their paths."""
        return self._activate(self.volumes(name))

    def _activate(
        self, replicas: dict[str, groups_model.Volume]
    ) -> dict[str, str]:
        devices = {}
        for replica_id, volume in replicas.items():
            if volume.state != groups_model.READY:
                continue
            if not volume.device:
                self.outdate()
                try:
                    volume = volumes.activate(
                        self.settings.groups, volume.name
                    )
                except (exceptions.Error, OSError) as error:
                    LOG.warning('Cannot activate %s: %s', volume.name, error)
            if volume.device:
                devices[replica_id] = volume.device
        return devices

    def unmap_dead(self, name: str) -> None:
        """Deactivate the logical volumes whose drives have been out."""
        for device in self.devices(name).values():
            mapped = mdadm.kernel_name(device)
            if mdadm.has_lost_a_drive(mapped):
                self.outdate()
                process.run(['dmsetup', 'remove', sysfs.node(mapped)])

    def headers(self, name: str) -> records.Headers:
        return records.read_headers(self.devices(name).values())

    def find(self, name: str) -> records.StoredSet | None:
        on_host = copies.HostCopies(self.settings.state_path).read(name)
        record = on_host.record() if on_host else None
        # A running set's members are enough, and a failed drive may hang.
        if record is None or not mdadm.read(record.array):
            record = records.newest(on_host, self.headers(name))
        if record is None:
            return None
        found = records.StoredSet(self.settings, record)
        found.refresh()
        return found

    def get(self, name: str) -> records.StoredSet:
        found = self.find(name)
        if found is None:
            raise not_found(name)
        return found

    def delete(self, name: str, replica_ids: Collection[str]) -> None:
        """Erase and free the volumes of those replicas that are present."""
        found = self.volumes(name)
        devices = self.devices(name)
        for replica_id in sorted(found.keys() & set(replica_ids)):
            self.outdate()
            if replica_id in devices:
                _take_from_md(devices[replica_id])
            volumes.delete(self.settings.groups, found[replica_id].name, None)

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
        return dataclasses.replace(
            record.with_status(replicas=replicas),
            device=sysfs.node(record.array) if running else None,
            size=stored.array.size if stored.array else record.size,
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
        copies.retire(device)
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
        volume=model.volume_name(stored.record.name, replica.id),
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
    leg = stored.mirror.leg(replica.id) if stored.mirror else None
    members = stored.array.members if stored.array else ()
    if leg and any(m.rebuilding and m.name == leg.member for m in members):
        return mdadm.progress(stored.record.array)
    return 0
