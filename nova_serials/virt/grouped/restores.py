"""Giving a server its data back when Nova makes its disks again.

Volumes are filled before any disk list names them, or while they are marked
as recreated. So no guest starts from one that is half restored.
"""

from collections.abc import Callable
from collections.abc import Collection
import contextlib
import os
import time
from typing import Any

from nova.compute import task_states
import nova.conf
from oslo_log import log as logging
import oslo_messaging

from nova_serials.backups import record
from nova_serials.backups import repository as repositories
from nova_serials.backups import restoring
from nova_serials.backups import settings as options
from nova_serials.backups import taking
from nova_serials.flavors import flavor_specs
from nova_serials.groups import errors as group_errors
from nova_serials.groups import spec as specs
from nova_serials.host import documents
from nova_serials.host import files
from nova_serials.host import process
from nova_serials.identity import names
from nova_serials.servers import disk_lists
from nova_serials.servers import layouts
from nova_serials.virt import compat
from nova_serials.virt import errors
from nova_serials.virt.grouped import backup_recovery
from nova_serials.virt.grouped import backups
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.virt.grouped import events
from nova_serials.virt.grouped import sizes
from nova_serials.virt.grouped.images import formatting
from nova_serials.virt.grouped.moving import remains

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

#: In ``system_metadata`` from the start of an unshelve until the server has
#: its disks. After a kill, Nova offers only a rebuild, and that must not erase
#: the ephemerals, which are only in the backup.
UNSHELVING_KEY = 'nova_serials_unshelving'
_CHECK_SECONDS = 10


class Restores:
    def __init__(self, driver: Any, disks: group_disks.GroupedDisks) -> None:
        self._driver = driver
        self._disks = disks
        self._volumes = disks.volumes

    # An evacuation, an unshelve and a rebuild.

    def plan(
        self, instance: Any, new: disk_lists.DiskList, kept: Collection[str]
    ) -> restoring.Plan:
        """Decide which of a build's new disks come from the newest backup."""
        wanted = set(taking.chosen(new))
        if self._disks.shared.is_evacuating(instance):
            return _newest(instance, wanted)
        if not instance.launched_at:
            return restoring.Plan()
        if instance.task_state in task_states.rebuild_states:
            if UNSHELVING_KEY in instance.system_metadata:
                _note_erased(instance, {flavor_specs.ROOT})
                return _newest(instance, wanted - {names.ROOT})
            roles = restoring.ROLES - set(map(flavor_specs.role_of, kept))
        elif backups.interval_of(instance) and (
            instance.task_state not in sizes.RESIZING
        ):
            note = documents.encode(restoring.VERSION, {})
            instance.system_metadata[UNSHELVING_KEY] = note.decode()
            instance.save()
            # An unshelve has the root in its image.
            return _newest(instance, wanted - {names.ROOT})
        else:
            roles = restoring.ROLES - {flavor_specs.ROOT}
        # A backup that was taken a moment ago is not yet in the database.
        if _has_backups(instance) or (wanted and options.load(CONF)):
            _note_erased(instance, roles)
        return restoring.Plan()

    def built(self, instance: Any) -> None:
        """Nova saves this."""
        if instance.launched_at:
            instance.system_metadata.pop(UNSHELVING_KEY, None)

    @errors.as_fault()
    def fill(
        self,
        instance: Any,
        plan: restoring.Plan,
        disk_list: disk_lists.DiskList,
        blank: bool = True,
    ) -> None:
        if plan.disks:
            repository = _repository(instance)
            restoring.fill(
                repository, self._volumes, plan, disk_list, blank=blank
            )
        tell(instance, plan)

    # ``volume recreate``.

    def fill_recreated(
        self, instance: Any, name: str, disk: specs.VolumeSpec
    ) -> None:
        """Restore or format a volume, unless somebody has filled it."""
        self._driver._events.recreated(instance, disk.name)
        # While this file is there, whatever the volume holds is our own work.
        begun = f'{group_disks.directory_of(instance)}/formatting-{disk.name}'
        again = os.path.exists(begun)
        with self._disks.locks.cancelling(instance):
            if self._volumes.starts_blank(disk.name, wipe=again):
                wanted = set(taking.chosen({name: disk}))
                if wanted and _has_backups(instance):
                    _require_service(name)
                plan = _newest(instance, wanted)
                if name == names.ROOT and not plan.disks:
                    raise layouts.MissingDisk(
                        'The root disk was lost, and no backup has it; '
                        'rebuild the server'
                    )
                with process.as_host_error():
                    files.replace(begun, b'')
                if not plan.disks:
                    formatting.format_recreated(
                        self._volumes, instance, name, disk.name
                    )
                self.fill(instance, plan, {name: disk}, blank=not again)
            else:
                LOG.warning(
                    'The recreated %s has been written, and is left as it is.',
                    name,
                    instance=instance,
                )
            self._volumes.note_formatted(disk.name)
            with process.as_host_error():
                files.remove(begun)

    # A shelve.

    @errors.as_fault()
    def stopping(self, instance: Any) -> None:
        """Refuse a shelve while the guest still runs, if that can be known."""
        if instance.task_state == task_states.REBUILDING and (
            UNSHELVING_KEY in instance.system_metadata
            and group_disks.listed_for(instance)
        ):
            # The unshelve was killed when the disks were already whole.
            self.built(instance)
            instance.save()
        if _is_shelving(instance):
            self._driver._backups.require()
            backup_recovery.begin_shelve(instance)
            _repository(instance).prepare(bool(backups.recorded(instance)))

    def stopped(self, instance: Any) -> None:
        """If this fails, so does the shelve, and the disks stay."""
        if _is_shelving(instance):
            with errors.as_fault():
                self._disks.require(instance)
            backup = self._driver._backups.take_for_task(
                instance, _until_deleted(instance.uuid)
            )
            # The unshelve must not go by clocks, which may differ.
            disks = [disk.name for disk in backup.disks]
            restoring.note_current(instance.system_metadata, disks)
            newest = backups.record_of(instance)
            assert newest
            instance.system_metadata[record.KEY] = newest.encode()
            instance.save(expected_task_state=[task_states.SHELVING])
            backup_recovery.end_shelve(instance)


def tell(instance: Any, plan: restoring.Plan) -> None:
    """Add to what ``openstack server event list`` shows."""
    for action in plan.actions():
        events.tell(instance, action)


def _newest(instance: Any, wanted: Collection[str]) -> restoring.Plan:
    if not (wanted and _has_backups(instance)):
        return restoring.Plan()
    erased = restoring.erased(instance.system_metadata)
    newest = _repository(instance).newest(backups.record_of(instance))
    return restoring.plan(newest, wanted, erased)


def _note_erased(instance: Any, roles: Collection[str]) -> None:
    restoring.note_erased(instance.system_metadata, roles)
    instance.save()


def _require_service(disk: str) -> None:
    """Nova repeats a start at start-up, and serves nobody meanwhile."""
    if compat.service_starting()():
        raise options.BackupError(
            f'nova-compute was restarted before {disk} was restored from its '
            'backup; start or hard reboot the server again'
        )


def _has_backups(instance: Any) -> bool:
    return bool(backups.recorded(instance) or backups.interval_of(instance))


def _is_shelving(instance: Any) -> bool:
    return bool(
        instance.task_state == task_states.SHELVING
        and backups.interval_of(instance)
        and taking.chosen(group_disks.listed_for(instance))
    )


def _repository(instance: Any) -> repositories.Repository:
    if not (settings := options.load(CONF)):
        raise group_errors.Unavailable(
            'The server has backups, and this host cannot read them; set '
            '[backups] repository, or use another host'
        )
    check = _until_deleted(instance.uuid)
    return repositories.Repository(settings, instance.uuid, check)


def _until_deleted(uuid: str) -> Callable[[], None]:
    """A restore or a backup can take hours, and Nova's delete waits for it."""
    last = time.monotonic()

    def check() -> None:
        nonlocal last
        if time.monotonic() < last + _CHECK_SECONDS:
            return
        with contextlib.suppress(oslo_messaging.MessagingException):
            now = remains.find(uuid)
            if (
                not now
                or now.deleted
                or now.task_state == task_states.DELETING
            ):
                raise options.BackupError(f'Server {uuid} is being deleted')
        last = time.monotonic()

    return check
