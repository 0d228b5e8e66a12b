"""How a server's grouped disks grow, and what Nova is to know of it. No I/O.

A volume's size is the truth. A resize gives the destination a larger volume,
and ``volume extend`` grows one where it is. Three things follow the volume,
each by a step that can be repeated: QEMU, the size record and the mapping.
"""

from collections.abc import Callable
import dataclasses

from nova_serials.flavors import allocator
from nova_serials.flavors import flavor_specs
from nova_serials.identity import names
from nova_serials.identity.size_record import Sizes
from nova_serials.servers import layouts

_ONLY_EPHEMERAL = names.ephemeral(0)


def floors_after_resize(
    recorded: Sizes,
    asked: flavor_specs.FlavorDisks | None,
    mappings: layouts.Mappings,
    first_ephemeral_gb: Callable[[], int],
) -> Sizes:
    """Return the least size of each disk under a new flavor.

    Nova does not record who chose a mapping's size. But the flavor's own is
    the only ephemeral, and has all the space of the server's first flavor. A
    tenant's choice is less than that.
    """
    if not (
        asked
        and flavor_specs.EPHEMERAL in asked.groups
        and len(mappings.ephemeral_gb) == 1
    ):
        return recorded
    (mapped,) = mappings.ephemeral_gb
    mib = asked.sizes[flavor_specs.EPHEMERAL]
    if mapped << 10 >= mib or mapped < first_ephemeral_gb():
        return recorded
    size = max(mib * allocator.MIB, recorded.get(_ONLY_EPHEMERAL, 0))
    return {**recorded, _ONLY_EPHEMERAL: size}


def to_record(
    held: Sizes,
    recorded: Sizes,
    asked: flavor_specs.FlavorDisks | None,
    mappings: layouts.Mappings,
) -> Sizes:
    """Return the sizes that a new build would not arrive at by itself.

    A disk that is not in ``held``, such as a lost one, keeps its entry.
    """
    if asked is None:
        return {}
    # A cold move gives swap the flavor's size, whatever its mapping says.
    swap_mb = max(mappings.swap_mb or 0, asked.sizes[flavor_specs.SWAP])
    built = layouts.sizes(
        asked, dataclasses.replace(mappings, swap_mb=swap_mb)
    )
    return {
        name: size
        for name, size in {**recorded, **held}.items()
        if size > built.get(name, size)
    }


def mapping_lags(
    recorded: Sizes, mappings: layouts.Mappings, flavor_gb: int
) -> bool:
    """Tell whether the only ephemeral's mapping is to get the flavor's size.

    It never gets more, since Nova expects mappings to fit their flavor.
    """
    return (
        len(mappings.ephemeral_gb) == 1
        and mappings.ephemeral_gb[0] < flavor_gb
        and recorded.get(_ONLY_EPHEMERAL, 0) >= flavor_gb << 30
    )
