"""The query time of "disk find" in a cell of 1,000,000 mappings.

Each instance has four mappings and a record. A sample is one whole lookup of
a random disk's first 20 characters, from the first statement to the answer.
Its peer, in the same rounds, is the query that an operator would type.
"""

import contextlib
import random
import time
import uuid

import sqlalchemy as sa

from benchmarks.harness import figures
from nova_serials.db import cells
from nova_serials.disks import directory
from nova_serials.identity import serial as serials
from tests.rigs.databases import databases

PARTS = ('mariadb', 'postgresql', 'sqlite')
SLOW_ROUNDS = 3
DISKS = {
    'disk': ('image', None),
    'disk.eph0': ('blank', None),
    'disk.eph1': ('blank', None),
    'disk.swap': ('blank', 'swap'),
}
OPTIONS = {
    'mariadb': ['--innodb-buffer-pool-size=2G', '--innodb-log-file-size=512M'],
    'postgresql': ['--shared_buffers=1GB'],
    'sqlite': [],
}
BY_HAND = sa.text(
    'SELECT instance_uuid FROM block_device_mapping '
    'WHERE lower(uuid) LIKE :prefix AND deleted = 0'
)


def fill(connection, count):
    """Only ids pass through Python; the database makes the rows of them."""
    run = connection.exec_driver_sql
    generator = random.Random(0)
    columns = ['instance', *(f'uuid{n}' for n in range(len(DISKS) + 1))]
    seeds = sorted(
        [str(uuid.UUID(int=generator.getrandbits(128))) for _ in columns]
        for _ in range(count // len(DISKS))
    )
    run(
        f'CREATE TABLE seed ({", ".join(f"{c} VARCHAR(36)" for c in columns)})'
    )
    for start in range(0, len(seeds), 500):
        rows = map(str, map(tuple, seeds[start : start + 500]))
        run(f'INSERT INTO seed VALUES {", ".join(rows)}')
    seed = sa.table('seed', *map(sa.column, columns)).c

    def copy(table, **values):
        values['deleted'] = 0
        target = sa.table(table, *map(sa.column, values))
        source = sa.select(*(sa.type_coerce(v, None) for v in values.values()))
        connection.execute(target.insert().from_select(list(values), source))

    def record(name, serial, bdm):
        text = sa.literal('v=1;serial=').concat(serial).concat(';bdm=')
        copy(
            'instance_system_metadata',
            instance_uuid=seed.instance,
            key=f'nova_serials:{name}',
            value=text.concat(bdm).concat(';state=shown'),
        )

    copy('instances', uuid=seed.instance, host='host1')
    copy('instance_extra', instance_uuid=seed.instance, flavor='{}')
    for number, (name, (source, guest_format)) in enumerate(DISKS.items()):
        serial = seed[f'uuid{number}']
        copy(
            'block_device_mapping',
            instance_uuid=seed.instance,
            uuid=serial,
            source_type=source,
            destination_type='local',
            guest_format=guest_format or 'ext4',
        )
        record(name, serial, serial)
    record('disk.rescue', seed[columns[-1]], '-')
    run('DROP TABLE seed')
    return seeds


def look_up(case, cell, seeds, rounds):
    find = directory.Directory([cell]).find

    def by_hand(prefix):
        with cell.reader() as connection:
            return connection.execute(BY_HAND, {'prefix': f'{prefix}%'}).all()

    find(seeds[0][1], 'safe')
    for number, seed in enumerate(random.Random(1).choices(seeds, k=rounds)):
        prefix = serials.short(seed[1 + number % len(DISKS)])
        start = time.thread_time()
        assert len(case.time('find', find, prefix, 'safe')) == 1
        case.add(find_cpu=time.thread_time() - start)
        if number % (rounds // SLOW_ROUNDS + 1) == 0:
            assert len(case.time('by_hand', by_hand, prefix)) == 1
            unmapped = serials.short(seed[-1])
            assert len(case.time('no_mapping', find, unmapped, 'safe')) == 1
    case.compare('find', 'by_hand')
    case.report_medians('find_cpu', 'no_mapping')
    p95 = figures.percentile(case.samples['find'], 95)
    case.report('find_p95_seconds', p95)


def measure(bench):
    for kind in bench.options.parts:
        with getattr(databases, kind)(*OPTIONS[kind]) as server:
            url = server.create_database(schema='cell')
            with databases.connect(url) as connection:
                seeds = fill(connection, bench.size(1_000_000, 400))
                if kind == 'postgresql':
                    connection.exec_driver_sql('ANALYZE')
            with contextlib.closing(cells.from_url(url)) as cell:
                look_up(bench.case(kind), cell, seeds, bench.rounds(200))
