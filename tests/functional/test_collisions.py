"""No two disks of a guest share the first 20 characters of their serials."""

import uuid

from tests.functional import contract
from tests.rigs.nova import fake_cloud
from tests.rigs.nova import fake_server
from tests.rigs.nova.fake_server import Server

CHOSEN = 'abcdef01-2345-4789-abcd-ef0123456789'


def twin(serial):
    """Return another uuid, which a virtio guest sees as the same."""
    return serial[:-12] + 'f' * 12


class CollisionTest(fake_cloud.FakeCloud):
    def setUp(self):
        super().setUp()
        self.start_host()

    def boot_with_chosen_uuids(self, *uuids, bdms=()):
        """A tenant can put the uuids of mappings in an image's property."""
        mappings = [
            fake_server.ephemeral(uuid=chosen, device_name=f'/dev/vd{letter}')
            for chosen, letter in zip(uuids, 'xyz', strict=False)
        ]
        image = self.image(bdm_v2='True', block_device_mapping=mappings)
        root = fake_server.root(image)
        return Server.boot(self, imageRef=image, bdms=[root, *bdms])

    def test_a_chosen_uuid_becomes_canonical(self):
        server = self.boot_with_chosen_uuids('{' + CHOSEN.upper() + '}')
        self.assertEqual(CHOSEN, server.serials['disk.eph0'])

    def test_chosen_uuids_that_look_alike(self):
        server = self.boot_with_chosen_uuids(
            CHOSEN, twin(CHOSEN), CHOSEN.upper()
        )
        promise = contract.Contract(server, {'disk': 'root'})
        server.hard_reboot()
        promise.check()
        self.assertEqual(CHOSEN, server.serials['disk.eph0'])
        self.assertEqual(5, uuid.UUID(server.serials['disk.eph1']).version)

    def test_a_chosen_uuid_gives_way_to_a_volume(self):
        server = self.boot_with_chosen_uuids(
            CHOSEN, bdms=[fake_server.volume(CHOSEN)]
        )
        contract.Contract(server, {'disk': 'root'})
        self.assertIn(CHOSEN, server.serials.values())
        self.assertNotEqual(CHOSEN, server.serials['disk.eph0'])

    def test_an_attach_that_would_collide_is_refused(self):
        server = Server.boot(self)
        volume = server.attach()
        before = server.disks
        rescue = str(uuid.uuid5(uuid.UUID(server.id), 'disk.rescue'))

        for volume_id, owner in (
            (before['disk'].serial, 'disk,'),
            (twin(before['disk.swap'].serial), 'disk.swap'),
            (twin(rescue), 'disk.rescue'),
            (twin(volume), 'vde'),
        ):
            fault = server.attempt(lambda v=volume_id: server.attach(v))
            self.assertIn(f'volume {volume_id}', fault)
            self.assertIn(f'serial of {owner}', fault)
            self.assertEqual(before, server.disks)
            self.assertNotIn(volume_id, [b.volume_id for b in server.bdms])

    def test_a_volume_swap_that_would_collide_is_refused(self):
        server = Server.boot(self)
        server.attach(self.cinder.SWAP_OLD_VOL)
        other = twin(server.serials['disk'])

        fault = server.attempt(lambda: server.swap_volume(other))

        self.assertIn(f'volume {other}', fault)
        self.assertNotIn(other, [bdm.volume_id for bdm in server.bdms])

    def test_a_volume_attached_while_shelved_cannot_change_a_serial(self):
        server = Server.boot(self)
        promise = contract.Contract(server)
        other = twin(server.serials['disk'])
        server.shelve()
        server.attach(other)

        self.assertIn(f'volume {other}', server.attempt(server.unshelve))
        server.detach(other)
        server.unshelve()

        promise.check(contract.TAGS)
