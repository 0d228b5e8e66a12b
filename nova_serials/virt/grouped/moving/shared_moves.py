"""Nova's side of moving a server that has disks on a shared group.

``moves/hosts/sharing.py`` has the rules. Either host of a resize may lack the
group, so each changes the record only if it can reach it.
"""

from collections.abc import Collection
from collections.abc import Iterator
import contextlib
import copy
import dataclasses
from typing import Any

from nova.compute import task_states
import nova.conf
from oslo_log import log as logging

from nova_serials import exceptions
from nova_serials.flavors import room
from nova_serials.groups import errors as group_errors
from nova_serials.groups import naming
from nova_serials.groups.pools.shared import record as records
from nova_serials.moves.hosts import sharing
from nova_serials.moves.hosts.journal import Entry
from nova_serials.moves.hosts.journal import Role
from nova_serials.servers import disk_lists
from nova_serials.servers import layouts
from nova_serials.servers import saved_xml
from nova_serials.servers.access import contents
from nova_serials.virt import errors
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.virt.grouped.moving.arrival import Arrival
from nova_serials.volumes.shared import until_closed

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

# An evacuation has these.
_BUILDING = task_states.rebuild_states


class SharedMoves:
    def __init__(self, driver: Any, disks: group_disks.GroupedDisks) -> None:
        self._disks = disks
        self._host = CONF.host
        self._journal = driver._journal
        self._volumes = disks.volumes

    def groups(self, *flavors: Any) -> list[str]:
        """Return the flavors' shared groups that this host has."""
        named = {group for flavor in flavors for group in _paid(flavor)}
        return sorted(filter(self._volumes.shared.is_shared, named))

    def _entries(self, instance: Any) -> list[records.Entry]:
        """Return its present disks."""
        found = self._disks.shared.entries(instance, _paid(instance.flavor))
        return [entry for entry in found if entry.state == records.CURRENT]

    # Before anything changes.

    def require_idle(self, instance: Any) -> None:
        entries = self._entries(instance)
        # A guest that waits for its disk can be neither stopped nor paused.
        if cause := entries and self._volumes.shared.stalled(entries):
            raise layouts.CannotMove(cause)
        if any(entry.change for entry in entries):
            raise layouts.CannotMove(
                'An operator is changing the copies of a disk; try again when '
                'that has ended'
            )

    def require_reachable(self, names: Collection[str]) -> None:
        """Refuse on a destination that could not open the source's volumes."""
        for name in names:
            try:
                self._volumes.activate([name])
            except group_errors.NotFound as error:
                raise _not_the_same() from error
            if naming.is_encrypted(name):
                contents.passphrase(self._volumes, name)

    def check_destination(self, instance: Any) -> None:
        if not (entries := self._entries(instance)):
            raise _not_the_same()
        self.require_reachable([entry.name for entry in entries])

    def refuse_other_cell(self, instance: Any) -> None:
        """Nova would delete one side's disks, under the server's one uuid."""
        leaving = instance.task_state == task_states.RESIZE_MIGRATING
        if leaving and self._disks.shared.listed(instance):
            claim = instance.migration_context
            if claim and claim.is_cross_cell_move():
                raise errors.Refused(
                    reason='A server on a shared disk group cannot move to '
                    'another cell; choose a host in its own'
                )

    # Cold moves.

    def staying(
        self,
        instance: Any,
        present: disk_lists.DiskList,
        arriving: disk_lists.DiskList,
    ) -> disk_lists.DiskList:
        entries, paid = self._entries(instance), _paid(instance.flavor)
        return sharing.staying(present, entries, arriving, paid)

    def arrive(self, instance: Any, move: str, arrival: Arrival) -> None:
        """Take the volumes, before the guest first starts on this host."""
        needed = self.groups(instance.flavor)
        with _logged(instance, unless=bool(needed)):
            groups = self.groups(instance.flavor, instance.old_flavor)
            self._switch(instance, move, groups, arrival.disk_list)
        if not arrival.staying:
            return
        names = sorted(disk_lists.volumes(arrival.shared))
        self._volumes.shared.snapshot(names, move)
        for disk in arrival.shared.values():
            sharing.grow(self._volumes, disk.name, disk.size)
        # An encrypted image follows its volume only there.
        self._disks.keys.before_start(names)

    def go_back(
        self, instance: Any, move: str, old: disk_lists.DiskList
    ) -> None:
        """Undo ``arrive``, before the guest starts on the source again."""
        entry = self._journal.get(move)
        if not (entry and 'on_shared' in entry.data):
            return
        with _logged(instance, unless=bool(self._disks.shared.of(old))):
            groups = entry.data['on_shared']['groups']
            self._switch(instance, move, groups, old)
        if names := entry.data['on_shared']['staying']:
            until_closed(lambda: not any(map(self._volumes.in_use, names)))
            self._volumes.shared.roll_back(names, move)
            self._volumes.shared.drop_snapshot(names)

    def _switch(
        self,
        instance: Any,
        move: str,
        groups: Collection[str],
        disk_list: disk_lists.DiskList,
    ) -> None:
        """Make a list's volumes current, and keep those that were."""
        shared = self._disks.shared
        names = disk_lists.volumes(shared.of(disk_list))
        entries = [
            entry
            for entry in shared.entries(instance, groups)
            if entry.name in names or entry.state == records.CURRENT
        ]
        if entries or names:
            shared.take_entries(instance, entries)
            sharing.begin(self._volumes, instance.uuid, move, groups)
            kept = {entry.name for entry in entries} - names
            self._volumes.shared.mark(current=names, kept=kept)

    def journaled(
        self, instance: Any, flavor: Any, arrival: Arrival
    ) -> dict[str, Any]:
        """Return what lets either host clean up, if the other is lost."""
        if not (groups := self.groups(instance.flavor, flavor)):
            return {}
        made = disk_lists.volumes(self._disks.shared.of(arrival.new))
        staying = disk_lists.volumes(arrival.shared)
        return {
            'on_shared': {
                'groups': groups,
                'made': sorted(made),
                'staying': sorted(staying),
            }
        }

    def end(
        self, instance: Any, entry: Entry, names: set[str], undone: bool
    ) -> None:
        """Retire the copy that is not current, and drop the snapshots.

        :param names: the volumes of that copy, as far as this host knows them.
        """
        if not (known := entry.data.get('on_shared')):
            return
        names = names.union(known['made'] if undone else ())
        gone, directory = instance.deleted, group_disks.directory_of(instance)
        if not gone and instance.host == self._host:
            names -= disk_lists.volumes(disk_lists.load(directory))
        # The source may not have gone back to its volumes and snapshots yet.
        returning = entry.role is Role.DESTINATION and (
            not gone and instance.host == entry.other_host
        )
        ending = sharing.Ending(
            *(entry.server, entry.migration),
            tuple(names.difference(known['staying'])),
            is_last=not returning,
            is_idle=gone or instance.task_state not in _BUILDING,
        )
        for group in filter(self._volumes.shared.is_shared, known['groups']):
            sharing.end(self._volumes, ending, group)
        self._disks.changed()

    # Live migration. The journal's ``staying`` names the volumes.

    def invite(self, entry: Entry) -> None:
        """Note the source's clients, before the destination's QEMU starts."""
        if names := entry.data.get('staying'):
            found = [sharing.look(self._volumes, name) for name in names]
            before = [dataclasses.asdict(each) for each in found]
            self._journal.note(entry.migration, before=before)

    def migrating(self, instance: Any, guest: Any) -> Any:
        """Return a guest that arrives with the present images and monitors."""

        def migrate(*args: Any, destination_xml: str, **kwargs: Any) -> None:
            accesses = self._disks.shared.accesses(listed)
            xml = saved_xml.updated(destination_xml, accesses)
            guest.migrate(*args, destination_xml=xml, **kwargs)

        if not (listed := self._disks.shared.listed(instance)):
            return guest
        ours = copy.copy(guest)
        ours.migrate = migrate
        return ours

    def note_visitors(self, entry: Entry) -> None:
        """The destination's QEMU can then be fenced, even if it is frozen."""
        if names := entry.data.get('staying'):
            with _logged(None):
                self._volumes.shared.note_clients(names)

    def decide(self, entry: Entry, fence: bool) -> None:
        """Take the volumes for the guest here.

        The source does this only once, or it would fence its own next QEMU.
        """
        entry = self._journal.get(entry.migration) or entry
        for each in entry.data.get('before', ()):
            sharing.decide(
                self._volumes,
                sharing.Before(each['name'], each['term'], each['addresses']),
                entry.role is Role.DESTINATION,
                fence,
                entry.other_host if entry.other_lost else '',
            )
        if entry.data.get('before'):
            self._journal.note(entry.migration, before=[])
            self._disks.changed()


def _paid(flavor: Any) -> dict[str, int]:
    asked = room.disks_of(flavor) if flavor else None
    return dict(asked.shared) if asked else {}


def _not_the_same() -> layouts.CannotMove:
    return layouts.CannotMove(
        "This host does not have the source's shared group; give it the same "
        'cluster and pools, or use another host'
    )


@contextlib.contextmanager
def _logged(instance: Any, unless: bool = False) -> Iterator[None]:
    """A guest that needs no shared group does not wait for one."""
    try:
        yield
    except (exceptions.Error, errors.Refused) as error:
        if unless:
            raise
        LOG.warning('%s', error, instance=instance)
