"""The fleet's commands, on the databases of a cloud in this process."""

import json
from unittest import mock

from nova import context as nova_context
from nova.db.api import api as api_db
from nova.db.main import api as cell_db
from placement import db_api as placement_db

from nova_serials.db import cells
from nova_serials.health import books
from tests.unit.surface import command_line

# These services send no heartbeats, so only a forced one is down.
_CONFIG = """
[DEFAULT]
service_down_time = 86400
[api_database]
connection = api
[placement_database]
connection = placement
"""


def run(cloud, line):
    """Return the exit code, the rows, and what was said beside them."""
    engines = {
        'api': api_db.get_engine(),
        'placement': placement_db.get_placement_engine(),
    }
    for cell in cloud.cell_mappings.values():
        with nova_context.target_cell(cloud.context, cell) as context:
            engines[cell.database_connection] = cell_db.get_engine(
                context=context
            )
    config = cloud.directory / 'controller.conf'
    config.write_text(_CONFIG)
    argv = (*line.split(), '--all-hosts', '-f', 'json')
    with (
        mock.patch.object(
            cells, '_create_engine', lambda s, _: engines[s.url]
        ),
        # A database may be in the memory of its one connection.
        mock.patch.object(cells.Database, 'close'),
    ):
        code, out, err = command_line.run(
            'nova-serials', *argv, f'--config-file={config}'
        )
    assert out, err
    return code, json.loads(out), err


def audit(cloud):
    """Audit with no patience, so that the wait hides no false alarm."""
    with mock.patch.object(books, 'QUIET_SECONDS', -2):
        code, rows, err = run(cloud, 'disk audit')
    assert code != 3, err
    assert bool(code) == bool(rows)
    return rows
