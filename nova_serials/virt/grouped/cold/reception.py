"""The destination's end of a stream of disks, inside nova-compute."""

from collections.abc import Collection
from collections.abc import Iterator
from concurrent import futures
import contextlib
import os
import socket
import threading
from typing import IO
from typing import Any

from nova import context as nova_context
from nova import exception
from nova.compute import task_states
import nova.conf
from oslo_log import log as logging

from nova_serials.groups import naming
from nova_serials.moves import transfer
from nova_serials.moves.hosts import relay
from nova_serials.moves.hosts import transfer_stream
from nova_serials.moves.move import State
from nova_serials.servers import admission
from nova_serials.servers import disk_lists
from nova_serials.servers.access import disk_files
from nova_serials.virt import errors
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.virt.grouped import nova_records
from nova_serials.virt.grouped.images import ceph_disks
from nova_serials.virt.grouped.moving.arrival import Arrival

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

WATCH_SECONDS = 10.0

_HUNG_SECONDS = 5
_UNDER_WAY = (
    ('migrating', task_states.RESIZE_MIGRATING),
    ('running', task_states.MIGRATING),
)


def storage() -> disk_files.Storage:
    if ceph_disks.is_default_storage():
        return ceph_disks.Pool()
    default = 'qcow2' if CONF.use_cow_images else 'raw'
    formats = {
        'default': default,
        'qcow2': 'qcow2',
        'raw': 'raw',
        'flat': 'raw',
    }
    if CONF.libvirt.images_type not in formats:
        raise disk_files.NoFiles(
            'A disk can leave its group only for Ceph or a file, and this '
            f'host has images_type = {CONF.libvirt.images_type}; use another '
            'host, or a snapshot'
        )
    return disk_files.Files(
        CONF.instances_path, formats[CONF.libvirt.images_type]
    )


class Intake(transfer.Intake):
    """It reports the room that it takes at once, while the guest runs."""

    def __init__(
        self,
        disks: group_disks.GroupedDisks,
        disk_list: disk_lists.DiskList,
        files: disk_files.Incoming | None,
    ) -> None:
        super().__init__(disks.volumes, disk_list, files, storage)
        self._grouped = disks

    def _open(self, stack: contextlib.ExitStack) -> None:
        disks, names = self._grouped, disk_lists.volumes(self._disk_list)
        disks.being_filled.update(names)
        stack.callback(disks.being_filled.difference_update, names)
        self._unless_kept(stack, disks.changed)
        super()._open(stack)
        disks.changed()

    def _close(self, stack: contextlib.ExitStack, *failure: Any) -> None:
        # No caller may be waiting for the last write.
        if futures.wait(self._writes, _HUNG_SECONDS).not_done:
            self.interrupt()
        super()._close(stack, *failure)


class Reception:
    def __init__(self, driver: Any, disks: group_disks.GroupedDisks) -> None:
        self._driver = driver
        self._disks = disks
        self._host = CONF.host
        self._volumes = disks.volumes
        self._listener = relay.Listener(
            CONF.instances_path, self._host, self._serve
        )
        #: By name: what serves each request other than a stream.
        self.handlers = self._listener.handlers
        # By the uuid of each migration that is being served: its stream.
        self._serving: dict[str, IO[bytes]] = {}

    def start(self) -> None:
        try:
            self._listener.start()
        except OSError as error:
            LOG.warning(
                'Grouped disks cannot move here from another host, since no '
                'socket can be made in %s: %s',
                CONF.instances_path,
                error,
            )

    def stop(self) -> None:
        self._listener.stop()

    def _serve(self, source: IO[bytes], sink: IO[bytes]) -> None:
        journal = self._driver._cold_journal
        cold: list[Any] = []
        with contextlib.ExitStack() as stack:

            def admit(
                disk_list: disk_lists.DiskList,
                files: disk_files.Incoming | None,
                staying: list[str],
            ) -> transfer.Blank:
                migration = self._migration(disk_list, files)
                uuid = migration.uuid
                if self._serving.setdefault(uuid, source) is not source:
                    raise transfer.CopyFailed(
                        'This move is being copied already'
                    )
                stack.callback(self._serving.pop, uuid)
                stack.enter_context(self._watching(source, disk_list, files))
                instance = migration.instance
                directory = group_disks.directory_of(instance)
                if migration.is_live_migration:
                    return self._waiting(uuid, directory, disk_list)
                try:
                    self._driver._copy.require_ended(instance)
                except errors.Refused as error:
                    raise transfer.CopyFailed(str(error)) from error
                if CONF.ephemeral_storage_encryption.enabled:
                    raise admission.EncryptionWanted()
                flavor = instance.new_flavor or instance.flavor
                self._disks.admit(instance, flavor, instance.image_meta)
                arrival = Arrival(disk_list, files=files, staying=staying)
                self._driver._shared_moves.require_reachable(
                    disk_lists.volumes(arrival.shared)
                )
                stack.enter_context(journal.arriving(migration, arrival))
                cold.append(migration)
                self._forget_earlier_stay(directory)
                return Intake(self._disks, arrival.new, files)

            def handed_over(disk_info: str, shared: bool) -> None:
                for each in cold:
                    journal.handed_over(
                        each.instance, each.uuid, disk_info, shared
                    )

            ceph = ceph_disks.is_default_storage()
            transfer_stream.receive(source, sink, admit, ceph, handed_over)

    @contextlib.contextmanager
    def _watching(
        self,
        source: IO[bytes],
        disk_list: disk_lists.DiskList,
        files: disk_files.Incoming | None,
    ) -> Iterator[None]:
        """Hang up once Nova's move is over.

        SSH here may never learn that the source has lost power or its network.
        """
        ended = threading.Event()

        def watch(connection: socket.socket) -> None:
            with connection:
                while not ended.wait(WATCH_SECONDS):
                    try:
                        self._migration(disk_list, files)
                    except (relay.Unexpected, exception.InstanceNotFound):
                        with contextlib.suppress(OSError):
                            connection.shutdown(socket.SHUT_RD)
                        return
                    except Exception as error:
                        LOG.debug('Cannot look a move up: %s', error)

        connection = socket.socket(fileno=os.dup(source.fileno()))
        threading.Thread(target=watch, args=[connection], daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def _waiting(
        self, migration: str, directory: str, disks: Collection[str]
    ) -> transfer.Blank:
        """Return volumes that a live migration has made here already."""
        entry = self._driver._journal.get(migration)
        waits = entry and entry.state is State.RESERVED
        made = disk_lists.load(directory) if waits else {}
        return transfer.Blank(
            self._volumes, {n: made[n] for n in made if n in disks}
        )

    def _forget_earlier_stay(self, directory: str) -> None:
        """If this move broke off, the server would start from that list."""
        with contextlib.suppress(disk_lists.InvalidDiskList):
            if listed := disk_lists.volumes(disk_lists.load(directory)):
                # On shared storage, the list is the source's own.
                here = {v.name for v in self._volumes.overview().volumes}
                if listed & here:
                    disk_lists.save(directory, {})

    def _migration(
        self, disk_list: disk_lists.DiskList, files: disk_files.Incoming | None
    ) -> Any:
        """Return the move of these disks, as Nova has it in its database."""
        owners = map(naming.owner_of, disk_lists.volumes(disk_list))
        servers = {owner.instance for owner in owners if owner}
        servers |= {files.instance} if files else set()
        if len(servers) == 1:
            migrations = nova_records.migrations_of(
                nova_context.get_admin_context(), min(servers)
            )
            # One whose source has crashed is "migrating" for ever.
            last = max(migrations, key=lambda each: each.id, default=None)
            if (
                last
                and last.dest_compute == self._host
                and (last.status, last.instance.task_state) in _UNDER_WAY
            ):
                return last
        raise relay.Unexpected(
            'Nova has no migration or resize of this server under way to this '
            'host'
        )
