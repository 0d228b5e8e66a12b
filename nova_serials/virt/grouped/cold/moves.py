"""Carrying disks through a cold migration or a resize."""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import dataclasses
import functools
import os
import shlex
from typing import Any
from typing import NamedTuple

from nova import exception
from nova import utils
from nova.compute import task_states
import nova.conf
from nova.virt import configdrive
from oslo_concurrency import processutils
from oslo_log import log as logging

from nova_serials import exceptions
from nova_serials.flavors import flavor_specs
from nova_serials.flavors import room
from nova_serials.groups import naming
from nova_serials.identity import names
from nova_serials.moves import transfer
from nova_serials.moves.hosts import transfer_stream
from nova_serials.moves.hosts.precopy import Unusable
from nova_serials.moves.move import Move
from nova_serials.moves.move import State
from nova_serials.servers import disk_lists
from nova_serials.servers import layouts
from nova_serials.servers.access import contents
from nova_serials.servers.access import disk_files
from nova_serials.servers.access import endpoints
from nova_serials.virt import errors
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.virt.grouped import sizes
from nova_serials.virt.grouped.cold import precopy
from nova_serials.virt.grouped.cold import reception
from nova_serials.virt.grouped.images import ceph_disks
from nova_serials.virt.grouped.images import file_disks
from nova_serials.virt.grouped.moving import recovering
from nova_serials.virt.grouped.moving import shared_moves
from nova_serials.virt.grouped.moving.arrival import Arrival
from nova_serials.virt.grouped.moving.arrival import wanted_by

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

#: In a ``block_device_info``: Nova need not ask where the root is.
NO_FILES = 'nova_serials_no_files'

_UNFINISHED = (State.RESERVED, State.COPYING)
_STREAMING = 'The guest stays off while its disks are copied.'


class _Plan(NamedTuple):
    sources: dict[str, endpoints.Endpoint]
    arrival: Arrival
    #: Whether the default storage is Ceph, if a disk is or will be there.
    ceph: bool | None = None
    #: The plan for a host that cannot take the disks of a running guest. Only
    #: a plan that has one copies while the guest runs.
    stopped: '_Plan | None' = None


class _Departure(NamedTuple):
    move: Move
    stream: transfer.Stream
    context: Any
    dest: str
    was_running: bool
    precopies: bool


class ColdMoves:
    def __init__(self, driver: Any, disks: group_disks.GroupedDisks) -> None:
        self._driver = driver
        self._disks = disks
        self._shared: shared_moves.SharedMoves = driver._shared_moves
        self._departures: dict[str, _Departure] = {}

    @contextlib.contextmanager
    def leaving(
        self, context: Any, instance: Any, dest: str, flavor: Any, info: Any
    ) -> Iterator[Arrival]:
        """Reserve the destination's volumes; ``powered_off`` fills them."""
        with errors.as_rollback(), errors.as_fault():
            plan = self._plan(instance, dest, flavor, info)
        journal = self._driver._cold_journal
        with Move(instance.uuid, journal=journal.states(instance)) as move:
            with errors.as_rollback(), errors.as_fault():
                journal.reserving(instance, flavor, plan.arrival)
                plan, destination = self._reserve(move, dest, plan)
            sources, arrival, *_ = plan
            if destination is None:
                yield arrival
                return
            stream = transfer.Stream(sources, destination)
            running = self._driver._host.get_guest(instance).is_active()
            departure = _Departure(
                move, stream, context, dest, running, bool(plan.stopped)
            )
            self._departures[instance.uuid] = departure
            move.callback(self._departures.pop, instance.uuid)
            yield arrival

    def past_lvm(
        self, instance: Any, flavor: Any, arrival: Arrival, info: Any
    ) -> Any:
        """From a host on LVM, Nova moves only a server on a Cinder volume.

        Let one pass that has a shared disk, and no logical volume.
        """
        on_lvm = CONF.libvirt.images_type == 'lvm'
        if not (on_lvm and self._disks.shared.listed(instance)):
            return info
        own = precopy.named_disks(self._driver, instance).keys()
        grouped = group_disks.listed_for(instance).keys() & arrival.disk_list
        # Nova makes this check only if it knows that the root is local.
        shrinks = flavor.root_gb < instance.flavor.root_gb
        if shrinks or own - grouped - {'disk.config'}:
            return info
        return (info or {}) | {NO_FILES: True}

    @errors.as_fault()
    def hand_over(self, instance: Any, disk_info: str) -> None:
        """The source's last step in ``leaving``, after Nova's own copies."""
        departure = self._departures.get(instance.uuid)
        send = None
        if departure:
            if departure.move.state is not State.VERIFIED:
                raise errors.Refused(reason='Nova skipped the grouped disks')
            # No server will take up the volumes of one that was deleted.
            with errors.as_rollback(), errors.as_fault():
                departure.move.check()
            send = getattr(departure.stream.destination, 'hand_over', None)
        self._driver._cold_journal.hand_over(instance, disk_info, send)

    def without_copied(self, uuid: str, devices: list[Any]) -> list[Any]:
        """Leave out the files that have gone onto a group."""
        departure = self._departures.get(uuid)
        copied = departure.stream.sources if departure else {}
        return [
            device
            for device in devices
            if names.from_source(uuid, getattr(device, 'source_path', None))
            not in copied
        ]

    def powering_off(self, instance: Any, timeout: int, interval: int) -> None:
        """Copy under the running guest and shut it down, where that works."""
        departure = self._departures.get(instance.uuid)
        if not (departure and departure.precopies):
            return
        move, stream = departure.move, departure.stream
        if move.state is not State.RESERVED:
            return
        with self._going_back(instance, departure):
            try:
                move.copy(
                    precopy.copier(
                        self._driver, instance, stream, timeout, interval
                    )
                )
            except Unusable as error:
                LOG.warning('%s. %s', error, _STREAMING, instance=instance)
                precopy.restore(self._driver, instance)
                move.change_copier()

    def powered_off(self, instance: Any) -> None:
        departure = self._departures.get(instance.uuid)
        if not departure or departure.move.state not in _UNFINISHED:
            return
        with self._going_back(instance, departure):
            if departure.move.state is State.RESERVED:
                departure.move.copy(departure.stream)
            self._disks.unlink(instance)
            departure.move.verify()

    @contextlib.contextmanager
    def _going_back(
        self, instance: Any, departure: _Departure
    ) -> Iterator[None]:
        try:
            yield
        except (exceptions.Error, errors.Refused) as error:
            self._go_back(instance, departure)
            raise exception.InstanceFaultRollback(
                errors.Refused(reason=str(error))
            ) from error

    @contextlib.contextmanager
    def finishing(
        self, instance: Any, migration: Any, disk_info: str
    ) -> Iterator[str]:
        """Take up the volumes that the source has filled; yield the rest."""
        directory = group_disks.directory_of(instance)
        with errors.as_fault():
            arrival = Arrival.announced(disk_info)
            disk_list, blank, files, *_ = arrival
            if files:
                reception.storage().take_up(files)
            self._shared.arrive(instance, migration.uuid, arrival)
            if disk_list:
                with Move(instance.uuid, State.VERIFIED).switch():
                    disk_lists.save(directory, disk_list)
                self._disks.attach(instance, disk_list)
            elif wanted_by(
                self._disks, instance, room.disks_of(instance.flavor)
            ):
                raise layouts.CannotMove(
                    'The source did not copy the grouped disks; install '
                    'nova-serials there'
                )
            else:
                disk_lists.save(directory, {})
        whole = files.sizes if files else ()
        with self._disks.expecting(instance, disk_list, blank, whole):
            yield arrival.without(disk_info)
        if disk_list:
            # Only now, since it reads every drive.
            self._disks.changed()

    @contextlib.contextmanager
    def confirming(self, instance: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            journal = self._driver._cold_journal
            stack.enter_context(journal.confirming(instance))
            if disk_lists.exists(_set_aside(instance)):
                stack.enter_context(
                    Move(instance.uuid, State.SWITCHED).release()
                )
            yield
            if ceph_disks.has_groups(instance):
                ceph_disks.confirmed(instance)

    def reverting(self, instance: Any, migration: Any) -> None:
        with errors.as_fault():
            # Recovery repeats a revert that has put the directory back.
            old = disk_lists.load(_set_aside(instance))
            if not os.path.exists(_set_aside(instance)):
                old = group_disks.listed_for(instance)
            self._shared.go_back(instance, migration.uuid, old)
        if not ceph_disks.has_groups(instance):
            return
        with errors.as_fault():
            # Nova also reverts after a restart. No image was taken up then,
            # and the list may be one that an earlier move has left.
            asked = instance.task_state == task_states.RESIZE_REVERTING
            grouped = disk_lists.load(_set_aside(instance)) if asked else {}
            ceph_disks.reverted(instance.uuid, grouped)

    def cancel(self, instance: Any) -> None:
        if departure := self._departures.get(instance.uuid):
            departure.move.cancel()

    def _plan(self, instance: Any, dest: str, flavor: Any, info: Any) -> _Plan:
        disk_list = self._disks.disk_list(instance)
        # Another host admits the disks when they are offered to it.
        here = dest == self._driver.get_host_ip_addr()
        check = self._disks.admit if here else group_disks.checked_disks
        asked = check(instance, flavor, instance.image_meta)
        set_aside = _set_aside(instance)
        if not (disk_list or asked or disk_lists.exists(set_aside)):
            return _Plan({}, Arrival({}))
        if os.path.exists(set_aside):
            # After a restart during the copy, Nova would put it back in use.
            raise layouts.CannotMove(
                f'An earlier move has left {os.path.basename(set_aside)} in '
                'the instances directory; an operator must run '
                '"nova-serials disk recover" first'
            )
        # First, since an image in a stalled pool may not open.
        self._shared.require_idle(instance)
        volumes = self._disks.attach(instance, disk_list)
        held = {name: volume.size for name, volume in volumes.items()}
        files = self._files(instance, disk_list)
        mappings = group_disks.mappings_of(self._driver, info)
        floors = sizes.floors_to_resize(
            instance, instance.flavor, asked, mappings
        )
        arriving = layouts.after_cold_move(
            instance.uuid, held, files, asked, mappings, floors
        )
        staying = self._shared.staying(instance, disk_list, arriving)
        arriving |= staying
        leaving = layouts.files_after_cold_move(
            {name: held[name] for name in held.keys() - arriving.keys()},
            {
                flavor_specs.ROOT: flavor.root_gb << 30,
                flavor_specs.EPHEMERAL: flavor.ephemeral_gb << 30,
                flavor_specs.SWAP: (flavor.swap or 0) << 20,
            },
            sizes.recorded(instance),
        )
        sources: dict[str, endpoints.Endpoint] = {
            name: contents.idle(self._disks.volumes, v.name, v.size)
            for name, v in volumes.items()
            if name not in staying and (name != names.SWAP or name in leaving)
        }
        for name in arriving.keys() & files.keys() - {names.SWAP}:
            sources[name] = files[name]()
        # Nova recreates swap, and so do we when it cannot go along as it is.
        if names.SWAP in arriving.keys() & files.keys():
            with contextlib.suppress(layouts.CannotMove):
                if files[names.SWAP]().size == arriving[names.SWAP].size:
                    sources[names.SWAP] = files[names.SWAP]()
        generation = naming.new_generation()
        incoming = disk_files.Incoming(instance.uuid, generation, leaving)
        arrival = Arrival(
            arriving,
            sorted(arriving.keys() - sources.keys() - staying.keys()),
            incoming if leaving else None,
            staying=sorted(staying),
        )
        plan = _Plan(sources, arrival)
        if files or leaving or configdrive.required_by(instance):
            plan = plan._replace(ceph=ceph_disks.is_default_storage())
        if not (
            (sources or staying)
            and precopy.is_possible(self._driver, instance)
        ):
            return plan
        # Nova would copy its own files after the power-off.
        for name in precopy.large_files(self._driver, instance, sources):
            with contextlib.suppress(layouts.CannotMove):
                source = files[name]()
                root = flavor.root_gb << 30 if name == names.ROOT else 0
                leaving = leaving | {name: max(source.size, root)}
                sources = sources | {name: source}
        if not sources:
            return plan
        incoming = dataclasses.replace(incoming, sizes=leaving)
        arrival = arrival._replace(files=incoming if leaving else None)
        return _Plan(sources, arrival, plan.ceph, stopped=plan)

    def _files(
        self, instance: Any, disk_list: disk_lists.DiskList
    ) -> dict[str, Callable[[], endpoints.Endpoint]]:
        """Return Nova's own disks. Each is checked only if it is needed."""
        disks = precopy.named_disks(self._driver, instance)
        return {
            name: functools.cache(
                functools.partial(file_disks.source, instance.uuid, name, disk)
            )
            for name, disk in disks.items()
            if name not in disk_list
        }

    def _reserve(
        self, move: Move, dest: str, plan: _Plan
    ) -> tuple[_Plan, transfer.Destination | None]:
        """Return the plan that the destination has accepted."""
        sources, (disk_list, _, files, *_), *_ = plan
        if not (disk_list or files):
            return plan, None
        try:
            destination = self._destination(move, dest, plan)
            move.reserve(destination)
        except transfer_stream.OlderReceiver:
            assert plan.stopped
            LOG.info('%s has an older nova-serials. %s', dest, _STREAMING)
            return self._reserve(move, dest, plan.stopped)
        except exceptions.Error:
            if not files or set(files.sizes) != {names.SWAP}:
                raise
            # A host on LVM takes no files, and Nova can recreate swap.
            others = {n: s for n, s in sources.items() if n != names.SWAP}
            arrival = plan.arrival._replace(files=None)
            plan = plan._replace(sources=others, arrival=arrival)
            return self._reserve(move, dest, plan)
        return plan, destination

    def _destination(
        self, move: Move, dest: str, plan: _Plan
    ) -> transfer.Intake | transfer_stream.Sender:
        arrival = plan.arrival
        if dest == self._driver.get_host_ip_addr():
            return reception.Intake(self._disks, arrival.new, arrival.files)
        return transfer_stream.Sender(
            *(recovering.receiver(dest), dest, arrival.disk_list),
            files=arrival.files,
            ceph=plan.ceph,
            running=bool(plan.stopped),
            staying=arrival.staying,
        )

    def _go_back(self, instance: Any, departure: _Departure) -> None:
        """Nova has only stopped the guest and made a directory so far."""
        move = departure.move
        precopy.restore(self._driver, instance, lambda: move.cancelled)
        if departure.was_running and not move.cancelled:
            guest = self._driver._host.get_guest(instance)
            xml = guest.get_xml_desc(dump_inactive=True, dump_sensitive=True)
            if not guest.is_active():
                self._driver._create_guest(departure.context, xml, instance)
        if departure.dest != self._driver.get_host_ip_addr():
            # Left there, it would make Nova refuse a later live migration.
            # rmdir leaves it alone if it is shared, and so has files.
            directory = shlex.quote(group_disks.directory_of(instance))
            with contextlib.suppress(processutils.ProcessExecutionError):
                utils.ssh_execute(departure.dest, 'rmdir', directory)


def _set_aside(instance: Any) -> str:
    return group_disks.directory_of(instance) + disk_lists.SET_ASIDE
