"""What a database's errors mean: try again, or tell the operator."""

from oslo_db import exception as db_exc
import sqlalchemy as sa

from nova_serials import exceptions

RAW = (db_exc.DBError, sa.exc.DBAPIError, sa.exc.TimeoutError)

# MySQL numbers its errors, PostgreSQL gives an SQLSTATE, and SQLite a text.
_LOCK_TIMEOUTS = (1205, '55P03', 'database is locked')
_CONFLICTS = (
    1020,  # MariaDB's snapshot isolation
    1213,  # a deadlock, or a write set that Galera did not certify
    3101,  # a write set that Group Replication did not certify
    '40001',  # a serialization failure
    '40P01',  # a deadlock
)


class DatabaseError(exceptions.Error):
    """A database cannot be used, or refused a statement."""


def _driver_error(error: BaseException) -> BaseException:
    """Unwrap oslo.db's and SQLAlchemy's layers, which quote the statement."""
    for attribute in 'inner_exception', 'orig':
        inner = getattr(error, attribute, None)
        if isinstance(inner, BaseException):
            error = inner
    return error


def _code(error: BaseException) -> object:
    error = _driver_error(error)
    state = getattr(getattr(error, 'diag', None), 'sqlstate', None)
    return state or next(iter(error.args), None)


def is_lock_timeout(error: BaseException) -> bool:
    return isinstance(error, RAW) and _code(error) in _LOCK_TIMEOUTS


def is_conflict(error: BaseException) -> bool:
    """Tell whether a transaction only lost to another, and may run again."""
    return is_lock_timeout(error) or (
        isinstance(error, RAW) and _code(error) in _CONFLICTS
    )


def is_disconnect(error: BaseException) -> bool:
    return isinstance(error, db_exc.DBConnectionError)


def reason(error: BaseException) -> str:
    """Return the driver's own words, on one line."""
    error = _driver_error(error)
    text = str(error.args[-1] if error.args else '').strip()
    return text.partition('\n')[0].rstrip('.') or type(error).__name__
