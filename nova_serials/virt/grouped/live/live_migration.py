"""Carrying a server's disks through a live migration."""

from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Iterator
import contextlib
import dataclasses
from typing import Any

from nova import context as nova_context
from nova import exception
from nova import objects
from nova.compute import task_states
from nova.compute import utils as compute_utils
from nova.compute import vm_states
import nova.conf
from nova.virt import block_device
from oslo_log import log as logging

from nova_serials import exceptions
from nova_serials.host.qemu.access import Kind
from nova_serials.identity import names
from nova_serials.moves.drives.server_lock import Need
from nova_serials.moves.hosts import journal
from nova_serials.moves.hosts import live_plans
from nova_serials.moves.hosts.journal import Role
from nova_serials.moves.hosts.live_plans import Guest
from nova_serials.moves.move import Move
from nova_serials.moves.move import State
from nova_serials.servers import admission
from nova_serials.servers import disk_lists
from nova_serials.servers import layouts
from nova_serials.virt import errors
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.virt.grouped import nova_records
from nova_serials.virt.grouped import sizes
from nova_serials.virt.grouped.cold import precopy
from nova_serials.virt.grouped.images import ceph_disks
from nova_serials.virt.grouped.live import live_departure
from nova_serials.virt.grouped.live import live_guest
from nova_serials.virt.grouped.live import live_recovery
from nova_serials.virt.grouped.live import uncopied
from nova_serials.virt.grouped.live.live_departure import Departure
from nova_serials.virt.grouped.live.live_departure import End
from nova_serials.virt.grouped.moving import allocations
from nova_serials.virt.grouped.moving import current_copy
from nova_serials.virt.grouped.moving import following
from nova_serials.virt.grouped.moving import shared_moves
from nova_serials.virt.grouped.moving.arrival import Arrival
from nova_serials.virt.grouped.moving.arrival import wanted_by

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)


class LiveMoves:
    def __init__(
        self,
        driver: Any,
        disks: group_disks.GroupedDisks,
        copy: current_copy.CurrentCopy,
    ) -> None:
        self._driver = driver
        self._disks = disks
        self._copy = copy
        self._shared: shared_moves.SharedMoves = driver._shared_moves
        self._journal = driver._journal
        self._recoverer = driver._recoverer
        self._recovery = live_recovery.LiveRecovery(driver, disks)
        self._recoverer.register(journal.Kind.LIVE, self._recovery)
        # By server: the live migrations that this process is watching.
        self._departures: dict[str, Departure] = {}

    def check_destination(self, instance: Any) -> None:
        with _as_precheck():
            self._copy.require_ended(instance)
            asked = self._disks.admit(
                instance, instance.flavor, instance.image_meta, live=True
            )
            wanted = wanted_by(self._disks, instance, asked)
            if self._disks.shared.of(wanted):
                self._shared.check_destination(instance)
            if wanted := self._disks.shared.local(wanted):
                # Nova's call ends then, and another job may halve the speed.
                patience = CONF.long_rpc_timeout / 2
                admission.check_room(self._disks.volumes, wanted, patience)
                self._disks.keys.require(
                    any(disk.encrypted for disk in wanted.values())
                )

    @contextlib.contextmanager
    def checking_source(self, instance: Any, data: Any) -> Iterator[None]:
        """Nova's own check, in the block, is to choose a block migration."""
        with _as_precheck():
            self._copy.require_ended(instance)
        with _as_precheck(), self._disks.locks.waiting(instance, Need.ENDED):
            self._copy.require(instance)
            disk_list = self._disks.disk_list(instance)
            if disk_list:
                self._refuse_shared(instance, data, disk_list)
                _refuse_plain_text(disk_list)
                self._disks.keys.require_in_qemu(instance)
                self._shared.require_idle(instance)
                # Refuse now a disk that is missing, or that cannot grow.
                self._as_they_are(instance, disk_list)
            if self._disks.shared.of(disk_list) and all(
                disk.source_type == 'network' or name == 'disk.config'
                for name, disk in self._own_disks(instance).items()
            ):
                # No disk is copied either way, but only in a block
                # migration does Nova pass our list to the destination.
                data.block_migration = True
        yield
        # The destination reads our address here, and replaces it with its own.
        data.target_connect_addr = CONF.libvirt.live_migration_inbound_addr
        if disk_list and data.image_type == 'rbd':
            # Otherwise Nova deletes the Ceph images: on the source after a
            # success, and on the destination after a failure. Both hosts go by
            # this field, even after a restart, and whatever their driver is.
            data.is_shared_block_storage = True

    def _own_disks(self, instance: Any) -> dict[str, Any]:
        return precopy.named_disks(self._driver, instance)

    def _refuse_shared(
        self, instance: Any, data: Any, disk_list: disk_lists.DiskList
    ) -> None:
        if self._driver._check_shared_storage_test_file(
            data.filename, instance
        ):
            raise layouts.CannotMove(
                'Grouped disks cannot migrate live between hosts that share '
                'their instances directory; migrate it cold'
            )
        on_ceph = ceph_disks.is_default_storage()
        if on_ceph != (data.image_type == 'rbd') and not (
            self._disks.shared.of(disk_list)
            and self._own_disks(instance).keys() <= disk_list.keys()
        ):
            raise layouts.CannotMove(
                'Grouped disks cannot migrate live unless both hosts have '
                'images_type = rbd, or neither'
            )
        if CONF.libvirt.live_migration_tunnelled:
            raise layouts.CannotMove(
                'Nova copies no disk with live_migration_tunnelled; turn '
                'that off, or migrate it cold'
            )

    def adopt_queued(self, host: str) -> None:
        """Nova's queue ends with the process, and nothing undoes it."""
        compute = self._driver.virtapi._compute
        context = nova_context.get_admin_context()
        queued = {'source_compute': host, 'status': 'queued'}
        for migration in objects.MigrationList.get_by_filters(context, queued):
            with (
                _left_to_recovery(migration.instance_uuid),
                contextlib.suppress(exception.InstanceNotFound),
            ):
                instance = migration.instance
                if (
                    instance.task_state == task_states.MIGRATING
                    and _last_migration(instance).id == migration.id
                    and disk_lists.exists(group_disks.directory_of(instance))
                ):
                    info = compute._get_instance_block_device_info(
                        context, instance
                    )
                    self._open(instance, migration, Role.SOURCE, info)

    def begin(self, instance: Any, block_device_info: Any) -> None:
        """Nova is about to have the destination prepare a block migration."""
        if migration := _preparing(instance):
            with self._recoverer.driving(instance.uuid), errors.as_fault():
                self._open(instance, migration, Role.SOURCE, block_device_info)

    def _open(
        self,
        instance: Any,
        migration: Any,
        role: Role,
        block_device_info: Any,
        address: str | None = None,
        arrival: Arrival | None = None,
    ) -> journal.Entry:
        leaving = role is Role.SOURCE
        if arrival is None:
            shared = self._disks.shared.of(group_disks.listed_for(instance))
            arrival = Arrival(shared, staying=list(shared))
        data = live_recovery.journaled(instance, block_device_info)
        if not leaving:
            client = self._driver.virtapi.reportclient
            data['allocation'] = allocations.of(
                client, instance._context, instance.uuid
            )
        if arrival.staying:
            data['staying'] = sorted(disk_lists.volumes(arrival.shared))
        other = migration.dest_compute if leaving else migration.source_compute
        entry = journal.Entry(
            *(instance.uuid, migration.uuid, journal.Kind.LIVE, role),
            other_host=other,
            address=address or _address_of(other),
            ran=instance.vm_state != vm_states.PAUSED,
            volumes=tuple(disk_lists.volumes(arrival.new)),
            data=data,
        )
        opened: journal.Entry = self._journal.open(entry)
        return opened

    def announce(self, instance: Any, disk_info: str) -> str:
        disk_list = self._disks.disk_list(instance)
        with errors.as_fault():
            as_they_are = self._as_they_are(instance, disk_list)
        return Arrival(
            as_they_are,
            kinds=self._kinds(disk_list),
            sends_read_only=True,
            staying=sorted(self._disks.shared.of(disk_list)),
        ).announce(disk_info)

    def _as_they_are(
        self, instance: Any, disk_list: disk_lists.DiskList
    ) -> disk_lists.DiskList:
        """Return the volumes' sizes, which QEMU must have at both ends.

        An operator may have grown one since QEMU opened it.
        """
        # With no keys, so that a host which lost its secret can be emptied.
        volumes = self._disks.attach(instance, disk_list, keys=False)
        held = {name: volume.size for name, volume in volumes.items()}
        self._driver._growing.show(instance, held)
        return {
            name: dataclasses.replace(disk, size=volumes[name].size)
            for name, disk in disk_list.items()
        }

    def _kinds(self, disk_list: disk_lists.DiskList) -> dict[str, Kind]:
        accesses = self._disks.accesses(disk_list)
        return {name: access.kind for name, access in accesses.items()}

    def gigabytes(self, instance: Any) -> float:
        """Count as Nova does for its files: 2 GiB each at least."""
        disk_list = sizes.as_grown(instance, self._disks.disk_list(instance))
        copied = self._disks.shared.local(disk_list)
        return sum(max(disk.size / 2**30, 2) for disk in copied.values())

    @contextlib.contextmanager
    def receiving(
        self,
        context: Any,
        instance: Any,
        disk_info: str | None,
        block_device_info: Any,
        data: Any,
    ) -> Iterator[str | None]:
        """Make the volumes that QEMU will fill; yield the other disks."""
        if not disk_info:
            yield disk_info
            return
        with self._recoverer.driving(instance.uuid), errors.as_fault():
            arrival = Arrival.announced(disk_info)
            new = layouts.renewed(instance.uuid, arrival.new)
            disk_list = arrival.disk_list | new
            arrival = arrival._replace(disk_list=disk_list)
            self._shared.require_reachable(disk_lists.volumes(arrival.shared))
            if not arrival.sends_read_only:
                _refuse_iso_root(instance, disk_list)
            migration = _still_wanted(instance)
            # A domain that an earlier stay has left would pass for a proof.
            self._copy.require_closed(instance)
            self._driver._undefine_domain(instance)
            entry = self._open(
                *(instance, migration, Role.DESTINATION, block_device_info),
                *(_inbound(data), arrival),
            )
            self._shared.invite(entry)
            states = self._journal.states(migration.uuid)
            with Move(instance.uuid, journal=states) as move:
                if disk_list:
                    self._reserve(move, instance, arrival)
                yield arrival.without(disk_info)
                if disk_list:
                    # Nova skips this in a block migration beside Ceph.
                    self._driver._fetch_instance_kernel_ramdisk(
                        context, instance, fallback_from_host=instance.host
                    )
                    directory = group_disks.directory_of(instance)
                    disk_lists.save(directory, disk_list)
                # Connecting has added the devices' paths.
                connected = following.attachments_of(block_device_info)
                self._journal.note(migration.uuid, attachments=connected)
                # Nova would now save its mappings over those of a rollback.
                _still_wanted(instance)

    def _reserve(self, move: Move, instance: Any, arrival: Arrival) -> None:
        move.reserve(self._disks.arriving(instance, arrival.new))
        self._disks.keys.give(disk_lists.volumes(arrival.shared))
        # QEMU opens a file and a device in different ways.
        if self._kinds(arrival.disk_list) != arrival.kinds:
            raise layouts.CannotMove(
                'A disk cannot migrate live between a group on a directory '
                'and one on drives; migrate it cold'
            )

    @contextlib.contextmanager
    def arrived(self, instance: Any) -> Iterator[None]:
        """Nova says that the guest is here."""
        with self._recoverer.driving(instance.uuid):
            self._refuse_late_word(instance)
            # An old source says so of a guest that stopped during the copy.
            guest = live_guest.look(self._driver, instance.uuid, True).guest
            if guest in (Guest.RUNNING, Guest.PAUSED, Guest.STOPPED):
                self._decide(instance, State.SWITCHED)
                for entry in self._copy.live_entries(instance):
                    # The recoverer does it again before the entry ends.
                    with _left_to_recovery(instance.uuid):
                        self._shared.decide(entry, fence=False)
            yield

    def _refuse_late_word(self, instance: Any) -> None:
        """It can wait in the queue of a host that is then given up."""
        compute, context = self._driver.virtapi._compute, instance._context
        last = _last_migration(instance, live_to=compute.host)
        if last and last.status in ('failed', 'cancelled'):
            # Nova has taken the ports already. It fails to save the rest.
            now = objects.Instance.get_by_uuid(context, instance.uuid)
            if now.host and now.host != compute.host:
                following.ports_to(
                    compute, context, now, now.host, compute.host
                )
            raise errors.Refused(reason='The migration has been rolled back')

    @contextlib.contextmanager
    def turned_back(self, instance: Any) -> Iterator[None]:
        """Nova says that the guest stays on the source."""
        with self._recoverer.driving(instance.uuid):
            self._decide(instance, State.ABANDONED)
            yield

    def _decide(self, instance: Any, state: State) -> None:
        for entry in self._copy.doubts(instance):
            undecided = entry.state is not State.ABANDONED and not entry.damage
            if entry.role is Role.DESTINATION and undecided:
                try:
                    self._journal.set(entry.migration, state=state)
                except exceptions.Error as error:
                    LOG.warning('%s', error, instance=instance)

    def replace(self, instance: Any, erase: bool) -> None:
        """The server comes here with other disks than a migration left."""
        for entry in self._copy.doubts(instance):
            if erase and self._copy.guest(instance):
                self._copy.require(instance)
            arriving = entry.role is Role.DESTINATION
            with errors.as_fault():
                state = live_plans.state_of(arriving, current=False)
                self._journal.set(entry.migration, state=state)
                if erase:
                    # Nova would build a guest on those files.
                    self._recovery.erase_disks(entry)
                self._journal.note(entry.migration, replaced=True)

    @contextlib.contextmanager
    def leaving(
        self, context: Any, instance: Any, data: Any, post: End, recover: End
    ) -> Iterator[tuple[End, End]]:
        """Yield what Nova is to call after a success, and after a failure."""
        if not data.block_migration:
            yield post, recover
            return
        entry = self._open(instance, data.migration, Role.SOURCE, None)
        departure = Departure(self._driver, self._recovery, entry, data)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._recoverer.driving(instance.uuid))
            self._departures[instance.uuid] = departure
            stack.callback(self._departures.pop, instance.uuid)
            with _left_to_recovery(instance.uuid):
                if address := _inbound(data):
                    self._journal.set(entry.migration, address=address)
                yield _ignore, _ignore
            with _left_to_recovery(instance.uuid):
                departure.end(context, instance, post, recover)

    def watch(
        self, instance: Any, guest: Any, monitor: Callable[[Any], None]
    ) -> None:
        departure = self._departures.get(instance.uuid)
        try:
            monitor(departure.watched(guest) if departure else guest)
        except live_departure.Failed:
            self._driver._clear_empty_migration(instance)

    def run(
        self,
        context: Any,
        instance: Any,
        data: Any,
        guest: Any,
        listed: Collection[str],
        start_qemu: Callable[[], None],
    ) -> None:
        """Send what is not in Nova's list of disks, and then let QEMU work."""
        departure = self._departures.get(instance.uuid)
        if departure is None:
            if 'migration' in data and data.block_migration:
                return  # Nova has stopped watching already.
            try:
                start_qemu()
            except Exception as error:
                # Nova rolls back, and would then put the server in ERROR.
                if not live_departure.is_abort(error):
                    raise
            return
        # In a tunnel, Nova drops the list and copies nothing.
        copied = () if CONF.libvirt.live_migration_tunnelled else listed

        def send() -> None:
            try:
                with errors.as_fault():
                    uncopied.send(
                        *(self._disks, instance, guest, copied),
                        _inbound(data) or departure.entry.other_host,
                        departure.check,
                    )
            except errors.Refused as error:
                compute_utils.add_instance_fault_from_exc(
                    context, instance, error
                )
                raise

        departure.work(send, start_qemu)

    def disconnected(self, instance: Any, connection: Any) -> None:
        """A second time, the same LUN may be another server's."""
        volume = block_device.get_volume_id(connection)
        with contextlib.suppress(exceptions.Error, errors.Refused):
            for entry in self._copy.live_entries(instance):
                done = [*entry.data.get('disconnected', ()), volume]
                if not entry.damage:
                    self._journal.note(entry.migration, disconnected=done)

    def keeps_disks(self, instance: Any) -> bool:
        """Nova cleans the source up before the destination has answered."""
        departure = self._departures.get(instance.uuid)
        return bool(departure and departure.keeps_disks)

    def cancel(self, instance: Any) -> None:
        """Stop our own copy, which keeps volumes open, and wait for it."""
        if departure := self._departures.get(instance.uuid):
            departure.move.cancelled = True
            with departure.sending:
                pass


def _ignore(*args: Any, **kwargs: Any) -> None:
    """The departure chooses the end itself."""


@contextlib.contextmanager
def _left_to_recovery(server: str) -> Iterator[None]:
    """Nova would put the server in ERROR, and do no more."""
    try:
        yield
    except Exception as error:
        LOG.warning(
            'The live migration broke off: %s',
            str(error) or repr(error),
            instance_uuid=server,
        )


def _last_migration(instance: Any, live_to: str | None = None) -> Any:
    found = nova_records.migrations_of(instance._context, instance.uuid)
    if live_to:
        live = (each for each in found if each.is_live_migration)
        found = [each for each in live if each.dest_compute == live_to]
    return max(found, key=lambda each: each.id, default=None)


def _preparing(instance: Any) -> Any:
    # An earlier one whose source has crashed may keep that status.
    last = _last_migration(instance)
    return last if last and last.status == 'preparing' else None


def _still_wanted(instance: Any) -> Any:
    migration = _preparing(instance)
    if migration is None:
        raise layouts.CannotMove('The source has given up this migration')
    return migration


def _inbound(data: Any) -> str | None:
    """Return where libvirt reaches the host that has filled in the data."""
    known = 'target_connect_addr' in data
    return data.target_connect_addr if known else None


def _address_of(host: str) -> str:
    with contextlib.suppress(exception.NotFound):
        node = objects.ComputeNode.get_first_node_by_host_for_old_compat(
            nova_context.get_admin_context(), host
        )
        return str(node.host_ip or host)
    return host


def _refuse_plain_text(disk_list: disk_lists.DiskList) -> None:
    """QEMU sends each disk as the guest sees it, and the guest's memory."""
    if any(disk.encrypted for disk in disk_list.values()) and not (
        CONF.libvirt.live_migration_with_native_tls
        or CONF.grouped_disks.migration_network_is_encrypted
    ):
        raise layouts.CannotMove(
            'A live migration would send an encrypted disk in plain text; '
            'migrate it cold, or set [libvirt] live_migration_with_native_tls,'
            ' or [grouped_disks] migration_network_is_encrypted if it is'
        )


def _refuse_iso_root(instance: Any, disk_list: disk_lists.DiskList) -> None:
    image_format = instance.system_metadata.get('image_disk_format')
    if names.ROOT in disk_list and image_format == 'iso':
        raise layouts.CannotMove(
            'The source would not copy an ISO root; upgrade nova-serials '
            'there, or migrate it cold'
        )


@contextlib.contextmanager
def _as_precheck() -> Iterator[None]:
    """Have Nova try another host, and leave the instance as it is."""
    try:
        yield
    except (exceptions.Error, errors.Refused) as error:
        raise exception.MigrationPreCheckError(reason=str(error)) from error
