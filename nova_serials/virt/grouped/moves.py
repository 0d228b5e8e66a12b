"""Carrying grouped disks through cold and live migrations.

Nova is never shown them among an instance's disk files. The destination
learns of them from one more entry in the ``disk_info`` that Nova passes on.
"""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import dataclasses
import json
import os
import shlex
import threading
from typing import Any

from nova import exception
from nova import utils
import nova.conf
from oslo_concurrency import processutils
from oslo_log import log as logging

from nova_serials import exceptions
from nova_serials.flavors import room
from nova_serials.identity import domain as domains
from nova_serials.identity import names
from nova_serials.servers import disk_lists
from nova_serials.servers import layouts
from nova_serials.servers import transfer
from nova_serials.servers import transfer_stream
from nova_serials.virt import compat
from nova_serials.virt import errors
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.virt.serials import guest_disks

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

_ENTRY = 'disk_groups'
_SSH = (
    *('ssh', '-T', '-o', 'BatchMode=yes'),
    *('-o', 'ServerAliveInterval=15', '-o', 'ServerAliveCountMax=8'),
)


@dataclasses.dataclass
class Departure:
    """A cold move, as its source sees it."""

    arriving: disk_lists.DiskList
    #: The device and size of each disk whose data goes along.
    sources: dict[str, tuple[str, int]]
    #: Set until the copy has begun.
    copy: Callable[[], None] | None = None
    cancelled: bool = False
    ended: threading.Event = dataclasses.field(default_factory=threading.Event)

    def announce(self, disk_info: str) -> str:
        blank = sorted(self.arriving.keys() - self.sources.keys())
        return _with_entry(disk_info, self.arriving, blank)


class ColdMoves:
    def __init__(self, driver: Any, disks: group_disks.GroupedDisks) -> None:
        self._driver = driver
        self._disks = disks
        self._departures: dict[str, Departure] = {}

    @contextlib.contextmanager
    def leaving(
        self, context: Any, instance: Any, dest: str, flavor: Any, info: Any
    ) -> Iterator[Departure]:
        """Reserve the destination's volumes; ``powered_off`` fills them."""
        with contextlib.ExitStack() as stack:
            with errors.as_rollback(), errors.as_fault():
                departure = self._plan(instance, flavor, info)
                if departure.arriving:
                    destination = self._reserve(stack, dest, departure)
                    departure.copy = self._copier(
                        context, instance, dest, departure, destination
                    )
                    self._departures[instance.uuid] = departure
                    stack.callback(self._departures.pop, instance.uuid)
            yield departure
            if departure.copy:
                raise errors.Refused(reason='Nova skipped the grouped disks')
            if departure.cancelled:
                # No server will arrive to take up the volumes. A failure
                # here has the destination erase them.
                raise exception.InstanceFaultRollback(
                    errors.Refused(reason=transfer.DELETED)
                )

    def powered_off(self, instance: Any) -> None:
        departure = self._departures.get(instance.uuid)
        if departure and departure.copy:
            copy, departure.copy = departure.copy, None
            copy()

    def cancel(self, instance: Any) -> None:
        """Stop a copy, which keeps the volumes open, and wait for it."""
        if departure := self._departures.get(instance.uuid):
            departure.cancelled = True
            departure.ended.wait()

    def _plan(self, instance: Any, flavor: Any, info: Any) -> Departure:
        disk_list = self._disks.disk_list(instance)
        asked = group_disks.checked_disks(
            instance, flavor, instance.image_meta
        )
        if not (disk_list or asked):
            return Departure({}, {})
        set_aside = group_disks.directory_of(instance) + disk_lists.SET_ASIDE
        if os.path.exists(set_aside):
            # After a restart during the copy, Nova would put it back in use.
            raise layouts.CannotMove(
                f'An earlier move has left {os.path.basename(set_aside)} in '
                'the instances directory; an operator must remove it first'
            )
        sources = self._disks.attach(instance, disk_list)
        sources.pop(names.SWAP, None)
        xml = self._driver._host.get_guest(instance).get_xml_desc()
        arriving = layouts.after_cold_move(
            instance.uuid,
            {name: size for name, (_, size) in sources.items()},
            domains.parse(xml).local_disks.keys() - disk_list.keys(),
            asked,
            group_disks.mappings_of(self._driver, info),
        )
        return Departure(arriving, sources)

    def _reserve(
        self, stack: contextlib.ExitStack, dest: str, departure: Departure
    ) -> transfer.Destination:
        stack.callback(departure.ended.set)
        if dest == self._driver.get_host_ip_addr():
            stack.callback(self._disks.changed)
            return stack.enter_context(
                transfer.Intake(
                    self._disks.store, departure.arriving, compat.offload
                )
            )
        command = shlex.split(CONF.grouped_disks.receive_command)
        argv = [*_SSH, '--', dest, shlex.join(command)]
        return stack.enter_context(
            transfer_stream.Sender(argv, dest, departure.arriving)
        )

    def _copier(
        self,
        context: Any,
        instance: Any,
        dest: str,
        departure: Departure,
        destination: transfer.Destination,
    ) -> Callable[[], None]:
        guest = self._driver._host.get_guest(instance)
        was_running = guest.is_active()

        def copy() -> None:
            try:
                for name, (device, size) in departure.sources.items():
                    LOG.info(
                        'Copying %s to %s.', name, dest, instance=instance
                    )
                    transfer.copy(
                        *(name, device, size, destination),
                        offload=compat.offload,
                        cancelled=lambda: departure.cancelled,
                    )
                self._disks.unlink(instance)
                destination.keep()
            except exceptions.Error as error:
                # Nova has done nothing yet but stop the guest and make a
                # directory, so both can be undone.
                if was_running and not departure.cancelled:
                    xml = guest.get_xml_desc(
                        dump_inactive=True, dump_sensitive=True
                    )
                    self._driver._create_guest(context, xml, instance)
                self._remove_empty_directory(instance, dest)
                raise exception.InstanceFaultRollback(
                    errors.Refused(reason=str(error))
                ) from error

        return copy

    def _remove_empty_directory(self, instance: Any, dest: str) -> None:
        """Left there, it would make Nova refuse a later live migration."""
        if dest != self._driver.get_host_ip_addr():
            directory = shlex.quote(group_disks.directory_of(instance))
            # rmdir leaves it alone if it is shared, and so has files.
            with contextlib.suppress(processutils.ProcessExecutionError):
                utils.ssh_execute(dest, 'rmdir', directory)

    @contextlib.contextmanager
    def finishing(self, instance: Any, disk_info: str) -> Iterator[str]:
        """Take up the volumes that the source has filled; yield the rest."""
        with errors.as_fault():
            files, disk_list, blank = _split(json.loads(disk_info))
            if not disk_list and _wanted(self._disks, instance):
                raise layouts.CannotMove(
                    'The source did not copy the grouped disks; install '
                    'nova-serials there'
                )
            disk_lists.save(group_disks.directory_of(instance), disk_list)
        if disk_list:
            self._disks.attach(instance, disk_list)
            self._disks.changed()
            # Swap may have been a file, which Nova would try to convert.
            disk_info = json.dumps(
                [f for f in files if f['path'].split('/')[-1] not in disk_list]
            )
        with self._disks.expecting(instance, disk_list, blank):
            yield disk_info


class LiveMoves:
    def __init__(self, driver: Any, disks: group_disks.GroupedDisks) -> None:
        self._driver = driver
        self._disks = disks

    def check_destination(self, instance: Any) -> None:
        with _as_precheck():
            if wanted := _wanted(self._disks, instance):
                self._disks.store.check_room(wanted)

    def check_source(self, instance: Any, data: Any) -> None:
        with _as_precheck():
            disk_list = self._disks.disk_list(instance)
            if not disk_list:
                return
            default_backend = self._driver.image_backend.backend()
            # Nova would copy no disk, or delete the shared ones afterwards.
            if (
                self._driver._check_shared_storage_test_file(
                    data.filename, instance
                )
                or default_backend.is_shared_block_storage()
                or data.image_type == 'rbd'
            ):
                raise layouts.CannotMove(
                    'Grouped disks cannot migrate live between hosts with '
                    'shared instance storage (NFS, Ceph); migrate it cold'
                )
            self._disks.attach(instance, disk_list)

    def announce(self, instance: Any, disk_info: str) -> str:
        return _with_entry(disk_info, self._as_they_are(instance))

    def gigabytes(self, instance: Any) -> float:
        disk_list = self._disks.disk_list(instance)
        return sum(disk.size for disk in disk_list.values()) / (1 << 30)

    def _as_they_are(self, instance: Any) -> disk_lists.DiskList:
        """QEMU needs equal sizes, and an operator may have grown a volume."""
        disk_list = self._disks.disk_list(instance)
        return {
            name: dataclasses.replace(disk_list[name], size=size)
            for name, (_, size) in self._disks.attach(
                instance, disk_list
            ).items()
        }

    @contextlib.contextmanager
    def receiving(
        self, instance: Any, disk_info: str | None
    ) -> Iterator[str | None]:
        """Make the volumes that QEMU will fill; yield the other disks."""
        with errors.as_fault():
            files, theirs, _ = _split(json.loads(disk_info or '[]'))
            disk_list = layouts.renewed(instance.uuid, theirs)
            if not disk_list:
                yield disk_info
                return
            with self._disks.arriving(instance, disk_list):
                yield json.dumps(files)
                disk_lists.save(group_disks.directory_of(instance), disk_list)


def _wanted(
    disks: group_disks.GroupedDisks, instance: Any
) -> disk_lists.DiskList:
    if room.disks_of(instance.flavor) is None:
        return {}
    info = guest_disks.load_block_device_info(instance)
    return disks.plan(instance, instance.image_meta, info)


def _with_entry(
    disk_info: str,
    disk_list: disk_lists.DiskList,
    blank: list[str] | None = None,
) -> str:
    if not disk_list:
        return disk_info
    entry = {
        _ENTRY: disk_lists.to_document(disk_list.values()),
        'blank': blank or [],
    }
    return json.dumps([*json.loads(disk_info), entry])


def _split(
    entries: list[dict[str, Any]],
) -> tuple[list[dict[str, Any]], disk_lists.DiskList, list[str]]:
    """Return Nova's own entries, the disk list, and its blank disks."""
    files = [entry for entry in entries if _ENTRY not in entry]
    for entry in entries:
        if _ENTRY in entry:
            return (
                files,
                disk_lists.from_document(entry[_ENTRY]),
                entry['blank'],
            )
    return files, {}, []


@contextlib.contextmanager
def _as_precheck() -> Iterator[None]:
    """Have Nova try another host, and leave the instance as it is."""
    try:
        yield
    except (exceptions.Error, errors.Refused) as error:
        raise exception.MigrationPreCheckError(reason=str(error)) from error
