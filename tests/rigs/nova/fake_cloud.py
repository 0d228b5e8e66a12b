"""Rig 1: Nova's services in one process, on a fake libvirt."""

import logging
import os
import sys
import time
from unittest import mock
import uuid
import warnings

import fixtures
from nova import context as nova_context
from nova import objects
import nova.conf
from nova.tests import fixtures as nova_fixtures
from nova.tests.functional.libvirt import base
from nova.virt.libvirt import utils as libvirt_utils
from sqlalchemy import exc as sqlalchemy_exc

from nova_serials import conf
from tests.rigs.nova import fake_libvirt
from tests.rigs.nova import fake_shortcuts
from tests.rigs.nova import thread_pools

CONF = nova.conf.CONF
conf.register_opts(CONF)

OURS = 'serials.LibvirtDriver'
STOCK = 'libvirt.LibvirtDriver'

_STOCK_CLASS = 'nova.virt.libvirt.driver.LibvirtDriver'


class _Warnings(nova_fixtures.WarningsFixture):
    def setUp(self):
        super().setUp()
        # Nova's own queries raise these on the newest SQLAlchemy.
        for category in (
            sqlalchemy_exc.SADeprecationWarning,
            sqlalchemy_exc.SAWarning,
        ):
            warnings.filterwarnings('ignore', category=category)


class FakeCloud(base.ServersTestBase):
    """Hosts, images and flavors. A test starts the hosts that it needs."""

    ADMIN_API = True
    microversion = 'latest'

    def setUp(self):
        thread_pools.keep_open()
        self.useFixture(
            fixtures.MockPatchObject(
                nova_fixtures, 'WarningsFixture', _Warnings
            )
        )
        self.useFixture(fake_shortcuts.SharedStatements())
        self.useFixture(fake_shortcuts.PromptMessages())
        self.useFixture(fake_shortcuts.SharedControllers())
        self.context = nova_context.get_admin_context()
        super().setUp()
        self.flags(
            max_local_block_devices=-1,
            allow_resize_to_same_host=True,
            resume_guests_state_on_host_boot=True,
            shutdown_timeout=1,
            # On a busy machine the heartbeats come late.
            service_down_time=86400,
            cpu_allocation_ratio=16.0,
            ram_allocation_ratio=16.0,
        )
        self.flags(enabled=False, group='vnc')
        self.useFixture(fake_libvirt.FaithfulDomains(self._destination))
        self._fake_storage()
        self.log = self.useFixture(
            fixtures.FakeLogger('nova_serials', level=logging.INFO)
        )

    def _clear_attrs(self):
        # pytest puts the test method on the instance, and deletes it itself.
        method = getattr(self, self._testMethodName)
        super()._clear_attrs()
        setattr(self, self._testMethodName, method)

    def _setup_services(self):
        self.flags(
            api_paste_config=os.path.join(
                sys.prefix, 'etc/nova/api-paste.ini'
            ),
            group='wsgi',
        )
        super()._setup_services()

    def _fake_storage(self):
        # For each instance, the mappings that each ephemeral was made from.
        self.made_from = {}

        def create_image(context, instance, *args, **kwargs):
            path = libvirt_utils.get_instance_path(instance)
            os.makedirs(path, exist_ok=True)
            info = kwargs.get('block_device_info') or {'ephemerals': []}
            made = self.made_from.setdefault(instance.uuid, {})
            for index, device in enumerate(info['ephemerals']):
                made.setdefault(f'disk.eph{index}', set()).add(device['uuid'])
            return False, False

        for name, behaviour in {
            '_create_image': {'side_effect': create_image},
            '_create_images_and_backing': {},
            '_get_instance_disk_info_from_config': {'return_value': []},
            '_live_snapshot': {},
            # The fake sends no event when a device is gone.
            '_detach_from_live_with_retry': {},
        }.items():
            self.useFixture(
                fixtures.MockPatch(
                    f'{_STOCK_CLASS}.{name}', mock.Mock(**behaviour)
                )
            )

    def _destination(self, instance_uuid):
        (host,) = {
            migration['dest_compute']
            for migration in self.api.get_migrations()
            if migration['instance_uuid'] == instance_uuid
            and migration['status'] in ('preparing', 'running')
        }
        return self.connection(host)

    def start_host(self, name='host1', driver=OURS, **kwargs):
        self.flags(compute_driver=driver)
        return self.start_compute(name, **kwargs)

    def restart_host(self, name='host1', driver=OURS):
        self.flags(compute_driver=driver)
        self.restart_compute_service(name)

    def connection(self, host):
        return self.computes[host].driver._host.get_connection()

    def image(self, **properties):
        return self.glance.create(
            None,
            {
                'id': str(uuid.uuid4()),
                'name': 'image',
                'status': 'active',
                'container_format': 'bare',
                'disk_format': 'raw',
                'size': 1024,
                'min_ram': 0,
                'min_disk': 0,
                'visibility': 'public',
                'properties': properties,
            },
        )['id']

    def flavor(self, root=1, ephemeral=3, swap=64, **kwargs):
        return self._create_flavor(
            id=str(uuid.uuid4()),
            name=str(uuid.uuid4()),
            memory_mb=256,
            vcpu=1,
            disk=root,
            ephemeral=ephemeral,
            swap=swap,
            **kwargs,
        )

    def cell_context(self, instance_uuid):
        context = nova_context.get_admin_context()
        mapping = objects.InstanceMapping.get_by_instance_uuid(
            context, instance_uuid
        )
        nova_context.set_target_cell(context, mapping.cell_mapping)
        return context

    def wait(self, condition, what):
        deadline = time.monotonic() + 240
        while not (result := condition()):
            if time.monotonic() > deadline:
                self.fail(f'Timed out waiting for {what}')
            time.sleep(0.1)
        return result
