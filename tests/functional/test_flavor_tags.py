"""The ``disk_tag:`` extra specs, through the compute API."""

import json
from unittest import mock

from nova.api.metadata import base as metadata_service
from nova.policies import servers as server_policies
from nova.tests.functional.api import client
import pytest

from nova_serials.virt.serials import flavor_tags
from tests.functional import bdm_order
from tests.functional import contract
from tests.functional import test_operations as operations
from tests.rigs.nova import fake_cloud
from tests.rigs.nova import fake_server
from tests.rigs.nova.fake_server import Server
from tests.rigs.released import released_record


def specs(**by_role):
    return {f'disk_tag:{role}': tag for role, tag in by_role.items()}


SPECS = specs(root='os', ephemeral='scratch', swap='paging')
OTHER = specs(root='scratch', ephemeral='new', swap='more')
TAGS = {'disk': 'os', 'disk.eph0': 'scratch', 'disk.swap': 'paging'}


def stored(server):
    return {
        key: value
        for key, value in server.instance.system_metadata.items()
        if key.startswith('nova_serials_tag:')
    }


def lose_stored(server):
    instance = server.instance
    for key in stored(server):
        del instance.system_metadata[key]
    instance.save()


class _Cloud(fake_cloud.FakeCloud):
    def boot(self, extra_specs, **sizes):
        flavor = self.flavor(extra_spec=extra_specs, **sizes)
        return Server.boot(self, bdms=[], flavorRef=flavor)


class OneCellTest(_Cloud):
    def setUp(self):
        super().setUp()
        self.start_host('host1')
        self.start_host('host2')
        self.useFixture(bdm_order.reversed_ids())

    def test_a_plain_create_and_a_volume_that_borrows_a_tag(self):
        server = self.boot(SPECS)
        promise = contract.Contract(server, TAGS)
        document = metadata_service.get_metadata_by_instance_id(
            server.id, None, self.cell_context(server.id)
        ).lookup('/openstack/latest/meta_data.json')
        self.assertEqual(
            {server.serials[name]: [tag] for name, tag in TAGS.items()},
            {d['serial']: d['tags'] for d in json.loads(document)['devices']},
        )
        self.assertEqual({None}, {bdm.tag for bdm in server.bdms})
        self.assertEqual(
            'v=1;tag=scratch', stored(server)['nova_serials_tag:ephemeral']
        )
        recorded = released_record.read(server.instance.system_metadata)
        self.assertLessEqual(server.serials.items(), recorded.items())

        # The attach also brings back what a stale save took.
        lose_stored(server)
        volume = server.attach(tag='os')
        promise.volume_tags[volume] = promise.tags.pop('disk')
        promise.check()
        server.rescue()
        promise.check({'disk', 'disk.rescue'})
        server.unrescue()
        promise.check()

        server.detach(volume)
        promise.tags = TAGS
        promise.check(TAGS)

    @pytest.mark.slow
    def test_every_operation_after_the_flavor_has_lost_its_specs(self):
        image = self.image()
        root = fake_server.root(image)
        del root['tag']
        server = Server.boot(
            self,
            imageRef=image,
            flavorRef=self.flavor(extra_spec=SPECS),
            bdms=[
                root,
                fake_server.ephemeral('logs'),
                fake_server.ephemeral(),
            ],
        )
        promise = contract.Contract(
            server, TAGS | {'disk.eph0': 'logs', 'disk.eph1': 'scratch'}
        )
        before = stored(server)
        lose_stored(server)
        server.resize(**operations.GROWN)
        server.confirm()
        self.assertEqual({}, server.instance.flavor.extra_specs)

        for name in operations.ONE_CELL:
            for step, disks in operations.STEPS[name]:
                step(server)
                if disks is not None:
                    promise.check(disks)

        self.assertEqual(before, stored(server))
        flavor = self.flavor(**operations.GROWN)
        copy = Server.boot(
            self, bdms=[], imageRef=server.snapshot(), flavorRef=flavor
        )
        self.assertEqual(([], {}), (copy.tagged, stored(copy)))

    @pytest.mark.slow
    def test_a_resize_adds_tags_and_never_moves_one(self):
        server = self.boot(SPECS, ephemeral=0, swap=0)
        promise = contract.Contract(server, {'disk': 'os'})
        before = stored(server)
        gained = {'disk': 'os', 'disk.local': 'new', 'disk.swap': 'more'}

        for finish, after in (
            (server.revert, ['disk']),
            (server.confirm, gained),
        ):
            self.assertEqual(before, stored(server))
            server.resize(extra_spec=OTHER)
            promise.tags = gained
            promise.check(gained)
            finish()
            promise.check(after)

        # The revert of a later resize takes nothing of an earlier one.
        server.resize(swap=0, extra_spec=SPECS)
        promise.check({'disk', 'disk.local'})
        server.revert()
        promise.check(gained)

    def test_the_tenants_tags_win_and_two_ephemerals_get_none(self):
        volume = self.cinder.IMAGE_BACKED_VOL
        server = Server.boot(
            self,
            imageRef='',
            flavorRef=self.flavor(extra_spec=SPECS),
            bdms=[
                fake_server.volume(volume, boot_index=0),
                fake_server.ephemeral(),
                fake_server.ephemeral(),
                fake_server.swap('mine'),
            ],
        )

        contract.Contract(server, {'disk.swap': 'mine'})
        self.assertEqual({}, stored(server))
        # With nothing left to list, Nova's own detach must still work.
        server.resize(swap=0, extra_spec=SPECS)
        server.confirm()
        server.detach(server.attach(tag='data'))
        self.assertEqual(
            [volume], [b.volume_id for b in server.bdms if b.is_volume]
        )

    def test_bad_specs_are_refused_by_the_api_and_ignored_by_the_driver(self):
        flavor = self.flavor(extra_spec=specs(root='é ;=' + 'x' * 56))
        for wrong in (
            *(specs(swap=tag) for tag in ('', 'a/b', 'a,b', 'x' * 61)),
            specs(data='data'),
        ):
            with pytest.raises(client.OpenStackApiException, match='Valida'):
                self.api.post_extra_spec(flavor, {'extra_specs': wrong})
        # Before 2.86 the API validates no extra spec.
        with mock.patch.object(self.api, 'microversion', '2.85'):
            wrong = specs(swap='a/b', data='data')
            self.api.post_extra_spec(flavor, {'extra_specs': wrong})

        server = Server.boot(self, bdms=[], flavorRef=flavor)

        contract.Contract(server, {'disk': 'é ;=' + 'x' * 56})
        self.assertIn("Invalid tag 'a/b' in disk_tag:swap", self.log.output)

        newer = {'nova_serials_tag:root': 'v=2;tag=os'}
        server.store_record(server.record | newer)
        server.hard_reboot()
        self.assertEqual(([], newer), (server.tagged, stored(server)))
        self.assertIn('needs a newer nova-serials', self.log.output)

    def test_without_the_specs_nothing_is_read_or_stored(self):
        with mock.patch.object(
            flavor_tags, '_bdms', wraps=flavor_tags._bdms
        ) as query:
            server = self.boot({})
            server.detach(server.attach())
            server.migrate()
            server.revert()

        query.assert_not_called()
        self.assertEqual({}, stored(server))
        self.assertIsNone(server.instance.device_metadata)


@pytest.mark.slow
class CrossCellTest(_Cloud):
    NUMBER_OF_CELLS = 2

    def test_tags_cross_with_their_disks(self):
        self.flags(allow_resize_to_same_host=False, long_rpc_timeout=60)
        self.policy.set_rules(
            {server_policies.CROSS_CELL_RESIZE: '@'}, overwrite=False
        )
        self.start_host('host1', cell_name='cell1')
        self.start_host('host2', cell_name='cell2')
        server = self.boot(specs(ephemeral='scratch'), swap=0)
        first = {'disk.eph0': 'scratch'}
        # This swap has no mapping.
        gained = first | {'disk.swap': 'more'}
        promise = contract.Contract(server, first)

        for finish, after in (server.revert, first), (server.confirm, gained):
            server.resize(extra_spec=OTHER)
            promise.tags = gained
            promise.check(TAGS)
            finish()
            promise.tags = after
            promise.check()
            self.assertEqual(len(after), len(stored(server)))
