"""``GroupedCloud``, whose hosts all have the group "ceph" on a real Ceph."""

from unittest import mock

import fixtures
import pytest

from tests.rigs.ceph import cluster
from tests.rigs.nova import grouped_cloud


class CephCloud(grouped_cloud.GroupedCloud):
    #: What each later ``add_host`` puts in its groups file.
    shared_groups = (cluster.group(),)

    @pytest.fixture(autouse=True)
    def _with_ceph(self, ceph):
        self.ceph = ceph

    def setUp(self):
        super().setUp()
        self.flags(**self.ceph.options, group='libvirt')
        self.libvirts_secret = self.useFixture(
            fixtures.MonkeyPatch(
                'nova.tests.fixtures.libvirt.Connection'
                '.secretLookupByUUIDString',
                mock.Mock(),
            )
        ).new_value

    def _add_shared_groups(self, name):
        self.drives[name].use_ceph(self.ceph, *self.shared_groups, name=name)

    def most_copies(self):
        copies = {pool: count for count, pool in cluster.POOLS.items()}
        return {
            group['name'].lower(): max(copies.get(p, 1) for p in group['re'])
            for group in self.shared_groups
        }
