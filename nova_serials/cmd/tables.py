"""The rows of a listing, for people and for programs."""

import argparse
from collections.abc import Sequence
import dataclasses
from typing import Any

#: The columns' names, and the rows or the one row.
Table = tuple[Sequence[str], Sequence[Sequence[Any]]]
Item = tuple[Sequence[str], Sequence[Any]]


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
