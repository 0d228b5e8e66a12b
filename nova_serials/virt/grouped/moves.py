"""Carrying grouped disks through cold and live migrations.

Nova is never shown them among an instance's disk files. The destination
learns of them from one more entry in the ``disk_info`` that Nova passes on.
"""

from collections.abc import Iterator
from collections.abc import Sequence
import contextlib
import dataclasses
import json
import os
import shlex
from typing import Any
from typing import NamedTuple

from nova import exception
from nova import utils
import nova.conf
from oslo_concurrency import processutils

from nova_serials import exceptions
from nova_serials.flavors import room
from nova_serials.identity import domain as domains
from nova_serials.identity import names
from nova_serials.servers import admission
from nova_serials.servers import disk_lists
from nova_serials.servers import layouts
from nova_serials.servers import transfer
from nova_serials.servers import transfer_stream
from nova_serials.servers.move import Move
from nova_serials.servers.move import Qemu
from nova_serials.servers.move import State
from nova_serials.virt import errors
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.virt.serials import guest_disks
from nova_serials.volumes import snapshot

CONF = nova.conf.CONF

_ENTRY = 'disk_groups'
_SSH = (
    *('ssh', '-T', '-o', 'BatchMode=yes'),
    *('-o', 'ServerAliveInterval=15', '-o', 'ServerAliveCountMax=8'),
)


class Arrival(NamedTuple):
    """What the destination is told."""

    disk_list: disk_lists.DiskList
    #: The disks whose data does not go along.
    blank: Sequence[str] = ()

    def announce(self, disk_info: str) -> str:
        if not self.disk_list:
            return disk_info
        document = disk_lists.to_document(self.disk_list.values())
        entry = {_ENTRY: document, 'blank': self.blank}
        return json.dumps([*json.loads(disk_info), entry])

    @classmethod
    def announced(cls, disk_info: str) -> 'Arrival':
        for entry in json.loads(disk_info):
            if _ENTRY in entry:
                disk_list = disk_lists.from_document(entry[_ENTRY])
                return cls(disk_list, entry['blank'])
        return cls({})

    def without(self, disk_info: str) -> str:
        # Swap may have been a file, which Nova would try to convert.
        files = [
            entry
            for entry in json.loads(disk_info)
            if _ENTRY not in entry
            and os.path.basename(entry['path']) not in self.disk_list
        ]
        return json.dumps(files) if self.disk_list else disk_info


class _Plan(NamedTuple):
    sources: dict[str, snapshot.Volume]
    arriving: disk_lists.DiskList


class _Departure(NamedTuple):
    move: Move
    stream: transfer.Stream
    context: Any
    dest: str
    was_running: bool


class ColdMoves:
    def __init__(self, driver: Any, disks: group_disks.GroupedDisks) -> None:
        self._driver = driver
        self._disks = disks
        self._departures: dict[str, _Departure] = {}

    @contextlib.contextmanager
    def leaving(
        self, context: Any, instance: Any, dest: str, flavor: Any, info: Any
    ) -> Iterator[Arrival]:
        """Reserve the destination's volumes; ``powered_off`` fills them."""
        with errors.as_rollback(), errors.as_fault():
            sources, arriving = self._plan(instance, flavor, info)
        if not arriving:
            yield Arrival({})
            return
        with Move(instance.uuid) as move:
            with errors.as_rollback(), errors.as_fault():
                destination = self._destination(move, dest, arriving)
                move.reserve(destination)
            stream = transfer.Stream(self._disks.volumes, sources, destination)
            running = self._driver._host.get_guest(instance).is_active()
            departure = _Departure(move, stream, context, dest, running)
            self._departures[instance.uuid] = departure
            move.callback(self._departures.pop, instance.uuid)
            yield Arrival(arriving, sorted(arriving.keys() - sources.keys()))
            if move.state is not State.VERIFIED:
                raise errors.Refused(reason='Nova skipped the grouped disks')
            # No server will take up the volumes of one that was deleted.
            with errors.as_rollback(), errors.as_fault():
                move.check()

    def powered_off(self, instance: Any) -> None:
        departure = self._departures.get(instance.uuid)
        if not departure or departure.move.state is not State.RESERVED:
            return
        try:
            departure.move.copy(departure.stream)
            self._disks.unlink(instance)
            departure.move.verify()
        except exceptions.Error as error:
            self._turn_back(instance, departure)
            raise exception.InstanceFaultRollback(
                errors.Refused(reason=str(error))
            ) from error

    @contextlib.contextmanager
    def finishing(self, instance: Any, disk_info: str) -> Iterator[str]:
        """Take up the volumes that the source has filled; yield the rest."""
        directory = group_disks.directory_of(instance)
        with errors.as_fault():
            disk_list, blank = arrival = Arrival.announced(disk_info)
            if disk_list:
                with Move(instance.uuid, State.VERIFIED).switch():
                    disk_lists.save(directory, disk_list)
                self._disks.attach(instance, disk_list)
                self._disks.changed()
            elif _wanted(self._disks, instance):
                raise layouts.CannotMove(
                    'The source did not copy the grouped disks; install '
                    'nova-serials there'
                )
            else:
                disk_lists.save(directory, {})
        with self._disks.expecting(instance, disk_list, blank):
            yield arrival.without(disk_info)

    def confirming(
        self, instance: Any
    ) -> contextlib.AbstractContextManager[None]:
        if not disk_lists.exists(_set_aside(instance)):
            return contextlib.nullcontext()
        return Move(instance.uuid, State.SWITCHED).release()

    def cancel(self, instance: Any) -> None:
        if departure := self._departures.get(instance.uuid):
            departure.move.cancel()

    def _plan(self, instance: Any, flavor: Any, info: Any) -> _Plan:
        disk_list = self._disks.disk_list(instance)
        asked = group_disks.checked_disks(
            instance, flavor, instance.image_meta
        )
        if not (disk_list or asked):
            return _Plan({}, {})
        if os.path.exists(set_aside := _set_aside(instance)):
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
            {name: source.size for name, source in sources.items()},
            domains.parse(xml).local_disks.keys() - disk_list.keys(),
            asked,
            group_disks.mappings_of(self._driver, info),
        )
        return _Plan(sources, arriving)

    def _destination(
        self, move: Move, dest: str, arriving: disk_lists.DiskList
    ) -> transfer.Intake | transfer_stream.Sender:
        if dest == self._driver.get_host_ip_addr():
            move.callback(self._disks.changed)
            return transfer.Intake(self._disks.volumes, arriving)
        command = shlex.split(CONF.grouped_disks.receive_command)
        argv = [*_SSH, '--', dest, shlex.join(command)]
        return transfer_stream.Sender(argv, dest, arriving)

    def _turn_back(self, instance: Any, departure: _Departure) -> None:
        """Nova has only stopped the guest and made a directory so far."""
        if departure.was_running and not departure.move.cancelled:
            guest = self._driver._host.get_guest(instance)
            xml = guest.get_xml_desc(dump_inactive=True, dump_sensitive=True)
            self._driver._create_guest(departure.context, xml, instance)
        if departure.dest != self._driver.get_host_ip_addr():
            # Left there, it would make Nova refuse a later live migration.
            # rmdir leaves it alone if it is shared, and so has files.
            directory = shlex.quote(group_disks.directory_of(instance))
            with contextlib.suppress(processutils.ProcessExecutionError):
                utils.ssh_execute(departure.dest, 'rmdir', directory)


class LiveMoves:
    def __init__(self, driver: Any, disks: group_disks.GroupedDisks) -> None:
        self._driver = driver
        self._disks = disks

    def check_destination(self, instance: Any) -> None:
        with _as_precheck():
            if wanted := _wanted(self._disks, instance):
                admission.check_room(self._disks.volumes, wanted)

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
        """QEMU needs equal sizes, and an operator may have grown a volume."""
        disk_list = self._disks.disk_list(instance)
        sources = self._disks.attach(instance, disk_list)
        as_they_are = {
            name: dataclasses.replace(disk, size=sources[name].size)
            for name, disk in disk_list.items()
        }
        return Arrival(as_they_are).announce(disk_info)

    def gigabytes(self, instance: Any) -> float:
        disk_list = self._disks.disk_list(instance)
        return sum(disk.size for disk in disk_list.values()) / (1 << 30)

    @contextlib.contextmanager
    def receiving(
        self, instance: Any, disk_info: str | None
    ) -> Iterator[str | None]:
        """Make the volumes that QEMU will fill; yield the other disks."""
        with errors.as_fault():
            arrival = Arrival.announced(disk_info or '[]')
            disk_list = layouts.renewed(instance.uuid, arrival.disk_list)
            if not (disk_info and disk_list):
                yield disk_info
                return
            with Move(instance.uuid) as move:
                move.reserve(self._disks.arriving(instance, disk_list))
                yield arrival.without(disk_info)
                disk_lists.save(group_disks.directory_of(instance), disk_list)

    @contextlib.contextmanager
    def leaving(self, instance: Any, post_method: Any) -> Iterator[Any]:
        """Yield what Nova is to call once QEMU has moved the guest."""
        if not disk_lists.exists(group_disks.directory_of(instance)):
            yield post_method
            return

        def moved(*args: Any, **kwargs: Any) -> None:
            move.verify()
            with move.switch():
                pass  # QEMU has resumed the guest on the copies.
            with move.release():
                post_method(*args, **kwargs)

        with Move(instance.uuid, State.RESERVED) as move:
            move.copy(Qemu())
            yield moved


def _set_aside(instance: Any) -> str:
    return group_disks.directory_of(instance) + disk_lists.SET_ASIDE


def _wanted(
    disks: group_disks.GroupedDisks, instance: Any
) -> disk_lists.DiskList:
    if room.disks_of(instance.flavor) is None:
        return {}
    info = guest_disks.load_block_device_info(instance)
    return disks.plan(instance, instance.image_meta, info)


@contextlib.contextmanager
def _as_precheck() -> Iterator[None]:
    """Have Nova try another host, and leave the instance as it is."""
    try:
        yield
    except (exceptions.Error, errors.Refused) as error:
        raise exception.MigrationPreCheckError(reason=str(error)) from error
