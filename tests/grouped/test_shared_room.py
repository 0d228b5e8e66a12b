"""A Ceph group in a real placement, and in Nova's scheduler and quota."""

from unittest import mock

from nova import objects
from nova.tests.fixtures import libvirt as fakelibvirt
from nova.virt.libvirt import guest
import pytest

from nova_serials.flavors import flavor_specs
from nova_serials.flavors import reports
from nova_serials.groups import spec
from nova_serials.virt.grouped import providers
from tests.rigs.ceph import cluster
from tests.rigs.nova import ceph_cloud
from tests.rigs.nova import limits
from tests.rigs.nova.grouped_cloud import ONE_GIB

GIB = 1 << 30
CLASS = flavor_specs.resource_class('ceph')
PROVIDER = providers.Share('ceph', 0).provider


class SharedRoomTest(ceph_cloud.CephCloud):
    def room(self):
        """Return the total, the reserved and the allocated gigabytes."""
        found = self._get_provider_inventory(PROVIDER)[CLASS]
        used = self._get_provider_usages(PROVIDER)[CLASS]
        return found['total'], found['reserved'], used

    def candidates(self):
        found = self.placement.get(
            f'/allocation_candidates?resources=VCPU:1&resources_A={CLASS}:1',
            version='1.36',
        ).body['provider_summaries']
        return sorted(
            h for h, u in self.compute_rp_uuids.items() if u in found
        )

    def give(self, name, *groups):
        self.drives[name].use_ceph(self.ceph, *groups, name=name)
        self.report(name)

    def health(self, name):
        context = self.computes[name].manager.rt
        (node,) = context.compute_nodes.values()
        (report,) = (r for r in reports.read(node.stats) if r.offer)
        return report.health.state, report.health.offered, report.offer.copies

    def test_the_room_counts_once_for_any_host_or_zone(self):
        quota = self.useFixture(limits.Limits(self))
        quota.register(f'class:{CLASS}', 5)
        self.flags(
            unified_limits_resource_list=['servers', f'class:{CLASS}'],
            group='quota',
        )
        self.add_host('host1')
        self.add_host('host2')
        zone = self.api.post_aggregate(
            {'aggregate': {'name': 'z', 'availability_zone': 'z'}}
        )
        self.api.add_host_to_aggregate(zone['id'], 'host2')
        self.assertEqual((100, 0, 0), self.room())
        self.assertEqual(['host1', 'host2'], self.candidates())

        most = self.grouped_flavor(root_in='ceph')
        two = self.grouped_flavor(root_in='ceph', replicas='2')
        named = self.boot(most, host='host1')
        zoned = self.boot(two, availability_zone='z')

        self.assertEqual(('host1', 'host2'), (named.host, zoned.host))
        self.assertEqual(
            ['copies2', 'copies3'],
            sorted(place.split('/')[0] for place in self.ceph.images()),
        )
        self.assertEqual((100, 0, 5), self.room())
        quota.assert_refused(lambda: self.boot(two), 5, 5, 2, f'class:{CLASS}')

        door = self.drives['host1'].door
        door.ensure(spec.VolumeSpec('own', 'ceph', GIB, replicas=2))
        (root,) = door.shared.of_server(named.id)
        door.extend(root.name, 2 * GIB)
        generations = set()
        for name in 'host2', 'host1', 'host2':
            self.report(name)
            self.assertEqual((100, 2 + 3, 5), self.room())
            found = self.placement.get(f'/resource_providers/{PROVIDER}').body
            generations.add(found['generation'])
        self.assertEqual(1, len(generations))
        self.assertIn(
            zone['uuid'],
            self._get_provider_aggregates(self.compute_rp_uuids['host2']),
        )

        named.delete()
        self.report('host2')
        self.assertEqual((100, 2, 2), self.room())

    def test_a_host_that_cannot_use_it_leaves_the_room_to_the_others(self):
        self.add_host('host1')
        self.add_host('host2')
        flavor = self.grouped_flavor(root_in='ceph')

        self.give('host2', cluster.group(capacity='200G'))
        self.report('host1')
        self.assertEqual((200, 0, 0), self.room())

        self.libvirts_secret.side_effect = fakelibvirt.make_libvirtError(
            fakelibvirt.libvirtError,
            'no such secret',
            error_code=fakelibvirt.VIR_ERR_NO_SECRET,
        )
        self.report('host2')
        self.libvirts_secret.side_effect = None
        self.report('host1')
        self.assertEqual(('ok', False, ()), self.health('host2'))
        self.assertEqual(['host1'], self.candidates())
        self.assertEqual((200, 0, 0), self.room())
        self.boot(flavor, host='host2', status='ERROR')

        self.give('host2')
        self.report('host1')
        self.assertEqual(['host1'], self.candidates())
        self.assertEqual((100, 0, 0), self.room())

    @pytest.mark.periodic
    def test_an_unavailable_group_gets_no_server_and_keeps_its_room(self):
        self.add_host(fast=[ONE_GIB])

        with self.ceph.frozen(cluster.MONITOR):
            self.report()
            self.assertEqual(('unavailable', True, ()), self.health('host1'))
            self.assertEqual([], self.candidates())
            self.assertEqual((100, 0, 0), self.room())
            self.boot(self.grouped_flavor(root_in='fast'))

        self.wait(lambda: self.report() or self.candidates(), 'Ceph')

    @pytest.mark.periodic
    def test_a_host_with_a_private_secret_and_no_guest_yet_offers_it(self):
        self.libvirts_secret.return_value.value.side_effect = (
            fakelibvirt.make_libvirtError(
                fakelibvirt.libvirtError,
                'the secret is private',
                error_code=fakelibvirt.VIR_ERR_INVALID_SECRET,
            )
        )
        # As Nova 31 has it until it finds a guest.
        with mock.patch.object(guest, 'libvirt', None):
            self.add_host()

        self.assertEqual(['host1'], self.candidates())

    @pytest.mark.periodic
    def test_one_name_is_one_group(self):
        self.shared_groups = (cluster.group(copies=(3,)),)
        self.add_host('host1')
        self.shared_groups = (cluster.group(copies=(2,), capacity='900G'),)
        self.add_host('host2')
        self.assertEqual(['host1'], self.candidates())
        self.assertEqual(('ok', False, ()), self.health('host2'))
        self.assertEqual((100, 0, 0), self.room())

        self.give('host2', cluster.group(copies=(3, 2)))
        self.assertEqual(['host1', 'host2'], self.candidates())

    @pytest.mark.periodic
    def test_a_flavor_that_pays_wrongly_is_told_its_specs(self):
        self.add_host()
        for copies in flavor_specs.LOCAL, 2:
            wrong = self.grouped_flavor(
                root_in='ceph', shared={'ceph': copies}
            )
            server = self.boot(wrong, status='ERROR')
            self.assertIn(
                f'set resources_CEPH:{CLASS}=3',
                server.show()['fault']['message'],
            )
        self.assertEqual([], self.ceph.images())

    @pytest.mark.periodic
    def test_a_resize_pays_for_what_was_reserved(self):
        self.flags(allow_resize_to_same_host=True)
        self.add_host(fast=[3 * ONE_GIB] * 2)
        roles = {'root_in': 'ceph', 'ephemeral_in': 'fast'}
        server = self.boot(self.grouped_flavor(1, 1, **roles))
        door = self.drives['host1'].door
        door.extend(door.shared.of_server(server.id)[0].name, 2 * GIB)
        self.report()
        self.assertEqual((100, 3, 3), self.room())

        server.resize_to(self.grouped_flavor(3, 1, **roles))
        server.act('confirmResize')
        self.wait(lambda: self.report() or self.room() == (100, 0, 9), 'room')

    @pytest.mark.periodic
    def test_another_host_finishes_the_delete_of_one_that_is_down(self):
        self.add_host('host1')
        self.add_host('host2')
        flavor = self.grouped_flavor(root_in='ceph', replicas='1')
        gone, staying = (self.boot(flavor, host='host1') for _ in range(2))
        # Nova calls it "cleaned" from now on.
        gone.rebuild()
        self.wait(lambda: len(self.ceph.images()) == 2, 'the old image to go')
        service = objects.Service.get_by_compute_host(
            self.cell_context(gone.id), 'host1'
        )
        self.api.put_service(service.uuid, {'forced_down': True})
        gone.delete()
        self.assertEqual(2, len(self.ceph.images()))

        self.restart_host('host2')

        self.wait(lambda: len(self.ceph.images()) == 1, 'the removal')
        self.assertIn(staying.id, self.ceph.images()[0])
