"""Finding Nova's cells, and transactions on their databases.

::

    for cell in cells.from_config(conf):
        try:
            with cell.reader() as connection:
                ...
        except errors.DatabaseError as error:
            ...  # One line that names the cell; the other cells still work.
"""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import dataclasses
import functools
import threading
from typing import TypeVar

from oslo_config import cfg
from oslo_db.sqlalchemy import enginefacade
import sqlalchemy as sa

from nova_serials import exceptions
from nova_serials.db import errors
from nova_serials.db import tables
from nova_serials.db import urls
from nova_serials.host import retry

_T = TypeVar('_T')

CELL0_UUID = '00000000-0000-0000-0000-000000000000'

_OPTS = [
    cfg.StrOpt('connection', secret=True),
    cfg.StrOpt('connection_parameters', default=''),
    cfg.IntOpt('mysql_wsrep_sync_wait'),
]
# Options of Nova's that deployments use in a URL, as in "@$my_ip/nova".
_SUBSTITUTED_OPTS = [cfg.StrOpt('host'), cfg.StrOpt('my_ip')]


@dataclasses.dataclass(frozen=True)
class Settings:
    """How to reach a database."""

    url: str = dataclasses.field(repr=False)
    parameters: str = dataclasses.field(default='', repr=False)
    wsrep_sync_wait: int | None = None


class _Transaction(threading.local):
    connection: sa.Connection | None = None
    writing = False


class Database:
    """One of Nova's databases. Nothing connects until it is used."""

    _KIND: str
    _TELLTALE: sa.Table

    def __init__(self, label: str, settings: Settings) -> None:
        self.label = label
        self._settings = settings
        self._current = _Transaction()

    def error(self, message: str) -> errors.DatabaseError:
        return errors.DatabaseError(f'{self.label}: {message}')

    @functools.cached_property
    def engine(self) -> sa.Engine:
        """The engine, once the database has answered and proved Nova's."""
        return self._connect()

    @contextlib.contextmanager
    def private_engine(
        self, slow_statements: bool = False
    ) -> Iterator[sa.Engine]:
        """Yield an engine whose sessions' settings reach nobody else."""
        engine = self._connect(slow_statements)
        try:
            with self.reporting():
                yield engine
        finally:
            engine.dispose()

    def _connect(self, slow_statements: bool = False) -> sa.Engine:
        try:
            engine = _create_engine(self._settings, slow_statements)
            is_novas = sa.inspect(engine).has_table(self._TELLTALE.name)
        except errors.DatabaseError as error:
            raise self.error(str(error)) from None
        except (ImportError, sa.exc.NoSuchModuleError) as error:
            raise self.error(
                f'cannot load its driver: {errors.reason(error)}. Install '
                'nova-serials[mysql] for mysql+pymysql:// or '
                'nova-serials[postgresql] for postgresql+psycopg2://.'
            ) from None
        except Exception as error:
            if errors.is_conflict(error):
                raise self._explain(error) from None
            # Drivers reject a URL's options with any kind of exception.
            raise self.error(
                f'cannot connect: {errors.reason(error)}. Check the URL, and '
                'that the server is up.'
            ) from None
        if not is_novas:
            engine.dispose()
            raise self.error(
                f'it has no {self._TELLTALE.name} table, so it is not a Nova '
                f'{self._KIND} database. Check the name in the URL.'
            )
        return engine

    def close(self) -> None:
        if engine := vars(self).pop('engine', None):
            engine.dispose()

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Turn the database's errors into a one-line ``DatabaseError``."""
        try:
            yield
        except errors.RAW as error:
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> errors.DatabaseError:
        if errors.is_conflict(error):
            advice = 'Another transaction is in the way: try again later.'
        elif errors.is_disconnect(error):
            advice = 'Try again once the server answers.'
        else:
            advice = 'Check the account and "nova-serials db status".'
        return self.error(f'{errors.reason(error)}. {advice}')

    @contextlib.contextmanager
    def reader(self) -> Iterator[sa.Connection]:
        """Read in this thread's open transaction, or else in a new one."""
        if self._current.connection is not None:
            yield self._current.connection
            return
        with self.reporting(), self._transaction(False) as connection:
            yield connection

    def write(self, work: Callable[[sa.Connection], _T]) -> _T:
        """Commit ``work``, running it again if it loses to another writer.

        Inside another ``write`` it joins that transaction. Inside a
        ``reader`` it gets its own, which sees what the reader's snapshot
        hides, can be retried alone, and outlives the reader's rollback.
        """
        outer = self._current.connection
        if outer is not None and self._current.writing:
            return work(outer)
        if outer is not None and outer.dialect.name == 'sqlite':
            # SQLite's writer would wait for our own reader.
            outer.rollback()

        def attempt() -> _T:
            with self._transaction(True) as connection:
                result = work(connection)
                connection.commit()
                return result

        with self.reporting():
            return retry.call(
                attempt, when=errors.is_conflict, attempts=13, longest_pause=1
            )

    @contextlib.contextmanager
    def _transaction(self, writing: bool) -> Iterator[sa.Connection]:
        current = self._current
        outer = current.connection, current.writing
        with self.engine.connect() as connection:
            current.connection, current.writing = connection, writing
            try:
                yield connection
            finally:
                current.connection, current.writing = outer


class Cell(Database):
    """A cell's database. ``uuid`` is None if no cell mapping led to it."""

    _KIND = 'cell'
    _TELLTALE = tables.BLOCK_DEVICE_MAPPING

    def __init__(
        self, name: str, uuid: str | None, settings: Settings
    ) -> None:
        super().__init__(f'Cell {name}', settings)
        self.name = name
        self.uuid = uuid


class _ApiDatabase(Database):
    _KIND = 'API'
    _TELLTALE = tables.CELL_MAPPINGS

    def __init__(self, settings: Settings) -> None:
        super().__init__('The API database', settings)


class _PlacementDatabase(Database):
    _KIND = 'placement'
    # A cell still has an empty table of allocations.
    _TELLTALE = tables.RESOURCE_CLASSES


def _create_engine(settings: Settings, slow_statements: bool) -> sa.Engine:
    url = urls.validate(settings.url)
    if settings.parameters:
        url = url.update_query_string(settings.parameters, append=True)
    url = urls.with_timeouts(url, slow_statements)
    facade = enginefacade.transaction_context()
    facade.configure(
        connection=url.render_as_string(hide_password=False),
        max_retries=0,
        mysql_sql_mode='TRADITIONAL',
        mysql_wsrep_sync_wait=settings.wsrep_sync_wait,
        sqlite_synchronous=True,
    )
    engine: sa.Engine = facade.writer.get_engine()
    return engine


def register_opts(conf: cfg.ConfigOpts) -> None:
    """Register what ``from_config`` reads; Nova's own ``CONF`` has it."""
    conf.register_opts(_SUBSTITUTED_OPTS)
    register_database_opts(conf)


def register_database_opts(conf: cfg.ConfigOpts) -> None:
    """The same, for a configuration that finds Nova's variables itself."""
    conf.register_opts(_OPTS, group='database')
    conf.register_opts(_OPTS, group='api_database')


def from_url(url: str) -> Cell:
    """Return the cell in one database, named after that database."""
    return _unmapped(Settings(url))


def _unmapped(settings: Settings) -> Cell:
    name = urls.database_name(settings.url) or 'database'
    return Cell(name, None, settings)


def from_config(conf: cfg.ConfigOpts, with_own: bool = False) -> list[Cell]:
    """Return every cell that the API database maps, cell0 first.

    Where there is no API database, as on a cell's conductor, or it maps no
    cell, return the one in ``[database]``.

    :param with_own: add ``[database]``'s also where no mapping has its URL.
    """
    own, api = _settings(conf, 'database'), _settings(conf, 'api_database')
    found = _mapped(api, own) if api.url else []
    is_mapped = any(cell._settings == own for cell in found)
    if own.url and (not found or (with_own and not is_mapped)):
        found.append(_unmapped(own))
    if not found:
        raise exceptions.Error(
            'The configuration leads to no cell. Give --connection URL, or a '
            '--config-file or --config-dir that sets connection in '
            '[api_database] or [database].'
        )
    return found


def api_database(conf: cfg.ConfigOpts) -> Database:
    settings = _settings(conf, 'api_database')
    if not settings.url:
        raise exceptions.Error(
            'The configuration names no API database. Give a --config-file '
            'or --config-dir that sets connection in [api_database].'
        )
    return _ApiDatabase(settings)


def placement_database(conf: cfg.ConfigOpts) -> Database | None:
    """Return None unless the configuration has placement's own section."""
    conf.register_opts(_OPTS, group='placement_database')
    settings = _settings(conf, 'placement_database')
    if not settings.url:
        return None
    return _PlacementDatabase("Placement's database", settings)


def _settings(conf: cfg.ConfigOpts, section: str) -> Settings:
    group = conf[section]
    try:
        return Settings(
            group.connection or '',
            group.connection_parameters or '',
            group.mysql_wsrep_sync_wait,
        )
    except (cfg.Error, ValueError):
        # oslo.config's message would quote what follows a "$" in a password.
        raise exceptions.Error(
            f'Cannot read the options in [{section}]. Check their values and '
            '$variables, and write a "$" in a password as "$$".'
        ) from None


def _mapped(api: Settings, own: Settings) -> list[Cell]:
    query = sa.select(tables.CELL_MAPPINGS).order_by(tables.CELL_MAPPINGS.c.id)
    database = _ApiDatabase(api)
    with contextlib.closing(database), database.reader() as connection:
        rows = connection.execute(query).all()
    found = []
    for row in sorted(rows, key=lambda row: row.uuid != CELL0_UUID):
        url = urls.resolve_template(
            row.database_connection or '', own.url or None
        )
        settings = dataclasses.replace(own, url=url)
        found.append(Cell(row.name or row.uuid, row.uuid, settings))
    return found
