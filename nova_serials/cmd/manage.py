"""``nova-serials-manage``: nova-manage, with our migration for Nova's."""

from collections.abc import Callable
import functools
import logging
import sys
from typing import Any

from nova_serials.cmd import wrappers

LOG = logging.getLogger(__name__)

_NAME = 'populate_uuids'
_HELP = """\
nova-serials-manage is nova-manage with one change: "db online_data_migrations"
gives block device mappings their uuids as "nova-serials db migrate" does, in
every cell. It takes the arguments of nova-manage, and reads the same
configuration files.
"""


class _PopulateUuids:
    """Our migration, in the shape of one of nova-manage's."""

    def __init__(self, config: Any, unlimited: bool) -> None:
        self.__name__ = _NAME
        self._config = config
        self._unlimited = unlimited

    def __repr__(self) -> str:
        return _NAME

    def __call__(self, context: object, max_count: int) -> tuple[int, int]:
        # Not before Nova has had its chance to monkey-patch.
        from nova_serials.db import cells
        from nova_serials.db import errors
        from nova_serials.db import migration

        found = cells.from_config(self._config, with_own=True)
        # Without --max-count nova-manage's 50 is a batch size and no limit,
        # and our batches size themselves.
        limit = None if self._unlimited else max_count
        try:
            outcomes = migration.migrate_cells(found, limit)
        finally:
            for cell in found:
                cell.close()
        done = sum(outcome.migrated for outcome in outcomes)
        failures = ' '.join(str(each.error) for each in outcomes if each.error)
        # nova-manage forgets the rows of a call that raises. It calls until
        # there are none, so that last call is the one to fail.
        if failures and not done:
            raise errors.DatabaseError(failures)
        if failures:
            LOG.error('%s', failures)
        return done, done


def _with_our_migration(
    command: Callable[..., int], config: Any
) -> Callable[..., int]:
    @functools.wraps(command)
    def online_data_migrations(self: Any, max_count: str | None = None) -> int:
        ours = _PopulateUuids(config, unlimited=max_count is None)
        self.online_migrations = tuple(
            ours if each.__name__ == _NAME else each
            for each in type(self).online_migrations
        )
        return command(self, max_count)

    return online_data_migrations


def main() -> int | None:
    wrappers.introduce(_HELP)
    try:
        from nova.cmd import manage
    except ModuleNotFoundError as error:
        if error.name not in ('nova', 'nova.cmd'):
            raise
        print(
            'nova-serials-manage: Nova is not installed here. Install it, or '
            'run "nova-serials db migrate", which does not need it.',
            file=sys.stderr,
        )
        return 255
    manage.DbCommands.online_data_migrations = _with_our_migration(
        manage.DbCommands.online_data_migrations, manage.CONF
    )
    wrappers.read_files_of('nova-manage')
    exit_code: int | None = manage.main()
    return exit_code
