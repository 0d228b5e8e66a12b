"""What the tenant reads of their disks in ``openstack server event list``.

Each change of a disk's state gets one entry, which names only the disk. The
list itself is the record of what was said: the request id of an entry follows
from the volume's name and the entry's number. So nothing is said twice, at
whichever step nova-compute is killed.
"""

from collections.abc import Iterator
import enum
import os
import threading
from typing import Any
from typing import NamedTuple
import uuid

from nova import context as nova_context
from nova import exception
from nova import objects
import nova.conf
from oslo_log import log as logging

from nova_serials import exceptions
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups import spec as specs
from nova_serials.groups.reading import survey
from nova_serials.servers import disk_lists
from nova_serials.volumes import api
from nova_serials.volumes import faults
from nova_serials.volumes import overview as overviews

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

_ACTION_LENGTH = 255
# Stored request ids depend on it, so it must never change.
_NAMESPACE = uuid.UUID('6d1f0c0e-52b7-4a39-9c58-3e7ab41d86f2')


class State(enum.Enum):
    """Each value begins an entry. Those that are stored must stay readable."""

    LOST = 'disk lost'
    DEGRADED = 'disk degraded'
    RECREATED = 'disk recreated'
    HEALTHY = 'disk healthy'


class _Said(NamedTuple):
    entries: int = 0
    #: None if a later release has written the last entry.
    state: State | None = State.HEALTHY


def tell(instance: Any, action: str, request_id: str | None = None) -> None:
    """Add an entry, which belongs to no request of a user."""
    LOG.info('%s', action, instance=instance)
    context = nova_context.get_admin_context()
    context.request_id = request_id or context.request_id
    context.project_id = instance.project_id
    context.db_connection = instance.obj_context.db_connection
    objects.InstanceAction.action_start(
        context, instance.uuid, action[:_ACTION_LENGTH], want_result=False
    )


def states(overview: overviews.Overview) -> dict[naming.Owner, State]:
    """Return the state of each server's local volume, where that is known."""
    found = {each.volume.name: each.state for each in faults.of(overview)}
    recreated = {spec.name for spec in overview.recreated}

    def state(name: str) -> State | None:
        if found.get(name) == faults.LOST:
            return State.LOST
        if name in recreated:
            return State.RECREATED
        if found.get(name) == faults.DEGRADED:
            return State.DEGRADED
        # One on a failing drive has lost nothing yet, and is not healthy.
        return None if name in found else State.HEALTHY

    return {
        owner: now
        for owner, volume in disk_lists.owned(overview).items()
        if survey.is_readable(overview.groups, volume.group)
        and (now := state(owner.volume))
    }


def is_repaired(volume: overviews.VolumeInfo, replicas: int | None) -> bool:
    """Tell whether a degraded mirror has all that its flavor asks for again.

    A stopped one hides its bad blocks, and one whose failed replica was only
    removed looks whole.
    """
    enough = (volume.replicas or 0) >= (replicas or 0)
    return volume.state == model.READY and enough


class DiskEvents:
    def __init__(self, volumes: api.Volumes) -> None:
        self._volumes = volumes
        self._host = CONF.host
        self._instances_path = CONF.instances_path
        self._lock = threading.Lock()
        # It only spares the database a question in each periodic task.
        self._said: dict[naming.Owner, _Said] = {}

    def examine(self, overview: overviews.Overview) -> None:
        """What cannot be said now is said by a later periodic task."""
        try:
            with self._lock:
                if any(self._changes(overview)):
                    # A server's start may have said more since that overview.
                    for owner, state in self._changes(
                        self._volumes.overview()
                    ):
                        self._say_if_here(owner, state)
        except exceptions.Error as error:
            LOG.warning('Cannot tell the tenants of their disks: %s', error)
        except Exception:
            LOG.exception('Cannot tell the tenants of their disks.')

    def recreated(self, instance: Any, volume: str) -> None:
        """A volume may be recreated and filled between two periodic tasks."""
        owner = naming.owner_of(volume)
        assert owner
        with self._lock:
            self._say(instance, owner, State.RECREATED)

    def _changes(
        self, overview: overviews.Overview
    ) -> Iterator[tuple[naming.Owner, State]]:
        volumes = disk_lists.owned(overview)
        self._said = {o: s for o, s in self._said.items() if o in volumes}
        context = nova_context.get_admin_context()
        for owner, state in states(overview).items():
            if owner not in self._said:
                self._said[owner] = _read(context, owner)
            last = self._said[owner].state
            if state is last or not (disk := self._listed(owner)):
                continue
            if (last, state) != (State.DEGRADED, State.HEALTHY) or is_repaired(
                volumes[owner], disk.replicas
            ):
                yield owner, state

    def _listed(self, owner: naming.Owner) -> specs.VolumeSpec | None:
        """Return None for one that is kept for a revert, or is an orphan."""
        directory = os.path.join(self._instances_path, owner.instance)
        try:
            disk = disk_lists.load(directory).get(owner.disk)
        except disk_lists.InvalidDiskList:
            return None
        return disk if disk and disk.name == owner.volume else None

    def _say_if_here(self, owner: naming.Owner, state: State) -> None:
        """An evacuated or an arriving server has its disks on another host."""
        context = nova_context.get_admin_context()
        try:
            instance = objects.Instance.get_by_uuid(
                context, owner.instance, []
            )
        except exception.InstanceNotFound:
            return
        if instance.host == self._host:
            self._say(instance, owner, state)

    def _say(self, instance: Any, owner: naming.Owner, state: State) -> None:
        # A write that times out may have been made.
        self._said.pop(owner, None)
        said = _read(instance.obj_context, owner)
        if said.state is not state:
            action = f'{state.value}: {owner.disk}'
            tell(instance, action, _request_id(owner, said.entries))


def _request_id(owner: naming.Owner, number: int) -> str:
    return f'req-{uuid.uuid5(_NAMESPACE, f"{owner.volume} {number}")}'


def _read(context: Any, owner: naming.Owner) -> _Said:
    said = _Said()
    while entry := objects.InstanceAction.get_by_request_id(
        context, owner.instance, _request_id(owner, said.entries)
    ):
        begins = entry.action.partition(':')[0]
        state = next((each for each in State if each.value == begins), None)
        said = _Said(said.entries + 1, state)
    return said
