"""Carrying a server's disks through a live migration."""

from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Iterator
import contextlib
import dataclasses
from typing import Any

from nova import exception
from nova.compute import utils as compute_utils
import nova.conf
from oslo_log import log as logging

from nova_serials import exceptions
from nova_serials.host.qemu.access import Kind
from nova_serials.identity import names
from nova_serials.moves.drives.server_lock import Need
from nova_serials.moves.move import Move
from nova_serials.moves.move import Qemu
from nova_serials.moves.move import State
from nova_serials.servers import admission
from nova_serials.servers import disk_lists
from nova_serials.servers import layouts
from nova_serials.virt import errors
from nova_serials.virt.grouped import ceph_disks
from nova_serials.virt.grouped import current_copy
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.virt.grouped import sizes
from nova_serials.virt.grouped import uncopied
from nova_serials.virt.grouped.arrival import Arrival
from nova_serials.virt.grouped.arrival import wanted_by

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

_End = Callable[..., None]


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

    def check_destination(self, instance: Any) -> None:
        with _as_precheck():
            asked = self._disks.admit(
                instance, instance.flavor, instance.image_meta, live=True
            )
            if wanted := wanted_by(self._disks, instance, asked):
                admission.check_room(self._disks.volumes, wanted)
                self._disks.keys.require(
                    any(disk.encrypted for disk in wanted.values())
                )

    @contextlib.contextmanager
    def checking_source(self, instance: Any, data: Any) -> Iterator[None]:
        """Nova's own check, in the block, is to choose a block migration."""
        with _as_precheck(), self._disks.locks.waiting(instance, Need.ENDED):
            self._copy.require(instance)
            disk_list = self._disks.disk_list(instance)
            if disk_list:
                self._refuse_shared(instance, data)
                # Refuse now a disk that is missing, or that cannot grow.
                self._as_they_are(instance, disk_list)
        yield
        if disk_list and data.image_type == 'rbd':
            # Otherwise Nova deletes the Ceph images: on the source after a
            # success, and on the destination after a failure. Both hosts go by
            # this field, even after a restart, and whatever their driver is.
            data.is_shared_block_storage = True

    def _refuse_shared(self, instance: Any, data: Any) -> None:
        if self._driver._check_shared_storage_test_file(
            data.filename, instance
        ):
            raise layouts.CannotMove(
                'Grouped disks cannot migrate live between hosts that share '
                'their instances directory; migrate it cold'
            )
        on_ceph = ceph_disks.is_default_storage()
        if on_ceph != (data.image_type == 'rbd'):
            raise layouts.CannotMove(
                'Grouped disks cannot migrate live unless both hosts have '
                'images_type = rbd, or neither'
            )
        if CONF.libvirt.live_migration_tunnelled:
            raise layouts.CannotMove(
                'Nova copies no disk with live_migration_tunnelled; turn '
                'that off, or migrate it cold'
            )

    def announce(self, instance: Any, disk_info: str) -> str:
        disk_list = self._disks.disk_list(instance)
        with errors.as_fault():
            as_they_are = self._as_they_are(instance, disk_list)
        return Arrival(
            as_they_are, kinds=self._kinds(disk_list), sends_read_only=True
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
        return sum(max(disk.size / 2**30, 2) for disk in disk_list.values())

    @contextlib.contextmanager
    def receiving(
        self, context: Any, instance: Any, disk_info: str | None
    ) -> Iterator[str | None]:
        """Make the volumes that QEMU will fill; yield the other disks."""
        with errors.as_fault():
            arrival = Arrival.announced(disk_info or '[]')
            disk_list = layouts.renewed(instance.uuid, arrival.disk_list)
            if not (disk_info and disk_list):
                yield disk_info
                if disk_info:
                    self._copy.arriving(instance)
                return
            if not arrival.sends_read_only:
                _refuse_iso_root(instance, disk_list)
            with Move(instance.uuid) as move:
                move.reserve(self._disks.arriving(instance, disk_list))
                # QEMU opens a file and a device in different ways.
                if self._kinds(disk_list) != arrival.kinds:
                    raise layouts.CannotMove(
                        'A disk cannot migrate live between a group on a '
                        'directory and one on drives; migrate it cold'
                    )
                yield arrival.without(disk_info)
                self._copy.arriving(instance)
                # Nova skips this in a block migration beside Ceph.
                self._driver._fetch_instance_kernel_ramdisk(
                    context, instance, fallback_from_host=instance.host
                )
                disk_lists.save(group_disks.directory_of(instance), disk_list)

    @contextlib.contextmanager
    def leaving(
        self, instance: Any, dest: str, data: Any, post: _End, recover: _End
    ) -> Iterator[tuple[_End, _End]]:
        """Yield what Nova is to call after a success, and after a failure."""
        directory = group_disks.directory_of(instance)
        if not (data.block_migration or disk_lists.exists(directory)):
            yield post, recover
            return

        def finish(context: Any) -> None:
            move.verify()
            with move.switch():
                pass  # QEMU has resumed the guest on the copies.
            with move.release():
                post(context, instance, dest, data.block_migration, data)

        def moved(context: Any, *args: Any) -> None:
            # Nova also calls this if the guest has crashed or shut down.
            if self._has_left(instance, departure):
                finish(context)
            else:
                recover(context, instance, dest, data)
                self._copy.declare(instance)

        def failed(context: Any, *args: Any, **kwargs: Any) -> None:
            # And this if libvirt does not answer. A rollback erases the copy.
            if self._has_left(instance, departure):
                finish(context)
            else:
                recover(context, *args, **kwargs)

        with Move(instance.uuid, State.RESERVED) as move:
            departure = current_copy.Departure(dest, data, move)
            move.enter_context(self._copy.leaving(instance, departure))
            move.copy(Qemu())
            yield moved, failed

    def run(
        self,
        context: Any,
        instance: Any,
        guest: Any,
        listed: Collection[str],
        start_qemu: Callable[[], None],
    ) -> None:
        """Send what is not in Nova's list of disks, and then let QEMU work.

        Nova rolls the migration back if this ends with the guest still here.
        """
        departure = self._copy.departures.get(instance.uuid)
        if departure is None:
            start_qemu()
            return
        try:
            with departure.sending, errors.as_fault():
                uncopied.send(
                    *(self._disks, instance, guest),
                    # In a tunnel, Nova drops the list and copies nothing.
                    () if CONF.libvirt.live_migration_tunnelled else listed,
                    *(departure.address, departure.move.check),
                )
        except errors.Refused as error:
            # Raised, it would put a guest that still runs in ERROR.
            LOG.error('Cannot migrate live: %s', error, instance=instance)
            compute_utils.add_instance_fault_from_exc(context, instance, error)
        else:
            # If Nova has stopped watching, the note may be gone by now.
            if self._copy.departures.get(instance.uuid) is departure:
                departure.started = True
                start_qemu()
                departure.succeeded = True
        finally:
            departure.ended.set()

    def cancel(self, instance: Any) -> None:
        """Stop our own copy, which keeps volumes open, and wait for it."""
        if departure := self._copy.departures.get(instance.uuid):
            departure.move.cancelled = True
            with departure.sending:
                pass

    def _has_left(
        self, instance: Any, departure: current_copy.Departure
    ) -> bool:
        """Raise if either host may have the current disks."""
        departure.ended.wait()
        # libvirt undefines the domain after a success, and only then.
        if departure.succeeded or (
            departure.started and self._copy.guest(instance) is None
        ):
            return True
        # Nova knows only that it has asked for post-copy.
        if departure.in_post_copy and not departure.move.cancelled:
            raise errors.Refused(
                reason='The migration failed, and the guest may have begun '
                'to run on the destination; both copies were kept'
            )
        return False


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
