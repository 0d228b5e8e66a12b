"""``nova-serials db``: a uuid on every block device mapping."""

import argparse
from collections.abc import Sequence
import logging

import tqdm

from nova_serials import exceptions
from nova_serials.cmd import base
from nova_serials.cmd import cells as cell_arguments
from nova_serials.cmd import tables
from nova_serials.cmd import terminal
from nova_serials.db import cells
from nova_serials.db import errors
from nova_serials.db import migration
from nova_serials.db import pacing
from nova_serials.db import schema
from nova_serials.db import state

LOG = logging.getLogger(__name__)


# The exit codes of "nova-manage db online_data_migrations".
_RUN_AGAIN = 1
_FAILED = 2
_BAD_MAX_COUNT = 127


def _report(failures: Sequence[errors.DatabaseError], cell_count: int) -> None:
    """Log each failure; one that leaves nothing to list ends the command."""
    if failures and cell_count == 1:
        raise failures[0]
    for failure in failures:
        LOG.error('%s', failure)


class Status(base.Lister):
    """Show how many of Nova's block device mappings lack a uuid.

    A mapping's uuid is its disk's serial, and old mappings may have none. For
    each cell this shows the phase, the rows without a uuid, and the next
    step: "db expand", then "db migrate". The work is done in the phase
    "migrated", since "db contract" is optional. Nothing is changed. The exit
    code is 1 if a cell cannot be read, and otherwise 0 in every phase.
    """

    views = (
        tables.View(
            'cell phase rows_left next_step',
            wrapped='next_step',
            empty='Found no cells',
        ),
    )

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        cell_arguments.add_arguments(parser)

    def take_action(self, args: argparse.Namespace) -> tables.Table:
        rows, failures = [], []
        for cell in cell_arguments.find(args):
            values: tuple[str, int | None, str | None]
            try:
                found = schema.status(cell)
                next_step = found.next_step
                # Scripts run or compare the value in the other formats.
                if args.formatter == 'table':
                    next_step = _next_step_for_people(found)
                values = found.phase.value, found.rows_left, next_step
            except errors.DatabaseError as error:
                failures.append(error)
                values = 'unreachable', None, None
            rows.append((cell.name, cell.uuid, *values))
        _report(failures, len(rows))
        self.exit_code = 1 if failures else 0
        return ('cell', 'cell_uuid', 'phase', 'rows_left', 'next_step'), rows


def _next_step_for_people(found: state.State) -> str | None:
    if found.phase not in (state.Phase.MIGRATED, state.Phase.CONTRACTING):
        return found.next_step
    if found.upgrade_needed:
        return f'optional, before db contract: {found.next_step}'
    if found.phase is state.Phase.CONTRACTING:
        return f'optional: {found.next_step} to finish, or with --undo'
    return f'optional: {found.next_step}'


class _SchemaCommand(base.Command):
    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        cell_arguments.add_arguments(parser)
        parser.add_argument(
            '--sql',
            action='store_true',
            help='print the SQL that each cell needs, and change nothing',
        )
        parser.add_argument(
            '--lock-timeout',
            type=base.whole_number(1, 3600),
            default=schema.LOCK_TIMEOUT,
            metavar='SECONDS',
            help="stop after waiting this long for the table's lock, from "
            "1 to 3600; Nova's queries on the table wait too. Galera does "
            'not wait, but aborts the transactions that hold the lock '
            '(default: %(default)s)',
        )

    def _take(
        self, step: schema.Step, done: str, args: argparse.Namespace
    ) -> int:
        exit_code = 0
        for cell in cell_arguments.find(args):
            try:
                self.app.stdout.write(_take_in(cell, step, done, args))
            except errors.DatabaseError as error:
                LOG.error('%s', error)
                exit_code = 1
        return exit_code


def _take_in(
    cell: cells.Cell, step: schema.Step, done: str, args: argparse.Namespace
) -> str:
    label = terminal.printable(cell.label)
    if args.sql:
        script = schema.script(cell, step, args.lock_timeout)
        return f'-- {label}\n' + (script or '-- Nothing to do.\n')
    changed = schema.apply(cell, step, args.lock_timeout)
    return f'{label}: {done if changed else "nothing to do"}.\n'


class Expand(_SchemaCommand):
    """Add the uuid column to Nova's block device mappings, if it is missing.

    This adds the column and its unique constraint in each cell. A database of
    Nova Queens or later has both already. It is safe to repeat, and cannot be
    undone. Nova can keep running, but Galera stops all writes meanwhile. The
    exit code is 1 if a cell fails. The next step is "db migrate".
    """

    def take_action(self, args: argparse.Namespace) -> int:
        return self._take(schema.EXPAND, 'expanded', args)


class Contract(_SchemaCommand):
    """Optional: make the uuid of Nova's block device mappings NOT NULL.

    Serials work without this step. It only makes the database refuse a
    mapping that has no uuid. Run "db migrate" first. It is safe to repeat.
    Nova can keep running, but Galera stops all writes meanwhile. The exit
    code is 1 if a cell fails or is not ready.
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            '--undo',
            action='store_true',
            help='allow NULL again; every uuid is kept',
        )

    def take_action(self, args: argparse.Namespace) -> int:
        if args.undo:
            return self._take(schema.UNDO_CONTRACT, 'undone', args)
        return self._take(schema.CONTRACT, 'contracted', args)


class Migrate(base.Lister):
    """Give a uuid to each of Nova's block device mappings that lacks one.

    Nova can keep running. No uuid is replaced, so it is safe to interrupt and
    to repeat. No further step is required. The exit code is nova-manage's: 0
    when done, 1 when --max-count was given and rows were migrated, so that
    more may be left, 2 when a cell failed, and 127 for a bad --max-count.
    """

    views = (
        tables.View('cell found migrated failed', empty='Found no cells'),
        tables.View(
            'cell found would_migrate failed',
            empty='Found no cells',
            option='dry_run',
        ),
    )

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        cell_arguments.add_arguments(parser)
        parser.add_argument(
            '--max-count',
            metavar='ROWS',
            help='stop after this many rows, in all cells together '
            '(default: all rows)',
        )
        parser.add_argument(
            '--max-rate',
            type=base.whole_number(1, 10**9),
            metavar='ROWS',
            help='migrate at most this many rows a second, to spare the '
            "database's replicas (default: no limit)",
        )
        parser.add_argument(
            '--dry-run',
            action='store_true',
            help='count the rows that would be migrated, and change nothing',
        )
        parser.add_argument(
            '--progress',
            action=argparse.BooleanOptionalAction,
            help='show a progress bar (default: on a terminal)',
        )

    def take_action(self, args: argparse.Namespace) -> tables.Table:
        max_count = _parse_max_count(args.max_count)
        try:
            outcomes = self._migrate(args, max_count)
            failures = [each.error for each in outcomes if each.error]
            _report(failures, len(outcomes))
        except exceptions.Error as error:
            # The usual 1 would keep a script that loops on it running.
            error.exit_code = _FAILED
            raise
        if max_count and any(each.migrated for each in outcomes):
            self.exit_code = _RUN_AGAIN
        elif failures:
            self.exit_code = _FAILED
        if args.dry_run:
            return _list(outcomes, 'would_migrate', _plan(outcomes, max_count))
        counts = [each.migrated for each in outcomes]
        return _list(outcomes, 'migrated', counts)

    def _migrate(
        self, args: argparse.Namespace, max_count: int | None
    ) -> list[migration.Outcome]:
        found = cell_arguments.find(args)
        if args.dry_run:
            return migration.migrate_cells(found, max_count=0)
        with tqdm.tqdm(
            file=self.app.stderr,
            disable=None if args.progress is None else not args.progress,
            unit=' rows',
            # Until the first batch there is no total, and perhaps no work.
            delay=1e-3,
            mininterval=0.2,
        ) as bar:

            def advance(rows: int, total: int) -> None:
                bar.total = total
                bar.update(rows)

            return migration.migrate_cells(
                found, max_count, args.max_rate, advance
            )


def _parse_max_count(text: str | None) -> int | None:
    if text is None:
        return None
    try:
        if int(text) > 0:
            return int(text)
    except ValueError:
        pass
    error = exceptions.Error('--max-count must be a whole number above 0.')
    error.exit_code = _BAD_MAX_COUNT
    raise error


def _plan(
    outcomes: Sequence[migration.Outcome], max_count: int | None
) -> list[int]:
    counts: list[int] = []
    for outcome in outcomes:
        budget = None if max_count is None else max_count - sum(counts)
        counts.append(pacing.allowed(outcome.found or 0, budget))
    return counts


def _list(
    outcomes: Sequence[migration.Outcome], column: str, counts: Sequence[int]
) -> tables.Table:
    return ('cell', 'cell_uuid', 'found', column, 'failed'), [
        (each.cell.name, each.cell.uuid, each.found, count, bool(each.error))
        for each, count in zip(outcomes, counts, strict=True)
    ]
