"""Instances' volumes on this host, whether plain or mirrored."""

from collections.abc import Iterable
from collections.abc import Iterator
import contextlib
import dataclasses
import logging
import time

from oslo_config import cfg

from nova_serials import exceptions
from nova_serials.flavors import allocator
from nova_serials.flavors import flavor_specs
from nova_serials.flavors import room
from nova_serials.groups import api
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.replicas import api as replicas_api
from nova_serials.replicas import model as replicas
from nova_serials.servers import disk_lists

LOG = logging.getLogger(__name__)

# QEMU closes its disks a moment after libvirt says that it is gone.
_BUSY_ATTEMPTS = 10
_BUSY_SECONDS = 0.5


class EncryptionWanted(flavor_specs.InvalidFlavor):
    def __init__(self) -> None:
        super().__init__(
            'Ephemeral encryption is on, and disk groups cannot encrypt; '
            f'unset the {flavor_specs.PREFIX} specs, or use a host, flavor '
            'and image without encryption'
        )


@dataclasses.dataclass(frozen=True)
class Held:
    """A volume, or a mirror, that is named after an instance's disk."""

    name: str
    owner: disk_lists.Owner
    group: str
    size: int
    mirrored: bool


class Store:
    def __init__(self, config: cfg.ConfigOpts) -> None:
        self.configured = bool(config.disk_groups.groups_file)
        self.groups = api.DiskGroups.from_config(config)
        self.mirrors = replicas_api.ReplicaSets.from_config(
            config, self.groups
        )

    def held(self, instance_uuid: str | None = None) -> list[Held]:
        found = [
            (volume.name, volume.group, volume.size, False)
            for volume in self.groups.volumes()
            if volume.state != model.FOREIGN
            and not replicas.owner_of(volume.name)
        ]
        found += [(m.name, m.group, m.size, True) for m in self.mirrors.sets()]
        return [
            Held(name, owner, group, size, mirrored)
            for name, group, size, mirrored in dict.fromkeys(found)
            if (owner := disk_lists.owner_of(name))
            and instance_uuid in (None, owner.instance)
        ]

    def open_groups(self, wanted: Iterable[str]) -> dict[str, model.Group]:
        """Return groups that take new disks, or say why one does not."""
        groups = {
            g.name.lower(): g for g in self.groups.scan() if g.configured
        }
        for name in wanted:
            if name not in groups:
                raise errors.GroupNotFound(
                    f'This host has no disk group {name}; add it to the '
                    'groups file, or use another host'
                )
            for names in flavor_specs.collisions(groups):
                if name in names:
                    raise flavor_specs.InvalidFlavor(
                        flavor_specs.describe_collision(names)
                    )
        return groups

    def check_room(self, disk_list: disk_lists.DiskList) -> None:
        disks = _largest_first(disk_list)
        groups = self.open_groups(disk.group for disk in disks)
        for name in {disk.group for disk in disks}:
            requests = [
                room.request(disk.size, disk.exclusive, disk.replicas)
                for disk in disks
                if disk.group == name
            ]
            if not allocator.fits(groups[name].capacity, requests):
                raise errors.NoSpace(
                    f'The disks do not fit on the drives of group {name}; '
                    'free some space, or use another host'
                )

    @contextlib.contextmanager
    def creating(self, disk_list: disk_lists.DiskList) -> Iterator[None]:
        """Make blank volumes, and erase them again if the block fails."""
        self.create(disk_list)
        try:
            yield
        except BaseException:
            self.discard(disk_list)
            raise

    def create(self, disk_list: disk_lists.DiskList) -> None:
        """Make all the volumes, blank, or none."""
        self.open_groups(disk.group for disk in disk_list.values())
        taken = disk_lists.volumes(disk_list) & {h.name for h in self.held()}
        for name in sorted(taken):
            raise errors.Conflict(
                f'Volume {name} exists already, and was left alone; start '
                'the operation again'
            )
        try:
            for disk in _largest_first(disk_list):
                self._create(disk)
        except BaseException:
            self.discard(disk_list)
            raise

    def _create(self, disk: disk_lists.Disk) -> None:
        arguments = (disk.volume, disk.group, disk.size)
        if disk.replicas:
            self.mirrors.create(
                *arguments, disk.replicas, exclusive=disk.exclusive
            )
        else:
            self.groups.create(*arguments, exclusive=disk.exclusive)

    def activate(self, disk: disk_lists.Disk) -> tuple[str, int]:
        """Return the device of a volume that exists, and its present size."""
        volume = self._library(bool(disk.replicas)).activate(disk.volume)
        assert volume.device
        return volume.device, volume.size

    def in_use(self, held: Held) -> str | None:
        return self._library(held.mirrored).in_use(held.name)

    def erase(self, name: str, mirrored: bool) -> None:
        library = self._library(mirrored)
        for _ in range(_BUSY_ATTEMPTS - 1):
            with contextlib.suppress(errors.Busy):
                return library.delete(name, missing_ok=True)
            time.sleep(_BUSY_SECONDS)
        library.delete(name, missing_ok=True)

    def condemn(self, held: Held) -> None:
        """Mark a plain volume, so that its erase outlives a restart."""
        if not held.mirrored:
            # One that QEMU has yet to close is left to the erase.
            with contextlib.suppress(errors.Busy):
                self.groups.delete(held.name, missing_ok=True, wait=False)

    def check_usable(self, names: Iterable[str], to_create: bool) -> None:
        """Refuse a broken group, whose volumes a scan may not even list."""
        wanted = {name.lower() for name in names}
        for group in self.groups.scan() if wanted else ():
            closed = to_create and group.pooled and group.problem
            if group.name.lower() in wanted and (group.broken or closed):
                raise errors.Unavailable(
                    f'Disk group {group.name} must be mended first: '
                    f'{group.problem}'
                )

    def changing(self) -> set[tuple[str, str]]:
        """Return each instance and generation with an erase under way."""
        names = (
            replicas.owner_of(volume.name) or volume.name
            for volume in self.groups.volumes()
            if volume.state == model.ERASING
        )
        owners = filter(None, map(disk_lists.owner_of, names))
        return {(owner.instance, owner.generation) for owner in owners}

    def discard(self, disk_list: disk_lists.DiskList) -> None:
        """Erase what a failure left, without hiding that failure."""
        for disk in disk_list.values():
            try:
                self.erase(disk.volume, bool(disk.replicas))
            except exceptions.Error as error:
                LOG.error('Volume %s stays behind: %s', disk.volume, error)

    def _library(
        self, mirrored: bool
    ) -> api.DiskGroups | replicas_api.ReplicaSets:
        return self.mirrors if mirrored else self.groups


def _largest_first(disk_list: disk_lists.DiskList) -> list[disk_lists.Disk]:
    return sorted(disk_list.values(), key=lambda disk: -disk.size)
