"""What a real nova-compute reports, as the lists of every host show it."""

import functools
import os
import shlex
import shutil
from unittest import mock
import uuid

import fixtures
from nova import objects
from nova.cmd import manage
import nova.conf
import pytest

from nova_serials import exceptions
from nova_serials.groups import spec
from nova_serials.volumes import keys
from tests.rigs.drives import encrypted
from tests.rigs.drives.write_faults import failing
from tests.rigs.nova import ceph_cloud
from tests.rigs.nova import fleet_commands
from tests.rigs.nova import grouped_cloud
from tests.rigs.nova.grouped_cloud import ONE_GIB

CONF = nova.conf.CONF
SIZES = ('name', 'policy', 'state', 'total', 'free', 'largest', 'empty_disks')


class _Fleet(grouped_cloud.GroupedCloud):
    def listed(self, option='', *, columns, command='group list'):
        code, rows, err = fleet_commands.run(self, f'{command} {option}')
        self.assertEqual(0, code, err)
        return [tuple(map(row.get, columns)) for row in rows]

    def audit(self):
        for name in self.drives:
            self.report(name)
        return fleet_commands.audit(self)

    def found(self):
        return [(row['status'], row['server']) for row in self.audit()]

    def set_service(self, host, **body):
        (service,) = self.api.get_services(binary='nova-compute', host=host)
        self.api.put_service(service['id'], body)

    def live_a_life(self, flavor):
        """Audit before and after each step that makes or removes volumes."""
        found, audits = [], []

        def audited(step):
            @functools.wraps(step)
            def wrapper(*args, **kwargs):
                found.extend(self.audit())
                result = step(*args, **kwargs)
                found.extend(self.audit())
                audits.append(step.__name__)
                return result

            return wrapper

        steps = {'spawn', 'finish_migration', 'destroy'}
        for compute in self.computes.values():
            for name in steps:
                step = audited(getattr(compute.driver, name))
                self.useFixture(
                    fixtures.MockPatchObject(compute.driver, name, step)
                )
        server = self.boot(flavor, host='host1')
        for step in (
            *(server.migrate, server.confirm, server.rebuild),
            *(server.shelve, server.unshelve, server.delete),
        ):
            found += self.audit()
            step()
        self.assertEqual([], found + self.audit())
        self.assertEqual(steps, set(audits))


class FleetTest(_Fleet):
    def test_room_and_failures_reach_the_list(self):
        self.add_host(Safe=[ONE_GIB], fast=[])
        host = self.drives['host1']
        dying = host.add_mortal_disk(ONE_GIB + 100)
        self.write_groups('host1', host.members | {'fast': [dying]})
        self.restart_host()
        self.wait_for_eraser()
        server = self.boot(self.grouped_flavor(root_in='fast'))
        self.cell = self.cell_context(server.id)

        self.assertEqual(
            sorted(host.rows('group', 'list', columns=' '.join(SIZES))),
            sorted(self.listed(columns=SIZES)),
        )
        self.assertEqual(
            [('host1', 'Safe')],
            self.listed('--fits=1G', columns=('host', 'name')),
        )
        # The scheduler takes each such key for room.
        (node,) = objects.ComputeNodeList.get_all(self.cell)
        self.assertEqual(
            {'disk_group:fast', 'disk_group:safe'},
            {key for key in node.stats if key.startswith('disk_group:')},
        )

        host.door.ensure(spec.VolumeSpec('old', 'Safe', 8 << 20))
        reporter = self.computes['host1'].driver._reporter
        with mock.patch.object(reporter.eraser, 'notice'):
            host.cli('volume', 'delete', 'old', '--no-wait')
            host.kill(dying)
            self.report()
        health = ('state', 'offered', 'lost_volumes', 'to_erase')
        self.assertEqual(
            [('degraded', True, 1, 0), ('ok', True, 0, 8 << 20)],
            self.listed(columns=health),
        )
        self.assertEqual(
            [('lost', 'host1', server.id, 'disk', self.api.project_id)],
            self.listed(
                command='volume list',
                columns=('state', 'host', 'server', 'server_disk', 'project'),
            ),
        )
        self.assertEqual([('lost', server.id)], self.found())

        with mock.patch.object(
            reporter._volumes, 'overview', side_effect=exceptions.Error('no')
        ):
            self.report()
        self.assertEqual(
            [('unknown', True, None, None)] * 2, self.listed(columns=health)
        )
        self.assertEqual([], self.listed('--fits=1M', columns=health))
        code, rows, err = fleet_commands.run(self, 'volume list')
        self.assertEqual((1, ['lost']), (code, [r['state'] for r in rows]))
        self.assertIn('cannot be read on host1', err)

    def test_the_audit_finds_what_does_not_match_and_its_fix_works(self):
        self.add_host(fast=[2200])
        drives = self.drives['host1']
        server = self.boot(self.grouped_flavor(root_in='fast'))
        drives.door.ensure(spec.VolumeSpec('by-hand', 'fast', 8 << 20))
        self.assertEqual([], self.audit())

        url = f'/allocations/{server.id}'
        self.assertEqual(204, self.placement.delete(url).status)
        (row,) = self.audit()
        self.assertEqual(('unpaid', 1 << 30), (row['status'], row['size']))
        *words, consumer, force = shlex.split(row['fix'].split('"')[1])
        self.assertEqual(['heal_allocations', '--instance'], words[2:])
        healed = manage.PlacementCommands().heal_allocations(
            instance_uuid=consumer, force=force == '--force'
        )
        self.assertEqual((0, []), (healed, self.audit()))

        gone = str(uuid.uuid4())
        for owner in gone, server.id:
            name = f'nova-{owner}-0123abcd-disk'
            drives.door.ensure(spec.VolumeSpec(name, 'fast', 8 << 20))
            self.assertEqual([('unpaid', owner)], self.found())
            drives.cli('volume', 'delete', name)
        self.assertEqual([], self.audit())

    @pytest.mark.periodic
    def test_a_server_whose_volume_has_vanished(self):
        self.add_host(fast=[1100])
        server = self.boot(self.grouped_flavor(root_in='fast'))
        (name,) = self.volumes()

        self.drives['host1'].door.delete(name)
        self.assertEqual([name], [row['volume'] for row in self.audit()])
        shutil.rmtree(os.path.join(CONF.instances_path, server.id))
        self.assertEqual([('lost', server.id)], self.found())

        server.rebuild()
        self.assertEqual([], self.audit())

    @pytest.mark.periodic
    def test_a_servers_life_raises_no_alarm(self):
        for name in 'host1', 'host2':
            self.add_host(name, fast=[2200])
        self.flags(allow_resize_to_same_host=False)
        self.live_a_life(self.grouped_flavor(0, 0, 8, swap_in='fast'))

    @pytest.mark.periodic
    def test_an_evacuation_is_no_alarm_while_its_source_is_down(self):
        for name in 'host1', 'host2':
            self.add_host(name, fast=[1100])
        server = self.boot(self.grouped_flavor(root_in='fast'), host='host1')
        self.set_service('host1', forced_down=True)
        server.act('evacuate', {}, 'SHUTOFF')
        self.report('host2')

        self.assertEqual([], fleet_commands.audit(self))
        self.assertEqual(
            [('host1', 'down'), ('host2', 'up')],
            self.listed(columns=('host', 'host_state')),
        )
        self.restart_host('host1')
        self.set_service('host1', forced_down=False)
        self.assertEqual([], self.audit())

    @pytest.mark.periodic
    def test_a_cordon_a_failing_drive_and_a_secret_reach_the_lists(self):
        self.add_host(fast=[2200])
        drives = self.drives['host1']
        (drive,) = drives.members['fast']
        self.assertEqual([('unused',)], self.listed(columns=['secret']))
        server = self.boot(
            self.grouped_flavor(root_in='fast', encrypted='true')
        )
        self.assertEqual([('ok',)], self.listed(columns=['secret']))
        self.assertEqual(1, len(self.listed('--fits=1M', columns=SIZES)))
        self.set_service('host1', status='disabled')
        self.assertEqual([], self.listed('--fits=1M', columns=SIZES))

        os.remove(keys.path_of(CONF.replicas.state_path))
        drives.groups.cordon(drive, True)
        with failing(drives, drive):
            drives.cli('group', 'retest', drive)
            self.report()

        self.assertEqual(
            [(['host disabled', 'secret missing', '1 cordoned'],)],
            self.listed(columns=['remarks']),
        )
        self.assertEqual(
            [('failing', server.id)],
            self.listed(command='volume list', columns=('state', 'server')),
        )


@pytest.mark.periodic
class SharedFleetTest(_Fleet, ceph_cloud.CephCloud):
    def setUp(self):
        super().setUp()
        self.add_host('host1')
        self.add_host('host2')
        self.flags(allow_resize_to_same_host=False)

    def test_a_servers_life_raises_no_alarm(self):
        self.live_a_life(self.grouped_flavor(0, 0, 8, swap_in='ceph'))

    def test_a_missing_secret_and_a_missing_allocation(self):
        encrypted.give_group_secret(self.drives['host1'])
        self.report('host1')
        server = self.boot(
            self.grouped_flavor(root_in='ceph', encrypted='true')
        )
        self.assertEqual([], self.audit())
        self.assertEqual(
            [('*', 'ok'), ('host2', 'missing')],
            self.listed(columns=('host', 'secret')),
        )

        self.placement.delete(f'/allocations/{server.id}')
        self.assertEqual([('unpaid', server.id)], self.found())
