"""``group list --all-hosts``, and what the fleet's commands share."""

import argparse
from collections.abc import Sequence
import datetime
import logging
import time
from typing import Any

from oslo_config import cfg

from nova_serials.cmd import cells
from nova_serials.cmd import sizes
from nova_serials.cmd import tables
from nova_serials.db import cells as databases
from nova_serials.flavors import reports
from nova_serials.flavors import room
from nova_serials.groups import errors
from nova_serials.health import fleet

LOG = logging.getLogger(__name__)

_COLUMNS = (
    *('cell', 'host', 'name', 'policy', 'state', 'offered'),
    *('total', 'free', 'largest', 'empty_disks', 'to_erase'),
    *('lost_volumes', 'degraded_mirrors', 'age'),
    *('host_state', 'cordoned_disks', 'secret', 'remarks'),
)


def configured(
    args: argparse.Namespace,
) -> tuple[list[databases.Cell], cfg.ConfigOpts | None]:
    """Return the cells, and the configuration unless a URL is all we have."""
    if args.connection is None or args.config_file:
        config = cells.load_config(args)
    else:
        config = None
    if args.connection is not None:
        args = argparse.Namespace(**vars(args) | {'config_file': []})
    return cells.find(args), config


def complain(gaps: Sequence[str], warnings: Sequence[str]) -> None:
    for gap in dict.fromkeys(gaps):
        LOG.error('%s', gap)
    for warning in warnings:
        LOG.warning('%s', warning)


def listing(args: argparse.Namespace) -> tuple[tables.Table, int]:
    """Return the table, and the command's exit code."""
    need = None if args.fits is None else _need(args.fits)
    found = fleet.read(*configured(args))
    complain(found.gaps, found.warnings)
    now = int(time.time())
    rows = [
        _row(args, each, now)
        for each in found.rows()
        if need is None or each.takes(need)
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
        *(found.host_state, health.cordoned_disks, health.secret),
        _remarks(found),
    )


def _remarks(found: fleet.Group) -> list[str]:
    """Say in one column what is wrong, since a table has no room for all."""
    health, state = found.report.health, found.host_state
    remarks = {
        f'host {state}': state in (fleet.DOWN, fleet.DISABLED),
        'not offered': health.offered is False,
        'secret missing': health.secret == reports.MISSING,
        f'{health.cordoned_disks} cordoned': health.cordoned_disks,
        f'{health.lost_volumes} lost': health.lost_volumes,
        f'{health.degraded_mirrors} degraded': health.degraded_mirrors,
    }
    return [text for text, applies in remarks.items() if applies]


def age_cell(args: argparse.Namespace, seconds: int) -> int | tables.Shown:
    # The host's clock may be ahead of ours.
    seconds = max(seconds, 0)
    if args.formatter != 'table':
        return seconds
    return tables.Shown(seconds, str(datetime.timedelta(seconds=seconds)))
