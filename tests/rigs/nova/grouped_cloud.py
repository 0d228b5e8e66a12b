"""Rig 1 with real RAW groups, on loop devices.

Its hosts share their instances directory, as on NFS. The volumes, the tools
that fill them, Nova's privileged helper and ``volume receive`` are real; the
guests and SSH are not.
"""

import contextlib
import os
import pathlib
import shlex
import sys
import types
from unittest import mock

import fixtures
from lxml import etree
import nova.conf
from nova.db.main import api as db_api
from nova.tests import fixtures as nova_fixtures
from nova.virt.libvirt import driver as libvirt_driver
from oslo_concurrency import processutils

from nova_serials.flavors import flavor_specs
from nova_serials.moves.hosts import journal
from nova_serials.virt.grouped.cold import cold_records
from nova_serials.virt.grouped.moving import recovering
from nova_serials.volumes import eraser
from tests.rigs import manual_settings
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.nova import fake_cloud
from tests.rigs.nova import fake_server
from tests.rigs.nova import nova_helper

CONF = nova.conf.CONF

IMAGE = b'the image ' * 1000 + bytes(240)
#: A RAW drive of so many MiB has just 1 GiB for volumes.
ONE_GIB = 1024 + 2

_STOCK = libvirt_driver.LibvirtDriver
_REAL = {
    '_create_image': _STOCK._create_image,
    '_create_ephemeral': staticmethod(_STOCK._create_ephemeral),
}
_NOVA_SERIALS = os.path.join(os.path.dirname(sys.executable), 'nova-serials')


def _fetch_image(context, target, image_id, trusted_certs=None):
    pathlib.Path(target).write_bytes(IMAGE)


def _ssh_execute(dest, *command, **kwargs):
    return processutils.execute(*command)


class GroupedCloud(fake_cloud.FakeCloud):
    def setUp(self):
        # Nova's tests forbid /sys, where the drives are found, and its helper.
        for name in ('SysFsPoisonFixture', 'PrivsepNoHelperFixture'):
            self.useFixture(
                fixtures.MockPatchObject(nova_fixtures, name, fixtures.Fixture)
            )
        self.directory = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        self.drives = {}
        super().setUp()
        # Casts are calls here, and a move copies gigabytes inside one.
        self.flags(rpc_response_timeout=600)
        self.flags(default_ephemeral_format='ext4')
        self.flags(
            receive_command='receive',
            migration_network_is_encrypted=True,
            group='grouped_disks',
        )
        nova_helper.start()
        self._fake_ssh()
        self._fake_uploads()
        self._fake_attachment_list()
        self._keep_threads_in_their_cell()

    def _setup_scheduler_service(self):
        manual_settings.apply(self, 'install', 'filter_scheduler')
        return self.start_service('scheduler')

    def _fake_storage(self):
        super()._fake_storage()
        for name, real in _REAL.items():
            self.useFixture(fixtures.MockPatchObject(_STOCK, name, real))
        self.useFixture(
            fixtures.MonkeyPatch(
                'nova.virt.libvirt.utils.fetch_image', _fetch_image
            )
        )
        # The disks that are not grouped stay make-believe.
        self.useFixture(
            fixtures.MockPatchObject(
                nova_fixtures.LibvirtImageBackendFixture, '_fake_cache'
            )
        )

    def _fake_uploads(self):
        """Nova's fake Glance keeps no upload. Serve what a fetch would."""
        update = self.glance.update

        def upload(context, image_id, metadata, data=None, **kwargs):
            if data:
                self.glance._imagedata[image_id] = IMAGE
                metadata = metadata | {'disk_format': 'raw'}
            return update(context, image_id, metadata, **kwargs)

        self.glance.update = upload

    def _keep_threads_in_their_cell(self):
        """Nova's fixture gives a thread whichever cell another has in use."""
        if self.NUMBER_OF_CELLS == 1:
            cell = db_api.get_context_manager.__self__._default_ctxt_mgr
            self.useFixture(
                fixtures.MockPatchObject(
                    db_api,
                    'get_context_manager',
                    lambda context: (
                        getattr(context, 'db_connection', None) or cell
                    ),
                )
            )

    def _fake_attachment_list(self):
        def listed(search_opts):
            return [
                types.SimpleNamespace(
                    id=each['id'],
                    volume_id=volume,
                    instance=each['instance_uuid'],
                )
                for volume, some in self.cinder.volume_to_attachment.items()
                for each in some.values()
                if search_opts['all_tenants']
            ]

        client = mock.Mock()
        client.attachments.list = listed
        self.useFixture(
            fixtures.MockPatch(
                'nova.volume.cinder.cinderclient', return_value=client
            )
        )

    def _fake_ssh(self):
        config = self.directory / 'instances.conf'
        config.write_text(f'[DEFAULT]\ninstances_path={CONF.instances_path}')
        self.receiver = [_NOVA_SERIALS, 'volume', 'receive']
        self.receiver.append(f'--config-file={config}')
        script = f'exec {shlex.join(self.receiver)}'
        self.useFixture(
            fixtures.MockPatchObject(
                recovering, '_SSH', ('sh', '-c', script, 'ssh')
            )
        )
        self.useFixture(
            fixtures.MonkeyPatch('nova.utils.ssh_execute', _ssh_execute)
        )

    def add_host(
        self,
        name='host1',
        strategy='spreadout',
        cell=None,
        throttled=(),
        **groups,
    ):
        """Start a host with RAW groups: ``fast=[MiB, MiB]``.

        The drives of the groups in ``throttled`` can be made slow.
        """
        address = f'127.0.0.{len(self.drives) + 1}'
        drives = self.drives[name] = loop_devices.Host(
            self.directory / address
        )
        drives.address = address
        self.addCleanup(drives.__exit__)
        drives.members = {
            group: [
                drives.add_disk(mib, slow=group in throttled) for mib in sizes
            ]
            for group, sizes in groups.items()
        }
        self.write_groups(name, drives.members, strategy)
        self._add_shared_groups(name)
        self._configure(name)
        self.start_host(name, cell_name=cell)
        # Nova 34's tests do not wait for a service to stop.
        self.addCleanup(lambda: self._eraser(name).stop())
        self._give_address(name)
        self.wait_for_eraser(name)

    def _add_shared_groups(self, name):
        pass

    def _eraser(self, name):
        """The stock driver has none, and gets one that is idle."""
        reporter = getattr(self.computes[name].driver, '_reporter', None)
        return getattr(reporter, 'eraser', None) or eraser.Eraser(None, None)

    def wait_for_eraser(self, name='host1'):
        self.assertTrue(self._eraser(name)._jobs.wait(60))

    def write_groups(self, name, members, strategy='spreadout'):
        selector = [
            {'name': group, 'policy': 'RAW', 're': disks}
            for group, disks in members.items()
        ]
        self.drives[name].write_selector(selector, schedulerStrategy=strategy)

    def _configure(self, name):
        drives = self.drives[name]
        self.flags(**drives.options, group='disk_groups')
        self.flags(
            links_path=str(drives.directory / 'links'), group='grouped_disks'
        )
        self.flags(state_path=f'{drives.directory}/state', group='replicas')

    def _give_address(self, name):
        self.computes[name].driver.get_host_ip_addr = mock.Mock(
            return_value=self.drives[name].address
        )

    def restart_host(self, name='host1', driver=fake_cloud.OURS):
        self._configure(name)
        stopped = self._eraser(name)
        super().restart_host(name, driver)
        self.assertTrue(stopped._jobs.wait(60))
        self._give_address(name)

    def report(self, name='host1'):
        self.computes[name].manager.update_available_resource(self.context)

    def most_copies(self):
        """Return what each shared group offers at most."""
        return {}

    def grouped_flavor(
        self, root=1, ephemeral=0, swap=0, specs=None, shared=None, **roles
    ):
        """Make a flavor with the right accounting: ``root_in='fast'``."""
        asked = {
            flavor_specs.PREFIX + role.removesuffix('_in'): value
            for role, value in roles.items()
        }
        disks = flavor_specs.parse(asked, root, ephemeral, swap)
        right = disks.on(self.most_copies() | (shared or {})).specs()
        return self.flavor(
            root, ephemeral, swap, extra_spec=right | (specs or {})
        )

    def boot(self, flavor, bdms=(), **request):
        return Server.boot(self, bdms=list(bdms), flavorRef=flavor, **request)

    def volumes(self, name='host1'):
        """Return the names of the volumes, once the eraser is idle."""
        # As the periodic task would, for what another process has retired.
        door = self.drives[name].door
        self.wait(
            lambda: all(v.state != 'erasing' for v in library.volumes(door)),
            'the erase',
        )
        self.wait_for_eraser(name)
        return sorted(volume.name for volume in library.volumes(door))

    def moves(self):
        """Return the journal's entries, of every host."""
        return journal.of_all_hosts(CONF.instances_path)

    @contextlib.contextmanager
    def without_journal(self):
        """Leave the block's cold moves as the last release would."""
        with (
            mock.patch.object(journal.Journal, 'open', lambda _, e: e),
            mock.patch.object(cold_records, 'claimed_by', return_value=None),
        ):
            yield

    def inventory(self, group='fast', name='host1'):
        """Return the total and reserved gigabytes in placement."""
        found = self._get_provider_inventory(self.compute_rp_uuids[name])
        ours = found[flavor_specs.resource_class(group)]
        return ours['total'], ours['reserved']


class Server(fake_server.Server):
    @property
    def paths(self):
        """The block devices of the domain, by the name of the disk."""
        domain = etree.fromstring(self.domain.XMLDesc(0))
        paths = domain.xpath('devices/disk/source/@dev')
        return {os.path.basename(path): path for path in paths}

    @property
    def sizes(self):
        return {
            name: int(loop_devices.run('blockdev', '--getsize64', path)) >> 20
            for name, path in self.paths.items()
        }

    @property
    def block_serials(self):
        domain = etree.fromstring(self.domain.XMLDesc(0))
        return {
            os.path.basename(disk.find('source').get('dev')): disk.findtext(
                'serial'
            )
            for disk in domain.xpath('devices/disk[@type="block"]')
        }

    def write(self, text, disk='disk'):
        """Write as the guest would, across two chunks of a copy."""
        loop_devices.write(self.paths[disk], text.ljust(16), (4 << 20) - 8)

    def read(self, disk='disk'):
        found = loop_devices.read(self.paths[disk], (4 << 20) - 8, 16)
        return found.strip(b' \0')

    def resize_to(self, flavor):
        self.act('resize', {'flavorRef': flavor}, 'VERIFY_RESIZE')

    def delete(self):
        self.cloud._delete_server({'id': self.id})
