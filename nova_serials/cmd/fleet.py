"""``nova-serials group list --all-hosts``."""

import argparse
from collections.abc import Sequence
import datetime
import logging
import time
from typing import Any

from nova_serials.cmd import cells
from nova_serials.cmd import sizes
from nova_serials.cmd import tables
from nova_serials.flavors import room
from nova_serials.groups import errors
from nova_serials.health import fleet

LOG = logging.getLogger(__name__)

_COLUMNS = (
    *('cell', 'host', 'name', 'policy', 'state', 'offered'),
    *('total', 'free', 'largest', 'empty_disks', 'to_erase'),
    *('lost_volumes', 'degraded_mirrors', 'age'),
)


def listing(args: argparse.Namespace) -> tuple[tables.Table, int]:
    """Return the table, and the command's exit code."""
    need = None if args.fits is None else _need(args.fits)
    found = fleet.read(cells.find(args))
    for gap in found.gaps:
        LOG.error('%s', gap)
    now = int(time.time())
    rows = [
        _row(args, each, now)
        for each in found.rows()
        if need is None or each.report.fits(need)
    ]
    return (_COLUMNS, rows), int(bool(found.gaps))


def _need(text: str) -> room.Need:
    size = sizes.parse(text)
    if not size:
        raise errors.InvalidRequest('--fits needs a size above 0, such as 10G')
    return room.Need([room.request(size, False, None)])


def _row(
    args: argparse.Namespace, found: fleet.Group, now: int
) -> Sequence[Any]:
    health = found.report.health
    return (
        *(found.cell, found.host, health.name),
        *(health.policy, health.state, health.offered),
        tables.size_cell(args, health.total),
        tables.size_cell(args, health.free),
        tables.size_cell(args, health.largest),
        health.empty_disks,
        tables.size_cell(args, health.to_erase),
        health.lost_volumes,
        health.degraded_mirrors,
        None if health.time is None else age_cell(args, now - health.time),
    )


def age_cell(args: argparse.Namespace, seconds: int) -> int | tables.Shown:
    # The host's clock may be ahead of ours.
    seconds = max(seconds, 0)
    if args.formatter != 'table':
        return seconds
    return tables.Shown(seconds, str(datetime.timedelta(seconds=seconds)))
