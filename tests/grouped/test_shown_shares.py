"""``disk list`` on a host whose group has shares."""

import json
from unittest import mock

import nova.conf
from nova.db.main import api as nova_db

from nova_serials.db import cells
from tests.rigs.nova import grouped_cloud


class ShownSharesTest(grouped_cloud.GroupedCloud):
    def test_disk_list_has_the_share_of_each_grouped_disk(self):
        self.add_host(fast=[1026])
        server = self.boot(self.grouped_flavor(1, 0, 512, swap_in='fast'))
        drives = self.drives['host1']
        (group,) = json.loads(drives.groups_file.read_text())['diskSelector']
        drives.write_selector([group | {'iops': 1000, 'bandwidth': '100M'}])
        instances = nova.conf.CONF.instances_path
        drives.configure(f'[DEFAULT]\ninstances_path = {instances}\n')
        cell = cells.from_url('sqlite://')
        cell.engine = nova_db.get_engine(context=self.cell_context(server.id))

        with mock.patch('nova_serials.cmd.cells.find', return_value=[cell]):
            rows = drives.rows(
                'disk', 'list', server.id, columns='disk iops bandwidth'
            )

        self.assertEqual(
            [('disk', None, None), ('disk.swap', 450, 45 << 20)], rows
        )
