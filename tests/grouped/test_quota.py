"""Unified limits, on a host with real drives."""

from tests.rigs.nova import grouped_cloud
from tests.rigs.nova import limits


class QuotaTest(grouped_cloud.GroupedCloud):
    def test_the_rest_of_an_exclusive_drive_is_reserved_and_not_counted(self):
        quota = self.useFixture(limits.Limits(self))
        quota.register(limits.FAST, 2)
        self.add_host(fast=[3100, 3100, 3100])
        whole = self.grouped_flavor(root_in='fast', exclusive='true')

        self.boot(whole)
        self.boot(whole)

        self.assertEqual((9, 4), self.inventory())
        quota.assert_refused(lambda: self.boot(whole), 2, usage=2, asked=1)
