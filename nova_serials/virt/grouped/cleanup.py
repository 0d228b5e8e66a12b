"""When an instance's volumes are retired.

Nova's ``destroy_disks`` does not decide it. It is false wherever the default
storage is shared, and true on a host that a server with shared volumes has
left; and a host may hold both copies of a resize.
"""

from collections.abc import Iterator
import contextlib
from typing import Any

from nova.compute import task_states
from nova.compute import vm_states
import nova.conf

from nova_serials.flavors import flavor_specs
from nova_serials.groups import errors as group_errors
from nova_serials.servers import disk_lists
from nova_serials.servers import preserved
from nova_serials.virt import errors
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.virt.grouped import shared

CONF = nova.conf.CONF

# A server on a volume is offloaded in the state SHELVING.
_LAST_TASKS = (
    task_states.DELETING,
    task_states.SHELVING,
    task_states.SHELVING_OFFLOADING,
)
_LAST_STATES = (vm_states.BUILDING, vm_states.SOFT_DELETED)


class Cleanup:
    def __init__(self, disks: group_disks.GroupedDisks) -> None:
        self._disks = disks
        self._host = CONF.host
        self._rebooting: set[str] = set()

    @contextlib.contextmanager
    def rebooting(self, instance: Any) -> Iterator[None]:
        """A hard reboot destroys the domain, in whatever state it finds."""
        self._rebooting.add(instance.uuid)
        try:
            yield
        finally:
            self._rebooting.discard(instance.uuid)

    def domain_destroyed(self, instance: Any, destroy_disks: bool) -> None:
        if instance.uuid in self._rebooting or not self._concerns(instance):
            return
        if destroy_disks and _needs_no_disks(instance):
            self._remove_shared(instance)
        has_left = (
            instance.host != self._host
            or instance.task_state == task_states.MIGRATING
        )
        if instance.task_state == task_states.RESIZE_REVERTING:
            with group_disks.logged(instance):
                current, set_aside = _disk_lists(instance)
                self._disks.retire(
                    instance, (current - set_aside).__contains__
                )
        elif has_left and (destroy_disks or instance.host != self._host):
            # A failure here would break off a live migration that is past
            # its point of no return, or stop the service from starting.
            with group_disks.logged(instance):
                self._retire_all(instance)
        elif destroy_disks and instance.task_state == task_states.REBUILDING:
            with errors.as_fault():
                self._disks.keep_for_rebuild(instance)
        elif destroy_disks:
            with errors.as_fault():
                self._retire_all(instance)

    def move_confirmed(self, instance: Any) -> None:
        if not self._concerns(instance):
            return
        with group_disks.logged(instance):
            if instance.host != self._host:
                self._retire_all(instance)
            else:
                current, set_aside = _disk_lists(instance)
                self._disks.retire(
                    instance,
                    (set_aside - current).__contains__,
                    unlink=not current,
                )

    @contextlib.contextmanager
    def keeping_list(self, instance: Any) -> Iterator[None]:
        """A workaround for Ceph deletes the directory at each hard reboot."""
        directory = group_disks.directory_of(instance)
        rebooting = instance.uuid in self._rebooting
        with errors.as_fault():
            disk_list = disk_lists.load(directory) if rebooting else {}
        yield
        if disk_list:
            with errors.as_fault():
                disk_lists.save(directory, disk_list)

    def files_deleted(self, instance: Any) -> bool:
        """Retire what a deleted instance left. False has Nova try again."""
        if not (shared.is_deleted(instance) and self._concerns(instance)):
            return True
        self._remove_shared(instance)
        with group_disks.logged(instance):
            self._retire_all(instance)
            return True
        return False

    def _concerns(self, instance: Any) -> bool:
        """Tell without the drives or the database if there may be volumes."""
        if _has_disk_list(instance):
            return True
        return self._disks.volumes.groups.enabled and (
            'flavor' not in instance
            or flavor_specs.names_groups(instance.flavor.extra_specs)
        )

    def _remove_shared(self, instance: Any) -> None:
        """If the group does not answer, ``Leftovers`` does it later."""
        with group_disks.logged(instance):
            preserved.forget(group_disks.directory_of(instance))
            self._disks.shared.remove(instance)

    def _retire_all(self, instance: Any) -> None:
        if not self._disks.volumes.groups.enabled:
            raise group_errors.GroupNotFound(
                "The server's grouped disks cannot be erased; set "
                '[disk_groups] groups_file again'
            )
        self._disks.retire(instance)


def _needs_no_disks(instance: Any) -> bool:
    """Only these cases are sure, as the old host of an evacuation shows.

    While that runs, Nova has the server on the old host, and has that host
    destroy its disks when it returns.
    """
    return (
        shared.is_deleted(instance)
        or instance.task_state in _LAST_TASKS
        or instance.vm_state in _LAST_STATES
    )


def _directories(instance: Any) -> tuple[str, str]:
    directory = group_disks.directory_of(instance)
    return directory, directory + disk_lists.SET_ASIDE


def _has_disk_list(instance: Any) -> bool:
    return any(map(disk_lists.exists, _directories(instance)))


def _disk_lists(instance: Any) -> list[set[str]]:
    return [
        disk_lists.volumes(disk_lists.load(directory))
        for directory in _directories(instance)
    ]
