"""Drawing a drive's layout as a bar of text."""

import itertools
import string

from nova_serials.groups import extents
from nova_serials.groups import model

WIDTH = 40
FREE = '.'
ERASING = '~'
OTHER = '#'


def draw(
    group: model.Group, drive: model.Drive
) -> tuple[str, list[tuple[str, model.Volume]]]:
    """Return the bar, and each mark in it with its volume."""
    placed = sorted(
        (part, index)
        for index, volume in enumerate(group.volumes)
        for part in volume.parts
        if part.drive == drive.id
    )
    letters = itertools.cycle(string.ascii_letters)
    marks: dict[int, str] = {}
    for index in dict.fromkeys(index for _, index in placed):
        erasing = group.volumes[index].state == model.ERASING
        marks[index] = ERASING if erasing else next(letters)
    legend = [(mark, group.volumes[index]) for index, mark in marks.items()]
    spans = [(part, marks[index]) for part, index in placed]
    spans += [(part, FREE) for part in drive.free]
    return f'[{_bar(spans, drive.size)}]', legend


def _bar(spans: list[tuple[extents.Extent, str]], size: int) -> str:
    if not spans:
        return '?' * WIDTH
    runs = [(part.size, mark) for part, mark in sorted(spans)]
    unexplained = size - sum(length for length, _ in runs)
    if unexplained > 0:
        runs.append((unexplained, OTHER))
    # Each run gets one cell, so that none is invisible, and shares the rest.
    spare = max(WIDTH - len(runs), 0)
    total = sum(length for length, _ in runs)
    ends = itertools.accumulate(length for length, _ in runs)
    edges = itertools.pairwise([0, *(end * spare // total for end in ends)])
    return ''.join(
        mark * (1 + end - start)
        for (_, mark), (start, end) in zip(runs, edges, strict=True)
    )
