"""The online migration beside Nova's and beside one unbatched UPDATE.

"rates" compares rows a second, "latency" times a concurrent writer, "scale"
compares time and memory at ten times the rows, and "manage" times the whole
nova-serials-manage command. Commits are synced to disk, every run gets a
freshly loaded table, contenders take turns, and each figure is a median.
"""

from concurrent import futures
import functools
import math
import multiprocessing
import pathlib
import random
import statistics
import subprocess
import sys
import time
import uuid
import warnings

import sqlalchemy as sa

from benchmarks.harness import figures
from benchmarks.harness import runner
from nova_serials.db import cells
from nova_serials.db import migration
from tests.rigs.databases import databases

TABLE = 'block_device_mapping'
PARTS = ('rates', 'latency', 'scale', 'manage')
WRITES_A_SECOND = 50
#: Where Nova's migration is stopped, which needs minutes for all rows.
NOVA_ROWS = 3000
# The table fits in memory, as a cell's does.
OPTIONS = {
    'mariadb': ['--innodb-buffer-pool-size=2G', '--innodb-log-file-size=1G'],
    'postgresql': ['--shared_buffers=2GB', '--max_wal_size=4GB'],
}
SERVER_UUID = {
    'mariadb': "LOWER(CONCAT_WS('-', HEX(RANDOM_BYTES(4)), "
    "HEX(RANDOM_BYTES(2)), INSERT(HEX(RANDOM_BYTES(2)), 1, 1, '4'), "
    'INSERT(HEX(RANDOM_BYTES(2)), 1, 1, HEX(8 + FLOOR(RAND() * 4))), '
    'HEX(RANDOM_BYTES(6))))',
    'postgresql': 'gen_random_uuid()',
}


def add_options(parser):
    add = parser.add_argument
    add('--server', choices=OPTIONS, default='mariadb')
    add('--rows', type=runner.positive, help='200,000 by default')
    spread = 'spread the ids, as archiving does'
    add('--id-step', type=runner.positive, default=1, help=spread)


class Cell:
    def __init__(self, server, bench):
        self.kind = server.kind
        self.rows = bench.options.rows or bench.size(200_000, 500)
        self.id_step = bench.options.id_step
        self.url = server.create_database(schema='cell')
        self.conf = databases.write_nova_conf(
            server.directory / 'nova.conf',
            self.url,
            server.create_database(schema='api'),
        )

    def sql(self, statement):
        with databases.connect(self.url) as connection:
            result = connection.execute(sa.text(statement))
            return result.scalar() if result.returns_rows else None

    def load(self, rows):
        """Replace the mappings with ones that lack a uuid."""
        step = self.id_step
        owner = (
            "CONCAT('00000000-0000-4000-8000-', LPAD(CONCAT({}), 12, '0'))"
        ).format
        if not self.sql('SELECT count(*) FROM instances'):
            self.sql(
                f'INSERT INTO instances (id, uuid, deleted) SELECT seq, '
                f'{owner("seq")}, seq FROM {self.numbers(1000)}'
            )
        self.sql(f'TRUNCATE {TABLE}')
        self.sql(
            f'INSERT INTO {TABLE} (id, instance_uuid, created_at, deleted, '
            'source_type, destination_type, device_type, device_name, '
            f'volume_size) SELECT seq * {step}, '
            f"{owner('seq % 1000 + 1')}, NOW(), 0, 'blank', 'local', 'disk', "
            f"'/dev/vdb', 10 FROM {self.numbers(rows)}"
        )
        if self.kind == 'postgresql':
            self.sql(f"SELECT setval('{TABLE}_id_seq', {rows * step + 1})")
            self.sql(f'VACUUM ANALYZE {TABLE}')

    def numbers(self, count):
        if self.kind == 'mariadb':
            return f'seq_1_to_{count}'
        return f'generate_series(1, {count}) AS seq'

    def check(self, rows):
        filled = self.sql(f'SELECT count(uuid) FROM {TABLE}')
        assert filled >= rows, f'{filled} of {rows} rows were filled in'

    def ours(self):
        return functools.partial(run_ours, self.url)

    def single(self):
        return functools.partial(run_single, self.url, self.kind)

    def nova(self):
        return functools.partial(run_nova, self.conf, NOVA_ROWS)

    def measure(self, contender, rows):
        self.load(rows)
        with fresh_process() as pool:
            result = pool.submit(contender).result()
        self.check(result['rows'])
        return {**result, 'rate': result['rows'] / result['seconds']}


def fresh_process():
    return futures.ProcessPoolExecutor(1, multiprocessing.get_context('spawn'))


def run_ours(url):
    batches = []

    @sa.event.listens_for(sa.Engine, 'before_cursor_execute')
    def before(connection, *_):
        connection.info['sent'] = time.perf_counter()

    @sa.event.listens_for(sa.Engine, 'after_cursor_execute')
    def after(connection, cursor, statement, *_):
        if statement.startswith('UPDATE'):
            batches.append(time.perf_counter() - connection.info['sent'])

    start = time.perf_counter()
    [outcome] = migration.migrate_cells([cells.from_url(url)])
    seconds = time.perf_counter() - start
    return {
        'rows': outcome.migrated,
        'seconds': seconds,
        'batch': statistics.median(batches),
        'mib': figures.peak_mib(),
    }


def run_single(url, kind):
    update = (
        f'UPDATE {TABLE} SET uuid = {SERVER_UUID[kind]} WHERE uuid IS NULL'
    )
    with databases.connect(url) as connection:
        start = time.perf_counter()
        rows = connection.exec_driver_sql(update).rowcount
        return {'rows': rows, 'seconds': time.perf_counter() - start}


def run_nova(conf, limit):
    warnings.simplefilter('ignore')
    from nova import config
    from nova import context
    from nova import objects

    config.parse_args(['x'], default_config_files=[conf], init_rpc=False)
    objects.register_all()
    populate = objects.BlockDeviceMapping.populate_uuids
    admin = context.get_admin_context()
    # Connecting and compiling the models are not held against it.
    populate(admin, 1)
    rows, start = 0, time.perf_counter()
    while rows < limit and (done := populate(admin, 50)[1]):
        rows += done
    return {'rows': rows, 'seconds': time.perf_counter() - start}


def rates(bench, cell):
    case = bench.case()
    for _ in range(bench.rounds(3)):
        nova, ours, single = (
            cell.measure(contender, cell.rows)
            for contender in (cell.nova(), cell.ours(), cell.single())
        )
        case.add(nova=nova['rate'], one_update=single['rate'])
        case.add(rate=ours['rate'], batch=ours['batch'])
    case.compare('rate', 'nova', 'one_update', unit='rows_a_second')
    case.report_medians('batch')


def scale(bench, cell):
    case = bench.case()
    for size, factor in ('small', 1), ('large', 10), ('small', 1):
        result = cell.measure(cell.ours(), factor * cell.rows)
        case.add(**{size: result['rate'], f'{size}_peak': result['mib']})
    case.report('row_time_at_10x', case.median('small') / case.median('large'))
    case.report_medians('small_peak', 'large_peak', unit='mib')


def write_until(cell, is_over):
    """Update old rows and insert new ones; time each from when it was due."""
    choose = random.Random(1)
    waits = []
    with databases.connect(cell.url) as connection:
        due, end = time.perf_counter(), math.inf
        # Writes that fell due during a stall are still made, and counted.
        while due < end:
            if is_over():
                end = min(end, time.perf_counter())
            time.sleep(max(due - time.perf_counter(), 0))
            row = choose.randint(1, cell.rows) * cell.id_step
            connection.exec_driver_sql(
                f"UPDATE {TABLE} SET tag = 'w' WHERE id = {row}"
                if len(waits) % 2
                else f"INSERT INTO {TABLE} (uuid) VALUES ('{uuid.uuid4()}')"
            )
            waits.append(time.perf_counter() - due)
            due += 1 / WRITES_A_SECOND
    return waits


def latency(bench, cell):
    contenders = {
        'alone': functools.partial(time.sleep, bench.size(5, 1)),
        'ours': cell.ours(),
        'one_update': cell.single(),
    }
    case = bench.case('writer')
    with fresh_process() as pool:
        pool.submit(int).result()
        for _ in range(bench.rounds(3)):
            for name, contender in contenders.items():
                cell.load(cell.rows)
                running = pool.submit(contender)
                case.samples[name] += write_until(cell, running.done)
                running.result()
    case.report_medians(*contenders)
    p99 = case.case('p99')
    for name, waits in case.samples.items():
        p99.add(**{name: figures.percentile(waits, 99)})
    p99.compare('ours', 'alone', 'one_update')


def manage(bench, cell):
    program = pathlib.Path(sys.executable).with_name('nova-serials-manage')
    argv = (
        program,
        '--config-file',
        cell.conf,
        'db',
        'online_data_migrations',
    )
    case = bench.case('manage')
    cell.load(cell.rows)
    for name in 'all_rows', 'nothing_left':
        case.time(name, subprocess.check_output, argv)
        case.report_medians(name)
    cell.check(cell.rows)


def measure(bench):
    parts = dict(zip(PARTS, (rates, latency, scale, manage), strict=True))
    kind = bench.options.server
    with getattr(databases, kind)(*OPTIONS[kind], durable=True) as server:
        cell = Cell(server, bench)
        for name in bench.options.parts:
            parts[name](bench, cell)
