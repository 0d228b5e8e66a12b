"""Drawing a drive's layout as a bar of text."""

import itertools
import string

from nova_serials.groups import model

WIDTH = 40
FREE = '.'
ERASING = '~'
OTHER = '#'


def draw(
    group: model.Group, drive: model.Drive
) -> tuple[str, list[tuple[str, model.Volume]]]:
    """Return the bar, and each mark in it with its volume."""
    # What has no extents has no start, and is drawn in the order of the list.
    placed = sorted(
        (part.start, index, part.size)
        for index, volume in enumerate(group.volumes)
        for part in volume.parts
        if part.drive == drive.id
    ) + [
        (0, index, size)
        for index, volume in enumerate(group.volumes)
        for member, size in volume.shares
        if member == drive.id
    ]
    letters = itertools.cycle(string.ascii_letters)
    marks: dict[int, str] = {}
    for index in dict.fromkeys(index for _, index, _ in placed):
        erasing = group.volumes[index].state == model.ERASING
        marks[index] = ERASING if erasing else next(letters)
    legend = [(mark, group.volumes[index]) for index, mark in marks.items()]
    spans = [(start, size, marks[index]) for start, index, size in placed]
    spans += [(part.start, part.size, FREE) for part in drive.free]
    spans += [(drive.size, drive.room, FREE)]
    spans.sort(key=lambda span: span[0])
    runs = [(size, mark) for _, size, mark in spans if size]
    return f'[{_bar(runs, drive.size)}]', legend


def _bar(runs: list[tuple[int, str]], size: int) -> str:
    if not runs:
        return '?' * WIDTH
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
