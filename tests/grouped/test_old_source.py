"""A live migration from a host that sends no read-only disk."""

import json
from unittest import mock

from nova_serials.virt import errors
from tests.rigs.nova import grouped_cloud

# All that release 0.1.0 says of disks on drives.
OLD_KEYS = ('disk_groups', 'blank')


class OldSourceTest(grouped_cloud.GroupedCloud):
    def setUp(self):
        super().setUp()
        self.add_host(fast=[2200])
        server = self.boot(self.grouped_flavor(root_in='fast'))
        self.instance = server.instance
        self.moves = self.computes['host1'].driver._live_moves
        self.entry = json.loads(self.moves.announce(self.instance, '[]'))[0]
        self.old_entry = {key: self.entry[key] for key in OLD_KEYS}

    def refusal(self, entry, disk_format):
        """Nova has no such migration, so each offer is refused in the end."""
        self.instance.system_metadata['image_disk_format'] = disk_format
        receiving = self.moves.receiving(
            mock.Mock(), self.instance, json.dumps([entry]), None, None
        )
        return str(self.assertRaises(errors.Refused, receiving.__enter__))

    def test_only_an_iso_root_that_would_arrive_blank_is_refused(self):
        self.assertIn('migrate it cold', self.refusal(self.old_entry, 'iso'))
        self.assertIn('has given up', self.refusal(self.entry, 'iso'))
        self.assertIn('has given up', self.refusal(self.old_entry, 'raw'))
