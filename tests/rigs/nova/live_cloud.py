"""Rig 1 with groups, and two hosts that can migrate a server live.

Each host has its own directories of servers. A test plays libvirt's part in a
migration, step by step, on the two fake domains.
"""

import json
import os
import sys
from unittest import mock

import fixtures
from nova import objects
from nova.compute import manager as compute_manager
import nova.conf
from nova.tests.fixtures import libvirt as fakelibvirt
from nova.virt.libvirt import driver as libvirt_driver
from nova.virt.libvirt import utils as libvirt_utils

from nova_serials.moves.hosts import journal
from nova_serials.moves.hosts import recoverer
from nova_serials.virt.grouped.live import live_departure
from nova_serials.virt.grouped.live import live_facts
from nova_serials.virt.grouped.moving import recovering
from tests.rigs.drives import loop_devices
from tests.rigs.nova import fake_libvirt
from tests.rigs.nova import grouped_cloud

CONF = nova.conf.CONF

HOSTS = SOURCE, DESTINATION = 'host1', 'host2'
RUNNING, PAUSED = fakelibvirt.VIR_DOMAIN_RUNNING, fakelibvirt.VIR_DOMAIN_PAUSED
#: Room for two roots, as an evacuation to the destination claims.
MIB = 2200
PASSWORD = 'open sesame'
_SPOT = (4 << 20) - 8
_STOCK = libvirt_driver.LibvirtDriver


class Killed(BaseException):
    """It passes the handlers of failures, as a kill does."""


def failure(domain=fakelibvirt.VIR_FROM_QEMU, code=9):
    return fakelibvirt.make_libvirtError(
        fakelibvirt.libvirtError,
        'It failed',
        error_code=code,
        error_domain=domain,
    )


def _calling_host():
    """The hosts share one configuration, so only the stack tells."""
    frame = sys._getframe()
    while frame := frame.f_back:
        owner = frame.f_locals.get('self')
        if type(owner).__module__.startswith('nova_serials.'):
            owner = vars(owner).get('_driver', owner)
        if isinstance(owner, _STOCK):
            return owner.virtapi._compute.host
    return None


class Libvirt:
    """The steps of a migration, in libvirt's order."""

    def __init__(self, cloud, source, xml):
        self._cloud = cloud
        self.source = source
        links = (str(cloud.drives[host].directory) for host in HOSTS)
        self.destination = cloud.connection(DESTINATION).defineXML(
            xml.replace(*links)
        )
        self._state = source.state()[0]
        self._become(self.destination, PAUSED, 2)
        self.destination.persistent = False

    @staticmethod
    def _become(domain, state, reason):
        domain._state, domain.reasons = state, {state: reason}

    def end_copy(self):
        self._cloud.write(DESTINATION, self._cloud.read(SOURCE))
        self._become(self.source, PAUSED, 2)
        self.destination.persistent = True

    def run_there(self):
        self.end_copy()
        self._become(self.destination, self._state, 1)
        self._cloud.write(DESTINATION, b'moved')

    def succeed(self):
        self.run_there()
        self.source.destroy()
        self.source.undefine()
        self.source.complete_job()

    def fail(self, *error):
        self.destination.destroy()
        self.destination.undefine()
        raise failure(*error)

    def resume_here(self):
        self._become(self.source, RUNNING, 6)

    def break_post_copy(self):
        self.run_there()
        self._become(self.source, PAUSED, 13)
        self._become(self.destination, RUNNING, 11)
        self.source._job_type = fakelibvirt.VIR_DOMAIN_JOB_UNBOUNDED


class LiveCloud(grouped_cloud.GroupedCloud):
    def setUp(self):
        super().setUp()
        self._separate_hosts()
        self._fake_cinder()
        self._replace(recoverer, FIRST_PAUSE=0.2, LONGEST_PAUSE=1)
        self.ssh = recovering._SSH
        self.flags(live_migration_wait_for_vif_plug=False, group='compute')
        for host in HOSTS:
            self.add_host(host, fast=[MIB])
            self.addCleanup(self.kill, host)
        self.port = self.neutron.port_1['id']
        self.server = self.boot(
            self.grouped_flavor(root_in='fast'),
            networks=[{'port': self.port}],
            host=SOURCE,
        )
        self.volume = self.server.attach()
        self.write(SOURCE, b'stayed')

    def _replace(self, target, **values):
        for name, value in values.items():
            self.useFixture(fixtures.MockPatchObject(target, name, value))

    def _separate_hosts(self):
        def path(instance, relative=False):
            host = _calling_host()
            if relative or not host:
                return stock(instance, relative)
            return self.directory_of(host, instance.uuid)

        stock = libvirt_utils.get_instance_path
        self._replace(
            libvirt_utils,
            get_instance_path=path,
            get_instance_path_at_destination=lambda i, data=None: path(i),
        )
        self._replace(
            _STOCK,
            _check_shared_storage_test_file=lambda *args: False,
            _assert_dest_node_has_enough_disk=lambda *args: None,
            _qemu_monitor_announce_self=lambda *args: None,
            get_volume_connector=lambda driver, instance: {
                'host': driver.virtapi._compute.host
            },
        )

    def _fake_cinder(self):
        def connection(*args):
            found = stock(*args)
            found['data']['auth_password'] = PASSWORD
            return found

        stock = self.cinder._find_connection_info
        self._replace(self.cinder, _find_connection_info=connection)

    # What the hosts have.

    def directory_of(self, host, server):
        parent = os.path.join(CONF.instances_path, host)
        os.makedirs(parent, exist_ok=True)
        return os.path.join(parent, server)

    def domain(self, host):
        return self.connection(host)._vms.get(self.server.instance.name)

    def _disk(self, host):
        links = self.drives[host].directory / 'links'
        return str(next(links.glob(f'{self.server.id}*/disk')))

    def write(self, host, text):
        loop_devices.write(self._disk(host), text.ljust(16), _SPOT)

    def read(self, host):
        return loop_devices.read(self._disk(host), _SPOT, 16).strip(b' \0')

    def entries(self, host):
        return self.computes[host].driver._journal.entries()

    @property
    def migration(self):
        found = objects.MigrationList.get_by_filters(
            self.server.cloud.cell_context(self.server.id),
            {'migration_type': 'live-migration'},
        )
        return max(found, key=lambda each: each.id)

    # What happens to them.

    def migrate(self, play, killed=False):
        """Return when Nova's thread on the source has ended.

        :param play: is given a ``Libvirt``.
        :param killed: the source's nova-compute dies during the play.
        """

        def migrate_to(domain, uri, params, flags):
            play(Libvirt(self, domain, params['destination_xml']))

        def die(departure, *args):
            with departure._working:
                raise Killed

        def whole(*args, **kwargs):
            try:
                stock(*args, **kwargs)
            except Killed:
                pass
            finally:
                ended.append(True)

        manager, ended = compute_manager.ComputeManager, []
        stock = manager._do_live_migration
        end = die if killed else live_departure.Departure.end
        if killed:
            self.computes[SOURCE].driver._recoverer.stop()
        with (
            mock.patch.object(manager, '_do_live_migration', whole),
            mock.patch.object(
                fake_libvirt.Domain, 'migrateToURI3', migrate_to
            ),
            mock.patch.object(live_departure.Departure, 'end', end),
        ):
            request = {'host': DESTINATION, 'block_migration': 'auto'}
            self.api.post_server_action(
                self.server.id, {'os-migrateLive': request}
            )
            self.wait(lambda: ended, 'the migration')

    def kill(self, host):
        """It recovers nothing and answers nothing, until it is restarted."""
        driver = self.computes[host].driver
        driver._recoverer.stop()
        self.wait(
            lambda: (
                not any(
                    server.alarm
                    for server in list(driver._recoverer._servers.values())
                )
            ),
            'the recoverer to stop',
        )

    def cut_power(self, host):
        self.kill(host)
        self.set_down(host, True)
        if domain := self.domain(host):
            domain.reasons = {}
            domain._job_type = fakelibvirt.VIR_DOMAIN_JOB_NONE
            domain.destroy()
            if not domain.persistent:
                domain.undefine()

    def set_down(self, host, down):
        (service,) = self.api.get_services(binary='nova-compute', host=host)
        self.api.put_service(service['id'], {'forced_down': down})

    def bring_back(self, host):
        self.restart_host(host)
        self.set_down(host, False)

    def cut_network(self, cut=True):
        self._replace(recovering, _SSH=('false',) if cut else self.ssh)

    def answer_as_the_last_release(self):
        said = 'echo This is not a list of grouped disks >&2'
        self._replace(recovering, _SSH=('sh', '-c', said))

    def evacuate(self):
        # Unlike Cinder, the fake allows a server only one connected host.
        for each in self.cinder.volume_to_attachment[self.volume].values():
            each['connector'] = None
        self.server.act('evacuate', {}, 'SHUTOFF')

    def lose_patience(self):
        self._replace(live_facts, QUIET_SECONDS=0, OVERDUE_SECONDS=0)

    def wait_for_obstacle(self, host, text):
        obstacles = self.computes[host].driver._recoverer.obstacles
        self.wait(lambda: text in str(obstacles), f'{host} to say {text!r}')

    def give_up_on_the_other(self, host):
        """Do as ``disk recover`` does, and return the plan."""
        own = self.computes[host].driver._recoverer
        (entry,) = self.entries(host)
        plan, forced = own.plan(entry)
        self.assertTrue(plan.waits, plan)
        return own.recover(entry, forced.digest)

    # How it ends.

    def wait_for_the_end(self, *hosts):
        self.wait(
            lambda: not any(map(self.entries, hosts or HOSTS)),
            'the recovery',
        )
        if not hosts:
            self.assertEqual([], journal.of_all_hosts(CONF.instances_path))

    def is_empty(self, host):
        directory = self.directory_of(host, self.server.id)
        self.assertEqual(
            ([], False, {}),
            (
                self.volumes(host),
                os.path.exists(directory),
                self.connection(host)._vms,
            ),
        )

    def lives_on(self, host, data, status='ACTIVE'):
        instance, migration = self.server.instance, self.migration
        state = PAUSED if status == 'PAUSED' else RUNNING
        self.assertEqual(
            (host, host, status, None, state, None, state, data),
            (
                *(instance.host, instance.node, self.server.show()['status']),
                *(instance.task_state, instance.power_state),
                instance.migration_context,
                *(self.domain(host).state()[0], self.read(host)),
            ),
        )
        ends = (
            ['completed'] if host == DESTINATION else ['failed', 'cancelled']
        )
        self.assertIn(migration.status, ends)
        self.is_charged_to(host)
        self._has_the_port_and_the_volume(host)

    def is_charged_to(self, *hosts):
        self.assertEqual(
            ({self.compute_rp_uuids[host] for host in hosts}, {}),
            (
                set(self._get_allocations_by_server_uuid(self.server.id)),
                self._get_allocations_by_server_uuid(self.migration.uuid),
            ),
        )

    def _has_the_port_and_the_volume(self, host):
        bindings = self.neutron._port_bindings[self.port]
        self.assertEqual(
            {host: 'ACTIVE'}, {h: b['status'] for h, b in bindings.items()}
        )
        port = self.neutron.show_port(self.port)['port']
        self.assertEqual(host, port['binding:host_id'])
        (attachment,) = self.cinder.volume_to_attachment[self.volume].values()
        (bdm,) = (bdm for bdm in self.server.bdms if bdm.is_volume)
        data = json.loads(bdm.connection_info)['data']
        self.assertEqual(
            (host, attachment['id'], attachment['id'], PASSWORD),
            (
                *(attachment['connector']['host'], bdm.attachment_id),
                *(data['attachment_id'], data['auth_password']),
            ),
        )

    def ends_on(self, host, data, status='ACTIVE'):
        self.wait_for_the_end()
        self.lives_on(host, data, status)
        self.is_empty(SOURCE if host == DESTINATION else DESTINATION)
