"""Only a host with a shared group's secret gets its encrypted servers."""

import pytest

from tests.rigs.drives import encrypted
from tests.rigs.nova import ceph_cloud


class SharedSecretTest(ceph_cloud.CephCloud):
    @pytest.mark.periodic
    def test_a_missing_or_different_secret_keeps_them_away(self):
        self.add_host('host1')
        self.add_host('host2')
        flavor = self.grouped_flavor(root_in='ceph', encrypted='true')

        def give(host, digit):
            encrypted.give_group_secret(self.drives[host], digit=digit)
            self.report(host)

        def refusal():
            server = self.boot(flavor, host='host2', status='ERROR')
            return self.api.get_server(server.id)['fault']['message']

        self.assertIn('No valid host', refusal())

        # Both are offered, until the first disk decides which is right.
        give('host1', '1')
        give('host2', '2')
        self.boot(flavor, host='host1')
        images = self.ceph.images()
        self.assertNotIn('No valid host', refusal())
        self.report('host2')
        self.assertIn('No valid host', refusal())
        self.assertEqual(images, self.ceph.images())

        give('host2', '1')
        self.assertEqual('host2', self.boot(flavor, host='host2').host)
