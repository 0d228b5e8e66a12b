"""Whether a flavor pays for its groups, and how much of a disk it covers."""

from collections.abc import Mapping
from collections.abc import Sequence
import dataclasses

from nova_serials import exceptions
from nova_serials.flavors import flavor_specs
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups.pools.shared import record as records
from nova_serials.volumes import api

_GIB = 1 << 30


def check(
    volumes: api.Volumes,
    asked: flavor_specs.FlavorDisks,
    extra_specs: Mapping[str, str],
    is_new: bool,
) -> None:
    """Refuse a flavor that does not pay for this host's kind of its groups.

    :param is_new: the server has not had this flavor before. Otherwise it
        keeps the copies that it pays for, though the group has gained a pool.
    """
    try:
        listed = volumes.groups.settings().groups
    except exceptions.Error:
        # A wrong groups file is refused where the volumes are made.
        return
    most = {}
    for spec in listed:
        name = spec.name.lower()
        if not spec.shared:
            most[name] = flavor_specs.LOCAL
        elif asked.gigabytes(name) and (is_new or name not in asked.shared):
            most[name] = asked.replicas or most_copies(
                volumes.overview().group(name)
            )
    asked.on(most).check(extra_specs)


def most_copies(group: model.Group) -> int:
    """Return the copies of a disk whose flavor names no number."""
    if not group.offered:
        raise errors.Unavailable(
            f'Disk group {group.name} is {group.state}: {group.problem}'
        )
    return max(place.copies for place in group.places)


def corrected(
    entries: Sequence[records.Entry], asked: flavor_specs.FlavorDisks | None
) -> list[records.Entry]:
    """Return a server's disks in one group, covered as its flavor pays now.

    A resize changes what is paid, and a disk that has grown keeps its size
    through a rebuild. Nothing changes if the unpaid sum is right already.
    """
    group = entries[0].group.lower()
    left = 0
    if asked and group in asked.shared:
        left = asked.gigabytes(group) * asked.shared[group] * _GIB
    covered = []
    for entry in entries:
        paid = left if entry is entries[-1] else min(entry.used, left)
        left -= paid
        # Only an operator's own volume has 0.
        covered.append(dataclasses.replace(entry, paid=max(paid, 1)))
    unpaid = [sum(e.unpaid for e in each) for each in (entries, covered)]
    return list(entries) if unpaid[0] == unpaid[1] else covered
