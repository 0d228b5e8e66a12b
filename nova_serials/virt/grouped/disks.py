"""The life of an instance's grouped disks on this host.

Volumes are made in one place, ``arriving``, under names that are new. All else
goes by the disk list, so only an operator makes a missing volume again.
``shared.py`` tells who holds and removes those that every host reaches.
"""

from collections.abc import Callable
from collections.abc import Iterable
from collections.abc import Iterator
import contextlib
import dataclasses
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
from nova_serials.host import process
from nova_serials.host.qemu.access import Access
from nova_serials.identity import domain as domains
from nova_serials.identity import names as disk_names
from nova_serials.moves.drives.server_lock import Need
from nova_serials.servers import admission
from nova_serials.servers import disk_lists
from nova_serials.servers import holding
from nova_serials.servers import layouts
from nova_serials.servers import links
from nova_serials.servers import lost_disks
from nova_serials.servers import payment
from nova_serials.servers import preserved
from nova_serials.servers import saved_xml
from nova_serials.servers import unfilled
from nova_serials.virt import errors
from nova_serials.virt.grouped import room_guard
from nova_serials.virt.grouped import server_locks
from nova_serials.virt.grouped import shared
from nova_serials.virt.grouped import sizes
from nova_serials.virt.grouped.images import guest_keys
from nova_serials.virt.grouped.images import image as group_image
from nova_serials.virt.serials import guest_disks
from nova_serials.volumes import api
from nova_serials.volumes import keys as volume_keys
from nova_serials.volumes import layers

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

_ELSEWHERE = (
    group_errors.NoSpace,
    group_errors.GroupNotFound,
    group_errors.Unavailable,
)
_STOPS_THAT_NEED_DISKS = (task_states.RESCUING, task_states.SHELVING)
_STOPS_THAT_NEED_KEYS = (*_STOPS_THAT_NEED_DISKS, task_states.RESIZE_MIGRATING)


@dataclasses.dataclass(frozen=True)
class _Arrival:
    disk_list: disk_lists.DiskList
    blank: frozenset[str]
    #: The disks that are files, and are whole as they are.
    files: frozenset[str]
    #: A move records its shared disks itself.
    is_build: bool


class GroupedDisks:
    """:param changed: called whenever the room in a group has changed."""

    def __init__(
        self, driver: Any, volumes: api.Volumes, changed: Callable[[], None]
    ) -> None:
        self._driver = driver
        self._host = CONF.host
        self.volumes = volumes
        self.changed = changed
        self.locks = server_locks.ServerLocks(driver, volumes)
        self.keys = guest_keys.GuestKeys(driver, volumes)
        self.shared = shared.SharedDisks(driver, volumes, self.keys, changed)
        self.links_path = volumes.links_path
        #: A move has them open, and retires them itself. Their drive may hang.
        self.being_filled: set[str] = set()
        self._arrivals: dict[str, _Arrival] = {}
        # By local volume, so that making a domain's XML reads no drive again.
        self._accesses: dict[str, Access] = {}
        # By instance: the old volumes of a rebuild, which keep its room.
        self._replaced: dict[str, list[str]] = {}

    @errors.as_fault()
    def disk_list(self, instance: Any) -> disk_lists.DiskList:
        disk_list = disk_lists.load(directory_of(instance))
        if disk_list or not flavor_specs.names_groups(
            instance.flavor.extra_specs
        ):
            return disk_list
        try:
            return self._recover(instance)
        except layouts.MissingDisk:
            if not preserved.load(directory_of(instance)):
                raise
        raise layouts.MissingDisk(
            "The server's last rebuild broke off, and its ephemeral disks are "
            'unharmed; rebuild it again with --preserve-ephemeral'
        )

    def _recover(self, instance: Any) -> disk_lists.DiskList:
        asked = room.disks_of(instance.flavor)
        assert asked
        info = guest_disks.load_block_device_info(instance)
        wanted = layouts.sizes(asked, mappings_of(self._driver, info))
        if not wanted:
            return {}
        kept = holding.disks_in(self.shared.entries(instance, asked.shared))
        owned = disk_lists.owned(self.volumes.overview(), instance.uuid)
        unfilled.refuse(
            directory_of(instance), [volume.name for volume in owned.values()]
        )
        found = {owner: volume.size for owner, volume in owned.items()}
        stock = self._driver.image_backend
        # A driver that knew nothing of groups may have built it.
        if not (found or kept) and all(
            stock.by_name(instance, name).exists() for name in wanted
        ):
            return {}
        disk_list = kept
        if local := wanted.keys() - kept.keys():
            disk_list |= layouts.recovered(instance.uuid, asked, local, found)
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
        self, instance: Any, disk_list: disk_lists.DiskList, keys: bool = True
    ) -> dict[str, Access]:
        """Activate and link volumes, which must exist.

        :param keys: QEMU may have to open them again.
        """
        if not disk_list:
            return {}
        names = [disk.name for disk in disk_list.values()]
        with (
            self.naming_the_missing(disk_list),
            self.locks.cancelling(instance),
        ):
            active = links.replace(self.volumes, instance.uuid, names)
        attached = dict(zip(disk_list, active, strict=True))
        for name, access in attached.items():
            if not access.shared:
                self._accesses[access.name] = access
            if access.unformatted:
                self._driver._restores.fill_recreated(
                    instance, name, disk_list[name]
                )
        if keys:
            self.keys.give(names)
        return attached

    @contextlib.contextmanager
    def naming_the_missing(
        self, disk_list: disk_lists.DiskList
    ) -> Iterator[None]:
        try:
            yield
        except (group_errors.NotFound, group_errors.Unavailable) as error:
            overview = self.volumes.overview()
            lost = {volume.name for volume in overview.lost}
            there = {volume.name for volume in overview.volumes}
            there |= disk_lists.volumes(self.shared.of(disk_list))
            for name, disk in disk_list.items():
                if disk.name in lost or disk.name not in there:
                    why = (
                        lost_disks.fix(disk.name, overview)
                        if disk.name in lost
                        else error
                    )
                    raise layouts.MissingDisk(
                        f'{name} is missing from disk group {disk.group}, and '
                        f'was not recreated. {why}'
                    ) from error
            raise

    def accesses(self, disk_list: disk_lists.DiskList) -> dict[str, Access]:
        """Describe each disk. The guest's start reports one that is lost."""
        fresh = self.shared.accesses(disk_list)
        local = {d.name for name, d in disk_list.items() if name not in fresh}
        for name in local - self._accesses.keys():
            with contextlib.suppress(exceptions.Error):
                (self._accesses[name],) = self.volumes.activate([name])
        return {
            name: fresh.get(name)
            or self._accesses.get(disk.name)
            or layers.presumed(self.volumes.groups, disk)
            for name, disk in disk_list.items()
        }

    @errors.as_fault()
    def unlock(self, instance: Any) -> None:
        """Give libvirt the keys, or refuse while the guest still has them."""
        for name in disk_lists.volumes(listed_for(instance)):
            try:
                self.keys.give([name])
            except volume_keys.NoKey:
                raise
            except exceptions.Error as error:
                # A rescue can do without a lost disk.
                LOG.warning('%s', error, instance=instance)

    def stopping(self, instance: Any) -> None:
        """Nova stops a guest before it tells the driver what is to follow."""
        if instance.task_state in _STOPS_THAT_NEED_DISKS:
            self.shared.take(instance)
        if instance.task_state in _STOPS_THAT_NEED_KEYS:
            self.unlock(instance)

    def unlink(self, instance: Any) -> None:
        with self.locks.cancelling(instance, Need.NOTHING):
            links.remove(self.volumes, instance.uuid)

    def require(self, instance: Any) -> None:
        """Find out while the guest still runs that it could not start."""
        disk_list = self.disk_list(instance)
        self.shared.take(instance)
        self.attach(instance, disk_list)

    def _are_in(self, xml: str) -> bool:
        return self.links_path in xml or disk_names.SHARED in xml

    @contextlib.contextmanager
    def starting(self, instance: Any, xml: str) -> Iterator[str]:
        """Link the disks of a domain, and keep them there for QEMU.

        Yields the XML, with the images that its shared disks have now.
        """
        if not self._are_in(xml):
            yield xml
            return
        disk_list = self.disk_list(instance)
        # A rescue may need only the root.
        used = {
            name: disk_list[name]
            for name, disk in domains.parse(xml).local_disks.items()
            if name in disk_list and self._are_in(disk.source or '')
        }
        self.shared.take(instance)
        accesses = self.attach(instance, used)
        xml = saved_xml.updated(xml, accesses)
        if self.shared.of(used):
            self.shared.update_saved_memory(instance, accesses)
        with self._held_open(used):
            # A new image has no gaps, and the check grows with its data.
            is_new = instance.uuid in self._arrivals
            old = self._preserved(instance) if is_new else used
            self.keys.before_start(disk_lists.volumes(old))
            yield xml

    @contextlib.contextmanager
    def _held_open(self, disk_list: disk_lists.DiskList) -> Iterator[None]:
        with errors.as_fault():
            names = disk_lists.volumes(self.shared.local(disk_list))
            with self.volumes.held_open(names):
                yield

    def route(self, instance: Any, disk_mapping: Any) -> None:
        disk_list = self.disk_list(instance)
        paths = self.paths(instance, disk_list)
        group_image.route(disk_mapping, paths, self.accesses(disk_list))

    def guarded(self, instance: Any, xml: str) -> str:
        """Return a domain's XML with what keeps each disk inside its room."""
        if not self._are_in(xml):
            return xml
        accesses = self.accesses(self.disk_list(instance))
        paths = self.paths(instance, accesses)
        return room_guard.guarded(
            xml,
            self._driver._host.has_min_version(hv_ver=room_guard.FIRM_QEMU),
            {paths[name]: accesses[name] for name in accesses},
        )

    def reallocate(self, instance: Any) -> None:
        """Fill the holes that a live migration has made in files."""
        try:
            if listed := disk_lists.load(directory_of(instance)):
                self.volumes.activate(disk_lists.volumes(listed))
        except exceptions.Error as error:
            LOG.warning('%s', error, instance=instance)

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
            disk_list = disk_lists.load(directory_of(instance))
            if names := disk_lists.volumes(self.shared.local(disk_list)):
                self.volumes.resume_writes(names)
        except exceptions.Error as error:
            LOG.warning('%s', error, instance=instance)

    def admit(
        self, instance: Any, flavor: Any, image_meta: Any, live: bool = False
    ) -> flavor_specs.FlavorDisks | None:
        """Return a flavor's wish, unless such disks must not come here."""
        if asked := checked_disks(instance, flavor, image_meta):
            is_new = bool(asked.shared) and (
                not instance.launched_at
                or flavor.flavorid != instance.flavor.flavorid
            )
            payment.check(self.volumes, asked, flavor.extra_specs, is_new)
            room_guard.check(self._driver, instance, asked, image_meta, live)
            self.keys.require_groups(asked)
            if asked.backup:
                self._driver._backups.require()
        return asked

    def plan(
        self, instance: Any, asked: flavor_specs.FlavorDisks | None, info: Any
    ) -> disk_lists.DiskList:
        if asked is None:
            return {}
        mappings = mappings_of(self._driver, info)
        floors = sizes.floors_to_build(instance, asked, mappings)
        wanted = layouts.at_least(layouts.sizes(asked, mappings), floors)
        return layouts.lay_out(instance.uuid, asked, wanted)

    @errors.as_fault()
    def check_rebuild(
        self, instance: Any, image_meta: Any, kept: disk_lists.DiskList
    ) -> None:
        """Refuse now what would fail once the guest is destroyed.

        If there is no such thing, note the disks that the rebuild keeps.
        """
        if asked := self.admit(instance, instance.flavor, image_meta):
            names = [asked.groups[r] for r in asked.groups if asked.sizes[r]]
            admission.check_listed(names, self.volumes.groups.settings())
            overview = self.volumes.overview()
            admission.check_usable(names, overview, to_create=True)
            self.keys.require(asked.encrypted)
            disk_list = sizes.as_grown(instance, listed_for(instance))
            local = self.shared.local(_without(disk_list, kept))
            admission.check_room_to_rebuild(overview, local)
            if asked.shared and not self.shared.is_evacuating(instance):
                info = guest_disks.load_block_device_info(instance)
                planned = _without(self.plan(instance, asked, info), kept)
                new = self.shared.of(planned)
                old = self.shared.entries(instance, asked.shared)
                staying = disk_lists.volumes(kept)
                freed = [entry for entry in old if entry.name not in staying]
                admission.check_shared_room(overview, new, freed)
                self.shared.spare_waiting_guest(instance, old)
        with process.as_host_error():
            preserved.note(directory_of(instance), kept)

    @errors.as_fault()
    def _preserved(self, instance: Any) -> disk_lists.DiskList:
        rebuilding = instance.task_state in task_states.rebuild_states
        if rebuilding and instance.host == self._host:
            return preserved.load(directory_of(instance))
        return {}

    def keep_for_rebuild(self, instance: Any) -> None:
        """Leave the old volumes until the new ones take over their room."""
        kept = disk_lists.volumes(self._preserved(instance))
        need = Need.DECIDED if kept else Need.NOTHING
        with self.locks.cancelling(instance, need):
            self.unlink(instance)
        owned = disk_lists.owned(self.volumes.overview(), instance.uuid)
        self._replaced[instance.uuid] = [
            volume.name for volume in owned.values() if volume.name not in kept
        ]

    @contextlib.contextmanager
    def building(
        self, instance: Any, image_meta: Any, info: Any
    ) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with errors.as_fault(), _as_build_failure(instance, self._host):
                asked = self.admit(instance, instance.flavor, image_meta)
                planned = self.plan(instance, asked, info)
                kept = self._preserved(instance)
                kept |= self.shared.inherit(instance, planned, kept)
                new = _without(planned, kept)
                restore = self._driver._restores.plan(instance, new, kept)
                new = restore.fitted(new)
                unfilled.note(directory_of(instance), disk_lists.volumes(new))
                stack.enter_context(self.arriving(instance, new))
            self._driver._restores.fill(instance, restore, new)
            disk_list, blank = planned | new | kept, new.keys() - restore.disks
            with self.expecting(instance, disk_list, blank, is_build=True):
                yield
        preserved.forget(directory_of(instance))
        self._driver._restores.built(instance)
        if self.shared.is_evacuating(instance):
            self.shared.drop_unused(instance, disk_list)
        if asked or sizes.recorded(instance):
            mappings = mappings_of(self._driver, info)
            held = sizes.of_list(disk_list | sizes.as_grown(instance, kept))
            sizes.note(instance, held, asked, mappings)

    @contextlib.contextmanager
    def arriving(
        self, instance: Any, disk_list: disk_lists.DiskList
    ) -> Iterator[None]:
        """Make and link blank volumes, which a failure takes away again."""
        replaced = self._replaced.pop(instance.uuid, [])
        if not (disk_list or replaced):
            yield
            return
        try:
            admission.create(self.volumes, disk_list, replaced)
        finally:
            self.changed()
        try:
            self.attach(instance, disk_list)
            yield
        except BaseException:
            names = disk_lists.volumes(disk_list)
            with logged(instance):
                self.retire(instance, names.__contains__)
            with logged(instance):
                made = disk_lists.volumes(self.shared.of(disk_list))
                self.shared.retire(made)
                self._unlist(instance, made)
            raise

    @contextlib.contextmanager
    def expecting(
        self,
        instance: Any,
        disk_list: disk_lists.DiskList,
        blank: Iterable[str],
        files: Iterable[str] = (),
        is_build: bool = False,
    ) -> Iterator[None]:
        """Have ``filling`` use these volumes, and fill the blank ones."""
        self._arrivals[instance.uuid] = _Arrival(
            disk_list, frozenset(blank), frozenset(files), is_build
        )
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
        accesses = self.accesses(arrival.disk_list)
        group_image.route(disk_mapping, paths, accesses, arrival.blank)
        files = {n: f'{directory_of(instance)}/{n}' for n in arrival.files}
        with (
            self._held_open(arrival.disk_list),
            group_image.left_alone(disk_mapping, files),
        ):
            yield
        if arrival.is_build:
            self.shared.commit(arrival.disk_list)
        # Only now, since Nova cleans up a directory only if it has made it.
        disk_lists.save(directory_of(instance), arrival.disk_list)
        unfilled.forget(directory_of(instance))

    def retire(
        self,
        instance: Any,
        chosen: Callable[[str], bool] = bool,
        unlink: bool = True,
    ) -> None:
        """Hand its local volumes, or the chosen ones, to the eraser."""
        self._replaced.pop(instance.uuid, None)
        if unlink:
            # First, or a link could come to lead to another tenant's volume.
            self.unlink(instance)
        directory, listed = directory_of(instance), listed_for(instance)
        overview = self.volumes.overview()
        owned = disk_lists.with_copies(overview, instance.uuid)
        names = {v.name for _, v in owned if chosen(v.name)}
        if names := names - self.being_filled:
            for name in names:
                self._accesses.pop(name, None)
            try:
                self.volumes.retire(names)
            finally:
                self.changed()
            if unlink:
                self.keys.take_back(names)
        if all(volume.name in names for _, volume in owned):
            unfilled.forget(directory)
        preserved.forget_retired(directory, names)
        groups = {d.group for d in listed.values() if chosen(d.name)}
        groups -= {
            group.name.lower() for group in overview.groups if group.shared
        }
        admission.check_usable(groups, overview, to_create=False)
        self._unlist(instance, names)

    def _unlist(self, instance: Any, retired: set[str]) -> None:
        # On shared storage the disk list may be another host's by now.
        if disk_lists.volumes(listed_for(instance)) & retired:
            disk_lists.save(directory_of(instance), {})


@contextlib.contextmanager
def logged(instance: Any) -> Iterator[None]:
    try:
        yield
    except (exceptions.Error, errors.Refused) as error:
        LOG.error(
            'Volumes stay behind; see "nova-serials volume orphans". %s',
            error,
            instance=instance,
        )


def _without(
    disk_list: disk_lists.DiskList, others: disk_lists.DiskList
) -> disk_lists.DiskList:
    return {n: disk for n, disk in disk_list.items() if n not in others}


def directory_of(instance: Any) -> str:
    return str(libvirt_utils.get_instance_path(instance))


def listed_for(instance: Any) -> disk_lists.DiskList:
    with contextlib.suppress(disk_lists.InvalidDiskList):
        return disk_lists.load(directory_of(instance))
    return {}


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
        raise admission.EncryptionWanted()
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
            # Nova would take it for an evacuation that was turned away, and
            # call the server active.
            raise
        raise exception.ComputeResourcesUnavailable(
            reason=str(error)
        ) from error
