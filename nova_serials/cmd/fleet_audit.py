"""``nova-serials disk audit --all-hosts``."""

import argparse
from collections.abc import Iterator
import contextlib
import os

from oslo_config import cfg

from nova_serials import exceptions
from nova_serials.cmd import base
from nova_serials.cmd import fleet as listings
from nova_serials.cmd import tables
from nova_serials.db import cells
from nova_serials.flavors import volume_reports
from nova_serials.health import accounts
from nova_serials.health import books as bookkeeping
from nova_serials.health import fleet

_COLUMNS = (
    *('cell', 'host', 'status', 'server', 'server_name', 'project'),
    *('group', 'volume', 'size', 'fix'),
)
_PLACEMENT_CONF = '/etc/placement/placement.conf'


def run(args: argparse.Namespace) -> tuple[tables.Table, list[str], bool]:
    """Return the table, each row's status, and whether all was audited."""
    all_cells, config = listings.configured(args)
    api, placement = _api(args, config), _placement(args, config)
    hosts = fleet.read(all_cells, config)
    books = bookkeeping.read(hosts, all_cells, api, placement)
    audit = accounts.Audit(books)
    findings = audit.findings()
    gaps = hosts.gaps + books.gaps + hosts.unread()
    if not placement:
        gaps.append(
            'The allocations were not audited. Add a --config-file that sets '
            f'connection in [placement_database], as {_PLACEMENT_CONF} does.'
        )
    elif not api and books.placement and audit.has_strangers():
        gaps.append(
            'Without the API database, an allocation whose server is not in '
            'this cell cannot be judged. Give a --config-file that sets '
            'connection in [api_database], and no --connection.'
        )
    if unknown := audit.without_provider():
        gaps.append(
            f'Placement does not know {fleet.some(unknown)}. Check that '
            "[placement_database] is this cloud's, and nova-compute's log."
        )
    busy = audit.in_flux() - {finding.server for finding in findings}
    listings.complain(gaps, [*hosts.warnings, *_left_out(hosts, len(busy))])
    rows = []
    for status, host, uuid, fix, group, volume, size in findings:
        server = books.servers.get(uuid)
        rows.append(
            (
                *((host.cell, host.name) if host else (None, None)),
                *(status, uuid),
                *((server.name, server.project) if server else (None, None)),
                *(group, volume, tables.size_cell(args, size), fix),
            )
        )
    return (_COLUMNS, rows), [each.status for each in findings], not gaps


def _left_out(hosts: fleet.Fleet, busy: int) -> Iterator[str]:
    """None of these is a fault that the audit is about."""
    silent = hosts.of_volumes(volume_reports.AUDIT).silent
    for names, why in (
        (hosts.down, 'is down'),
        ([host.name for host in silent], 'runs an older release'),
    ):
        if names:
            yield (
                f'Left out the volumes of each host that {why}: '
                f'{fleet.some(names)}.'
            )
    if busy:
        yield f'Left out the servers that are changing, or just have: {busy}.'


def _api(
    args: argparse.Namespace, config: cfg.ConfigOpts | None
) -> cells.Database | None:
    if config is not None and args.connection is None:
        with contextlib.suppress(exceptions.Error):
            return cells.api_database(config)
    return None


def _placement(
    args: argparse.Namespace, config: cfg.ConfigOpts | None
) -> cells.Database | None:
    if config is None:
        return None
    found = cells.placement_database(config)
    # Files that were named may be those of another cloud than this machine's.
    if found or args.config_file or not os.access(_PLACEMENT_CONF, os.R_OK):
        return found
    named = [f'--config-file={_PLACEMENT_CONF}']
    own = base.load_config(argparse.Namespace(config_file=named))
    return cells.placement_database(own)
