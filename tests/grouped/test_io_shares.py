"""A guest that migrates live starts with the destination's share."""

import contextlib
import json
from unittest import mock

from lxml import etree
from nova.tests.functional.api import client
import pytest

from nova_serials.groups import spec
from nova_serials.virt.grouped.live import copy_rates
from tests.rigs.nova import live_cloud
from tests.rigs.nova.live_cloud import DESTINATION
from tests.rigs.nova.live_cloud import SOURCE

MIB = 1 << 20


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

    @pytest.mark.periodic
    def test_onto_a_busy_drive_with_room_that_is_not_erased(self):
        door = self.drives[DESTINATION].door
        door.create([spec.VolumeSpec('neighbour', 'fast', 1000 * MIB)])
        door.create([spec.VolumeSpec('old', 'fast', 1100 * MIB)])
        self.give(DESTINATION, bandwidth='1M')
        door.retire(['old'])

        request = {'host': DESTINATION, 'block_migration': 'auto'}
        with contextlib.suppress(client.OpenStackApiException):
            self.api.post_server_action(
                self.server.id, {'os-migrateLive': request}
            )
        self.server.settle('ACTIVE')
        self.assertEqual('error', self.migration.status)
        self.assertIn('is not erased yet', self.stdlog.logger.output)
        self.assertEqual(SOURCE, self.server.host)

        self.give(DESTINATION, bandwidth='10G')
        with mock.patch.object(
            copy_rates, 'limited', wraps=copy_rates.limited
        ) as limited:
            self.migrate(live_cloud.Libvirt.succeed)
        self.wait_for_the_end()
        self.lives_on(DESTINATION, b'moved')
        division = door.overview().division()
        left = (10 << 30) - division.volumes['neighbour'].bandwidth
        self.assertEqual({'disk': left}, limited.call_args.args[-1])
