"""The online migration beside Nova's and beside one unbatched UPDATE.

    python benchmarks/db_migration.py [--server postgresql] [PART ...]

"rates" compares rows a second, "latency" times a concurrent writer, "scale"
compares time and memory at ten times the rows, and "manage" times the whole
nova-serials-manage command. Commits are synced to disk, every run gets a
freshly loaded table, contenders take turns, and each figure is a median.
"""

import argparse
import collections
from concurrent import futures
import functools
import math
import multiprocessing
import pathlib
import random
import re
import statistics
import subprocess
import sys
import time
import uuid
import warnings

import sqlalchemy as sa

sys.path.append(str(pathlib.Path(__file__).parents[1]))

from nova_serials.db import cells
from nova_serials.db import migration
from tests.rigs.databases import databases

TABLE = 'block_device_mapping'
WRITES_A_SECOND = 50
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


class Bench:
    def __init__(self, server, args):
        self.kind = server.kind
        self.args = args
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
        step = self.args.id_step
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
        return functools.partial(run_nova, self.conf, self.args.nova_rows)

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
    status = pathlib.Path('/proc/self/status').read_text()
    return {
        'rows': outcome.migrated,
        'seconds': seconds,
        'batch': statistics.median(batches),
        'mib': int(re.search(r'VmHWM:\s+(\d+)', status)[1]) / 1024,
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


def median(results, key):
    return statistics.median(result[key] for result in results)


def rates(bench):
    results = collections.defaultdict(list)
    for _ in range(bench.args.rounds):
        for name in 'nova', 'ours', 'single':
            contender = getattr(bench, name)()
            results[name].append(bench.measure(contender, bench.args.rows))
    for name, runs in results.items():
        rate = median(runs, 'rate')
        print(
            f'{name:8} {rate:8,.0f} rows/s, '
            f"{rate / median(results['nova'], 'rate'):5.1f} times Nova's;",
            'runs:',
            *(f'{run["rate"]:,.0f}' for run in runs),
        )
    print(f'a batch: {median(results["ours"], "batch") * 1000:.0f} ms')


def scale(bench):
    rows = bench.args.rows
    before, large, after = (
        bench.measure(bench.ours(), count) for count in (rows, 10 * rows, rows)
    )
    for run in before, large, after:
        print(
            f'{run["rows"]:10,} rows: {1e6 / run["rate"]:5.1f} us a row, '
            f'peak {run["mib"]:.1f} MiB'
        )
    ratio = median([before, after], 'rate') / large['rate']
    print(f'time for a row at ten times the rows: {ratio:.2f} times')


def write_until(bench, is_over):
    """Update old rows and insert new ones; time each from when it was due."""
    choose = random.Random(1)
    waits = []
    with databases.connect(bench.url) as connection:
        due, end = time.perf_counter(), math.inf
        # Writes that fell due during a stall are still made, and counted.
        while due < end:
            if is_over():
                end = min(end, time.perf_counter())
            time.sleep(max(due - time.perf_counter(), 0))
            row = choose.randint(1, bench.args.rows) * bench.args.id_step
            connection.exec_driver_sql(
                f"UPDATE {TABLE} SET tag = 'w' WHERE id = {row}"
                if len(waits) % 2
                else f"INSERT INTO {TABLE} (uuid) VALUES ('{uuid.uuid4()}')"
            )
            waits.append(time.perf_counter() - due)
            due += 1 / WRITES_A_SECOND
    return waits


def latency(bench):
    contenders = {
        'alone': functools.partial(time.sleep, 5),
        'ours': bench.ours(),
        'single': bench.single(),
    }
    waits = collections.defaultdict(list)
    with fresh_process() as pool:
        pool.submit(int).result()
        for _ in range(bench.args.rounds):
            for name, contender in contenders.items():
                bench.load(bench.args.rows)
                running = pool.submit(contender)
                waits[name] += write_until(bench, running.done)
                running.result()
    for name, samples in waits.items():
        cuts = statistics.quantiles(samples, n=100, method='inclusive')
        print(
            f'writer, {name:7} p50 {cuts[49] * 1000:7.1f} ms, '
            f'p99 {cuts[98] * 1000:7.1f} ms, '
            f'worst {max(samples) * 1000:7.1f} ms, {len(samples)} writes'
        )


def manage(bench):
    program = pathlib.Path(sys.executable).with_name('nova-serials-manage')
    command = [program, '--config-file', bench.conf]
    bench.load(bench.args.rows)
    for label in f'{bench.args.rows:,} rows', 'nothing left':
        start = time.perf_counter()
        subprocess.run(
            [*command, 'db', 'online_data_migrations'],
            check=True,
            capture_output=True,
        )
        print(f'the command, {label}: {time.perf_counter() - start:.1f} s')
    bench.check(bench.args.rows)


PARTS = {part.__name__: part for part in (rates, latency, scale, manage)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('parts', nargs='*', metavar='PART')
    parser.add_argument('--server', choices=OPTIONS, default='mariadb')
    parser.add_argument('--rows', type=int, default=200_000)
    parser.add_argument('--rounds', type=int, default=3)
    parser.add_argument(
        '--nova-rows',
        type=int,
        default=3000,
        help="where to stop Nova's migration, which needs minutes for all",
    )
    parser.add_argument(
        '--id-step', type=int, default=1, help='spread ids as archiving does'
    )
    args = parser.parse_args()
    if set(args.parts) - set(PARTS):
        parser.error(f'the parts are {", ".join(PARTS)}')
    start = getattr(databases, args.server)
    with start(*OPTIONS[args.server], durable=True) as server:
        bench = Bench(server, args)
        for part in args.parts or PARTS:
            PARTS[part](bench)
            sys.stdout.flush()


if __name__ == '__main__':
    main()
