"""Threads that write mappings as Nova does, and remember what was stored."""

from concurrent import futures
import contextlib
import itertools
import random
import threading
import uuid

import sqlalchemy as sa

from tests.db import support
from tests.db.support import LIVE
from tests.rigs.databases import databases

# A conflict, and a node that is away. Nova survives these too.
_PASSING = {1205, 1213, 1047, 2002, 2003, 2006, 2013}


def on(node, db):
    """Connect to one node, whose reads see what any node has committed."""
    url = node.url(db.name)
    if node.kind == 'galera':
        url += '&init_command=SET wsrep_sync_wait = 1'
    return databases.connect(url)


def contents(node, db):
    with on(node, db) as connection:
        rows = connection.exec_driver_sql(f'SELECT id, uuid, tag FROM {LIVE}')
        return {row.id: (row.uuid, row.tag) for row in rows}


class Writers:
    """Three writers, on different nodes where there are several."""

    def __init__(self, server, db, know_uuids):
        #: Whether they write as Queens does, or as Pike.
        self.know_uuids = know_uuids
        self._server, self._db = server, db
        self._ids = [id_ for (id_,) in db.sql(f'SELECT id FROM {LIVE}')]
        self._tags = {}
        self._uuids = set()
        self._rounds = [0, 0, 0]
        self._stop = threading.Event()
        self._runs = []

    @contextlib.contextmanager
    def running(self):
        with futures.ThreadPoolExecutor() as pool:
            try:
                self._runs = [pool.submit(self._run, n) for n in range(3)]
                self.advance()
                yield self
                self.advance()
            finally:
                self._stop.set()
        for run in self._runs:
            run.result()

    def advance(self):
        """Wait until each writer has begun and ended another round."""
        goals = [rounds + 2 for rounds in self._rounds]

        def reached():
            for run in self._runs:
                assert not run.done(), run.result()
            pairs = zip(self._rounds, goals, strict=True)
            return all(rounds >= goal for rounds, goal in pairs)

        support.wait_until(reached)

    def assert_nothing_is_lost(self):
        first, *others = (
            contents(node, self._db) for node in self._server.nodes
        )
        assert all(other == first for other in others)
        assert set(self._ids) <= first.keys()
        assert {id_: first[id_][1] for id_ in self._tags} == self._tags
        assert self._uuids
        assert self._uuids <= {(id_, row[0]) for id_, row in first.items()}

    def _run(self, number):
        node = self._server.nodes[number % len(self._server.nodes)]
        chooser = random.Random(number)
        counter = itertools.count()
        own = self._ids[number::3]
        id_ = chooser.choice(own)
        while not self._stop.wait(0.05):
            try:
                with on(node, self._db) as connection:
                    while not self._stop.wait(0.02):
                        self._write(connection, id_, f't{next(counter)}')
                        self._rounds[number] += 1
                        id_ = chooser.choice(own)
            except sa.exc.DBAPIError as error:
                if error.orig.args[0] not in _PASSING:
                    raise
                # The row's new tag may or may not have been stored.
                self._tags.pop(id_, None)

    def _write(self, connection, id_, tag):
        run = connection.exec_driver_sql
        run(f'UPDATE {LIVE} SET tag = %s WHERE id = %s', (tag, id_))
        self._tags[id_] = tag
        if not self.know_uuids:
            added = run(f'INSERT INTO {LIVE} (tag) VALUES (%s)', (tag,))
            self._tags[added.lastrowid] = tag
            return
        new = str(uuid.uuid4())
        added = run(
            f'INSERT INTO {LIVE} (tag, uuid) VALUES (%s, %s)', (tag, new)
        )
        self._tags[added.lastrowid] = tag
        self._uuids.add((added.lastrowid, new))
        # Nova gives an old mapping a uuid in this way when it reads one.
        run(
            f'UPDATE {LIVE} SET uuid = %s WHERE id = %s AND uuid IS NULL',
            (str(uuid.uuid4()), id_),
        )
        stored = run(f'SELECT uuid FROM {LIVE} WHERE id = %s', (id_,))
        self._uuids.add((id_, stored.scalar_one()))
