"""A server's disks on groups that every host reaches.

Their record names the one host that holds them. A host takes them before each
start, and that fences the QEMU of a host which has not let go. QEMU then
starts paused, and runs only once the record has its addresses. So wherever a
host freezes, its QEMU is either fenced or never runs.
"""

from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Iterable
from collections.abc import Mapping
from collections.abc import Sequence
import contextlib
import copy
from typing import Any

from nova import exception
from nova import objects
from nova.compute import task_states
from nova.compute import vm_states
import nova.conf
from nova.virt.libvirt import guest as libvirt_guest
from nova.virt.libvirt import utils as libvirt_utils
from oslo_log import log as logging

from nova_serials import exceptions
from nova_serials.flavors import flavor_specs
from nova_serials.flavors import room
from nova_serials.groups import errors as group_errors
from nova_serials.groups.pools.shared import record as records
from nova_serials.host.qemu.access import Access
from nova_serials.servers import disk_lists
from nova_serials.servers import holding
from nova_serials.servers import layouts
from nova_serials.servers import saved_xml
from nova_serials.virt import errors
from nova_serials.virt.grouped import nova_records
from nova_serials.virt.grouped import sizes
from nova_serials.virt.grouped.images import guest_keys
from nova_serials.volumes import api

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

# libvirt's VIR_DOMAIN_SAVE_IMAGE_XML_SECURE, which keeps the passwords.
_SECURE = 1

Entries = Sequence[records.Entry]


class SharedDisks:
    """For a server with no such disk, no method asks Ceph."""

    def __init__(
        self,
        driver: Any,
        volumes: api.Volumes,
        keys: guest_keys.GuestKeys,
        changed: Callable[[], None],
    ) -> None:
        self._driver = driver
        self._host = CONF.host
        self._volumes = volumes
        self._shared = volumes.shared
        self._keys = keys
        self._changed = changed

    def of(self, disk_list: disk_lists.DiskList) -> disk_lists.DiskList:
        return {
            name: disk
            for name, disk in disk_list.items()
            if self._shared.is_shared(disk.group)
        }

    def local(self, disk_list: disk_lists.DiskList) -> disk_lists.DiskList:
        shared = self.of(disk_list)
        return {n: disk for n, disk in disk_list.items() if n not in shared}

    def listed(self, instance: Any) -> disk_lists.DiskList:
        """Whatever needs a broken list or groups file will say so."""
        with contextlib.suppress(exceptions.Error):
            directory = libvirt_utils.get_instance_path(instance)
            return self.of(disk_lists.load(directory))
        return {}

    def entries(self, instance: Any, groups: Iterable[str]) -> Entries:
        shared = sorted(set(filter(self._shared.is_shared, groups)))
        return self._shared.of_server(instance.uuid, shared) if shared else ()

    @errors.as_fault()
    def accesses(self, disk_list: disk_lists.DiskList) -> dict[str, Access]:
        """They are never kept, since a disk may get another image."""
        shared = self.of(disk_list)
        names = [disk.name for disk in shared.values()]
        active = self._volumes.activate(names) if names else ()
        return dict(zip(shared, active, strict=True))

    def is_evacuating(self, instance: Any) -> bool:
        return bool(
            instance.task_state in task_states.rebuild_states
            and instance.host != self._host
        )

    # Holding them.

    @errors.as_fault()
    def require(self, instance: Any) -> None:
        """Refuse to pause, save or restore a guest that could not continue."""
        if any(entry.host != self._host for entry in self._present(instance)):
            raise group_errors.Conflict(
                "Another host has taken the server's disks since its guest "
                'was started; hard reboot it'
            )

    @errors.as_fault()
    def take(self, instance: Any) -> None:
        """Hold the listed disks, or refuse while the guest is unharmed."""
        self.take_entries(instance, self._present(instance))

    def _present(self, instance: Any) -> Entries:
        """Return the listed disks, which must be current and must answer."""
        if not (disk_list := self.listed(instance)):
            return ()
        entries = self.entries(instance, (d.group for d in disk_list.values()))
        current = disk_lists.volumes(holding.disks_in(entries))
        for name, disk in disk_list.items():
            if disk.name not in current:
                raise layouts.MissingDisk(
                    f'Disk group {disk.group} does not have {name} as this '
                    f'host knows it; run "nova-serials disk recover", or move '
                    f'{disk_lists.FILE_NAME} away and hard reboot the server'
                )
        names = disk_lists.volumes(disk_list)
        entries = [entry for entry in entries if entry.name in names]
        self.spare_waiting_guest(instance, entries)
        self.accesses(disk_list)
        return entries

    def spare_waiting_guest(self, instance: Any, entries: Entries) -> None:
        """A guest that waits for Ceph cannot be paused or shut down."""
        if self._driver._copy.is_open(instance) and (
            cause := self._shared.stalled(entries)
        ):
            raise group_errors.Unavailable(cause)

    def take_entries(self, instance: Any, entries: Entries) -> None:
        if entries:
            self._check_claim(instance, entries)
            self._shared.take_over(entries)

    def _check_claim(self, instance: Any, entries: Entries) -> None:
        """The database is read after the entries, which must not change.

        So a host that freezes in here cannot take them back when it thaws.
        """
        if any(entry.host != self._host for entry in entries):
            evacuating = self.is_evacuating(instance)
            if not holding.may_take(self._host, _find(instance), evacuating):
                raise group_errors.Conflict(
                    'The server has left this host, and another has its disks'
                )

    def let_go(self, instance: Any) -> None:
        """Call it once QEMU has ended. If it fails, the next host fences."""
        names = disk_lists.volumes(self.listed(instance))
        try:
            # A live migration says itself which host holds them.
            if names and instance.task_state != task_states.MIGRATING:
                self._shared.let_go(names)
        except exceptions.Error as error:
            LOG.warning('%s', error, instance=instance)

    # Starting a guest.

    def create(
        self, instance: Any, create: Callable[..., Any], **options: Any
    ) -> Any:
        """Call what defines a domain and may start it."""
        starts = options.get('power_on', True) or options.get('pause')
        if not (starts and self.listed(instance)):
            return create(**options)
        guest = create(**options | {'pause': True})
        self._let_run(instance, guest, bool(options.get('pause')))
        return guest

    def launching(self, instance: Any, guest: Any, paused: bool) -> Any:
        """Return a guest that Nova may restore after a cold snapshot."""

        def launch(pause: bool = False) -> None:
            guest.launch(pause=True)
            self._let_run(instance, guest, pause or paused)

        if not self.listed(instance):
            return guest
        ours = copy.copy(guest)
        ours.launch = launch
        return ours

    def _let_run(self, instance: Any, guest: Any, paused: bool) -> None:
        try:
            self.note_clients(instance)
        except BaseException:
            guest.poweroff()
            raise
        if not paused:
            guest.resume()

    @errors.as_fault()
    def note_clients(self, instance: Any) -> None:
        if names := disk_lists.volumes(self.listed(instance)):
            self._shared.note_clients(names)

    def update_saved_memory(
        self, instance: Any, accesses: Mapping[str, Access]
    ) -> None:
        """libvirt restores a guest by the XML that was saved with it."""
        guest: libvirt_guest.Guest = self._driver._copy.guest(instance)
        if guest and guest._domain.hasManagedSaveImage(0):
            saved = guest._domain.managedSaveGetXMLDesc(_SECURE)
            if (xml := saved_xml.updated(saved, accesses)) != saved:
                guest._domain.managedSaveDefineXML(xml, 0)

    # Making and removing them.

    def inherit(
        self,
        instance: Any,
        planned: disk_lists.DiskList,
        preserved: disk_lists.DiskList,
    ) -> disk_lists.DiskList:
        """Return the disks that an evacuation or a rebuild keeps; hold them.

        Any other build replaces whatever an earlier one has left.
        """
        wanted = self.of(planned)
        entries = self.entries(instance, groups_of(instance))
        if entries and instance.task_state in sizes.RESIZING:
            raise layouts.CannotMove(
                'Shared disks cannot move to another cell'
            )
        if not self.is_evacuating(instance):
            names = disk_lists.volumes(preserved)
            self._retire(instance, [e for e in entries if e.name not in names])
            self.take_entries(
                instance, [e for e in entries if e.name in names]
            )
            return self.of(preserved)
        # A build or a rebuild that has failed leaves none.
        if wanted and not entries and instance.vm_state != vm_states.ERROR:
            raise group_errors.Unavailable(
                'The shared groups of this host have no disk of the server; '
                'evacuate it to a host that has the same Ceph pools. For new '
                'disks, first set its state to error'
            )
        self.take_entries(instance, entries)
        return holding.inherited(entries, wanted)

    @errors.as_fault()
    def commit(self, disk_list: disk_lists.DiskList) -> None:
        """Record that a build has filled its disks."""
        if names := disk_lists.volumes(self.of(disk_list)):
            self._shared.mark(current=names)

    def drop_unused(self, instance: Any, used: disk_lists.DiskList) -> None:
        """After an evacuation, nothing continues a move that broke off."""
        names = disk_lists.volumes(used)
        try:
            entries = self.entries(instance, groups_of(instance))
            current = [e for e in entries if e.name in names]
            self.retire([e.name for e in entries if e not in current])
            if with_snapshot := [e.name for e in current if e.snapshot]:
                self._shared.drop_snapshot(with_snapshot)
        except exceptions.Error as error:
            LOG.warning('%s', error, instance=instance)

    def remove(self, instance: Any) -> None:
        """Retire all that a server has, which is to have no disks anywhere."""
        groups = {group.name for group in self._shared.groups}
        if 'flavor' in instance:
            listed = self.listed(instance).values()
            groups = groups_of(instance) | {disk.group for disk in listed}
        self._retire(instance, self.entries(instance, groups))

    def _retire(self, instance: Any, entries: Entries) -> None:
        if not is_deleted(instance):
            self._check_claim(instance, entries)
        self.discard(entries)

    def discard(self, entries: Entries) -> None:
        """Retire volumes, unless a host took them after they were read."""
        if entries:
            self._shared.take_over(entries)
            self.retire([entry.name for entry in entries])

    def retire(self, names: Collection[str]) -> None:
        """Those that this host does not hold are passed by."""
        if names:
            try:
                self._volumes.retire(names)
            finally:
                self._changed()
            self._keys.take_back(names)


def is_deleted(instance: Any) -> bool:
    return 'deleted' in instance and bool(instance.deleted)


def groups_of(instance: Any) -> set[str]:
    """Name the shared groups of its flavor, and of a resize that is open."""
    groups: set[str] = set()
    for name in ('flavor', 'old_flavor', 'new_flavor'):
        with contextlib.suppress(flavor_specs.InvalidFlavor):
            flavor = name in instance and getattr(instance, name)
            if asked := flavor and room.disks_of(flavor):
                groups.update(asked.shared)
    return groups


def _find(instance: Any) -> holding.Whereabouts:
    context = instance.obj_context.elevated(read_deleted='yes')
    # Last the server: an evacuation that ends in between then shows in it.
    migrations = nova_records.migrations_of(context, instance.uuid)
    try:
        now = objects.Instance.get_by_uuid(context, instance.uuid, [])
    except exception.InstanceNotFound:
        return holding.Whereabouts(None, deleted=True)
    last = max(migrations, key=lambda migration: migration.id, default=None)
    return holding.Whereabouts(
        now.host,
        bool(now.deleted),
        now.task_state in task_states.rebuild_states,
        holding.Evacuation(last.dest_compute, last.status)
        if last and last.migration_type == 'evacuation'
        else None,
    )
