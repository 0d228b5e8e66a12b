"""A hard reboot undefines a suspended guest together with its saved memory."""

import ddt

from tests.rigs.nova import fake_cloud
from tests.rigs.nova.fake_server import Server


@ddt.ddt
class SuspendedGuestTest(fake_cloud.FakeCloud):
    # The stock driver tells a fault of the rig from one of ours.
    @ddt.data(fake_cloud.STOCK, fake_cloud.OURS)
    def test_a_hard_reboot_drops_the_saved_memory(self, driver):
        self.start_host(driver=driver)
        server = Server.boot(self)
        serials = server.serials
        server.suspend()
        suspended = server.domain
        self.assertTrue(suspended.hasManagedSaveImage(0))

        server.hard_reboot()

        self.assertFalse(suspended.hasManagedSaveImage(0))
        self.assertTrue(server.domain.isActive())
        self.assertEqual(serials, server.serials)
