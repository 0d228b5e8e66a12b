"""What libvirt shows of a guest that a live migration has touched."""

import dataclasses
from typing import Any

from nova import exception
from nova import objects
from nova.compute import task_states
from nova.virt.libvirt import guest as libvirt_guest

from nova_serials.moves.hosts.live_plans import Guest

# libvirt's states and their reasons. Old bindings lack some of the names.
_RUNNING, _PAUSED, _SHUT_OFF = 1, 3, 5
_RESUMED = _RUNNING, 6
_POWERED_OFF = _SHUT_OFF, 1
_FAILED_TO_START = _SHUT_OFF, 6
_INCOMING = {(_PAUSED, 2), (_PAUSED, 11), (_PAUSED, 12)}
_POST_COPY_FAILED = {(_PAUSED, 13), (_RUNNING, 11)}
_RECEIVES = _RUNNING, 10
_POST_COPY = {(_PAUSED, 12), _RECEIVES, *_POST_COPY_FAILED}


@dataclasses.dataclass(frozen=True)
class Seen:
    guest: Guest
    #: The guest has shut itself down.
    powered_off: bool = False
    #: Post-copy is under way, and libvirt has seen no failure.
    receives: bool = False

    @property
    def is_running(self) -> bool:
        return self.guest in (Guest.RUNNING, Guest.RESUMED)


def placeholder(server: str) -> Any:
    """Return enough of a server to find and remove what it has on this host.

    The database may have nothing, or describe the server on another host.
    """
    return objects.Instance(
        id=0,
        uuid=server,
        project_id='',
        deleted=False,
        task_state=task_states.MIGRATING,
        numa_topology=None,
    )


def look(driver: Any, server: str, arriving: bool) -> Seen:
    libvirt = libvirt_guest.libvirt
    try:
        guest = driver._host.get_guest(placeholder(server))
        state = tuple(guest._domain.state())
        # In this order: a job can end with the guest's departure.
        if not arriving and state not in _POST_COPY_FAILED:
            if guest.get_job_info().type == libvirt.VIR_DOMAIN_JOB_UNBOUNDED:
                return Seen(Guest.MIGRATING)
            state = tuple(guest._domain.state())
        persistent = guest.has_persistent_configuration()
    except exception.InstanceNotFound:
        return Seen(Guest.ABSENT)
    except (exception.NovaException, libvirt.libvirtError):
        return Seen(Guest.UNKNOWN)
    judged = _judge(state, persistent, arriving)
    return Seen(judged, state == _POWERED_OFF, state == _RECEIVES)


def _judge(state: tuple[int, ...], persistent: bool, arriving: bool) -> Guest:
    if arriving and (not persistent or state in _INCOMING):
        return Guest.MIGRATING
    # libvirt leaves the definition if it fails before it runs the guest.
    if arriving and state == _FAILED_TO_START:
        return Guest.ABSENT
    if state in _POST_COPY:
        return Guest.POST_COPY
    if state == _RESUMED and not arriving:
        return Guest.RESUMED
    if state[0] == _SHUT_OFF:
        return Guest.STOPPED
    return Guest.RUNNING if state[0] == _RUNNING else Guest.PAUSED
