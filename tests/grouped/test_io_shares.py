"""A guest that migrates live starts with the destination's share."""

import json

from lxml import etree
import pytest

from tests.rigs.nova import live_cloud
from tests.rigs.nova.live_cloud import DESTINATION
from tests.rigs.nova.live_cloud import SOURCE


class LiveMigrationTest(live_cloud.LiveCloud):
    def give(self, host, **keys):
        # Nova's fake libvirt cannot change a running domain's limits.
        self.computes[host].driver._io_shares.stop()
        drives = self.drives[host]
        (group,) = json.loads(drives.groups_file.read_text())['diskSelector']
        drives.write_selector([group | keys])

    def share_on(self, host):
        division = self.drives[host].door.overview().division()
        return [share.iops for share in division.volumes.values()]

    def limits_on(self, host):
        domain = etree.fromstring(self.domain(host).XMLDesc())
        return list(map(int, domain.xpath('//total_iops_sec/text()')))

    def leave_with_a_share(self):
        self.give(SOURCE, iops=9000)
        self.server.hard_reboot()
        (share,) = self.share_on(SOURCE)
        self.assertEqual([share], self.limits_on(SOURCE))
        self.migrate(live_cloud.Libvirt.succeed)
        self.ends_on(DESTINATION, b'moved')

    def test_to_a_slower_drive(self):
        self.give(DESTINATION, iops=200)
        self.leave_with_a_share()
        (share,) = self.share_on(DESTINATION)
        self.assertLess(share, 200)
        self.assertEqual([share], self.limits_on(DESTINATION))

    @pytest.mark.periodic
    def test_to_a_host_that_offers_no_share(self):
        self.leave_with_a_share()
        self.assertEqual([], self.limits_on(DESTINATION))
