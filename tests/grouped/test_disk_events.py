"""What a tenant reads in the event list while a drive dies under a server."""

import dataclasses
import json
from unittest import mock

from nova import objects
import oslo_messaging
import pytest

from nova_serials.replicas.rules import model as sets
from nova_serials.servers import disk_lists
from nova_serials.virt.grouped import disks as group_disks
from tests.rigs.nova import grouped_cloud
from tests.rigs.nova.grouped_cloud import ONE_GIB

LOST, DEGRADED, RECREATED, HEALTHY = (
    f'disk {word}: disk.swap'
    for word in ('lost', 'degraded', 'recreated', 'healthy')
)


class DiskEventsTest(grouped_cloud.GroupedCloud):
    def setUp(self):
        super().setUp()
        self.add_host(safe=[ONE_GIB], fast=[])
        self.host, self.disks = self.drives['host1'], []
        self.plug()
        flavor = self.grouped_flavor(1, 0, 8, root_in='safe', swap_in='fast')
        self.server = self.boot(flavor)
        (self.volume,) = (n for n in self.volumes() if n.endswith('swap'))

    @property
    def driver(self):
        return self.computes['host1'].driver

    def plug(self):
        self.disks.append(self.host.add_mortal_disk(ONE_GIB))
        self.write_groups('host1', self.host.members | {'fast': self.disks})
        self.restart_host()
        self.wait_for_eraser()

    def entries(self):
        actions = self.api.get_instance_actions(self.server.id)
        return [a for a in actions[::-1] if a['action'].startswith('disk ')]

    def told(self):
        self.report()
        return [entry['action'] for entry in self.entries()]

    def test_each_change_is_told_once_and_names_only_the_disk(self):
        self.assertEqual([], self.told())
        self.server.act('os-stop', None, 'SHUTOFF')

        self.host.kill(self.disks[0])
        self.assertEqual([LOST], self.told())
        self.plug()
        self.assertEqual([LOST], self.told())
        stale = self.host.door.overview()
        # No periodic task sees it before it is formatted.
        self.host.door.recreate(self.volume)
        self.server.act('os-start', None, 'ACTIVE')
        self.driver._events.examine(stale)
        self.assertEqual([LOST, RECREATED, HEALTHY], self.told())
        self.host.kill(self.disks[1])
        self.assertEqual([LOST, RECREATED, HEALTHY, LOST], self.told())

        path = f'/servers/{self.server.id}/os-instance-actions/'
        for entry in self.entries():
            shown = self.api.api_get(path + entry['request_id']).body
            self.assertEqual([], shown['instanceAction']['events'])
            for private in ('host1', 'fast', '/dev/', self.volume):
                self.assertNotIn(private, json.dumps(shown))

    @pytest.mark.periodic
    def test_a_write_that_times_out_is_neither_lost_nor_repeated(self):
        start = objects.InstanceAction.action_start

        def unanswered(*args, **kwargs):
            start(*args, **kwargs)
            raise oslo_messaging.MessagingTimeout('late')

        self.host.kill(self.disks[0])
        for fault, told in (
            (oslo_messaging.MessagingTimeout('down'), []),
            (unanswered, [LOST]),
        ):
            with mock.patch.object(
                objects.InstanceAction, 'action_start', side_effect=fault
            ):
                self.assertEqual(told, self.told())
        self.assertEqual([LOST], self.told())

        self.plug()
        self.host.door.recreate(self.volume)
        self.assertEqual([LOST, RECREATED], self.told())
        self.restart_host()
        self.server.act('reboot', {'type': 'HARD'}, 'ACTIVE')
        self.assertEqual([LOST, RECREATED, HEALTHY], self.told())

    @pytest.mark.periodic
    def test_a_copy_that_the_server_has_left_is_not_its_disk(self):
        context = self.cell_context(self.server.id)
        instance = objects.Instance.get_by_uuid(context, self.server.id)
        directory = group_disks.directory_of(instance)
        listed = disk_lists.load(directory)
        self.host.kill(self.disks[0])
        overview = self.host.door.overview()

        disk_lists.save(directory, {'disk': listed['disk']})
        self.driver._events.examine(overview)
        disk_lists.save(directory, listed)
        instance.host = 'host2'
        instance.save()
        self.driver._events.examine(overview)

        self.assertEqual([], self.entries())

    @pytest.mark.periodic
    def test_a_mirror_is_healthy_only_with_all_of_its_replicas(self):
        """This machine may have no md, so the mirror is a stand-in."""
        context = self.cell_context(self.server.id)
        instance = objects.Instance.get_by_uuid(context, self.server.id)
        directory = group_disks.directory_of(instance)
        swap = disk_lists.load(directory)['disk.swap']
        swap = dataclasses.replace(swap, replicas=2)
        disk_lists.save(directory, {'disk.swap': swap})
        real = self.host.door.overview()

        def told_of(*states, device='/dev/md0'):
            replicas = tuple(
                sets.Replica(str(number), state, disk=f'/dev/sd{number}')
                for number, state in enumerate(states)
            )
            known = tuple((replica.id, 'guid') for replica in replicas)
            mirror = sets.ReplicaSet(
                *(self.volume, 'uid', 'fast', swap.size, False, 2),
                sets.Spec(len(states), len(states), 1, known),
                sets.Status(
                    sets.HEALTHY if device else sets.OFFLINE, known, replicas
                ),
                device=device,
            )
            overview = dataclasses.replace(real, mirrors=(mirror,))
            events = self.driver._events
            with mock.patch.object(
                events._volumes, 'overview', return_value=overview
            ):
                events.examine(overview)
            return [entry['action'] for entry in self.entries()]

        good, off = sets.HEALTHY, sets.OFFLINE
        self.assertEqual([], told_of(off, off, device=None))
        self.assertEqual([DEGRADED], told_of(good, sets.DEGRADED))
        self.assertEqual([DEGRADED], told_of(off, off, device=None))
        self.assertEqual([DEGRADED], told_of(good, sets.FAILED))
        self.assertEqual([DEGRADED], told_of(good))
        self.assertEqual([DEGRADED, HEALTHY], told_of(good, good))
