"""``nova-serials volume list --all-hosts``."""

import argparse
from collections.abc import Sequence
import time
from typing import Any

from nova_serials.cmd import fleet as listings
from nova_serials.cmd import tables
from nova_serials.db import activity
from nova_serials.flavors import volume_reports
from nova_serials.groups import naming
from nova_serials.health import books as bookkeeping
from nova_serials.health import fleet

_COLUMNS = (
    *('cell', 'host', 'host_state', 'name', 'group', 'size', 'state'),
    *('server', 'server_disk', 'server_name', 'project', 'server_state'),
    'age',
)


def listing(args: argparse.Namespace) -> tuple[tables.Table, int]:
    """Return the table, and the command's exit code."""
    all_cells, config = listings.configured(args)
    hosts = fleet.read(all_cells, config)
    found, silent, gaps = hosts.of_volumes(volume_reports.FAULTS)
    wanted = (args.group or '').lower()
    listed = [
        (host, report.time, entry)
        for host, report in found
        for entry in report.entries
        if wanted in ('', entry.group.lower())
    ]
    books = bookkeeping.Books(gaps=hosts.gaps + gaps)
    for cell in all_cells:
        here = (entry for host, _, entry in listed if host.cell == cell.name)
        books.look_up(
            cell, set(filter(None, map(bookkeeping.server_of, here)))
        )
    books.gaps += hosts.unread(wanted) + _unnamed(silent, wanted)
    stale = [f'Down, and shown as last reported: {fleet.some(hosts.down)}.']
    listings.complain(books.gaps, hosts.warnings + stale * bool(hosts.down))
    now, rows = int(time.time()), []
    for host, reported, entry in listed:
        server = books.servers.get(bookkeeping.server_of(entry) or '')
        has_left = server and (server.deleted or server.host != host.name)
        # The last report of a host that never returns would stay for ever.
        if not (has_left and host.state == fleet.DOWN):
            age = listings.age_cell(args, now - reported)
            rows.append((*_row(args, host, entry, server), age))
    return (_COLUMNS, rows), int(bool(books.gaps))


def _row(
    args: argparse.Namespace,
    host: fleet.Host,
    entry: volume_reports.Entry,
    server: activity.Server | None,
) -> Sequence[Any]:
    owner = naming.owner_of(entry.name)
    # The default table has no room for a name, and this volume has no other.
    is_short = args.formatter == 'table' and not (args.long or args.columns)
    own = entry.name if is_short else None
    return (
        *(host.cell, host.name, host.state, entry.name, entry.group),
        *(tables.size_cell(args, entry.size), entry.kind),
        *((owner.instance, owner.disk) if owner else (None, own)),
        *(
            (server.name, server.project, server.vm_state)
            if server
            else (None, None, None)
        ),
    )


def _unnamed(silent: Sequence[fleet.Host], wanted: str) -> list[str]:
    """An older release only counts them."""
    hosts = [
        host.name
        for host in silent
        if any(
            health.lost_volumes
            or health.degraded_mirrors
            or health.state == 'degraded'
            for health in host.local(wanted)
        )
    ]
    if not hosts:
        return []
    return [
        f'There are faults on {fleet.some(hosts)}, whose release does not '
        'name the volumes. Run "nova-serials volume list" there.'
    ]
