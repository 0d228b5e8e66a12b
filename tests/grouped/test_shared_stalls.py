"""A guest that waits for its pool is left alone, though the group answers."""

import pytest

from nova_serials.host import retry
from tests.grouped import test_shared_moves as moves
from tests.rigs.ceph import cluster


@pytest.mark.periodic
class StalledPoolTest(moves._Refusals):
    def setUp(self):
        super().setUp()
        self.two_hosts()
        flavor = self.grouped_flavor(root_in='ceph', replicas='2')
        self.server = self.started(flavor)

    def refuses(self, action, body):
        server, door = self.server, self.drives['host1'].door
        entries = self.shared_entries(server)
        run, places = server.domain.ID(), server.places

        with self.ceph.killed(cluster.OSDS[0]):
            assert retry.until(lambda: door.shared.stalled(entries), 60)
            self.api.post_server_action(server.id, {action: body})
            self.wait(lambda: server.fault, 'a fault')
            self.wait(lambda: not server.instance.task_state, 'the end')

        self.assertIn('too few copies to answer', server.fault)
        self.assertEqual(run, server.domain.ID())
        self.assertTrue(server.domain.isActive())
        self.assertEqual(('host1', places), (server.host, server.places))
        self.assertEqual(b'before', server.read())

    def test_a_rebuild(self):
        self.refuses('rebuild', {'imageRef': self.server.instance.image_ref})

    def test_a_cold_move(self):
        self.refuses('migrate', None)
