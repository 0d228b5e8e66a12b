"""``nova-serials disk``, on a fake cloud and the host of one server."""

import io
import json
import logging
import sys
from unittest import mock

import fixtures
from nova.db.main import api as nova_db
from nova.tests.fixtures import libvirt as fakelibvirt
import pytest

from nova_serials.cmd import main
from nova_serials.db import cells


def run(server, *arguments):
    """Return the command's rows by disk."""
    cell = cells.from_url('sqlite://')
    context = server.cloud.cell_context(server.id)
    cell.engine = nova_db.get_engine(context=context)
    connection = server.cloud.connection(server.host)
    libvirt = mock.Mock(libvirtError=fakelibvirt.libvirtError)
    libvirt.openAuth.return_value = mock.Mock(
        getHostname=lambda: server.host,
        getVersion=connection.getVersion,
        listAllDomains=lambda: [server.domain],
    )
    with (
        mock.patch('nova_serials.cmd.cells.find', return_value=[cell]),
        pytest.MonkeyPatch.context() as patch,
        mock.patch.object(logging.getLogger(), 'handlers', []),
        fixtures.MonkeyPatch('sys.stdout', out := io.StringIO()),
    ):
        patch.setitem(sys.modules, 'libvirt', libvirt)
        argv = ['disk', *arguments, '-f', 'json']
        main.main([*argv, '--config-file', '/dev/null'])
    return {row['disk']: row for row in json.loads(out.getvalue())}


def statuses(server):
    return {row['status'] for row in run(server, 'audit').values()}
