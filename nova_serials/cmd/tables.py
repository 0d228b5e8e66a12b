"""The rows of a listing, for people and for programs."""

import argparse
from collections.abc import Collection
from collections.abc import Sequence
import dataclasses
import textwrap
from typing import Any
import unicodedata

from nova_serials.groups import shares

#: The columns' names, and the rows or the one row.
Table = tuple[Sequence[str], Sequence[Sequence[Any]]]
Item = tuple[Sequence[str], Sequence[Any]]
SHARE_COLUMNS = ('iops', 'bandwidth')
#: Of a table that does not go to a terminal.
WIDTH = 120
# Text that is wrapped any narrower cannot be read.
_NARROWEST = 10


@dataclasses.dataclass(frozen=True)
class View:
    """What a table shows without ``--long`` or ``-c``."""

    #: Their names, in order, with spaces between them.
    columns: str
    #: Those that hold free text, which is wrapped to fit. No other cell is
    #: split, so that an id or a path can be copied.
    wrapped: str = ''
    #: What to say if there is no row.
    empty: str = ''
    #: The ``dest`` of the argument that asks for this table, if one does.
    option: str = ''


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


def fit(table: Table, wrapped: Collection[str], width: int) -> list[list[Any]]:
    """Return the rows, with the text in some columns wrapped to the width."""
    names, rows = table
    needs = [
        max(len(_spaced(str(cell))) for cell in column)
        for column in zip(names, *rows, strict=True)
    ]
    free = [index for index, name in enumerate(names) if name in wrapped]
    # Each column has a border, and a space on each side.
    room = width - 1 - 3 * len(names) - sum(needs)
    room += sum(needs[index] for index in free)
    fitted = [list(row) for row in rows]
    # What a narrow column leaves of its share goes to the wider ones.
    for done, index in enumerate(sorted(free, key=needs.__getitem__)):
        share = max(room // (len(free) - done), len(names[index]), _NARROWEST)
        room -= min(share, needs[index])
        for row in fitted:
            row[index] = wrap(row[index], share)
    return fitted


def wrap(cell: Any, width: int, split_words: bool = True) -> Any:
    """:param cell: if it is text, that has no control characters."""
    if not isinstance(cell, str) or len(spaced := _spaced(cell)) <= width:
        return cell
    lines = textwrap.wrap(
        spaced,
        # A line may end between the halves of a wide character.
        width - (spaced != cell),
        break_long_words=split_words,
        break_on_hyphens=False,
    )
    return '\n'.join(lines).replace('\0', '')


def _spaced(text: str) -> str:
    """Make text as long as it is wide on a terminal."""
    if text.isascii():
        return text
    return ''.join(
        char + '\0' * (unicodedata.east_asian_width(char) in ('W', 'F'))
        for char in text
    )
