"""The arguments by which a command finds Nova's cells."""

import argparse
import logging

from oslo_config import cfg

from nova_serials import exceptions
from nova_serials.cmd import base
from nova_serials.db import cells

LOG = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--connection',
        metavar='URL',
        help="one cell's database, such as mysql+pymysql://USER:PASSWORD@"
        'HOST/nova (default: every cell that the configuration leads to)',
    )
    base.add_config_arguments(parser)


def find(args: argparse.Namespace) -> list[cells.Cell]:
    """Return the cells that ``add_arguments`` asked for, not yet connected."""
    if args.connection is None:
        return cells.from_config(load_config(args))
    if args.config_file:
        raise exceptions.Error(
            'Give --connection for one cell or --config-file or --config-dir '
            'for every cell, not both.'
        )
    _quieten_libraries()
    return [cells.from_url(args.connection)]


def load_config(args: argparse.Namespace) -> cfg.ConfigOpts:
    """Read the configuration as nova-manage does, to find the databases."""
    _quieten_libraries()
    config = base.load_config(args, like='nova-manage')
    cells.register_database_opts(config)
    return config


def every(config: cfg.ConfigOpts) -> list[cells.Cell]:
    """Return the cells of the API database in a host's files, if any."""
    _quieten_libraries()
    cells.register_database_opts(config)
    try:
        cells.api_database(config)
    except exceptions.Error as error:
        LOG.warning('Shared groups are left out. %s', error)
        return []
    return cells.from_config(config)


def _quieten_libraries() -> None:
    # They log a traceback for errors that we retry, or report in one line.
    if not logging.getLogger().isEnabledFor(logging.DEBUG):
        for name in 'oslo_db', 'sqlalchemy':
            logging.getLogger(name).setLevel(logging.CRITICAL)
