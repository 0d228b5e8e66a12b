"""The volumes that servers have left here, held against the cell's database.

Only the database can prove that nobody needs one. Any other orphan, such as
that of a server which the cell does not know, waits for the operator.
"""

from collections.abc import Collection
from typing import Any

from nova import context as nova_context
from nova import exception
from nova import objects
import nova.conf
from oslo_log import log as logging

from nova_serials import exceptions
from nova_serials.moves.hosts import journal
from nova_serials.servers import disk_lists
from nova_serials.servers import orphans
from nova_serials.virt import errors
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.volumes import overview as overviews

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)


class Leftovers:
    def __init__(self, disks: group_disks.GroupedDisks) -> None:
        self._disks = disks
        self._host = CONF.host
        self._moves = journal.Journal(CONF.instances_path, self._host)

    def examine(self, overview: overviews.Overview, warn: bool) -> None:
        """Retire what is proved to be unwanted, and name the other orphans.

        Nova records an arrival before its volumes are made. So the database
        is asked after the overview, and only that overview's volumes count.
        """
        try:
            waiting = self._sort_out(overview, warn)
        except Exception:
            LOG.exception('Cannot look for orphans.')
            return
        if waiting and warn:
            LOG.warning(
                'These volumes belong to no server on this host: %s. See '
                '"nova-serials volume orphans".',
                ', '.join(sorted(waiting)),
            )

    def _sort_out(self, overview: overviews.Overview, warn: bool) -> set[str]:
        owned = disk_lists.with_copies(overview)
        if not owned:
            return set()
        context = nova_context.get_admin_context()
        here = set(objects.InstanceList.get_uuids_by_host(context, self._host))
        strays = {v.name: o for o, v in owned if o.instance not in here}
        if warn:
            volumes = self._disks.volumes
            strays |= {
                stray.volume.name: stray.owner
                for stray in orphans.find(
                    volumes, overview, CONF.instances_path
                )
                if stray.state == orphans.ORPHAN
            }
        waiting: set[str] = set()
        for uuid in {owner.instance for owner in strays.values()}:
            names = {n for n in strays if strays[n].instance == uuid}
            waiting |= self._judge(context, uuid, names)
        return waiting

    def _judge(self, context: Any, uuid: str, names: set[str]) -> set[str]:
        """Return those of a server's volumes that wait for the operator."""
        if self._moves.entries(uuid):
            return set()
        try:
            instance = objects.Instance.get_by_uuid(
                context.elevated(read_deleted='yes'), uuid, []
            )
        except exception.InstanceNotFound:
            return names
        if instance.deleted:
            return self._retire(instance, names, 'is deleted')
        if instance.task_state:
            return set()
        found = objects.MigrationList.get_by_filters(
            context, {'instance_uuid': uuid}
        )
        migrations = [
            orphans.Migration(m.source_compute, m.dest_compute, m.status)
            for m in sorted(found, key=lambda migration: migration.id)
        ]
        if orphans.has_moved_away(self._host, instance.host, migrations):
            return self._retire(instance, names, 'has moved away')
        can_revert = migrations and migrations[-1].status == 'finished'
        return set() if can_revert else names

    def _retire(
        self, instance: Any, names: Collection[str], why: str
    ) -> set[str]:
        try:
            if any(map(self._disks.volumes.in_use, names)):
                return set(names)
            self._disks.retire(instance, names.__contains__)
        except (exceptions.Error, errors.Refused) as error:
            LOG.error('Volumes stay behind: %s', error, instance=instance)
            return set(names)
        LOG.info(
            'Retired %s, whose server %s.',
            ', '.join(sorted(names)),
            why,
            instance=instance,
        )
        return set()
