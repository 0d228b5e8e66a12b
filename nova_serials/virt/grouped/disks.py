"""The life of an instance's grouped disks on this host.

Volumes are made in one place, ``arriving``, under names that are new. All else
goes by the disk list, so a volume that is missing is never made again.
"""

from collections.abc import Callable
from collections.abc import Iterable
from collections.abc import Iterator
import contextlib
import dataclasses
import threading
from typing import Any

from nova import exception
from nova.compute import task_states
import nova.conf
from nova.virt import driver as virt_driver
from nova.virt import hardware
from nova.virt.libvirt import utils as libvirt_utils
from oslo_log import log as logging

from nova_serials import exceptions
from nova_serials.flavors import flavor_specs
from nova_serials.flavors import room
from nova_serials.groups import errors as group_errors
from nova_serials.servers import device_access
from nova_serials.servers import disk_lists
from nova_serials.servers import layouts
from nova_serials.servers import links
from nova_serials.servers import store as stores
from nova_serials.virt import errors
from nova_serials.virt.grouped import image as group_image
from nova_serials.virt.serials import guest_disks

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

_ELSEWHERE = (
    group_errors.NoSpace,
    group_errors.GroupNotFound,
    group_errors.Unavailable,
)


@dataclasses.dataclass(frozen=True)
class _Arrival:
    disk_list: disk_lists.DiskList
    blank: frozenset[str]


class GroupedDisks:
    """:param changed: called whenever the room in a group has changed."""

    def __init__(
        self, driver: Any, store: stores.Store, changed: Callable[[], None]
    ) -> None:
        self._driver = driver
        self._host = CONF.host
        self.store = store
        self.changed = changed
        self.links_path: str = CONF.grouped_disks.links_path
        self._arrivals: dict[str, _Arrival] = {}
        # Or two builds could each get a part of their disks, and both fail.
        self._allocating = threading.Lock()

    @errors.as_fault()
    def disk_list(self, instance: Any) -> disk_lists.DiskList:
        disk_list = disk_lists.load(directory_of(instance))
        if disk_list or not flavor_specs.names_groups(
            instance.flavor.extra_specs
        ):
            return disk_list
        return self._recover(instance)

    def _recover(self, instance: Any) -> disk_lists.DiskList:
        asked = room.disks_of(instance.flavor)
        assert asked
        info = guest_disks.load_block_device_info(instance)
        wanted = layouts.sizes(asked, mappings_of(self._driver, info))
        if not wanted:
            return {}
        found = {h.name: h.size for h in self.store.held(instance.uuid)}
        stock = self._driver.image_backend
        # A driver that knew nothing of groups may have built it.
        if not found and all(
            stock.by_name(instance, name).exists() for name in wanted
        ):
            return {}
        disk_list = layouts.recovered(instance.uuid, asked, wanted, found)
        disk_lists.save(directory_of(instance), disk_list)
        LOG.warning(
            'Recovered the list of grouped disks from the drives.',
            instance=instance,
        )
        return disk_list

    def paths(self, instance: Any, disks: Iterable[str]) -> dict[str, str]:
        return {
            name: links.path(self.links_path, instance.uuid, name)
            for name in disks
        }

    @errors.as_fault()
    def attach(
        self, instance: Any, disk_list: disk_lists.DiskList
    ) -> dict[str, tuple[str, int]]:
        """Link volumes, which must exist; return each device and size."""
        if not disk_list:
            return {}
        active = {}
        for name, disk in disk_list.items():
            try:
                active[name] = self.store.activate(disk)
            except group_errors.NotFound as error:
                raise layouts.MissingDisk(
                    f'{name} is missing from disk group {disk.group}, and was '
                    f'not made anew. {error}'
                ) from error
        devices = {name: device for name, (device, _) in active.items()}
        device_access.set_links(self.links_path, instance.uuid, devices)
        return active

    def unlink(self, instance: Any) -> None:
        device_access.set_links(self.links_path, instance.uuid, {})

    def attach_for(self, instance: Any, xml: str) -> None:
        """Link the disks of a domain; a rescue may need only the root."""
        if self.links_path not in xml:
            return
        disk_list = self.disk_list(instance)
        paths = self.paths(instance, disk_list)
        self.attach(
            instance,
            {
                name: disk
                for name, disk in disk_list.items()
                if f'"{paths[name]}"' in xml or f"'{paths[name]}'" in xml
            },
        )

    def route(self, instance: Any, disk_mapping: Any) -> None:
        if disk_list := self.disk_list(instance):
            group_image.route(disk_mapping, self.paths(instance, disk_list))

    def without_grouped(self, devices: Iterable[Any]) -> list[Any]:
        return [
            device
            for device in devices
            if not links.is_link(
                self.links_path, getattr(device, 'source_path', None)
            )
        ]

    def let_writes_end(self, instance: Any) -> None:
        """QEMU cannot die while a mirror without quorum holds its write."""
        try:
            for disk in disk_lists.load(directory_of(instance)).values():
                if disk.replicas:
                    with contextlib.suppress(group_errors.NotFound):
                        self.store.mirrors.resume(disk.volume)
        except exceptions.Error as error:
            LOG.warning('%s', error, instance=instance)

    def plan(
        self, instance: Any, image_meta: Any, info: Any
    ) -> disk_lists.DiskList:
        """Lay out new disks, or refuse a flavor that cannot have them."""
        asked = checked_disks(instance, instance.flavor, image_meta)
        if asked is None:
            return {}
        sizes = layouts.sizes(asked, mappings_of(self._driver, info))
        return layouts.lay_out(instance.uuid, asked, sizes)

    @errors.as_fault()
    def check_rebuild(self, instance: Any, image_meta: Any) -> None:
        """Refuse now what would fail once the old disks are erased."""
        if asked := checked_disks(instance, instance.flavor, image_meta):
            names = [asked.groups[r] for r in asked.groups if asked.sizes[r]]
            self.store.open_groups(names)
            self.store.check_usable(names, to_create=True)

    @contextlib.contextmanager
    def building(
        self, instance: Any, image_meta: Any, info: Any
    ) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with errors.as_fault(), _as_build_failure(instance, self._host):
                disk_list = self.plan(instance, image_meta, info)
                stack.enter_context(self.arriving(instance, disk_list))
            stack.enter_context(self.expecting(instance, disk_list, disk_list))
            yield

    @contextlib.contextmanager
    def arriving(
        self, instance: Any, disk_list: disk_lists.DiskList
    ) -> Iterator[None]:
        """Make and link blank volumes, which a failure takes away again."""
        if not disk_list:
            yield
            return
        try:
            with self._allocating:
                self.store.create(disk_list)
        finally:
            self.changed()
        try:
            self.attach(instance, disk_list)
            yield
        except BaseException:
            try:
                self.erase(
                    instance, disk_lists.volumes(disk_list).__contains__
                )
            except exceptions.Error as error:
                LOG.error('%s', error, instance=instance)
            raise

    @contextlib.contextmanager
    def expecting(
        self,
        instance: Any,
        disk_list: disk_lists.DiskList,
        blank: Iterable[str],
    ) -> Iterator[None]:
        """Have ``filling`` use these volumes, and fill the blank ones."""
        self._arrivals[instance.uuid] = _Arrival(disk_list, frozenset(blank))
        try:
            yield
        finally:
            self._arrivals.pop(instance.uuid, None)

    @contextlib.contextmanager
    def filling(self, instance: Any, disk_mapping: Any) -> Iterator[None]:
        arrival = self._arrivals.get(instance.uuid)
        if arrival is None:
            yield
            return
        paths = self.paths(instance, arrival.disk_list)
        group_image.route(disk_mapping, paths, arrival.blank)
        yield
        # Only now, since Nova cleans up a directory only if it has made it.
        disk_lists.save(directory_of(instance), arrival.disk_list)

    def erase(
        self,
        instance: Any,
        chosen: Callable[[str], bool] = bool,
        unlink: bool = True,
        wait: bool = True,
    ) -> None:
        """Erase the instance's volumes on this host, or the chosen ones."""
        if unlink:
            # First, or a link could come to lead to another tenant's volume.
            device_access.set_links(self.links_path, instance.uuid, {})
        directory = directory_of(instance)
        listed: disk_lists.DiskList = {}
        with contextlib.suppress(disk_lists.InvalidDiskList):
            listed = disk_lists.load(directory)
        doomed = [h for h in self.store.held(instance.uuid) if chosen(h.name)]
        if wait:
            self._erase(doomed)
        elif doomed:
            for held in doomed:
                self.store.condemn(held)
            threading.Thread(
                target=self._erase_or_log, args=[doomed], daemon=True
            ).start()
        self.store.check_usable(
            (disk.group for disk in listed.values() if chosen(disk.volume)),
            to_create=False,
        )
        # On shared storage the disk list may be another host's by now.
        if disk_lists.volumes(listed) & {held.name for held in doomed}:
            disk_lists.save(directory, {})

    def _erase(self, doomed: list[stores.Held]) -> None:
        failures = []
        for held in doomed:
            try:
                self.store.erase(held.name, held.mirrored)
            except exceptions.Error as error:
                failures.append(error)
        if doomed:
            self.changed()
        if failures:
            raise failures[0]

    def _erase_or_log(self, doomed: list[stores.Held]) -> None:
        try:
            self._erase(doomed)
        except exceptions.Error as error:
            LOG.error('Volumes stay behind: %s', error)


def directory_of(instance: Any) -> str:
    return str(libvirt_utils.get_instance_path(instance))


def mappings_of(driver: Any, info: Any) -> layouts.Mappings:
    swap = virt_driver.block_device_info_get_swap(info)
    return layouts.Mappings(
        local_root=not driver._is_booted_from_volume(info),
        ephemeral_gb=[
            device['size']
            for device in virt_driver.block_device_info_get_ephemerals(info)
        ],
        swap_mb=swap['swap_size'] if virt_driver.swap_is_usable(swap) else 0,
    )


def checked_disks(
    instance: Any, flavor: Any, image_meta: Any
) -> flavor_specs.FlavorDisks | None:
    """Return a flavor's wish, unless it is wrong or this host must refuse."""
    asked = room.disks_of(flavor)
    if asked is None:
        return None
    asked.check(flavor.extra_specs)
    if (
        CONF.ephemeral_storage_encryption.enabled
        or instance.ephemeral_key_uuid
        or hardware.get_ephemeral_encryption_constraint(flavor, image_meta)
    ):
        raise stores.EncryptionWanted()
    if CONF.libvirt.virt_type not in ('kvm', 'qemu'):
        raise flavor_specs.InvalidFlavor(
            'Disk groups need [libvirt] virt_type kvm or qemu; use a flavor '
            'without groups'
        )
    return asked


@contextlib.contextmanager
def _as_build_failure(instance: Any, host: str) -> Iterator[None]:
    try:
        yield
    except flavor_specs.InvalidFlavor as error:
        raise exception.BuildAbortException(
            instance_uuid=instance.uuid, reason=str(error)
        ) from error
    except _ELSEWHERE as error:
        rebuilding = instance.task_state == task_states.REBUILD_SPAWNING
        if rebuilding and instance.host == host:
            # Nova would take it for an evacuation that was turned away, drop
            # the allocation and call the server active.
            raise
        raise exception.ComputeResourcesUnavailable(
            reason=str(error)
        ) from error
