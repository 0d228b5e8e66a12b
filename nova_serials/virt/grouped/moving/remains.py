"""Finding and removing what a server has left here with no journal entry."""

import os
import shutil
import tempfile
from typing import Any

from nova import context as nova_context
from nova import exception
from nova import objects
from nova.compute import vm_states
import nova.conf

from nova_serials import exceptions
from nova_serials.host import files
from nova_serials.host import process
from nova_serials.host import threads
from nova_serials.moves.hosts import remains
from nova_serials.moves.hosts.remains import Step
from nova_serials.servers import disk_lists
from nova_serials.virt.grouped import disks as group_disks

CONF = nova.conf.CONF


def find(server: str) -> Any:
    """Return the server, even if it is deleted. None if it is not known."""
    context = nova_context.get_admin_context(read_deleted='yes')
    try:
        return objects.Instance.get_by_uuid(context, server, [])
    except exception.InstanceNotFound:
        return None


class Remains:
    def __init__(self, driver: Any, disks: group_disks.GroupedDisks) -> None:
        self._driver = driver
        self._disks = disks
        self._host = CONF.host

    def facts(self, server: str) -> remains.Facts:
        instance = find(server)
        if instance is None or instance.deleted:
            host, busy = None, False
        else:
            host = instance.host
            busy = (
                instance.task_state or instance.vm_state == vm_states.RESIZED
            )
        instance = instance or objects.Instance(uuid=server)
        directory = group_disks.directory_of(instance)
        present = [os.path.isdir(path) for path in _directories(instance)]
        elsewhere = None if host == self._host else host
        if any(present) and elsewhere and not busy and self._shares(instance):
            present = [False, False]
        try:
            guest = self._driver._host.get_guest(instance)
        except exception.InstanceNotFound:
            guest = None
        volumes = self._disks.volumes
        return remains.Facts(
            *(host == self._host, elsewhere, bool(busy)),
            domain=bool(guest),
            running=bool(guest and guest.is_active()),
            volumes=volumes.groups.enabled
            and bool(disk_lists.with_copies(volumes.overview(), server)),
            directory_used=disk_lists.is_used(directory),
            directory=present[0],
            set_aside=present[1],
        )

    def act(self, step: Step, server: str) -> None:
        instance = find(server) or objects.Instance(uuid=server)
        directory, set_aside = _directories(instance)
        if step is Step.UNDEFINE:
            self._driver._undefine_domain(instance)
        elif step is Step.RETIRE:
            self._disks.retire(instance)
        elif step is Step.REMOVE:
            remove(directory, set_aside)
        elif step is Step.PUT_BACK:
            remove(directory)
            os.rename(set_aside, directory)
            files.sync_directory(os.path.dirname(directory))
        else:
            old = disk_lists.volumes(disk_lists.load(set_aside))
            if old := old - disk_lists.volumes(disk_lists.load(directory)):
                self._disks.retire(instance, old.__contains__, unlink=False)
            remove(set_aside)

    def _shares(self, instance: Any) -> bool:
        """Nova's own test goes by the disks, and so says yes beside Ceph."""
        rpc = self._driver.virtapi._compute.compute_rpcapi
        with tempfile.NamedTemporaryFile(dir=CONF.instances_path) as mark:
            try:
                return bool(
                    rpc.check_instance_shared_storage(
                        nova_context.get_admin_context(),
                        {'filename': mark.name},
                        instance=instance,
                    )
                )
            except Exception as error:
                raise exceptions.Error(
                    f'Nova has the server on {instance.host}, which does not '
                    'answer; try again when its nova-compute runs'
                ) from error


def _directories(instance: Any) -> tuple[str, str]:
    directory = group_disks.directory_of(instance)
    return directory, directory + disk_lists.SET_ASIDE


@process.as_host_error()
def remove(*directories: str) -> None:
    for directory in filter(os.path.isdir, directories):
        threads.offload(shutil.rmtree, directory)
