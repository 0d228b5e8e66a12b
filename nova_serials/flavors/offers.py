"""What a host offers of a shared group, through the node's ``stats``.

Placement counts such a group's room, so the item has none. It is a JSON list
of the format's number and the fields of ``Offer``::

    disk_group_shared:ceph = [1,[2,3],true,[2,3]]
"""

from collections.abc import Mapping
import json
from typing import NamedTuple

PREFIX = 'disk_group_shared:'
_FORMAT = 1


class Offer(NamedTuple):
    #: What a new disk can have. Empty while the host cannot use the group.
    copies: tuple[int, ...] = ()
    #: The host has the group's secret.
    encrypts: bool = False
    #: The copies of all its pools, offered or not. A pool that needs repair
    #: must not make another one the default.
    pools: tuple[int, ...] = ()

    def dumps(self) -> str:
        return json.dumps([_FORMAT, *self], separators=(',', ':'))


def key(group: str) -> str:
    return PREFIX + group.lower()


def find(stats: Mapping[str, object], group: str) -> Offer | None:
    """Return None if the host has no shared group of this name.

    Raise ValueError for an item that cannot be read.
    """
    if key(group) not in stats:
        return None
    try:
        item = json.loads(str(stats[key(group)]))
        version, copies, encrypts, pools, *_ = item
        if version != _FORMAT:
            raise ValueError(f'format {version!r} is unknown')
        return Offer(
            tuple(map(int, copies)), bool(encrypts), tuple(map(int, pools))
        )
    except TypeError as error:
        raise ValueError(error) from None
