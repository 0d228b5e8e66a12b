"""Database URLs. No message here quotes one, since it may hold a password."""

import os
from urllib import parse

import sqlalchemy as sa

from nova_serials.db import errors

_BACKENDS = ('mariadb', 'mysql', 'postgresql', 'sqlite')
_EXAMPLE = 'mysql+pymysql://USER:PASSWORD@HOST/DATABASE'

# Without these an unresponsive server holds a command for hours.
_MYSQL_TIMEOUTS = {'connect_timeout': '10', 'read_timeout': '60'}
_LIBPQ_TIMEOUTS = {
    'connect_timeout': '10',
    'keepalives_idle': '30',
    'keepalives_interval': '10',
    'keepalives_count': '3',
    'tcp_user_timeout': '60000',
}
_TIMEOUTS = {
    'mysqldb': _MYSQL_TIMEOUTS,
    'pymysql': _MYSQL_TIMEOUTS,
    'psycopg': _LIBPQ_TIMEOUTS,
    'psycopg2': _LIBPQ_TIMEOUTS,
}


def resolve_template(template: str, base: str | None) -> str:
    """Fill a cell mapping's ``{placeholders}`` from ``[database]``'s URL.

    Like Nova, return the text as it is if it cannot be filled: the braces may
    be part of a password.
    """
    if base is None:
        return template
    try:
        parts = parse.urlparse(base)
        names = 'scheme username password hostname port query fragment'
        values = {name: getattr(parts, name) for name in names.split()}
        if ',' in parts.netloc:
            values.update(_numbered_hosts(parts.netloc))
        return template.format(path=parts.path.lstrip('/'), **values)
    except (AttributeError, LookupError, TypeError, ValueError):
        return template


def _numbered_hosts(netloc: str) -> dict[str, object]:
    return {
        f'{name}{number}': getattr(parse.urlparse(f'//{host}'), name)
        for number, host in enumerate(netloc.split(','), 1)
        for name in ('username', 'password', 'hostname', 'port')
    }


def validate(text: str) -> sa.URL:
    """Parse a URL, and refuse one that cannot name an existing database."""
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        url = None
    if url is None or '{' in f'{url.host}{url.database}':
        if '{' in text:
            raise errors.DatabaseError(
                'its URL is a template that cannot be filled. Give a '
                '--config-file that sets [database] connection, and check '
                'the placeholders.'
            )
        raise errors.DatabaseError(
            f'its URL is malformed. Write it as {_EXAMPLE}.'
        )
    if url.get_backend_name() not in _BACKENDS:
        raise errors.DatabaseError(
            'its URL is not for MySQL, MariaDB, PostgreSQL or SQLite. Write '
            f'it as {_EXAMPLE}.'
        )
    if url.get_backend_name() == 'sqlite':
        # SQLite would create the file.
        path = url.database or ''
        if not os.path.isfile(path):
            fix = (
                'Check the path.'
                if os.path.isabs(path)
                else 'Write the URL as sqlite:////ABSOLUTE/PATH.'
            )
            raise errors.DatabaseError(
                f'there is no SQLite file {path!r}. {fix}'
            )
    elif _password_spills(url):
        raise errors.DatabaseError(
            'its URL has a stray "@". Write an "@" in a password as "%40".'
        )
    elif not url.database:
        raise errors.DatabaseError(
            f'its URL names no database. Write it as {_EXAMPLE}.'
        )
    return url


def _password_spills(url: sa.URL) -> bool:
    return '@' in f'{url.host}{url.database}{list(url.query)}'


def database_name(text: str) -> str | None:
    """Return the part of a URL that is safe to show, if there is one."""
    try:
        return validate(text).database
    except errors.DatabaseError:
        return None


def with_timeouts(url: sa.URL, slow_statements: bool = False) -> sa.URL:
    """Add time-outs, other than those that the URL sets itself."""
    timeouts = dict(_TIMEOUTS.get(url.get_driver_name(), {}))
    if slow_statements:
        timeouts.pop('read_timeout', None)
    return url.set(query={**timeouts, **url.query})
