"""Dividing a file system's free room among those who would each offer it all.

They are the groups in its directories, and perhaps Nova's own disk files.
Placement keeps a count for each, so each may offer only its share. The shares
are made again with every report.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Party(NamedTuple):
    """In gigabytes."""

    #: What it has been promised, whether that is written yet or not.
    taken: int
    #: What it would offer beyond that, if it were alone.
    free: int


def share(groups: Sequence[Party], novas: Party | None) -> int:
    """Return the most that each party may still offer.

    Nova's ``free`` comes from the file system's size, and knows of no group.
    """
    offers = [group.free for group in groups if group.free]
    if novas:
        offers.append(novas.free - sum(group.taken for group in groups))
    return max(min(offers), 0) // len(offers) if offers else 0
