"""Nova's side of a cold move that copies while the guest runs."""

from collections.abc import Callable
from collections.abc import Container
import contextlib
import functools
import os
import re
from typing import Any
from xml.etree import ElementTree

from nova import exception
import nova.conf
import nova.privsep.path
from nova.virt.libvirt import guest as libvirt_guest

from nova_serials.identity import names
from nova_serials.moves import transfer
from nova_serials.moves.hosts import precopy
from nova_serials.virt.grouped import disks as group_disks

CONF = nova.conf.CONF

# Nova copies a smaller file in a moment, and it keeps its backing file.
_LARGE_FILE = 256 << 20


def is_possible(driver: Any, instance: Any) -> bool:
    libvirt = libvirt_guest.libvirt
    domain = driver._host.get_guest(instance)._domain
    alive = (libvirt.VIR_DOMAIN_RUNNING, libvirt.VIR_DOMAIN_PAUSED)
    return _qemu_user(domain) is not None and domain.info()[0] in alive


def large_files(
    driver: Any, instance: Any, grouped: Container[str]
) -> set[str]:
    """Return the disks whose copy by Nova would keep the guest off for long.

    Nova would not preallocate, encrypt or grow a file that we have made.
    """
    if CONF.preallocate_images == 'space':
        return set()
    return {
        name
        for name, disk in named_disks(driver, instance).items()
        if (name == names.ROOT or names.is_ephemeral(name))
        and name not in grouped
        and disk.source_type == 'file'
        and disk.driver_format in ('raw', 'qcow2')
        and not (disk.readonly or disk.ephemeral_encryption)
        and os.stat(disk.source_path).st_blocks * 512 > _LARGE_FILE
    }


def copier(
    driver: Any,
    instance: Any,
    stream: transfer.Stream,
    timeout: int,
    interval: int,
) -> precopy.PreCopy:
    guest = _guest(driver, instance)
    targets = {
        name: disk.target_dev
        for name, disk in named_disks(driver, instance).items()
        if name in stream.sources and not disk.readonly
    }
    give = functools.partial(_give, _qemu_user(guest.domain))
    return precopy.PreCopy(guest, stream, targets, give, timeout, interval)


def restore(
    driver: Any, instance: Any, cancelled: Callable[[], bool] = bool
) -> None:
    """Put the source's domain right after a copy that has broken off.

    It then runs as before the move, or is off and can be started.
    """
    with contextlib.suppress(exception.InstanceNotFound):
        precopy.restore(_guest(driver, instance), cancelled)


def _guest(driver: Any, instance: Any) -> precopy.Guest:
    return precopy.Guest(
        libvirt_guest.libvirt,
        driver._host.get_guest(instance)._domain,
        group_disks.directory_of(instance),
    )


def named_disks(driver: Any, instance: Any) -> dict[str, Any]:
    """Return the domain's local disks, by Nova's name for each."""
    return {
        name: disk
        for disk in driver._host.get_guest(instance).get_all_disks()
        if (
            name := names.from_source(
                instance.uuid, disk.source_path or disk.source_name
            )
        )
    }


def _qemu_user(domain: Any) -> int | None:
    """libvirt names it for as long as QEMU runs."""
    root = ElementTree.fromstring(domain.XMLDesc(0))
    label = root.findtext('seclabel[@model="dac"]/label', '')
    found = re.match(r'\+(\d+):', label)
    return int(found[1]) if found else None


def _give(uid: int | None, path: str) -> None:
    if uid != os.geteuid():
        nova.privsep.path.chown(path, uid=uid)
