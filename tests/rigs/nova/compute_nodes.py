"""Rows of ``compute_nodes``, for hosts that do not run."""

import json
import time

import sqlalchemy as sa

from nova_serials.flavors import allocator
from nova_serials.flavors import reports
from nova_serials.flavors import room
from tests.rigs.databases import databases

GIB = 1 << 30
# Nova's schema has no default for these.
_REQUIRED = dict.fromkeys(
    (
        *('vcpus', 'memory_mb', 'local_gb', 'hypervisor_version', 'deleted'),
        *('vcpus_used', 'memory_mb_used', 'local_gb_used'),
    ),
    0,
) | {'hypervisor_type': 'QEMU', 'cpu_info': '{}'}


def stats(name, *free_gib, age=0, **health):
    """Report a RAW group whose drives of 100 GiB have so much free."""
    drives = tuple(
        allocator.DriveSpace('', (gib * GIB,), gib == 100, 100)
        for gib in free_gib
    )
    space = allocator.Capacity(100 * GIB * len(drives), False, drives)
    sound = reports.Health(
        *(int(time.time()) - age, name, 'RAW', 'ok', True),
        *(space.total, space.free, space.largest, space.empty_disks, 0, 0, 0),
    )
    return {room.key(name): room.dumps(space, 'spreadout')} | reports.items(
        [sound._replace(**health)]
    )


def add(url, hosts, **columns):
    """:param hosts: the stats of each, as items or as their stored text."""
    rows = [
        _REQUIRED
        | {'host': host, 'hypervisor_hostname': host}
        | {'stats': items if isinstance(items, str) else json.dumps(items)}
        | columns
        for host, items in hosts.items()
    ]
    table = sa.table('compute_nodes', *map(sa.column, rows[0]))
    with databases.connect(url) as connection:
        for start in range(0, len(rows), 500):
            some = rows[start : start + 500]
            connection.execute(table.insert().values(some))
