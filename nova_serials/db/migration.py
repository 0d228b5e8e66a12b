"""The online migration: a uuid for every mapping of every cell.

It walks the primary key once. Each batch is one self-committing statement
that only fills in what is missing, and no progress is stored, so it may be
killed, repeated or run twice at once.
"""

from collections.abc import Callable
from collections.abc import Iterator
from collections.abc import Sequence
import contextlib
import dataclasses
import logging
import random
import time
from typing import Any

import sqlalchemy as sa

from nova_serials.db import cells
from nova_serials.db import dialects
from nova_serials.db import errors
from nova_serials.db import pacing
from nova_serials.db import state
from nova_serials.db import tables
from nova_serials.db import uuids

LOG = logging.getLogger(__name__)

_ID = tables.BLOCK_DEVICE_MAPPING.c.id

# A batch that waits for one row holds the others, so it soon lets go. That
# also keeps us out of deadlocks, whose victim would be Nova's smaller write.
_LOCK_TIMEOUT = 0.1
# How many seconds we keep trying without getting anywhere.
_LOCK_PATIENCE = 60
_CONNECTION_PATIENCE = 10
# How many ids one query searches for rows without a uuid.
_SEARCH_SPAN = 200_000
# A batch with up to this many ids for each of its rows is sent as a range.
# Galera's nodes each use every third id.
_DENSE = 4


@dataclasses.dataclass(frozen=True)
class _Backlog:
    """The rows that lack a uuid: how many, and between which ids."""

    rows: int
    first: int
    last: int


@dataclasses.dataclass
class Outcome:
    """What became of one cell. ``found`` is None if it could not be read."""

    cell: cells.Cell
    found: int | None = None
    migrated: int = 0
    error: errors.DatabaseError | None = None


def migrate_cells(
    all_cells: Sequence[cells.Cell],
    max_count: int | None = None,
    max_rate: int | None = None,
    on_progress: Callable[[int, int], None] = lambda rows, total: None,
) -> list[Outcome]:
    """Migrate every cell that answers.

    :param max_count: the most rows to fill in, in all cells together.
    :param max_rate: the most rows to fill in each second.
    :param on_progress: is told of each batch's rows, and of the total.
    """
    outcomes = [Outcome(cell) for cell in all_cells]
    backlogs = []
    for outcome in outcomes:
        with _noting_failure(outcome):
            todo = _backlog(outcome.cell)
            outcome.found = todo.rows
            backlogs.append((outcome, todo))
    total = pacing.allowed(sum(todo.rows for _, todo in backlogs), max_count)
    for outcome, todo in backlogs:
        if not todo.rows or max_count == 0:
            continue
        walk = _Walk(todo, max_count, max_rate)
        with _noting_failure(outcome), outcome.cell.private_engine() as engine:
            walk.run(engine, lambda rows: on_progress(rows, total))
        outcome.migrated, max_count = walk.filled, walk.budget
    return outcomes


@contextlib.contextmanager
def _noting_failure(outcome: Outcome) -> Iterator[None]:
    try:
        yield
    except errors.DatabaseError as error:
        outcome.error = error


def _backlog(cell: cells.Cell) -> _Backlog:
    with cell.reader() as connection:
        if state.uuid_column(connection) is None:
            raise cell.error(
                'its mappings have no uuid column. Run "nova-serials db '
                'expand" first.'
            )
        return _measure(connection, sa.select(_ID).where(uuids.MISSING))


def _measure(connection: sa.Connection, ids: sa.Select[Any]) -> _Backlog:
    row_id = ids.subquery().c.id
    query = sa.select(
        sa.func.count(), sa.func.min(row_id), sa.func.max(row_id)
    )
    rows, first, last = connection.execute(query).one()
    return _Backlog(rows, first or 0, last or 0)


class _Walk:
    def __init__(
        self,
        todo: _Backlog,
        budget: int | None,
        max_rate: int | None,
    ) -> None:
        self._next_id = todo.first
        self._last_id = todo.last
        self.filled = 0
        self.budget = budget
        self._max_rate = max_rate
        self._size = pacing.FIRST_SIZE
        self._stuck_since: float | None = None

    @property
    def _is_finished(self) -> bool:
        return self._next_id > self._last_id or self.budget == 0

    def run(self, engine: sa.Engine, on_batch: Callable[[int], None]) -> None:
        while not self._is_finished:
            connection = None
            try:
                connection = dialects.connect_impatiently(
                    engine, _LOCK_TIMEOUT
                )
                with connection:
                    while not self._is_finished:
                        on_batch(self._step(connection))
            except errors.RAW as error:
                if not self._recover(error, connected=connection is not None):
                    raise

    def _recover(self, error: Exception, connected: bool) -> bool:
        if errors.is_conflict(error):
            patience = _LOCK_PATIENCE
            self._size = pacing.size_after_conflict(self._size)
        elif errors.is_disconnect(error) or not connected:
            patience = _CONNECTION_PATIENCE
        else:
            return False
        self._stuck_since = self._stuck_since or time.monotonic()
        stuck = time.monotonic() - self._stuck_since
        if stuck > patience:
            return False
        LOG.info('Trying again: %s', errors.reason(error))
        time.sleep(random.uniform(0, min(0.05 + stuck, 1)))
        return True

    def _step(self, connection: sa.Connection) -> int:
        started = time.monotonic()
        size = pacing.allowed(self._size, self.budget, self._max_rate)
        end = min(self._next_id + _SEARCH_SPAN, self._last_id)
        candidates = uuids.by_primary_key(
            sa.select(_ID)
            # COALESCE hides the uuid's index, by way of which each batch
            # would read and sort all that is left.
            .where(
                _ID.between(self._next_id, end),
                sa.func.coalesce(_ID.table.c.uuid, '') == '',
            )
            .order_by(_ID)
            .limit(size)
        )
        batch = _measure(connection, candidates)
        filled = self._fill(connection, batch, candidates) if batch.rows else 0
        self._next_id = (batch.last if batch.rows == size else end) + 1
        self._stuck_since = None
        if self.budget is not None:
            self.budget -= filled
        self.filled += filled
        elapsed = time.monotonic() - started
        time.sleep(pacing.pause(filled, elapsed, self._max_rate))
        return batch.rows

    def _fill(
        self,
        connection: sa.Connection,
        batch: _Backlog,
        candidates: sa.Select[Any],
    ) -> int:
        is_dense = batch.last - batch.first < _DENSE * batch.rows
        ids = [] if is_dense else connection.scalars(candidates).all()
        # SQLite does not wait for a lock in a transaction that has read.
        connection.commit()
        started = time.monotonic()
        if is_dense:
            filled = uuids.fill_range(connection, batch.first, batch.last)
        else:
            filled = uuids.fill(connection, ids)
        connection.commit()
        seconds = time.monotonic() - started
        LOG.debug('Filled in %d rows in %.1f ms', filled, seconds * 1000)
        # Rows that somebody else filled in cost little, and would mislead.
        if filled > batch.rows // 2:
            self._size = pacing.next_size(self._size, filled, seconds)
        return filled
