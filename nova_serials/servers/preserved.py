"""The ephemeral disks that a rebuild keeps.

Nova deletes the server's directory, and the disk list with it. So a note
beside the directory names them, until the server has been built again.
"""

from collections.abc import Collection

from nova_serials.flavors import flavor_specs
from nova_serials.identity import names
from nova_serials.servers import disk_lists
from nova_serials.servers import layouts

_SUFFIX = '_preserved'


def load(directory: str) -> disk_lists.DiskList:
    return disk_lists.read(directory + _SUFFIX)


def note(directory: str, disk_list: disk_lists.DiskList) -> None:
    disk_lists.write(directory + _SUFFIX, disk_list)


def forget(directory: str) -> None:
    note(directory, {})


def forget_retired(directory: str, volumes: Collection[str]) -> None:
    """On shared storage the note may be another host's."""
    try:
        is_ours = not disk_lists.volumes(load(directory)).isdisjoint(volumes)
    except disk_lists.InvalidDiskList:
        is_ours = bool(volumes)
    if is_ours:
        forget(directory)


def choose(
    present: disk_lists.DiskList, mappings: layouts.Mappings, flavor_gb: int
) -> disk_lists.DiskList:
    """Return all of a server's ephemeral disks, which must be grouped."""
    sizes = {
        names.ephemeral(index): gb
        for index, gb in enumerate(mappings.ephemeral_gb)
    } or {names.UNMAPPED_EPHEMERAL: flavor_gb}
    wanted = [name for name in sizes if sizes[name]]
    if others := [name for name in wanted if name not in present]:
        raise layouts.MissingDisk(
            f'{others[0]} is not on a disk group; first resize the server to '
            f'a flavor with {flavor_specs.PREFIX}{flavor_specs.EPHEMERAL}'
        )
    return {name: present[name] for name in wanted}
