"""Which volumes an instance is to have. No I/O."""

from collections.abc import Callable
from collections.abc import Container
from collections.abc import Iterable
from collections.abc import Mapping
from collections.abc import Sequence
import dataclasses

from nova_serials import exceptions
from nova_serials.flavors import allocator
from nova_serials.flavors import flavor_specs
from nova_serials.groups import naming
from nova_serials.groups import spec as specs
from nova_serials.identity import names
from nova_serials.servers import disk_lists
from nova_serials.servers.access import endpoints

_MIB = allocator.MIB


class CannotMove(exceptions.Error):
    """The grouped disks cannot be carried where they were asked to go."""


class MissingDisk(exceptions.Error):
    """A disk that the instance had is not to be found."""


@dataclasses.dataclass(frozen=True)
class Mappings:
    """What an instance's block device mappings say of its local disks."""

    local_root: bool
    ephemeral_gb: Sequence[int] = ()
    swap_mb: int | None = None


def sizes(
    asked: flavor_specs.FlavorDisks, mappings: Mappings
) -> dict[str, int]:
    """Return the bytes of each grouped disk, by Nova's rules for files."""
    mib = {
        names.ephemeral(index): gb << 10
        for index, gb in enumerate(mappings.ephemeral_gb)
    } or {names.UNMAPPED_EPHEMERAL: asked.sizes[flavor_specs.EPHEMERAL]}
    mib[names.ROOT] = (
        asked.sizes[flavor_specs.ROOT] if mappings.local_root else 0
    )
    mib[names.SWAP] = mappings.swap_mb or asked.sizes[flavor_specs.SWAP]
    return {
        name: size * _MIB
        for name, size in mib.items()
        if size and flavor_specs.role_of(name) in asked.groups
    }


def at_least(
    disk_sizes: Mapping[str, int], floors: Mapping[str, int]
) -> dict[str, int]:
    return {n: max(size, floors.get(n, 0)) for n, size in disk_sizes.items()}


def lay_out(
    instance_uuid: str,
    asked: flavor_specs.FlavorDisks,
    disk_sizes: Mapping[str, int],
    generation: str | None = None,
) -> disk_lists.DiskList:
    generation = generation or naming.new_generation(asked.encrypted)
    return {
        name: specs.VolumeSpec(
            naming.Owner(instance_uuid, generation, name).volume,
            asked.groups[flavor_specs.role_of(name)],
            size,
            asked.exclusive,
            asked.copies(asked.groups[flavor_specs.role_of(name)]),
        )
        for name, size in disk_sizes.items()
    }


def renewed(
    instance_uuid: str, disk_list: disk_lists.DiskList
) -> disk_lists.DiskList:
    """Return the same disks under names that no host has seen."""
    encrypted = any(disk.encrypted for disk in disk_list.values())
    generation = naming.new_generation(encrypted)
    return {
        name: dataclasses.replace(
            disk, name=naming.Owner(instance_uuid, generation, name).volume
        )
        for name, disk in disk_list.items()
    }


def after_cold_move(
    instance_uuid: str,
    held: Mapping[str, int],
    files: Mapping[str, Callable[[], endpoints.Endpoint]],
    asked: flavor_specs.FlavorDisks | None,
    mappings: Mappings,
    floors: Mapping[str, int] | None = None,
) -> disk_lists.DiskList:
    """Lay out the destination's volumes.

    ``held`` has the sizes of the volumes at the source. ``files`` can measure
    each disk on Nova's own backend. Swap gets the flavor's size. No disk gets
    less than ``floors`` has for it.
    """
    if asked is None:
        return {}
    wanted = sizes(asked, dataclasses.replace(mappings, swap_mb=None))
    for name in wanted.keys() & (held.keys() | files.keys()) - {names.SWAP}:
        size = held[name] if name in held else files[name]().size
        if name == names.ROOT and name in files and size > wanted[name]:
            raise CannotMove(
                f'The root disk has {size // _MIB} MiB, which is more than '
                'the flavor has; choose a larger flavor'
            )
        wanted[name] = _grown(name, size, wanted[name])
    return lay_out(instance_uuid, asked, at_least(wanted, floors or {}))


def files_after_cold_move(
    leaving: Mapping[str, int],
    flavor: Mapping[str, int],
    extended: Container[str] = (),
) -> dict[str, int]:
    """Size up the files of the volumes that leave their groups.

    ``flavor`` has the new flavor's bytes for each role. Swap goes along only
    if it keeps its size. A file must not keep room that nobody pays for, and
    Nova could not unshelve such a root.
    """
    for name, size in leaving.items():
        too_large = size > flavor[flavor_specs.role_of(name)]
        if too_large and name in extended and name != names.SWAP:
            raise CannotMove(
                f'{name} has grown to {size // _MIB} MiB, and cannot leave '
                'its group for a flavor with less; choose a larger flavor'
            )
    return {
        name: _grown(name, size, flavor[flavor_specs.role_of(name)])
        for name, size in leaving.items()
        if name != names.SWAP or size == flavor[flavor_specs.SWAP]
    }


def _grown(name: str, size: int, in_flavor: int) -> int:
    # Mappings come in no fixed order, so an ephemeral goes by its own size.
    return size if names.is_ephemeral(name) else max(size, in_flavor)


def recovered(
    instance_uuid: str,
    asked: flavor_specs.FlavorDisks,
    wanted: Iterable[str],
    owners: Mapping[naming.Owner, int],
) -> disk_lists.DiskList:
    """Make a lost disk list again from the volumes found, if it is plain."""
    # The ephemerals may be older than the rest, which a rebuild has replaced.
    generations = {(_is_data(o.disk), o.generation) for o in owners}
    if len(generations) > len(dict(generations)):
        raise MissingDisk(
            f'The file {disk_lists.FILE_NAME} is lost, and this host has '
            "several copies of the server's disks; delete the stale volumes"
        )
    held = {owner.disk: size for owner, size in owners.items()}
    if held.keys() != set(wanted):
        raise MissingDisk(
            f'The flavor has {", ".join(sorted(wanted))} on disk groups, and '
            f'this host has {", ".join(sorted(held)) or "none"}; bring the '
            'drive or the directory back, or rebuild the server'
        )
    disk_list: disk_lists.DiskList = {}
    for owner, size in owners.items():
        one = {owner.disk: size}
        disk_list |= lay_out(instance_uuid, asked, one, owner.generation)
    return disk_list


def _is_data(name: str) -> bool:
    return flavor_specs.role_of(name) == flavor_specs.EPHEMERAL
