"""Carrying grouped disks through a live migration."""

from collections.abc import Iterable
from collections.abc import Iterator
import contextlib
import dataclasses
import os
from typing import Any

from nova import exception
import nova.conf

from nova_serials import exceptions
from nova_serials.servers import admission
from nova_serials.servers import disk_lists
from nova_serials.servers import layouts
from nova_serials.servers.move import Move
from nova_serials.servers.move import Qemu
from nova_serials.servers.move import State
from nova_serials.servers.server_lock import Need
from nova_serials.virt import errors
from nova_serials.virt.grouped import ceph_disks
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.virt.grouped.arrival import Arrival
from nova_serials.virt.grouped.arrival import wanted_by

CONF = nova.conf.CONF


class LiveMoves:
    def __init__(self, driver: Any, disks: group_disks.GroupedDisks) -> None:
        self._driver = driver
        self._disks = disks

    def check_destination(self, instance: Any) -> None:
        with _as_precheck():
            if wanted := wanted_by(self._disks, instance):
                admission.check_room(self._disks.volumes, wanted)

    @contextlib.contextmanager
    def checking_source(self, instance: Any, data: Any) -> Iterator[None]:
        """Nova's own check, in the block, is to choose a block migration."""
        with _as_precheck(), self._disks.turns.waiting(instance, Need.ENDED):
            disk_list = self._disks.disk_list(instance)
            if disk_list:
                self._refuse_shared(instance, data)
                # So that a host which has lost its secret can be emptied.
                self._disks.attach(instance, disk_list, keys=False)
        yield
        if disk_list and data.image_type == 'rbd':
            # Otherwise Nova deletes the Ceph images: on the source after a
            # success, and on the destination after a failure. Both hosts go by
            # this field, even after a restart, and whatever their driver is.
            data.is_shared_block_storage = True

    def _refuse_shared(self, instance: Any, data: Any) -> None:
        if self._driver._check_shared_storage_test_file(
            data.filename, instance
        ):
            raise layouts.CannotMove(
                'Grouped disks cannot migrate live between hosts that share '
                'their instances directory; migrate it cold'
            )
        on_ceph = ceph_disks.is_default_storage()
        if on_ceph != (data.image_type == 'rbd'):
            raise layouts.CannotMove(
                'Grouped disks cannot migrate live unless both hosts have '
                'images_type = rbd, or neither'
            )
        # QEMU would then copy every disk, and each Ceph image onto itself.
        if on_ceph and CONF.libvirt.live_migration_tunnelled:
            raise layouts.CannotMove(
                'Grouped disks cannot migrate live beside Ceph with '
                'live_migration_tunnelled; turn that off, or migrate it cold'
            )

    def announce(self, instance: Any, disk_info: str) -> str:
        """QEMU needs equal sizes, and an operator may have grown a volume."""
        disk_list = self._disks.disk_list(instance)
        sources = self._disks.attach(instance, disk_list, keys=False)
        as_they_are = {
            name: dataclasses.replace(disk, size=sources[name].size)
            for name, disk in disk_list.items()
        }
        files = self._files(instance, disk_list)
        return Arrival(as_they_are, in_directories=files).announce(disk_info)

    def _files(self, instance: Any, disks: Iterable[str]) -> list[str]:
        paths = self._disks.paths(instance, disks)
        return sorted(name for name in paths if os.path.isfile(paths[name]))

    def gigabytes(self, instance: Any) -> float:
        disk_list = self._disks.disk_list(instance)
        return sum(disk.size for disk in disk_list.values()) / (1 << 30)

    @contextlib.contextmanager
    def receiving(
        self, context: Any, instance: Any, disk_info: str | None
    ) -> Iterator[str | None]:
        """Make the volumes that QEMU will fill; yield the other disks."""
        with errors.as_fault():
            arrival = Arrival.announced(disk_info or '[]')
            disk_list = layouts.renewed(instance.uuid, arrival.disk_list)
            if not (disk_info and disk_list):
                yield disk_info
                return
            with Move(instance.uuid) as move:
                move.reserve(self._disks.arriving(instance, disk_list))
                # QEMU opens a file and a device in different ways.
                if self._files(instance, disk_list) != sorted(
                    arrival.in_directories
                ):
                    raise layouts.CannotMove(
                        'A disk cannot migrate live between a group on a '
                        'directory and one on drives; migrate it cold'
                    )
                yield arrival.without(disk_info)
                # Nova skips this in a block migration beside Ceph.
                self._driver._fetch_instance_kernel_ramdisk(
                    context, instance, fallback_from_host=instance.host
                )
                disk_lists.save(group_disks.directory_of(instance), disk_list)

    @contextlib.contextmanager
    def leaving(self, instance: Any, post_method: Any) -> Iterator[Any]:
        """Yield what Nova is to call once QEMU has moved the guest."""
        if not disk_lists.exists(group_disks.directory_of(instance)):
            yield post_method
            return

        def moved(*args: Any, **kwargs: Any) -> None:
            move.verify()
            with move.switch():
                pass  # QEMU has resumed the guest on the copies.
            with move.release():
                post_method(*args, **kwargs)

        with Move(instance.uuid, State.RESERVED) as move:
            move.copy(Qemu())
            yield moved


@contextlib.contextmanager
def _as_precheck() -> Iterator[None]:
    """Have Nova try another host, and leave the instance as it is."""
    try:
        yield
    except (exceptions.Error, errors.Refused) as error:
        raise exception.MigrationPreCheckError(reason=str(error)) from error
