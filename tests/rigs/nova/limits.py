"""Nova's unified limits, set up as the manual says.

Nova's driver and oslo.limit are real. Nova's fixture stands in for Keystone.
"""

from nova.tests import fixtures as nova_fixtures
from nova.tests.functional.api import client

from tests.rigs import manual_settings

FAST = 'class:CUSTOM_DISK_GROUP_FAST'


class Limits(nova_fixtures.UnifiedLimitsFixture):
    def __init__(self, cloud):
        super().__init__()
        self._cloud = cloud

    def setUp(self):
        super().setUp()
        manual_settings.apply(self._cloud, 'flavors', 'quota')
        self._cloud.flags(endpoint_id='nova', group='oslo_limit')
        self.register('servers', 100)

    def register(self, name, limit):
        self.create_registered_limit(resource_name=name, default_limit=limit)

    def assert_refused(self, operation, limit, usage, asked, name=FAST):
        error = self._cloud.assertRaises(
            client.OpenStackApiException, operation
        )
        self._cloud.assertEqual(403, error.response.status_code)
        self._cloud.assertIn(
            f'Resource {name} is over limit of {limit} due to current usage '
            f'{usage} and delta {asked}',
            error.response.text,
        )
