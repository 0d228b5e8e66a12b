"""nova-compute's side of ``backup restore``. See ``backups/replacing.py``.

It holds only the lock of the server's backups, so any operation on the server
cancels it, and finds the old disks.
"""

from collections.abc import Callable
from collections.abc import Sequence
from concurrent import futures
import contextlib
import functools
import os
from typing import IO
from typing import Any

from nova import exception
from nova.compute import vm_states
import nova.conf
from oslo_log import log as logging

from nova_serials import exceptions
from nova_serials.backups import manifest
from nova_serials.backups import record
from nova_serials.backups import replacing
from nova_serials.backups import repository as repositories
from nova_serials.backups import requests
from nova_serials.backups import restoring
from nova_serials.backups import settings as options
from nova_serials.backups import taking
from nova_serials.groups import errors as group_errors
from nova_serials.host import process
from nova_serials.identity import names
from nova_serials.moves.hosts import relay
from nova_serials.servers import admission
from nova_serials.servers import backup_lock
from nova_serials.servers import disk_lists
from nova_serials.servers import layouts
from nova_serials.servers import links
from nova_serials.virt.grouped import backups
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.virt.grouped import restores
from nova_serials.virt.grouped import sizes
from nova_serials.virt.grouped.images import formatting

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

# A server that has lost a disk cannot start, and is in ERROR.
_STATES = (vm_states.STOPPED, vm_states.ERROR)
_CHECK_SECONDS = 0.25


class BackupRestore:
    def __init__(self, driver: Any, disks: group_disks.GroupedDisks) -> None:
        self._driver = driver
        self._backups = driver._backups
        self._disks = disks
        self._volumes = disks.volumes
        driver._reception.handlers[relay.RESTORE] = self._answer

    def _answer(
        self, request: dict[str, Any], source: IO[bytes], sink: IO[bytes]
    ) -> None:
        uuid = self._driver._named_servers.find(str(request.get('server')))
        answer = requests.Answer(sink)
        try:
            with (
                process.as_host_error(),
                backup_lock.held(self._volumes, uuid) as is_ours,
            ):

                def check() -> None:
                    is_ours()
                    answer.check()

                backup = self._restore(
                    uuid, request.get('backup'), check, answer.progress
                )
        except backup_lock.Interrupted:
            raise group_errors.Busy(
                f'The restore has given way to other work on server {uuid}, '
                'which keeps its old disks; try again when that has ended'
            ) from None
        except exception.NovaException as error:
            raise options.BackupError(str(error)) from error
        answer.end(backup)

    def _restore(
        self,
        uuid: str,
        wanted: object,
        check: Callable[[], None],
        progress: taking.Progress,
    ) -> manifest.Backup:
        instance = self._stopped(uuid)
        directory = group_disks.directory_of(instance)
        self._end(instance)
        repository = repositories.Repository(
            options.require(CONF), uuid, check
        )
        listed = self._disks.disk_list(instance)
        backup = _chosen(repository, instance, wanted)
        plan = restoring.plan(backup, taking.chosen(listed), {})
        if not plan.disks:
            raise options.BackupError(
                f'Server {uuid} has no disk of backup {backup.id} on a group; '
                'resize or rebuild it first'
            )
        self._disks.shared.take(instance)
        old = {name: listed[name] for name in plan.disks}
        # A lost disk list can be recovered only if these two are of one age.
        if names.ROOT in old and names.SWAP in listed:
            old[names.SWAP] = listed[names.SWAP]
        new = layouts.renewed(uuid, plan.fitted(sizes.as_grown(instance, old)))
        shared = disk_lists.volumes(*map(self._disks.shared.of, (old, new)))
        local = disk_lists.volumes(old, new) - shared
        replacing.begin(directory, local, shared)
        try:
            self._make(instance, new, check)
            restoring.fill(repository, self._volumes, plan, new, progress)
            instance = self._stopped(uuid)
            check()
            # First, or a link could come to lead to another tenant's volume.
            links.remove(self._volumes, uuid)
            disk_lists.save(directory, listed | new)
        except BaseException:
            with group_disks.logged(instance):
                self._end(instance)
            raise
        try:
            self._end(instance)
        except exceptions.Error as error:
            raise options.BackupError(
                'The disks are restored, and nova-compute will remove the old '
                f'ones when it can: {error}'
            ) from error
        finally:
            self._note(instance, plan)
        try:
            # Or an evacuation would bring back what this has just discarded.
            if wanted:
                record.note(directory, repository.make_newest(backup))
        except exceptions.Error as error:
            raise options.BackupError(
                'The disks are restored, but an evacuation may take another '
                f'backup until you run "nova-serials backup create": {error}'
            ) from error
        self._driver._backup_upkeep.examine()
        return backup

    def _stopped(self, uuid: str) -> Any:
        instance = self._backups.require_settled(uuid)
        if instance.vm_state not in _STATES or self._has_guest(instance):
            raise group_errors.Busy(
                f'Server {uuid} is not stopped; run "openstack server stop '
                f'{uuid}" first'
            )
        return instance

    def _has_guest(self, instance: Any) -> bool:
        """Its memory, saved or not, would not match the restored disks."""
        guest = self._driver._copy.guest(instance)
        return bool(
            guest
            and (guest.is_active() or guest._domain.hasManagedSaveImage(0))
        )

    def _make(
        self,
        instance: Any,
        new: disk_lists.DiskList,
        check: Callable[[], None],
    ) -> None:
        """Their room may have to be zeroed first, which can take hours."""
        try:
            with futures.ThreadPoolExecutor(1) as pool:
                making = pool.submit(admission.create, self._volumes, new)
                try:
                    while futures.wait([making], _CHECK_SECONDS).not_done:
                        check()
                except exceptions.Error:
                    # That ends the wait for zeros.
                    self._volumes.retire(disk_lists.volumes(new))
                    raise
                making.result()
        except group_errors.NoSpace as error:
            raise group_errors.NoSpace(
                'A restore needs room for the new disks beside the old ones. '
                f'{error}'
            ) from error
        finally:
            self._disks.changed()
        if swap := new.get(names.SWAP):
            formatting.format_new(
                self._volumes, instance, names.SWAP, swap.name, None
            )

    def _note(self, instance: Any, plan: restoring.Plan) -> None:
        restores.tell(instance, plan)
        if restoring.ERASED_KEY in instance.system_metadata:
            restoring.note_current(instance.system_metadata, plan.disks)
            with contextlib.suppress(exception.InstanceUpdateConflict):
                instance.save(expected_task_state=[None])

    def _end(self, instance: Any) -> None:
        directory = group_disks.directory_of(instance)
        used = disk_lists.volumes(disk_lists.load(directory))
        if not (used and replacing.is_open(directory)):
            return
        note = replacing.load(directory)
        spare = {*note.local, *note.shared} - used
        if note.shared:
            self._volumes.shared.mark(
                current=used.intersection(note.shared),
                retired=spare.intersection(note.shared),
            )
        self._disks.retire(instance, spare.__contains__, unlink=False)
        self._disks.keys.take_back(spare)
        replacing.end(directory)
        self._disks.changed()

    # After a kill.

    def examine(self) -> None:
        if self._volumes.groups.enabled:
            self._backups.jobs.request('find broken restores', self._find)

    def _find(self) -> None:
        for uuid in os.listdir(CONF.instances_path):
            directory = os.path.join(CONF.instances_path, uuid)
            if replacing.is_open(directory) and not uuid.endswith(
                disk_lists.SET_ASIDE
            ):
                end = functools.partial(self._end_broken, uuid)
                self._backups.jobs.request(f'end the restore of {uuid}', end)

    def _end_broken(self, uuid: str) -> None:
        try:
            with backup_lock.held(self._volumes, uuid):
                # Hosts may share the directory, so the note may be another's.
                self._end(self._backups.require_settled(uuid))
        except (group_errors.Busy, options.BackupError) as error:
            LOG.info('The restore of %s is ended later: %s', uuid, error)


def _chosen(
    repository: repositories.Repository, instance: Any, wanted: object
) -> manifest.Backup:
    recorded = backups.recorded(instance)
    found: Sequence[manifest.Backup | None] = (
        [b for b in repository.backups(bool(recorded)) if b.id == wanted]
        if wanted
        else [repository.newest(backups.record_of(instance))]
    )
    if backup := next(iter(found), None):
        return backup
    which = f' {group_errors.quote(str(wanted))}' if wanted else ''
    raise options.BackupError(
        f'Server {instance.uuid} has no backup{which}; see "nova-serials '
        'backup list"'
    )
