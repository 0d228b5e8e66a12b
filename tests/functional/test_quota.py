"""What docs/flavors.rst says of quota, through Nova's API."""

import pytest

from tests.rigs.nova import large_cloud
from tests.rigs.nova import limits
from tests.rigs.nova.large_cloud import TB
from tests.rigs.nova.limits import FAST


class QuotaTest(large_cloud.LargeCloud):
    def setUp(self):
        super().setUp()
        self.limits = self.useFixture(limits.Limits(self))
        self.add_host('host1', 'spreadout', [16 * TB] * 4)

    def refused(self, flavor, count=1, **expected):
        self.limits.assert_refused(
            lambda: self.boot(flavor, count), **expected
        )

    def test_a_project_gets_its_gigabytes_and_no_more(self):
        self.limits.register(FAST, 1000)
        # The three roots; the grouped disks must not count here as well.
        self.limits.register('class:DISK_GB', 60)
        mirrored = self.grouped_flavor(300, replicas='2')
        whole = self.grouped_flavor(400, exclusive='true')
        tiny = self.grouped_flavor(1)

        self.refused(mirrored, 2, limit=1000, usage=0, asked=1200)
        [server] = self.boot(mirrored)
        self.boot(whole)
        self.refused(tiny, limit=1000, usage=1000, asked=1)
        self.boot(self.flavor(20, 0, 0))

        self._delete_server({'id': server.id})
        self.refused(
            self.grouped_flavor(601), limit=1000, usage=400, asked=601
        )
        self.limits.create_limit(
            project_id=self.api.project_id,
            resource_name=FAST,
            resource_limit=5000,
        )
        self.boot(self.grouped_flavor(4600))

    @pytest.mark.slow
    def test_a_move_counts_both_copies_and_a_shelved_server_none(self):
        self.limits.register(FAST, 1000)
        [server] = self.boot(self.grouped_flavor(400))
        self.add_host('host2', 'spreadout', [16 * TB])
        tiny = self.grouped_flavor(1)

        def resize(gigabytes):
            body = {'flavorRef': self.grouped_flavor(gigabytes)}
            server.act('resize', body, 'VERIFY_RESIZE')

        self.limits.assert_refused(lambda: resize(601), 1000, 400, 601)
        resize(600)
        self.refused(tiny, limit=1000, usage=1000, asked=1)
        server.act('confirmResize')
        self.refused(
            self.grouped_flavor(401), limit=1000, usage=600, asked=401
        )

        server.migrate()
        self.refused(tiny, limit=1000, usage=1200, asked=1)
        server.revert()

        server.shelve()
        [other] = self.boot(self.grouped_flavor(1000))
        server.attempt(server.unshelve)
        self.assertEqual('SHELVED_OFFLOADED', server.show()['status'])
        self._delete_server({'id': other.id})
        server.unshelve()

    def test_with_no_limit_registered_the_strategy_decides(self):
        flavor = self.grouped_flavor(TB)
        for name in ('VCPU', 'MEMORY_MB', 'DISK_GB'):
            self.limits.register(f'class:{name}', -1)

        def use(strategy, *listed):
            self.flags(
                unified_limits_resource_strategy=strategy,
                unified_limits_resource_list=['servers', *listed],
                group='quota',
            )

        # First with the manual's settings: require, and in the list.
        self.refused(flavor, limit=0, usage=0, asked=TB)
        use('ignore')
        self.refused(flavor, limit=0, usage=0, asked=TB)
        use('require')
        self.assertEqual(1, len(self.boot(flavor)))
        use('ignore', FAST)
        self.assertEqual(1, len(self.boot(flavor)))
