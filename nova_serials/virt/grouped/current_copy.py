"""Whether this host's copy of a server's disks may be used.

It may not while a running guest has it open, or while a migration that broke
off may have left a newer copy elsewhere.
"""

from collections.abc import Iterator
import contextlib
import os
import threading
from typing import Any

from nova import context as nova_context
from nova import exception
from nova import objects
from nova.compute import power_state
from nova.compute import task_states
from nova.compute import vm_states
import nova.conf
from nova.virt.libvirt import guest as libvirt_guest
from oslo_log import log as logging

from nova_serials.moves.hosts import migration_notes
from nova_serials.moves.move import Move
from nova_serials.servers import disk_lists
from nova_serials.virt import errors
from nova_serials.virt.grouped import disks as group_disks

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)


class Departure:
    """What Nova's two threads of one live migration tell each other."""

    def __init__(self, dest: str, data: Any, move: Move) -> None:
        self._data = data
        self.move = move
        self.dest = dest
        #: Where libvirt reaches the destination.
        self.address = dest
        if 'target_connect_addr' in data:
            self.address = data.target_connect_addr or dest
        self.sending = threading.Lock()
        #: QEMU's part has begun, and has ended with no error.
        self.started = self.succeeded = False
        self.ended = threading.Event()

    @property
    def in_post_copy(self) -> bool:
        return bool(self._data.migration.status == 'running (post-copy)')


class CurrentCopy:
    def __init__(self, driver: Any) -> None:
        self._driver = driver
        self._host = CONF.host
        self._lock = threading.Lock()
        #: By server: the live migrations that this process is watching.
        self.departures: dict[str, Departure] = {}

    def guest(self, instance: Any) -> Any:
        """Return None if libvirt has no such domain."""
        try:
            return self._driver._host.get_guest(instance)
        except exception.InstanceNotFound:
            return None

    def is_open(self, instance: Any) -> bool:
        """QEMU has the disks, even if the guest is paused."""
        guest = self.guest(instance)
        return bool(guest and guest.is_active())

    def is_running(self, instance: Any) -> bool:
        return bool(self._state(instance) == power_state.RUNNING)

    def require(self, instance: Any) -> None:
        if not self.prove(instance):
            # Tenants read this, and Nova cuts it after 255 characters.
            raise errors.Refused(
                reason='A live migration of this server broke off, and '
                'another host may have newer disks. An operator must check '
                'whether the guest runs there; "nova-serials doctor" on the '
                "server's host names that host"
            )

    def require_closed(self, instance: Any) -> None:
        if self.is_open(instance):
            raise errors.Refused(
                reason='The guest is running already, and was left alone'
            )
        self.require(instance)

    def require_own_set_aside(self, instance: Any) -> None:
        """Keep a revert from replacing the disks with an earlier move's.

        Nova puts back whatever has the name ``<uuid>_resize``. If this move
        had set the directory aside, no guest has used one of the old name.
        """
        directory = group_disks.directory_of(instance)
        set_aside = directory + disk_lists.SET_ASIDE
        used = disk_lists.exists(directory) or os.path.exists(
            os.path.join(directory, 'console.log')
        )
        interrupted = instance.task_state == task_states.RESIZE_MIGRATING
        if interrupted and used and os.path.exists(set_aside):
            raise errors.Refused(
                reason=f'An earlier move has left {set_aside}, which was not '
                'put back; remove it, and hard reboot the server'
            )

    def prove(self, instance: Any) -> bool:
        """Tell whether the copy is current, and if so drop any note."""
        directory = group_disks.directory_of(instance)
        # The lock's holder may be waiting for another guest's QEMU.
        if migration_notes.load(directory) is None:
            return True
        with self._lock:
            note = migration_notes.load(directory)
            if note is None:
                return True
            if (
                instance.uuid in self.departures
                or instance.host != self._host
                or not self._has_the_guest(instance, note)
            ):
                return False
            migration_notes.remove(directory)
            return True

    def prove_all(self) -> None:
        """The proof is a guest that runs, so do not wait until it stops."""
        context = nova_context.get_admin_context()
        for uuid in migration_notes.find(CONF.instances_path):
            try:
                self.prove(objects.Instance.get_by_uuid(context, uuid, []))
            except exception.InstanceNotFound:
                continue
            except Exception:
                LOG.exception('Cannot examine the migration of %s.', uuid)

    @contextlib.contextmanager
    def leaving(self, instance: Any, departure: Departure) -> Iterator[None]:
        """In the block, QEMU may hand the guest over at any moment."""
        with self._lock:
            self.departures[instance.uuid] = departure
        try:
            note = migration_notes.Note(departure.dest)
            migration_notes.save(group_disks.directory_of(instance), note)
            yield
        finally:
            self.departures.pop(instance.uuid, None)
            # The periodic task tries again.
            with contextlib.suppress(
                exception.NovaException, libvirt_guest.libvirt.libvirtError
            ):
                self.prove(instance)

    def arriving(self, instance: Any) -> None:
        note = migration_notes.Note(instance.host, arriving=True)
        migration_notes.save(group_disks.directory_of(instance), note)

    def declare(self, instance: Any) -> None:
        """The caller knows that the copy is current."""
        migration_notes.remove(group_disks.directory_of(instance))

    def discard_doubtful(self, instance: Any) -> None:
        """Nova would build a guest on the files that a migration left."""
        if migration_notes.load(group_disks.directory_of(instance)):
            if self.guest(instance):
                self.require(instance)
            else:
                self._driver.delete_instance_files(instance)

    def _has_the_guest(
        self, instance: Any, note: migration_notes.Note
    ) -> bool:
        guest = self.guest(instance)
        if guest is None:
            return False
        if note.arriving:
            # libvirt defines the domain once every disk is in step.
            return bool(guest.has_persistent_configuration())
        # libvirt never resumes a source whose guest has continued elsewhere.
        paused = instance.vm_state == vm_states.PAUSED
        expected = power_state.PAUSED if paused else power_state.RUNNING
        migrating = libvirt_guest.libvirt.VIR_DOMAIN_JOB_UNBOUNDED
        # In this order: a job can end with the guest's departure.
        return bool(
            guest.get_job_info().type != migrating
            and self._state(instance) == expected
        )

    def _state(self, instance: Any) -> Any:
        with contextlib.suppress(exception.InstanceNotFound):
            return self._driver.get_info(instance, use_cache=False).state
        return power_state.NOSTATE
