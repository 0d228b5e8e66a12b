"""The destination's end of a cold move, inside nova-compute."""

from collections.abc import Callable
import contextlib
from typing import IO
from typing import Any

from nova import context as nova_context
from nova import objects
from nova.compute import task_states
import nova.conf
from oslo_log import log as logging

from nova_serials.servers import admission
from nova_serials.servers import disk_files
from nova_serials.servers import disk_lists
from nova_serials.servers import relay
from nova_serials.servers import transfer
from nova_serials.servers import transfer_stream
from nova_serials.virt.grouped import ceph_disks
from nova_serials.volumes import api

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)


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


class Reception:
    def __init__(
        self, volumes: api.Volumes, changed: Callable[[], None]
    ) -> None:
        self._host = CONF.host
        self._volumes = volumes
        self._changed = changed
        self._listener = relay.Listener(
            CONF.instances_path, self._host, self._serve
        )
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
        with contextlib.ExitStack() as stack:

            def admit(
                disk_list: disk_lists.DiskList,
                files: disk_files.Incoming | None,
            ) -> transfer.Intake:
                uuid = self._migration(disk_list, files).uuid
                if self._serving.setdefault(uuid, source) is not source:
                    raise transfer.CopyFailed(
                        'This move is being copied already'
                    )
                stack.callback(self._serving.pop, uuid)
                if CONF.ephemeral_storage_encryption.enabled:
                    raise admission.EncryptionWanted()
                stack.callback(self._changed)
                return transfer.Intake(
                    self._volumes, disk_list, files, storage
                )

            transfer_stream.receive(
                source, sink, admit, ceph_disks.is_default_storage()
            )

    def _migration(
        self, disk_list: disk_lists.DiskList, files: disk_files.Incoming | None
    ) -> Any:
        """Return the move of these disks, as Nova has it in its database."""
        owners = map(disk_lists.owner_of, disk_lists.volumes(disk_list))
        servers = {owner.instance for owner in owners if owner}
        servers |= {files.instance} if files else set()
        if len(servers) == 1:
            migrations = objects.MigrationList.get_by_filters(
                nova_context.get_admin_context(),
                {'instance_uuid': min(servers)},
            )
            # One whose source has crashed is "migrating" for ever.
            last = max(migrations, key=lambda each: each.id, default=None)
            if (
                last
                and last.status == 'migrating'
                and last.dest_compute == self._host
                and last.instance.task_state == task_states.RESIZE_MIGRATING
            ):
                return last
        raise relay.Unexpected(
            'Nova has no cold migration or resize of this server under way to '
            'this host'
        )
