"""Backing up this host's servers: when due, on request, and for a shelve."""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import functools
import os
import time
from typing import IO
from typing import Any

from nova import context as nova_context
from nova import exception
from nova import objects
from nova.compute import task_states
from nova.compute import vm_states
import nova.conf
from nova.virt.libvirt import guest as libvirt_guest
from oslo_log import log as logging
import oslo_messaging

from nova_serials import exceptions
from nova_serials.backups import manifest
from nova_serials.backups import record
from nova_serials.backups import requests
from nova_serials.backups import schedule
from nova_serials.backups import settings as options
from nova_serials.backups import sources
from nova_serials.backups import taking
from nova_serials.flavors import backup as backup_specs
from nova_serials.flavors import flavor_specs
from nova_serials.groups import errors as group_errors
from nova_serials.host import process
from nova_serials.host import retry
from nova_serials.host import threads
from nova_serials.host.qemu import instant
from nova_serials.identity import record as serials
from nova_serials.moves.drives import server_lock
from nova_serials.moves.hosts import relay
from nova_serials.servers import backup_lock
from nova_serials.servers import backup_traces
from nova_serials.virt import errors
from nova_serials.virt.grouped import backup_recovery
from nova_serials.virt.grouped import disks as group_disks

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

_ATTRIBUTES = ['flavor', 'system_metadata']
# In any other, the disks may be half made, or may yet be replaced.
_STATES = (
    *(vm_states.ACTIVE, vm_states.STOPPED),
    *(vm_states.PAUSED, vm_states.SUSPENDED),
)


def interval_of(instance: Any) -> int | None:
    """Return None if the server's flavor asks for no backups."""
    text = instance.flavor.extra_specs.get(flavor_specs.BACKUP, '')
    return backup_specs.seconds(text)


def record_of(instance: Any) -> record.Record | None:
    directory = group_disks.directory_of(instance)
    return record.newest(directory, instance.system_metadata)


def recorded(instance: Any) -> str | None:
    """Return the id of its newest backup."""
    known = record_of(instance)
    return known.id if known else None


class Backups:
    def __init__(self, driver: Any, disks: group_disks.GroupedDisks) -> None:
        self._driver = driver
        self._disks = disks
        self._volumes = disks.volumes
        self._host = CONF.host
        self.jobs = threads.Jobs()
        # The servers that are due, the longest overdue last.
        self._queue: list[str] = []
        self._failures: dict[str, schedule.Failures] = {}
        self._stopping = False
        self._reported: str | None = None
        driver._reception.handlers[relay.BACKUP] = self._answer

    # Which hosts can.

    def obstacle(self) -> str | None:
        """It does not try the repository, which may be back in a minute."""
        try:
            if obstacle := options.require(CONF).obstacle():
                return obstacle
        except exceptions.Error as error:
            return str(error)
        if not process.is_installed('qemu-nbd'):
            return 'A backup needs qemu-nbd; install it'
        if not self._driver._host.has_min_version(hv_ver=instant.LEAST_QEMU):
            return 'A backup needs QEMU 7.1 or later; upgrade it'
        return None

    def require(self) -> None:
        if obstacle := self.obstacle():
            raise group_errors.Unavailable(obstacle)

    def report(self, provider_tree: Any, nodename: str) -> None:
        obstacle = self.obstacle()
        if obstacle and obstacle != self._reported and options.load(CONF):
            LOG.warning('This host cannot take backups: %s', obstacle)
        self._reported = obstacle
        if obstacle:
            provider_tree.remove_traits(nodename, backup_specs.TRAIT)
        else:
            provider_tree.add_traits(nodename, backup_specs.TRAIT)

    # Taking one.

    def take_for_task(
        self, instance: Any, wanted: Callable[[], None]
    ) -> manifest.Backup:
        """Back up a server for an operation that is under way, as a shelve.

        It raises ``Refused``. The server may be running or stopped.

        :param wanted: raises if the operation is to end.
        """
        with (
            errors.as_fault(),
            backup_lock.held(self._volumes, instance.uuid, True) as check,
        ):

            def both() -> None:
                check()
                wanted()

            return self._take(instance, both)

    @contextlib.contextmanager
    def ended(self, instance: Any) -> Iterator[None]:
        """For an operation that may go with a move, but not with a freeze."""
        with contextlib.ExitStack() as stack:
            if options.load(CONF) and self._volumes.groups.enabled:
                with contextlib.suppress(exceptions.Error):
                    stack.enter_context(
                        backup_lock.held(self._volumes, instance.uuid, True)
                    )
            yield

    def _take(
        self,
        instance: Any,
        check: Callable[[], None],
        progress: taking.Progress = lambda done, total: None,
    ) -> manifest.Backup:
        self.require()
        disk_list = taking.chosen(group_disks.listed_for(instance))
        if not disk_list:
            raise options.BackupError(
                f'Server {instance.uuid} has no root or ephemeral disk on a '
                'group, and only those are backed up'
            )
        known = serials.load(instance.system_metadata)
        if not (record_of(instance) or interval_of(instance)):
            # A first backup that breaks off also leaves data to be removed.
            with process.as_host_error():
                record.note(group_disks.directory_of(instance), None)
            self._driver._backup_upkeep.examine()

        def confirm() -> None:
            # Hours of work are not given up for one lost answer.
            load = functools.partial(self._load, instance.uuid)
            try:
                now = retry.call(load, oslo_messaging.MessagingException)
            except oslo_messaging.MessagingException as error:
                raise options.BackupError(
                    f'nova-conductor does not answer: {error}'
                ) from error
            # An evacuation may be reading what a prune would remove.
            leaving = now.task_state in task_states.rebuild_states
            if leaving or now.launched_at != launched:
                raise backup_lock.Interrupted(instance.uuid)

        def checked() -> None:
            check()
            if self._stopping:
                raise options.BackupError('nova-compute is stopping')

        launched = self._load(instance.uuid).launched_at
        room = sources.Room(
            CONF.libvirt.snapshots_directory,
            self._driver._snapshots._scratch,
            CONF.backups.scratch_gb << 30,
        )
        failures = self._failures.get(instance.uuid)
        try:
            server = taking.Server(
                *(instance.uuid, self._host),
                *(group_disks.directory_of(instance), disk_list),
                {name: entry.serial for name, entry in known.items()},
                *(self._domain(instance), confirm),
                has_backup=bool(recorded(instance)),
                failures=failures.count if failures else 0,
            )
            with process.as_host_error():
                backup = taking.take(
                    *(options.require(CONF), self._volumes, room, server),
                    *(checked, progress),
                )
        except (
            libvirt_guest.libvirt.libvirtError,
            exception.NovaException,
        ) as error:
            raise options.BackupError(f'The backup failed: {error}') from error
        self._failures.pop(instance.uuid, None)
        LOG.info('Took backup %s.', backup.id, instance=instance)
        return backup

    def _domain(self, instance: Any) -> Any:
        guest = self._driver._copy.guest(instance)
        return guest and guest._domain

    def _load(self, uuid: str) -> Any:
        """A host that was frozen may have lost the server meanwhile."""
        context = nova_context.get_admin_context()
        with contextlib.suppress(exception.InstanceNotFound):
            instance = objects.Instance.get_by_uuid(context, uuid, _ATTRIBUTES)
            if instance.host == self._host:
                return instance
        raise options.BackupError(f'Server {uuid} has left this host')

    def require_settled(self, uuid: str) -> Any:
        """Call it with the lock, which ends if the server is wanted later."""
        instance = self._load(uuid)
        if obstacle := self._driver._growing._obstacle(instance):
            raise group_errors.Busy(f'Server {uuid} {obstacle}')
        if server_lock.has_moves(self._volumes, uuid):
            raise group_errors.Busy(
                f'A move of a disk of server {uuid} has not ended; try again '
                'in a minute'
            )
        return instance

    def _require_idle(self, uuid: str) -> Any:
        instance = self.require_settled(uuid)
        if instance.vm_state not in _STATES:
            raise group_errors.Busy(
                f'Server {uuid} is in the state {instance.vm_state}; a backup '
                'needs it active, stopped, paused or suspended'
            )
        return instance

    # For ``backup create``.

    def _answer(
        self, request: dict[str, Any], source: IO[bytes], sink: IO[bytes]
    ) -> None:
        uuid = self._driver._named_servers.find(str(request.get('server')))
        answer = requests.Answer(sink)
        with backup_lock.held(self._volumes, uuid) as is_ours:

            def check() -> None:
                is_ours()
                answer.check()

            backup = self._take(
                self._require_idle(uuid), check, answer.progress
            )
        # Without the extra spec, only the record says that there is one.
        self._driver._backup_upkeep.examine()
        answer.end(backup)

    def _servers(self) -> Any:
        return objects.InstanceList.get_by_host(
            nova_context.get_admin_context(), self._host, _ATTRIBUTES
        )

    # The schedule.

    def examine(self) -> None:
        """Start the backups that are due. It waits for no drive or guest."""
        self.undo()
        if options.load(CONF) and not self._stopping:
            self.jobs.request('schedule the backups', self._schedule)

    def start(self) -> None:
        self._stopping = False
        self.undo()
        if options.load(CONF) and self._volumes.groups.enabled:
            backup_recovery.start(self._driver, self._host, self.jobs)

    def stop(self) -> None:
        self._stopping = True
        self.jobs.wait(backup_traces.FREEZE_SECONDS)

    def _schedule(self) -> None:
        due = {server.uuid: self._due(server) for server in self._servers()}
        for uuid in self._failures.keys() - due.keys():
            self._failures.pop(uuid, None)
        now = time.time()
        late = [uuid for uuid in due if due[uuid] <= now]
        self._queue = sorted(late, key=lambda uuid: -due[uuid])
        for worker in range(CONF.backups.at_once if late else 0):
            self.jobs.request(f'take backups ({worker + 1})', self._work)

    def _due(self, instance: Any) -> float:
        if not (instance.launched_at and (interval := interval_of(instance))):
            return float('inf')
        newest = record_of(instance)
        return schedule.due(
            *(instance.uuid, interval, instance.launched_at.timestamp()),
            *(newest.time if newest else None, time.time()),
            self._failures.get(instance.uuid),
        )

    def _work(self) -> None:
        while not self._stopping:
            try:
                uuid = self._queue.pop()
            except IndexError:
                return
            try:
                self._take_if_due(uuid)
            except group_errors.Busy as error:
                LOG.debug('%s', error)
            except Exception as error:
                before = self._failures.get(uuid)
                count = before.count + 1 if before else 1
                self._failures[uuid] = schedule.Failures(count, time.time())
                LOG.error(
                    *('Cannot back up server %s: %s', uuid, error),
                    exc_info=not isinstance(error, exceptions.Error),
                )

    def _take_if_due(self, uuid: str) -> None:
        with backup_lock.held(self._volumes, uuid) as check:
            instance = self._require_idle(uuid)
            # One that boots from a volume may have nothing to back up.
            has_disks = taking.chosen(group_disks.listed_for(instance))
            if has_disks and self._due(instance) <= time.time():
                self._take(instance, check)
                self._driver._backup_upkeep.examine()

    # After a kill.

    def undo(self) -> None:
        if self._volumes.groups.enabled:
            self.jobs.request('undo what backups have left', self._undo)

    def _undo(self) -> None:
        for uuid in os.listdir(CONF.instances_path):
            directory = os.path.join(CONF.instances_path, uuid)
            if backup_traces.is_frozen(directory) or backup_traces.has_nodes(
                directory
            ):
                undo = functools.partial(self._undo_one, uuid, directory)
                self.jobs.request(f'undo the backup of {uuid}', undo)

    def _undo_one(self, uuid: str, directory: str) -> None:
        try:
            domain = self._driver._host.get_connection().lookupByUUIDString(
                uuid
            )
        except libvirt_guest.libvirt.libvirtError:
            # Hosts may share the directory, so the notes may be another's.
            return
        backup_traces.thaw(directory, domain)
        with (
            contextlib.suppress(group_errors.Busy),
            backup_lock.held(self._volumes, uuid),
        ):
            backup_traces.remove_nodes(directory, domain)
