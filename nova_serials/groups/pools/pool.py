"""One group's room, asked for by size. The caller holds the host's lock.

A plain volume is only ever given bytes that read as zeros. Bytes that may not
be zeros are first held by a stand-in: a volume of the same name, in the state
``ERASING``. So whatever a kill leaves is a volume that the eraser finishes.

A deleted volume's bytes never become plain free space before they are erased.
Where its volume must go first, the drive records those bytes as owed.
"""

from collections.abc import Callable
from collections.abc import Sequence
import contextlib
import dataclasses
import logging

from nova_serials import exceptions
from nova_serials.flavors import encryption
from nova_serials.groups import backend
from nova_serials.groups import errors
from nova_serials.groups import extents
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups.ownership import drive_record
from nova_serials.groups.ownership import rivals
from nova_serials.groups.pools import lost_keys
from nova_serials.groups.pools import space
from nova_serials.groups.pools import write_faults
from nova_serials.groups.reading import progress
from nova_serials.groups.reading import survey
from nova_serials.host import process
from nova_serials.host.devices import blockio
from nova_serials.host.devices import usage
from nova_serials.host.locking import locks

LOG = logging.getLogger(__name__)

Parts = Sequence[extents.Extent]


class Changed(errors.Unavailable):
    """A volume is no longer where it was."""


def movable(group: model.Group, driver: backend.Backend) -> backend.Movable:
    if not isinstance(driver, backend.Movable):
        raise errors.InvalidRequest(
            f'The policy {group.policy} cannot cordon drives or move volumes; '
            'migrate the servers to another host'
        )
    return driver


class Pool:
    def __init__(self, host: survey.Survey, group: model.Group) -> None:
        self._host = host
        self._key = (group.name, group.policy)

    @property
    def group(self) -> model.Group:
        for group in self._host.groups:
            if (group.name, group.policy) == self._key:
                return group
        raise self._changed_meanwhile()

    def find(self, name: str, state: str, parts: Parts) -> model.Volume:
        """Return the volume that has just these bytes, as it is now."""
        for volume in self.group.volumes:
            if (volume.name, volume.state) == (name, state) and (
                extents.merge(volume.parts) == extents.merge(parts)
            ):
                return volume
        raise self._changed_meanwhile()

    def current(self, volume: model.Volume) -> model.Volume:
        return self.find(volume.name, volume.state, volume.parts)

    def in_the_way(self, parts: Parts) -> list[model.Volume]:
        """Return the retired volumes that have some of these bytes."""
        retired = space.retired(self.group)
        return [v for v in retired if extents.within(v.parts, parts)]

    @property
    def can_owe(self) -> bool:
        """Whether a retired volume can give up a part, and keep the rest."""
        driver = self._host.backends[self.group.policy]
        return self.group.in_directory or isinstance(driver, backend.Owing)

    def clear(self, parts: Parts) -> None:
        """Take these bytes from retired volumes, which keep the rest.

        The bytes stay owed until ``trim_owed`` finds a volume on them.
        """
        for volume in self.in_the_way(parts):
            self.dissolve(volume)
            rest = extents.subtract(volume.parts, parts)
            pieces = [rest] if self.group.pooled else [(p,) for p in rest]
            for piece in () if space.is_free_space(volume) else pieces:
                if extents.subtract(piece, volume.erased):
                    # In a full table, the piece stays owed.
                    with contextlib.suppress(errors.NoSpace):
                        self.add_stand_in(model.Blueprint(volume.name, piece))
            # Its other drives are none of the caller's business.
            drives = {part.drive for part in parts}
            self.trim_owed([p for p in rest if p.drive not in drives])

    def dissolve(self, volume: model.Volume) -> None:
        """Remove a volume that is not erased, and go on owing its bytes."""
        dirty = extents.subtract(space.unerased(volume), self.group.clean)
        if not space.is_free_space(volume):
            self._record_owed(dirty, [*self.group.owed, *dirty])
        self.remove(volume, erased=False)

    def trim_owed(self, where: Parts) -> None:
        """Drop from these drives' lists what volumes hold by now."""
        self._record_owed(where, self.group.owed)

    def _record_owed(self, where: Parts, owed: Parts) -> None:
        for drive in sorted({part.drive for part in where}):
            self._record_owed_on(drive, [p for p in owed if p.drive == drive])

    def _record_owed_on(self, drive: str, owed: Parts) -> None:
        def record(driver: backend.Backend) -> None:
            if isinstance(driver, backend.Owing):
                driver.record_owed(self.group, drive, owed)

        self._change([extents.Extent(drive, 0, 0)], record)

    def hold_owed(self, drive: str) -> None:
        """Give the eraser placeholders for what is owed on a drive."""
        group = self.group
        usable = (d.id for d in group.drives if d.disk and not d.problem)
        if drive not in usable or (group.pooled and not group.is_whole):
            return
        for volume in group.volumes:
            # Its other part is on a failing drive.
            if volume.unerasable and drive in volume.drives:
                self.dissolve(volume)
        name = naming.placeholder(naming.DELETED, drive)
        owed = [part for part in self.group.owed if part.drive == drive]
        with contextlib.suppress(errors.NoSpace):
            for part in owed:
                self.add_stand_in(model.Blueprint(name, (part,)))
        self.trim_owed(owed)

    def add(self, blueprint: model.Blueprint) -> model.Volume:
        self.refuse_failing(blueprint.parts)
        self._change(blueprint.parts, lambda d: d.add(self.group, blueprint))
        return self.find(blueprint.name, blueprint.state, blueprint.parts)

    def add_stand_in(self, blueprint: model.Blueprint) -> model.Volume:
        return self.add(dataclasses.replace(blueprint, state=model.ERASING))

    def grow(self, volume: model.Volume, parts: Parts) -> model.Volume:
        whole = [*volume.parts, *parts]
        self.refuse_failing(whole)
        self._change(whole, lambda d: d.grow(self.current(volume), parts))
        return self.find(volume.name, volume.state, whole)

    def cordon(self, drive: model.Drive, cordoned: bool) -> None:
        self._change(
            [extents.Extent(drive.id, 0, drive.size)],
            lambda d: movable(self.group, d).cordon(
                self.group, drive, cordoned
            ),
        )
        # So that nova-compute reports the group's room at once.
        progress.note_retired(self._host.settings.lock_path)

    def rename(self, volume: model.Volume, name: str) -> None:
        self._change(
            volume.parts, lambda d: movable(self.group, d).rename(volume, name)
        )

    def mark_rival(self, volume: model.Volume, rival: str) -> None:
        # Its state and its mark may have changed since it was looked up.
        for now in self.group.volumes:
            if now.id == volume.id and now.rival != rival:
                self._change(
                    now.parts,
                    lambda d: movable(self.group, d).mark_rival(now, rival),  # noqa: B023
                )

    def try_to_mark(self, volume: model.Volume, rival: str) -> bool:
        """Mark a volume unless its drive is away or failing, and tell."""
        if volume.remembered:
            return False
        try:
            self.mark_rival(volume, rival)
        except (exceptions.Error, OSError) as error:
            LOG.info('Cannot mark volume %s: %s', volume.name, error)
            return False
        return True

    def confirm(self, volume: model.Volume) -> bool:
        """Note on the drives that a copy is current, and tell if that worked.

        The host's record must prove it.
        """
        for other in self.group.volumes if volume.rival else ():
            if other.id == volume.rival:
                self.try_to_mark(other, rivals.SUPERSEDED)
        return not volume.rival or self.try_to_mark(volume, '')

    def activate(self, volume: model.Volume) -> model.Volume:
        driver = self._host.backend_of(self.group, volume.drives)
        device = driver.activate(volume)
        if device != volume.device:
            self._host.read_again(self.group, volume.drives)
        return dataclasses.replace(volume, device=device)

    def retire(self, volume: model.Volume) -> None:
        if volume.state == model.LOST:
            self.forget(volume)
            self._host.amend(
                lambda record: record.giving_up(volume, kept=False)
            )
            return
        try:
            self._mark_retired(volume)
        finally:
            progress.note_retired(self._host.settings.lock_path)
        for retired in self._on(volume.parts):
            if naming.parse(volume.name).encrypted:
                # A rebuild has yet to take the room over.
                kept = self._host.names.has_set(locks.RESERVED, volume.name)
                if self.destroy_key(retired, free=not kept):
                    self._host.keyless.add(drive_record.id_of(retired))
        self.warn_if_unerasable(volume)

    def _on(self, parts: Parts) -> list[model.Volume]:
        return [v for v in self.group.volumes if v.parts == parts]

    def _mark_retired(self, volume: model.Volume) -> None:
        try:
            self._change(volume.parts, lambda driver: driver.retire(volume))
        except (errors.NoSpace, write_faults.WriteFailed):
            if self.group.in_directory:
                self.remove(volume, erased=False)
                return
            if volume.device and (user := usage.user_of(volume.device)):
                raise errors.Busy(
                    f'Volume {volume.name} is {user}; stop using it first'
                ) from None
            self._host.amend(
                lambda record: record.giving_up(volume, kept=False)
            )

    def warn_if_unerasable(self, deleted: model.Volume) -> None:
        if self._on(deleted.parts):
            for drive in self.group.failing_among(deleted.drives):
                LOG.warning(
                    'Volume %s is deleted, but it is NOT erased: %s has '
                    'failed a write. Destroy that drive when you take it out',
                    *(deleted.name, drive.disk),
                )

    def destroy_key(self, retired: model.Volume, free: bool) -> bool:
        """Make an encrypted volume noise, which is as good as erased.

        If this fails or is killed, the eraser does it.
        """
        try:
            self.refuse_failing(retired.parts[:1])
            with (
                write_faults.watching(self._host, retired.drives, True),
                self.open_for_erasing(retired) as descriptor,
            ):
                # Unmapping could leave the bytes on the medium.
                size = min(encryption.KEY_AREA, retired.size)
                blockio.write_zeros(descriptor, 0, size)
            if free:
                self.remove(retired, erased=False)
        except (exceptions.Error, OSError) as error:
            LOG.error(
                'The key of %s is NOT destroyed, and stays until the volume '
                'is erased: %s',
                *(retired.name, error),
            )
            return False
        return True

    def forget(self, volume: model.Volume) -> None:
        """Take a lost volume out of its policy's own records."""
        if not volume.remembered:
            # The host's record must have it first.
            self._host.amend(lambda record: record)
            self.dissolve(volume)
            lost_keys.destroy(self.group, volume)

    def has_drives_of(self, volume: model.Volume) -> bool:
        present = {drive.id for drive in self.group.drives if drive.disk}
        return present.issuperset(volume.drives)

    def open_for_erasing(
        self, volume: model.Volume
    ) -> contextlib.AbstractContextManager[int]:
        driver = self._host.backend_of(self.group, volume.drives)
        return driver.open_for_erasing(volume)

    def record_erased(self, volume: model.Volume, parts: Parts) -> bool:
        """Store an erase's progress, and tell whether that has worked."""

        def record(driver: backend.Backend) -> None:
            # Were the record lost, such a volume could be used again.
            if isinstance(driver, backend.Resumable) and not volume.unwanted:
                driver.record_erased(volume, parts)

        self._change(volume.parts, record)
        return not extents.subtract(parts, self.current(volume).erased)

    def remove(self, volume: model.Volume, erased: bool) -> None:
        self._change(
            volume.parts, lambda d: d.remove(self.current(volume), erased)
        )

    def refuse_failing(self, parts: Parts) -> None:
        for drive in self.group.failing_among({p.drive for p in parts}):
            raise write_faults.WriteFailed.of(drive)

    def _change(
        self, parts: Parts, change: Callable[[backend.Backend], None]
    ) -> None:
        """Make one change, and read its drives again.

        A pool writes each change to all its drives, and needs only one.
        """
        group = self.group
        drives = {part.drive for part in parts}
        written = [d for d in group.drives if group.pooled or d.id in drives]
        if all(drive.failing or not drive.disk for drive in written):
            for drive in group.failing_among([d.id for d in written]):
                raise write_faults.WriteFailed.of(drive)
        driver = self._host.backend_of(group, drives)
        try:
            try:
                change(driver)
            finally:
                self._host.read_again(group, drives)
        except (OSError, process.HostError) as error:
            suspects = [drive.id for drive in written]
            if not write_faults.find_out(self._host, suspects, error):
                raise
            self.refuse_failing(parts)
            self._change(parts, change)
        else:
            # LVM lets some changes succeed though a drive has refused them.
            behind = [drive.id for drive in self.group.drives if drive.behind]
            write_faults.find_out(self._host, behind)

    def _changed_meanwhile(self) -> Changed:
        return Changed(
            f'A drive of group {self._key[0]} changed or went missing '
            'meanwhile; see "nova-serials group list"'
        )
