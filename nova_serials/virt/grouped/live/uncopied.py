"""The local disks that QEMU does not copy in a live migration.

Nova leaves the read-only ones off its list, and libvirt would refuse them:
an ISO root, and an ISO config drive. They cannot change, so they are sent
first, over Nova's SSH.
"""

from collections.abc import Callable
from collections.abc import Container
from typing import Any

from nova.virt.libvirt import utils as libvirt_utils
from oslo_concurrency import processutils

from nova_serials.identity import names
from nova_serials.moves import transfer
from nova_serials.moves.hosts import transfer_stream
from nova_serials.servers import layouts
from nova_serials.servers.access import contents
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.virt.grouped.moving import recovering


def send(
    disks: group_disks.GroupedDisks,
    instance: Any,
    guest: Any,
    listed: Container[str],
    address: str,
    check: Callable[[], None],
) -> None:
    """Send each local disk whose target QEMU is not given, or refuse."""
    disk_list = disks.disk_list(instance)
    left_out = {
        name: disk
        for disk in guest.get_all_disks()
        if (name := names.from_source(instance.uuid, disk.source_path))
        and disk.target_dev not in listed
    }
    for name, disk in left_out.items():
        can_send = name in disk_list or disk.source_type == 'file'
        if not (disk.readonly and can_send):
            raise layouts.CannotMove(
                f'QEMU would not copy {name}; migrate the server cold'
            )
    for name in left_out.keys() - disk_list.keys():
        try:
            path = left_out[name].source_path
            libvirt_utils.copy_image(path, path, host=address)
        except processutils.ProcessExecutionError as error:
            said = str(error.stderr).strip()
            raise transfer.CopyFailed(
                f"Cannot copy {name} over Nova's SSH: {said}"
            ) from error
    if wanted := {n: disk_list[n] for n in left_out.keys() & disk_list.keys()}:
        volumes = disks.attach(instance, disk_list, keys=False)
        sources = {
            n: contents.idle(disks.volumes, spec.name, volumes[n].size)
            for n, spec in wanted.items()
        }
        argv = recovering.receiver(address)
        with transfer_stream.Sender(argv, address, wanted) as destination:
            stream = transfer.Stream(sources, destination)
            stream.copy(check)
            stream.verify(check)
