"""Rows of ``compute_nodes`` and ``services``, for hosts that do not run."""

import datetime
import json
import time
import uuid

import sqlalchemy as sa

from nova_serials.flavors import allocator
from nova_serials.flavors import offers
from nova_serials.flavors import reports
from nova_serials.flavors import room
from nova_serials.flavors import volume_reports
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
        *(0, 'unused'),
    )
    return {room.key(name): room.dumps(space, 'spreadout')} | reports.items(
        [sound._replace(**health)]
    )


def named(faults=(), audit=(), age=0):
    """Report these entries, each as the fields of one."""
    when = int(time.time()) - age
    return {
        key: text
        for name, entries in (
            (volume_reports.FAULTS, faults),
            (volume_reports.AUDIT, audit),
        )
        for key, text in volume_reports.item(
            name, when, [volume_reports.Entry(*each) for each in entries]
        ).items()
    }


def shared(name, free_gib, encrypts=True, **health):
    """Report a group on Ceph."""
    local = stats(name, free_gib, policy='RBD', **health)
    del local[room.key(name)]
    offer = offers.Offer((2, 3), encrypts, (2, 3))
    return local | {offers.key(name): offer.dumps()}


def uuid_of(host):
    return str(uuid.uuid5(uuid.NAMESPACE_DNS, host))


def add(url, hosts, service=None, **columns):
    """:param hosts: the stats of each, as items or as their stored text.

    :param service: how the rows of their services differ from those that have
        just sent a heartbeat.
    """
    rows = [
        _REQUIRED
        | {'host': host, 'hypervisor_hostname': host, 'uuid': uuid_of(host)}
        | {'stats': items if isinstance(items, str) else json.dumps(items)}
        | columns
        for host, items in hosts.items()
    ]
    insert(url, 'compute_nodes', rows)
    now = datetime.datetime.now(datetime.timezone.utc).replace(tzinfo=None)
    up = {'binary': 'nova-compute', 'report_count': 1, 'deleted': 0}
    up |= {'last_seen_up': now.isoformat(' '), 'version': 99} | (service or {})
    insert(url, 'services', [up | {'host': host} for host in hosts])


def insert(url, name, rows):
    table = sa.table(name, *map(sa.column, rows[0]))
    with databases.connect(url) as connection:
        for start in range(0, len(rows), 500):
            some = rows[start : start + 500]
            connection.execute(table.insert().values(some))
