"""One group's room, asked for by size. The caller holds the host's lock.

A plain volume is only ever given bytes that read as zeros. Bytes that may not
be zeros are first held by a stand-in: a volume of the same name, in the state
``ERASING``. So whatever a kill leaves is a volume that the eraser finishes.
"""

from collections.abc import Collection
from collections.abc import Iterator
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
from nova_serials.groups import names
from nova_serials.groups import progress
from nova_serials.groups import space
from nova_serials.groups import spec as specs
from nova_serials.groups import survey
from nova_serials.host import blockio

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

    def clear(self, parts: Parts) -> None:
        """Take these bytes from retired volumes, which keep the rest."""
        for volume in self.in_the_way(parts):
            self.remove(volume, erased=False)
            rest = extents.subtract(volume.parts, parts)
            pieces = [rest] if self.group.pooled else [(p,) for p in rest]
            for piece in () if space.is_free_space(volume) else pieces:
                if extents.subtract(piece, volume.erased):
                    self.add_stand_in(model.Blueprint(volume.name, piece))

    def add(self, blueprint: model.Blueprint) -> model.Volume:
        with self._changing(blueprint.parts) as driver:
            driver.add(self.group, blueprint)
        return self.find(blueprint.name, blueprint.state, blueprint.parts)

    def add_stand_in(self, blueprint: model.Blueprint) -> model.Volume:
        return self.add(dataclasses.replace(blueprint, state=model.ERASING))

    def grow(self, volume: model.Volume, parts: Parts) -> model.Volume:
        with self._changing([*volume.parts, *parts]) as driver:
            driver.grow(self.current(volume), parts)
        return self.find(volume.name, volume.state, [*volume.parts, *parts])

    def cordon(self, drive: model.Drive, cordoned: bool) -> None:
        whole = [extents.Extent(drive.id, 0, drive.size)]
        with self._changing(whole) as driver:
            movable(self.group, driver).cordon(self.group, drive, cordoned)
        # So that nova-compute reports the group's room at once.
        progress.note_retired(self._host.settings.lock_path)

    def rename(self, volume: model.Volume, name: str) -> None:
        with self._changing(volume.parts) as driver:
            movable(self.group, driver).rename(volume, name)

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
            with self._changing(volume.parts) as driver:
                driver.retire(volume)
        except errors.NoSpace:
            self._retire_without_room(volume)
        else:
            if specs.holds_key(volume.name):
                # A rebuild has yet to take the room over.
                kept = self._host.names.has_set(names.RESERVED, volume.name)
                retired = self.find(volume.name, model.ERASING, volume.parts)
                self.destroy_key(retired, free=not kept)
        finally:
            progress.note_retired(self._host.settings.lock_path)

    def destroy_key(self, retired: model.Volume, free: bool) -> None:
        """Make an encrypted volume noise, which is as good as erased.

        If this fails or is killed, the eraser does it.
        """
        try:
            with self.open_for_erasing(retired) as descriptor:
                # Unmapping could leave the bytes on the medium.
                size = min(encryption.KEY_AREA, retired.size)
                blockio.write_zeros(descriptor, 0, size)
            if free:
                self.remove(retired, erased=False)
        except (exceptions.Error, OSError) as error:
            LOG.error(
                'The key of %s may stay until the volume is erased: %s',
                *(retired.name, error),
            )

    def _retire_without_room(self, volume: model.Volume) -> None:
        """Free space that is not clean is zeroed before anybody gets it."""
        if specs.holds_key(volume.name):
            self.destroy_key(self.current(volume), free=False)
        self.remove(volume, erased=False)
        LOG.warning(
            'Group %s had no room to mark volume %s for erasing. Its data '
            'stays until that free space is zeroed; see "nova-serials group '
            'apply --erase"',
            self._key[0],
            volume.name,
        )

    def forget(self, volume: model.Volume) -> None:
        """Take a lost volume out of its policy's own records."""
        if not volume.remembered:
            # The host's record must have it first.
            self._host.amend(lambda record: record)
            self.remove(volume, erased=False)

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
        with self._changing(volume.parts) as driver:
            if isinstance(driver, backend.Resumable):
                driver.record_erased(volume, parts)
        return not extents.subtract(parts, self.current(volume).erased)

    def remove(self, volume: model.Volume, erased: bool) -> None:
        with self._changing(volume.parts) as driver:
            driver.remove(self.current(volume), erased)

    @contextlib.contextmanager
    def _changing(self, parts: Parts) -> Iterator[backend.Backend]:
        group = self.group
        drives: Collection[str] = {part.drive for part in parts}
        driver = self._host.backend_of(group, drives)
        try:
            yield driver
        finally:
            self._host.read_again(group, drives)

    def _changed_meanwhile(self) -> Changed:
        return Changed(
            f'A drive of group {self._key[0]} changed or went missing '
            'meanwhile; see "nova-serials group list"'
        )
