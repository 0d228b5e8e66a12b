"""Ending a shelve or an evacuation that a restart of nova-compute cut short.

Nova leaves either in its task for ever. With a backup or a restore they take
hours, so a restart is likely to meet one. Each ends as if it had failed.
"""

import contextlib
import functools
import os
from typing import Any

from nova import context as nova_context
from nova import exception
from nova import objects
from nova.compute import task_states
from nova.compute import utils as compute_utils
from nova.compute import vm_states
import nova.conf
from oslo_log import log as logging

from nova_serials.host import files
from nova_serials.host import process
from nova_serials.host import threads
from nova_serials.servers import layouts
from nova_serials.servers import unfilled
from nova_serials.virt import errors
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.virt.grouped import nova_records

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

_NOTE = 'backup.shelving'


def begin_shelve(instance: Any) -> None:
    """The task alone may be that of a request which is still in the queue."""
    with process.as_host_error():
        files.replace(_note(instance), b'')


def end_shelve(instance: Any) -> None:
    files.remove(_note(instance))


def start(driver: Any, host: str, jobs: threads.Jobs) -> None:
    """Call it before the service takes requests."""
    context = nova_context.get_admin_context()
    for instance in objects.InstanceList.get_by_host(context, host, []):
        if os.path.exists(_note(instance)):
            if instance.task_state == task_states.SHELVING:
                _fail(instance, 'backup; start the server, or shelve it again')
            end_shelve(instance)
    # The destination itself sets this status, when it begins.
    begun = {'migration_type': 'evacuation', 'status': 'pre-migrating'}
    for migration in objects.MigrationList.get_by_filters(
        context, {'host': host, **begun}
    ):
        if migration.dest_compute == host:
            jobs.request(
                f'end evacuation {migration.uuid}',
                functools.partial(_end_evacuation, driver, context, migration),
            )


def _end_evacuation(driver: Any, context: Any, migration: Any) -> None:
    """While it is open, the old host would erase its disks if it returned."""
    instance = migration.instance
    moving = None if instance.deleted else instance.migration_context
    if not (
        moving
        and moving.migration_id == migration.id
        and instance.task_state in task_states.rebuild_states
        and instance.host != migration.dest_compute
        and nova_records.names_groups(instance.flavor)
        and not driver._copy.guest(instance)
    ):
        return
    disks: group_disks.GroupedDisks = driver._grouped
    directory = group_disks.directory_of(instance)
    with group_disks.logged(instance):
        # Any other, from an earlier stay here, waits for the operator.
        disks.retire(instance, functools.partial(_is_unfilled, directory))
    node = objects.ComputeNode.get_by_host_and_nodename(
        context, migration.dest_compute, migration.dest_node
    )
    client = driver.virtapi._compute.reportclient
    client.remove_provider_tree_from_instance_allocation(
        context, instance.uuid, node.uuid
    )
    migration.status = 'failed'
    migration.save()
    instance.vm_state = vm_states.ERROR
    _fail(instance, 'evacuation; evacuate it again')


def _is_unfilled(directory: str, volume: str) -> bool:
    try:
        unfilled.refuse(directory, [volume])
    except layouts.MissingDisk:
        return True
    return False


def _fail(instance: Any, what: str) -> None:
    reason = f"nova-compute was restarted during the server's {what}"
    LOG.warning('%s', reason, instance=instance)
    compute_utils.add_instance_fault_from_exc(
        instance.obj_context, instance, errors.Refused(reason=reason)
    )
    task, instance.task_state = instance.task_state, None
    with contextlib.suppress(
        exception.InstanceNotFound, exception.InstanceUpdateConflict
    ):
        instance.save(expected_task_state=[task])


def _note(instance: Any) -> str:
    return os.path.join(group_disks.directory_of(instance), _NOTE)
