"""What nova-compute does for backups besides taking them.

It records each server's newest backup in Nova's database, and has the backups
of deleted servers removed. A server that the cell does not know may be in
another, so the proof is a deleted row, or what ``backup_lookout.py`` has seen.
"""

from collections.abc import Collection
from collections.abc import Iterator
import contextlib
import dataclasses
import functools
import os
import random
import time
from typing import Any

from nova import context as nova_context
from nova import exception
from nova import objects
from nova.compute import task_states
from nova.compute import vm_states
import nova.conf
from oslo_concurrency import lockutils
from oslo_log import log as logging

from nova_serials.backups import deleted
from nova_serials.backups import record
from nova_serials.backups import settings as options
from nova_serials.backups import watching
from nova_serials.host import threads
from nova_serials.virt.grouped import backup_lookout
from nova_serials.virt.grouped import backups
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.virt.grouped import nova_records
from nova_serials.virt.grouped import shared
from nova_serials.virt.grouped.moving import remains

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

_ATTRIBUTES = ('flavor', 'system_metadata')
_PAGE = 50
_SCAN_SECONDS = 600
# The clock that dates a delete is another machine's.
_OVERLAP = 300
# In a longer time, a server could get a host and then leave the cell.
_RECENT_SECONDS = 3600
_SWEEP_SECONDS = 6 * 3600


class Upkeep:
    def __init__(self) -> None:
        self._host = CONF.host
        self._settings = options.load(CONF)
        self._folder = watching.Folder(CONF.instances_path, self._host)
        self._next_sweep = self._some_time()
        self.jobs = threads.Jobs()

    def examine(self) -> None:
        # A host that has lost its options must still show what is overdue.
        if self._settings or self._folder.path.exists():
            self.jobs.request('record the backups', self._record)

    def destroying(self, instance: Any) -> None:
        """Nova may archive the row before anybody has seen it deleted."""
        if self._settings and _is_ending(instance):
            with _logged(instance):
                if _has_backups(instance):
                    self._folder.add_deleted(instance.uuid)

    def _record(self) -> None:
        before = self._folder.load()
        since = {server.uuid: server.since for server in before.servers}
        context = nova_context.get_admin_context()
        here = objects.InstanceList.get_by_host(
            context, self._host, list(_ATTRIBUTES)
        )
        servers = tuple(
            self._server(each, since.get(each.uuid, time.time()))
            for each in here
            if _has_backups(each)
        )
        state = dataclasses.replace(before, servers=servers)
        if state != before:
            self._folder.save(state)
        if self._settings:
            left = since.keys() - {server.uuid for server in servers}
            self._scan(context, state, left)
            # In a job of its own, since the repository may hang.
            self.jobs.request("remove deleted servers' backups", self._remove)

    def _server(self, instance: Any, since: float) -> watching.Server:
        directory = group_disks.directory_of(instance)
        newest = record.newest(directory, instance.system_metadata)
        if newest and not instance.task_state:
            with _logged(instance):
                if newest != record.stored(instance.system_metadata):
                    self._store(instance.uuid, newest)
                elif not record.noted(directory):
                    record.adopt(directory, newest)
        return watching.Server(
            instance.uuid,
            instance.display_name or '',
            backups.interval_of(instance),
            newest.time if newest else None,
            since,
        )

    def _store(self, uuid: str, newest: record.Record) -> None:
        """A save replaces all of the metadata, so no task may be under way."""
        # The one behind the manager's "synchronized(instance.uuid)".
        lock = lockutils.internal_lock(uuid)
        if not lock.acquire(blocking=False):
            return
        try:
            instance = objects.Instance.get_by_uuid(
                nova_context.get_admin_context(), uuid, ['system_metadata']
            )
            if instance.host == self._host:
                instance.system_metadata[record.KEY] = newest.encode()
                instance.save(expected_task_state=[None])
        except (exception.InstanceNotFound, exception.InstanceUpdateConflict):
            LOG.debug('Server %s is busy; its backup is recorded later.', uuid)
        finally:
            lock.release()

    def _scan(
        self, context: Any, state: watching.State, left: Collection[str]
    ) -> None:
        """Find the deletes that no host has seen.

        :param left: the servers that have just left this host.
        """
        now = time.time()
        age = abs(now - (state.scanned or 0))
        if age < _SCAN_SECONDS and not left:
            return
        is_up = functools.cache(functools.partial(nova_records.is_up, context))
        since = min(state.scanned or now, now) - _OVERLAP
        for each in filter(_has_backups, _deleted(context, since)):
            # Without the spec, it may be on a host that has no backups.
            elsewhere = each.host not in (None, self._host)
            if not (elsewhere and _wants_backups(each) and is_up(each.host)):
                self._folder.add_deleted(each.uuid)
        before = state.seen | dict.fromkeys(left, self._host)
        seen, gone = backup_lookout.look(
            context, self._host, before, _has_backups
        )
        for uuid in gone if age < _RECENT_SECONDS else ():
            self._folder.add_deleted(uuid)
        self._folder.save(dataclasses.replace(state, scanned=now, seen=seen))

    def _remove(self) -> None:
        assert self._settings
        place = deleted.Deleted(self._settings)
        gone = []
        for uuid in self._folder.deleted():
            instance = remains.find(uuid)
            if not instance or instance.deleted:
                gone.append(uuid)
            elif not _is_ending(instance):
                self._folder.drop_deleted(uuid)
        if gone:
            place.add(gone, self._host)
            for uuid in gone:
                self._folder.drop_deleted(uuid)
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = self._some_time()
            place.sweep(_is_alive)

    def _some_time(self) -> float:
        """Chance keeps the hosts apart."""
        days = self._settings.keep_deleted_days if self._settings else 0
        longest = min(_SWEEP_SECONDS, days * 86400)
        return time.monotonic() + random.uniform(0, longest)


@contextlib.contextmanager
def _logged(instance: Any) -> Iterator[None]:
    try:
        yield
    except (OSError, exception.NovaException) as error:
        LOG.warning('Cannot note its backups: %s', error, instance=instance)


def _deleted(context: Any, since: float) -> Iterator[Any]:
    """Read the newest first, since a filter's time would cross RPC as text."""
    marker = None
    while True:
        page = objects.InstanceList.get_by_filters(
            context.elevated(read_deleted='yes'),
            {'deleted': True, 'soft_deleted': False},
            sort_key='deleted_at',
            limit=_PAGE,
            marker=marker,
            expected_attrs=list(_ATTRIBUTES),
        )
        new = [
            each
            for each in page
            if each.deleted_at and each.deleted_at.timestamp() >= since
        ]
        yield from new
        if len(new) < _PAGE:
            return
        marker = new[-1].uuid


def _wants_backups(instance: Any) -> bool:
    return bool(instance.flavor and backups.interval_of(instance))


def _has_backups(instance: Any) -> bool:
    """Tell whether it may have a repository."""
    note = os.path.join(group_disks.directory_of(instance), record.FILE_NAME)
    return (
        record.KEY in instance.system_metadata
        or _wants_backups(instance)
        or os.path.exists(note)
    )


def _is_ending(instance: Any) -> bool:
    return (
        shared.is_deleted(instance)
        or instance.task_state == task_states.DELETING
        or instance.vm_state in (vm_states.SOFT_DELETED, vm_states.DELETED)
    )


def _is_alive(uuid: str) -> bool:
    instance = remains.find(uuid)
    return bool(instance and not instance.deleted)
