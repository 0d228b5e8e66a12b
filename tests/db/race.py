"""Ten processes that all try to give the same rows a uuid.

Usage: race.py NOVA_CONF ROUNDS. Prints, as JSON, what each process saw.

In each round an instance gets old mappings. Every process is held just before
its first UPDATE until all are there, so that all have seen the uuids missing.
"""

import functools
import gc
import json
import multiprocessing
import random
import sys
import time
import uuid

from nova import config
from nova import context
from nova import objects
from nova.db.main import api as nova_db
from oslo_db import exception as db_exc
import sqlalchemy as sa

from nova_serials.db import cells
from nova_serials.db import migration
from nova_serials.db import tables
from nova_serials.objects import disk_mapping

DISKS = 4


def ours(cell, instance):
    return disk_mapping.DiskMappingList.get_by_instance_uuid(cell, instance)


def ours_in_reader(cell, instance):
    with cell.reader():
        return [*ours(cell, instance), *ours(cell, instance)]


def ours_saving(cell, instance):
    table = tables.BLOCK_DEVICE_MAPPING
    query = sa.select(table.c.id).where(table.c.instance_uuid == instance)
    with cell.reader() as connection:
        ids = connection.scalars(query).all()
    saved = [disk_mapping.DiskMapping(cell, id=id_, tag='t') for id_ in ids]
    for mapping in reversed(saved):
        mapping.save()
    return saved


def migrating(cell, instance):
    [outcome] = migration.migrate_cells([cell])
    assert outcome.error is None, outcome.error
    return ours(cell, instance)


def stock(cell, instance, wrap=lambda function: function):
    def load(ctxt):
        mappings = objects.BlockDeviceMappingList
        return mappings.get_by_instance_uuid(ctxt, instance)

    while True:
        try:
            return wrap(load)(context.get_admin_context())
        except (db_exc.DBError, sa.exc.OperationalError) as error:
            # Nova does not retry this error of PostgreSQL's REPEATABLE READ.
            if 'could not serialize' not in str(error):
                raise


def stock_in_reader(cell, instance):
    return stock(cell, instance, nova_db.pick_context_manager_reader)


ROLES = [
    *(ours, ours_in_reader, migrating) * 2,
    ours_saving,
    stock,
    stock,
    stock_in_reader,
]


def add_instance(instance, connection):
    connection.execute(tables.INSTANCES.insert().values(uuid=instance))
    connection.execute(
        tables.BLOCK_DEVICE_MAPPING.insert(),
        [{'instance_uuid': instance, 'no_device': False}] * DISKS,
    )


def work(number, instances, barrier, results):
    cell = cells.from_config(config.CONF)[0]
    jitter = random.Random(number)
    armed = []

    @sa.event.listens_for(sa.Engine, 'before_cursor_execute')
    def start_together(connection, cursor, statement, *_):
        if armed and statement.startswith('UPDATE'):
            armed.clear()
            barrier.wait()
            time.sleep(jitter.uniform(0, 0.005))

    seen = []
    try:
        for instance in instances:
            if number == 0:
                cell.write(functools.partial(add_instance, instance))
            barrier.wait()
            armed.append(True)
            found = ROLES[number](cell, instance)
            seen += [(mapping.id, mapping.uuid) for mapping in found]
            barrier.wait()
    except BaseException:
        barrier.abort()
        raise
    finally:
        results.put(seen)


def main(conf, rounds):
    config.parse_args(['race'], default_config_files=[conf], init_rpc=False)
    objects.register_all()
    # Each of the children would otherwise do this for itself.
    sa.orm.configure_mappers()
    gc.freeze()
    instances = [str(uuid.uuid4()) for _ in range(int(rounds))]
    fork = multiprocessing.get_context('fork')
    barrier, results = fork.Barrier(len(ROLES), timeout=120), fork.Queue()
    workers = [
        fork.Process(target=work, args=(number, instances, barrier, results))
        for number in range(len(ROLES))
    ]
    for worker in workers:
        worker.start()
    print(json.dumps([results.get() for _ in workers]))
    for worker in workers:
        worker.join()
    return any(worker.exitcode for worker in workers)


if __name__ == '__main__':
    sys.exit(main(*sys.argv[1:]))
