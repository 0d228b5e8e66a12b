"""Letting QEMU and Nova's database follow the volumes that have grown.

``volume extend`` asks for this as soon as a volume has grown. The periodic
task does the same, so nothing stays behind after a kill. Only nova-compute
resizes a guest's disk, because QEMU would cut one down to a smaller size
without a word, and two processes could not agree on the size.
"""

from collections.abc import Iterator
import contextlib
from typing import IO
from typing import Any

from lxml import etree
from nova import context as nova_context
from nova import exception
from nova import objects
from nova.compute import task_states
from nova.compute import vm_states
import nova.conf
from nova.virt.libvirt import guest as libvirt_guest
from oslo_concurrency import lockutils
from oslo_log import log as logging

from nova_serials import exceptions
from nova_serials.flavors import room
from nova_serials.groups import errors as group_errors
from nova_serials.host.qemu import monitor
from nova_serials.identity import serial
from nova_serials.identity.size_record import Sizes
from nova_serials.moves import extending
from nova_serials.moves.drives.server_lock import Need
from nova_serials.moves.hosts import relay
from nova_serials.moves.hosts import transfer_stream
from nova_serials.servers import disk_lists
from nova_serials.servers import growth
from nova_serials.servers import layouts
from nova_serials.virt import errors
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.virt.grouped import sizes
from nova_serials.virt.grouped.cold import precopy
from nova_serials.virt.serials import guest_disks
from nova_serials.volumes import overview as overviews

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

_ATTRIBUTES = ['flavor', 'system_metadata']
_SHELVING = (
    task_states.SHELVING,
    task_states.SHELVING_IMAGE_PENDING_UPLOAD,
    task_states.SHELVING_OFFLOADING,
)


class NotShown(exceptions.Error):
    """QEMU has not taken a disk's new size."""


class Growing:
    def __init__(self, driver: Any, disks: group_disks.GroupedDisks) -> None:
        self._driver = driver
        self._disks = disks
        self._host = CONF.host
        # By server: what the periodic task has last found to be in order.
        self._in_order: dict[str, object] = {}
        driver._reception.handlers[extending.REQUEST] = self._answer

    # For ``volume extend``.

    def _answer(
        self, request: dict[str, Any], source: IO[bytes], sink: IO[bytes]
    ) -> None:
        uuid = serial.canonical(str(request.get('server')))
        if uuid is None:
            raise group_errors.InvalidRequest('The request names no server')
        if request.get('grown'):
            self._extended(uuid)
        else:
            self._require_idle(uuid)
        sink.write(transfer_stream.OK)

    def _require_idle(self, uuid: str) -> Any:
        """Return a server of this host that no task or move is changing."""
        try:
            instance = objects.Instance.get_by_uuid(
                nova_context.get_admin_context(), uuid, _ATTRIBUTES
            )
        except exception.InstanceNotFound:
            instance = None
        if not instance or instance.host != self._host:
            raise relay.Unexpected(
                f'Nova does not have server {uuid} on this host; run this on '
                'its host, when it has arrived there'
            )
        if obstacle := self._obstacle(instance):
            raise group_errors.Busy(f'Server {uuid} {obstacle}')
        return instance

    def _obstacle(self, instance: Any) -> str | None:
        if task := instance.task_state:
            return f'is busy ({task}); run this again when that has ended'
        if instance.vm_state == vm_states.RESIZED:
            return 'has been resized; confirm or revert that first'
        entries = self._driver._journal.entries(instance.uuid)
        if not all(entry.resting for entry in entries):
            return (
                'has a move that has not ended; wait, or see "nova-serials '
                'disk recover"'
            )
        return None

    def _extended(self, uuid: str) -> None:
        try:
            self._follow(uuid)
        except (errors.Refused, exception.UnexpectedTaskStateError) as error:
            raise group_errors.Busy(
                f'Server {uuid} is busy ({error}); run this again'
            ) from error
        finally:
            self._disks.changed()

    def examine(self, overview: overviews.Overview) -> None:
        """Do the same for each idle server that needs it."""
        here = (*disk_lists.owned(overview).values(), *overview.shared)
        found = {volume.name: volume.size for volume in here}
        before, self._in_order = self._in_order, {}
        with _logged(None):
            for instance in objects.InstanceList.get_by_host(
                nova_context.get_admin_context(), self._host, _ATTRIBUTES
            ):
                with _logged(instance):
                    self._examine(instance, found, before.get(instance.uuid))

    def _examine(self, instance: Any, found: Sizes, before: object) -> None:
        held = {
            name: found[disk.name]
            for name, disk in group_disks.listed_for(instance).items()
            if disk.name in found
        }
        recorded, flavor = sizes.recorded(instance), instance.flavor
        if not (held or recorded) or self._obstacle(instance):
            return
        now = (held, recorded, flavor.id, instance.vm_state)
        if now != before:
            _, mappings = self._mappings(instance)
            asked = room.disks_of(flavor)
            if (
                growth.to_record(held, recorded, asked, mappings) != recorded
                or growth.mapping_lags(recorded, mappings, flavor.ephemeral_gb)
                or _extended_here(instance, held)
            ):
                self._follow(instance.uuid)
        self._in_order[instance.uuid] = now

    def _follow(self, uuid: str) -> None:
        with lockutils.lock(f'nova-serials-sizes-{uuid}'):
            held = self._held(self._require_idle(uuid))
            # A move that begins after this is sure to find those sizes.
            instance = self._require_idle(uuid)
            info, mappings = self._mappings(instance)
            asked = room.disks_of(instance.flavor)
            if sizes.note(instance, held, asked, mappings):
                instance.save(expected_task_state=[None])
        # After a resize that has failed, it may yet get its old flavor back.
        if instance.vm_state != vm_states.ERROR:
            sizes.update_mapping(instance, info, mappings)
        self.show(instance, _extended_here(instance, held), again=True)

    # For Nova's operations.

    def keep(self, instance: Any) -> None:
        """Make sure of the record, before the volumes go or after a revert."""
        if _concerns(instance):
            with _logged(instance):
                self._keep(instance, self._held(instance))

    def stopping(self, instance: Any) -> None:
        if instance.task_state in _SHELVING:
            self.keep(instance)

    def leaving(self, instance: Any, info: Any) -> None:
        """Let a cold move's plan start from the true sizes."""
        if _concerns(instance):
            held = self._held(instance)
            self._keep(instance, held)
            mappings = group_disks.mappings_of(self._driver, info)
            sizes.update_mapping(instance, info, mappings)
            with _logged(instance):
                self.show(instance, _extended_here(instance, held))

    def left(
        self, instance: Any, flavor: Any, disk_list: disk_lists.DiskList
    ) -> None:
        """Nova saves the destination's sizes as it hands the server over."""
        if disk_list or sizes.recorded(instance):
            with _logged(instance):
                _, mappings = self._mappings(instance)
                held = sizes.of_list(disk_list)
                sizes.note(instance, held, room.disks_of(flavor), mappings)

    def confirmed(self, instance: Any) -> None:
        if sizes.recorded(instance):
            with _logged(instance):
                sizes.update_mapping(instance, *self._mappings(instance))

    def resumed(self, instance: Any) -> None:
        """QEMU has opened the disks again, but the guest has not looked."""
        with _logged(instance):
            held = self._held(instance)
            self.show(instance, _extended_here(instance, held), again=True)

    def show(self, instance: Any, held: Sizes, again: bool = False) -> None:
        """Let a running or paused guest see these sizes of its volumes.

        :param again: also tell it of a size that QEMU has already.
        """
        try:
            guest = self._driver._host.get_guest(instance) if held else None
        except exception.InstanceNotFound:
            return
        if not (guest and guest.is_active()):
            return
        listed = group_disks.listed_for(instance)
        for name, disk in precopy.named_disks(self._driver, instance).items():
            if disk.readonly or name not in held.keys() & listed.keys():
                continue
            target, size = disk.target_dev, held[name]
            try:
                if again or _capacity(guest, target) < size:
                    self._resize(
                        instance, guest, target, listed[name].name, size
                    )
            except (
                libvirt_guest.libvirt.libvirtError,
                monitor.Refused,
            ) as error:
                raise NotShown(
                    f'The guest has not seen that {name} has grown ({error}); '
                    'hard reboot it first'
                ) from error

    def _resize(
        self, instance: Any, guest: Any, target: str, volume: str, size: int
    ) -> None:
        with (
            self._disks.locks.waiting(instance, Need.ENDED),
            lockutils.lock(f'nova-serials-resize-{instance.uuid}'),
        ):
            # This gives the device its whole size, which a kill may have kept
            # from it. QEMU accepts an image that its device cannot hold.
            (access,) = self._disks.volumes.activate([volume])
            if not _capacity(guest, target) <= size <= access.size:
                return
            if access.shared and access.secret:
                monitor.reread_size(guest._domain, access.place)
            if _is_filtered(guest, target):
                # libvirt resizes below the filter, and the guest is not told.
                node = monitor.filter_node(target)
                arguments = {'node-name': node, 'size': size}
                monitor.ask(guest._domain, 'block_resize', arguments)
            else:
                guest.get_block_device(target).resize(size)
        LOG.info('The guest sees %d bytes of volume %s.', size, volume)

    def _keep(self, instance: Any, held: Sizes) -> None:
        _, mappings = self._mappings(instance)
        if sizes.note(
            instance, held, room.disks_of(instance.flavor), mappings
        ):
            instance.save()

    def _held(self, instance: Any) -> Sizes:
        """Return the sizes of the server's volumes that are not lost."""
        held = {}
        for name, disk in group_disks.listed_for(instance).items():
            with contextlib.suppress(exceptions.Error):
                held[name] = self._disks.volumes.activate([disk.name])[0].size
        return held

    def _mappings(self, instance: Any) -> tuple[Any, layouts.Mappings]:
        info = guest_disks.load_in_order(instance)
        return info, group_disks.mappings_of(self._driver, info)


def _concerns(instance: Any) -> bool:
    return bool(group_disks.listed_for(instance) or sizes.recorded(instance))


def _extended_here(instance: Any, held: Sizes) -> Sizes:
    made = sizes.of_list(group_disks.listed_for(instance))
    return {n: size for n, size in held.items() if size > made.get(n, size)}


def _is_filtered(guest: Any, target: str) -> bool:
    domain: Any = etree.fromstring(guest.get_xml_desc())
    path = 'devices/disk[target/@dev = $target]/driver[@copy_on_read = "on"]'
    return bool(domain.xpath(path, target=target))


def _capacity(guest: Any, target: str) -> int:
    return int(guest._domain.blockInfo(target)[0])


@contextlib.contextmanager
def _logged(instance: Any) -> Iterator[None]:
    """The periodic task tries again, so no operation fails for this."""
    try:
        yield
    except (exceptions.Error, exception.NovaException) as error:
        LOG.warning('%s', error, instance=instance)
    except Exception:
        LOG.exception('Cannot follow the disks.', instance=instance)
