"""The rows of a listing, for people and for programs."""

import argparse
from collections.abc import Sequence
import dataclasses
from typing import Any

from nova_serials.groups import shares

#: The columns' names, and the rows or the one row.
Table = tuple[Sequence[str], Sequence[Sequence[Any]]]
Item = tuple[Sequence[str], Sequence[Any]]
SHARE_COLUMNS = ('iops', 'bandwidth')


@dataclasses.dataclass(frozen=True, order=True)
class Shown:
    """A number's text in a table, which --sort-column sorts by the number."""

    number: int
    text: str

    def __str__(self) -> str:
        return self.text


def size_cell(
    args: argparse.Namespace, size: int | None
) -> int | Shown | None:
    """Return bytes for programs, and a rounded size for people."""
    if size is None or args.formatter != 'table':
        return size
    units = ((40, 'TiB'), (30, 'GiB'), (20, 'MiB'))
    shift, unit = next((u for u in units if size >> u[0]), units[-1])
    # Rounded down: a size that is shown as free can be had.
    return Shown(size, f'{(size * 10 >> shift) / 10:g} {unit}')


def share_cells(
    args: argparse.Namespace, share: shares.Share | None
) -> tuple[int | None, int | Shown | None]:
    """A figure that has no limit is empty."""
    iops, bandwidth = (share.iops, share.bandwidth) if share else (0, 0)
    if bandwidth and args.formatter == 'table':
        text = f'{bandwidth / (1 << 20):.4g} MiB/s'
        return iops or None, Shown(bandwidth, text)
    return iops or None, bandwidth or None
