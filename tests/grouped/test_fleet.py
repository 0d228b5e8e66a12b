"""What a real nova-compute reports, as the list of every host shows it."""

import json
from unittest import mock

from nova import objects
from nova.db.main import api as nova_db

from nova_serials import exceptions
from nova_serials.db import cells
from nova_serials.groups import spec
from tests.rigs.nova import grouped_cloud
from tests.rigs.nova.grouped_cloud import ONE_GIB
from tests.unit.surface import command_line

SIZES = ('name', 'policy', 'state', 'total', 'free', 'largest', 'empty_disks')


class FleetTest(grouped_cloud.GroupedCloud):
    def listed(self, *options, columns):
        cell = cells.from_url('sqlite://')
        cell.engine = nova_db.get_engine(context=self.cell)
        argv = ('group', 'list', '--all-hosts', '-f', 'json', *options)
        with (
            mock.patch('nova_serials.cmd.cells.find', return_value=[cell]),
            # The database is in the memory of this one connection.
            mock.patch.object(cell, 'close'),
        ):
            code, out, err = command_line.run('nova-serials', *argv)
        self.assertEqual(0, code, err)
        return [tuple(map(row.get, columns)) for row in json.loads(out)]

    def test_room_and_failures_reach_the_list(self):
        self.add_host(Safe=[ONE_GIB], fast=[])
        host = self.drives['host1']
        dying = host.add_mortal_disk(ONE_GIB + 100)
        self.write_groups('host1', host.members | {'fast': [dying]})
        self.restart_host()
        self.wait_for_eraser()
        server = self.boot(self.grouped_flavor(root_in='fast'))
        self.cell = self.cell_context(server.id)

        self.assertEqual(
            sorted(host.rows('group', 'list', columns=' '.join(SIZES))),
            sorted(self.listed(columns=SIZES)),
        )
        self.assertEqual(
            [('host1', 'Safe')],
            self.listed('--fits=1G', columns=('host', 'name')),
        )
        # The scheduler takes each such key for room.
        (node,) = objects.ComputeNodeList.get_all(self.cell)
        self.assertEqual(
            {'disk_group:fast', 'disk_group:safe'},
            {key for key in node.stats if key.startswith('disk_group:')},
        )

        host.door.ensure(spec.VolumeSpec('old', 'Safe', 8 << 20))
        reporter = self.computes['host1'].driver._reporter
        with mock.patch.object(reporter.eraser, 'notice'):
            host.cli('volume', 'delete', 'old', '--no-wait')
            host.kill(dying)
            self.report()
        health = ('state', 'offered', 'lost_volumes', 'to_erase')
        self.assertEqual(
            [('degraded', True, 1, 0), ('ok', True, 0, 8 << 20)],
            self.listed(columns=health),
        )

        with mock.patch.object(
            reporter._volumes, 'overview', side_effect=exceptions.Error('no')
        ):
            self.report()
        self.assertEqual(
            [('unknown', True, None, None)] * 2, self.listed(columns=health)
        )
        self.assertEqual([], self.listed('--fits=1M', columns=health))
