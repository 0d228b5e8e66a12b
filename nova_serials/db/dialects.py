"""The three kinds of SQL that Nova's databases speak."""

import math

import sqlalchemy as sa


def of(connection: sa.Connection) -> str:
    """Return ``mysql``, which covers MariaDB, ``postgresql`` or ``sqlite``."""
    name = connection.dialect.name
    return 'mysql' if name == 'mariadb' else name


def lock_timeout_sql(connection: sa.Connection, seconds: float) -> str:
    """Return the statement that limits a session's wait for any lock."""
    if of(connection) == 'mysql':
        # Both count whole seconds, and only MariaDB accepts 0 for a row.
        table = math.ceil(seconds)
        is_mariadb = getattr(connection.dialect, 'is_mariadb', False)
        row = math.floor(seconds) if is_mariadb else table
        return (
            f'SET SESSION lock_wait_timeout = {table}, '
            f'innodb_lock_wait_timeout = {row}'
        )
    milliseconds = math.ceil(seconds * 1000)
    if of(connection) == 'postgresql':
        return f'SET lock_timeout = {milliseconds}'
    return f'PRAGMA busy_timeout = {milliseconds}'


def connect_impatiently(engine: sa.Engine, seconds: float) -> sa.Connection:
    """Connect so that the server commits each statement as it ends.

    A client that is cut off or stopped then holds no lock. SQLite has no
    server and keeps its transactions, so callers still commit.
    """
    connection = engine.connect()
    if of(connection) != 'sqlite':
        connection.execution_options(isolation_level='AUTOCOMMIT')
    connection.exec_driver_sql(lock_timeout_sql(connection, seconds))
    connection.commit()
    return connection
