"""The strategies, through Nova's scheduler with the manual's settings."""

from unittest import mock

from nova import exception

from tests.rigs.nova import large_cloud
from tests.rigs.nova.large_cloud import TB


class StrategyTest(large_cloud.LargeCloud):
    def start(self, strategy, **drive_counts):
        for name, count in drive_counts.items():
            self.add_host(name, strategy, [16 * TB] * count)

    def hosts(self, flavor, count=1, **request):
        return sorted(s.host for s in self.boot(flavor, count, **request))

    def soft(self, policy):
        body = {'name': policy, 'policy': f'soft-{policy}'}
        return {'group': self.api.post_server_groups(body)['id']}

    def test_binpack_fills_one_host_unless_the_flavor_or_tenant_differs(self):
        self.start('binpack', a=12, b=12, c=12)
        small = self.grouped_flavor(100)
        # This is 25 times the default storage, which Nova charges for it.
        self.boot(self.grouped_flavor(10 * TB), host='b')

        self.assertEqual(['b'], self.hosts(small))
        self.assertEqual(['b', 'b'], self.hosts(small, 2))
        self.assertEqual(['a', 'c'], self.hosts(self.flavor(), 2))
        apart = self.soft('anti-affinity')
        self.assertEqual(['a', 'b', 'c'], self.hosts(small, 3, hints=apart))

    def test_binpack_tries_the_next_fullest_and_avoids_a_failed_host(self):
        self.start('binpack', a=12, b=4, c=8)
        small = self.grouped_flavor(100)
        self.boot(small, host='c')
        failure = exception.NovaException('The drive does not answer')

        with mock.patch.object(
            self.computes['b'].driver, 'spawn', side_effect=failure
        ) as spawn:
            self.assertEqual(['c'], self.hosts(small))
        spawn.assert_called_once()

        self.report('b')
        self.assertEqual(['c'], self.hosts(small))

    def test_spreadout_takes_the_most_room_unless_the_tenant_differs(self):
        self.start('spreadout', a=12, b=12, c=6)
        large = self.grouped_flavor(TB)
        # Nova's weighers now prefer c, and then b.
        self.boot(self.flavor(300), host='a')
        self.boot(self.grouped_flavor(100), host='b')

        self.assertEqual(['a'], self.hosts(large))
        self.assertEqual(['a', 'b'], self.hosts(large, 2))
        together = self.soft('affinity')
        self.assertEqual(['b', 'b'], self.hosts(large, 2, hints=together))
