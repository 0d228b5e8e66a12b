"""Whether a host can have a flavor's grouped disks.

The scheduler's filter and ``flavor check`` both ask here. A host is anything
with a name in ``host``, and its compute node's ``stats``.
"""

from collections.abc import Mapping
import logging
from typing import Any

from nova_serials.flavors import flavor_specs
from nova_serials.flavors import offers
from nova_serials.flavors import room

LOG = logging.getLogger(__name__)


def has_room(host: Any, needs: Mapping[str, room.Need]) -> bool:
    stats = room.stats_of(host)
    for key, need in needs.items():
        try:
            if key not in stats or not need.fits(stats[key]):
                return False
        except ValueError as error:
            _warn(host, key, error)
            return False
    return True


def offer(host: Any, group: str) -> offers.Offer:
    try:
        return offers.find(room.stats_of(host), group) or offers.Offer()
    except ValueError as error:
        _warn(host, offers.key(group), error)
        return offers.Offer()


def opens(host: Any, asked: flavor_specs.FlavorDisks) -> bool:
    """Tell whether the host can open the disks on shared groups."""
    found = (offer(host, group) for group in asked.shared)
    return all(o.copies and o.encrypts >= asked.encrypted for o in found)


def has_the_copies(host: Any, asked: flavor_specs.FlavorDisks) -> bool:
    for group, copies in asked.shared.items():
        offered = offer(host, group)
        wanted = asked.replicas or max(offered.pools, default=0)
        if copies != wanted or wanted not in offered.copies:
            return False
    return True


def _warn(host: Any, key: str, error: ValueError) -> None:
    LOG.warning(
        'Cannot read %s of host %s (%s); upgrade nova-serials on the '
        'scheduler.',
        key,
        host.host,
        error,
    )
