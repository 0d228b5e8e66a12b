"""Nova in one process, on SQLite, with real libvirt and real guests.

Import this module first. With a Nova that runs on eventlet, it monkey-patches
the process. With one on native threads, it forbids importing eventlet.
"""

from tests.rigs.nova import concurrency  # isort: skip
import nova.tests.functional  # isort: skip

import contextlib
import dataclasses
import io
import logging
import os
import pathlib
import subprocess
import sys
import tempfile
import time
import uuid
import warnings

import fixtures
from nova import context
from nova import objects
import nova.conf
import nova.privsep
from nova.tests.functional import integrated_helpers
from sqlalchemy import exc as sqlalchemy_exc

from nova_serials import conf
from tests.rigs.guests import libvirt_events
from tests.rigs.guests import sightings
from tests.rigs.guests import tiny_guest
from tests.rigs.kernel import kernel_package
from tests.rigs.nova import thread_pools

_TIMEOUT = 300
_LOG_FORMAT = '%(asctime)s %(levelname)s %(name)s %(message)s'
# Nova's tests forbid whatever touches the machine, which is our purpose.
_POISONS = (
    'GenericPoisonFixture',
    'ImportModulePoisonFixture',
    'PoisonFunctions',
    'PrivsepNoHelperFixture',
    'SysFsPoisonFixture',
)


@dataclasses.dataclass
class Server:
    id: str
    bus: str
    disks: tuple[sightings.LocalDisk, ...]
    boot_ids: set[str] = dataclasses.field(default_factory=set)
    # That of the last boot that was observed.
    report: tiny_guest.Report | None = None


def _check_threads():
    patcher = sys.modules.get('eventlet.patcher')
    is_green = bool(patcher and patcher.is_monkey_patched('thread'))
    assert is_green != concurrency.IS_NATIVE, (
        'Nova is not on the threads of its release: import real_guests first'
    )


class _Services(integrated_helpers._IntegratedTestBase):
    """Nova's own test case, used only for the services that it starts."""

    ADMIN_API = True
    CAST_AS_CALL = False
    microversion = 'latest'

    def __init__(self, settings, log):
        super().__init__('setUp')
        self._settings = settings
        self._log = log

    def setUp(self):
        thread_pools.keep_open()
        for name in _POISONS:
            self.stub_out(
                f'nova.tests.fixtures.{name}', lambda *_: fixtures.Fixture()
            )
        # Its threads never end, and tearing down waits for them.
        self.stub_out(
            'nova.virt.libvirt.host.Host._init_events',
            lambda _: libvirt_events.start_loop(),
        )
        # On native threads, libvirt's loop itself would dispatch the events.
        self.stub_out(
            'nova.virt.libvirt.host.Host._event_emit_delayed', lambda *_: None
        )
        nova.privsep.sys_admin_pctxt.set_client_mode(False)
        outer = tempfile.gettempdir()
        super().setUp()
        # Each database nests the directory again, too deep for a socket.
        inner = self.useFixture(fixtures.TempDir(outer)).path
        self.useFixture(fixtures.MonkeyPatch('tempfile.tempdir', inner))

    def _setup_services(self):
        warnings.simplefilter('ignore', sqlalchemy_exc.SADeprecationWarning)
        logging.getLogger().setLevel(logging.INFO)
        handler = logging.FileHandler(self._log)
        handler.setFormatter(logging.Formatter(_LOG_FORMAT))
        self.addCleanup(handler.close)
        self.useFixture(fixtures.LogHandler(handler, nuke_handlers=False))
        conf.register_opts(nova.conf.CONF)
        for section, values in self._settings:
            group = None if section == 'DEFAULT' else section
            self.flags(group=group, **values)
        super()._setup_services()


def _base_settings(directory, libvirt_uri):
    return {
        'DEFAULT': {
            'compute_driver': 'serials.LibvirtDriver',
            'my_ip': '127.0.0.1',
            'state_path': str(directory),
            'instances_path': str(directory / 'instances'),
            'force_config_drive': True,
            'mkisofs_cmd': kernel_package.which('genisoimage'),
            'max_local_block_devices': -1,
            # The disks are sparse, so a small file system holds them.
            'initial_disk_allocation_ratio': 100.0,
        },
        'libvirt': {
            'connection_uri': libvirt_uri,
            'virt_type': 'qemu',
            'cpu_mode': 'none',
        },
        'vnc': {'enabled': False},
        'wsgi': {
            'api_paste_config': f'{sys.prefix}/etc/nova/api-paste.ini',
        },
    }


@contextlib.contextmanager
def running(directory, libvirt_uri, settings=None):
    """Start Nova, and yield a Cloud.

    :param directory: holds the instances, and ``nova.log``.
    :param settings: more of nova.conf, as ``{section: {option: value}}``.
    """
    directory = pathlib.Path(directory)
    (directory / 'instances').mkdir(parents=True)
    services = _Services(
        [
            *_base_settings(directory, libvirt_uri).items(),
            *(settings or {}).items(),
        ],
        directory / 'nova.log',
    )
    # Before Nova's fixtures replace $HOME, and with it the cache.
    image = tiny_guest.image()
    # mkfs and mkswap are not on an ordinary user's path.
    path = os.pathsep.join([*os.get_exec_path(), '/usr/sbin', '/sbin'])
    with fixtures.EnvironmentVariable('PATH', path):
        try:
            services.setUp()
            _check_threads()
            yield Cloud(services, image)
        finally:
            services.doCleanups()


class Cloud:
    """What a test does with the rig. ``api`` is an administrator's client."""

    def __init__(self, services, image):
        self.api = services.api
        self.compute = services.compute
        self._image = image
        self._glance = services.glance

    def create_server(self, disks, bus='virtio', extra_specs=None):
        """Boot the tiny guest with these LocalDisks; wait until ACTIVE."""
        image_id = self._create_image(bus)
        request = {
            'name': f'tiny-{bus}',
            'imageRef': image_id,
            'flavorRef': self._create_flavor(disks, extra_specs),
            'networks': 'none',
            # Nova itself makes an untagged swap from the flavor.
            'block_device_mapping_v2': [
                _mapping(disk, image_id)
                for disk in disks
                if disk.tag or disk.kind != 'swap'
            ],
        }
        created = self.api.post_server({'server': request})
        server = Server(created['id'], bus, tuple(disks))
        self._wait_until_active(server)
        return server

    def hard_reboot(self, server):
        self.api.post_server_action(server.id, {'reboot': {'type': 'HARD'}})
        self._wait_until_active(server)

    def suspend(self, server):
        self.api.post_server_action(server.id, {'suspend': None})
        _wait_for(
            'the server to be SUSPENDED',
            lambda: self.api.get_server(server.id)['status'] == 'SUSPENDED',
        )

    def delete_server(self, server):
        self.api.delete_server(server.id)
        _wait_for(
            'the server to be deleted',
            lambda: all(s['id'] != server.id for s in self.api.get_servers()),
        )

    def observe(self, server):
        """Wait for the guest's next boot; return a Sighting of each disk."""
        report = tiny_guest.wait_for_report(
            lambda: self._console(server), server.boot_ids, _TIMEOUT
        )
        server.boot_ids.add(report.boot_id)
        server.report = report
        return sightings.collect(_bdm_uuids(server), server.bus, report)

    def _console(self, server):
        action = {'os-getConsoleOutput': {}}
        return self.api.post_server_action(server.id, action)['output']

    def _create_image(self, bus):
        properties = {'hw_disk_bus': bus}
        if bus == 'scsi':
            properties['hw_scsi_model'] = 'virtio-scsi'
        if bus == 'usb':
            # On a busy machine, the BIOS needs minutes to read the kernel
            # over USB 1.1, so QEMU loads it.
            properties |= {
                'kernel_id': self._upload(self._extract('vmlinuz'), 'aki'),
                'ramdisk_id': self._upload(self._extract('initrd'), 'ari'),
                'os_command_line': tiny_guest.KERNEL_ARGUMENTS,
            }
        return self._upload(self._image.read_bytes(), 'raw', properties)

    def _extract(self, name):
        mtype = kernel_package.which('mtype')
        return subprocess.check_output([mtype, '-i', self._image, f'::{name}'])

    def _upload(self, data, disk_format, properties=None):
        metadata = {
            'id': str(uuid.uuid4()),
            'name': 'tiny-guest',
            'container_format': 'bare',
            'disk_format': disk_format,
            'size': len(data),
            'min_disk': 0,
            'min_ram': 0,
            'properties': properties or {},
        }
        return self._glance.create(None, metadata, io.BytesIO(data))['id']

    def _create_flavor(self, disks, extra_specs):
        def megabytes(kind):
            return sum(disk.size_mb for disk in disks if disk.kind == kind)

        flavor = {
            'name': str(uuid.uuid4()),
            'vcpus': 1,
            'ram': tiny_guest.MEMORY_MB,
            'disk': megabytes('root') // 1024,
            'OS-FLV-EXT-DATA:ephemeral': megabytes('ephemeral') // 1024,
            'swap': megabytes('swap'),
        }
        flavor_id = self.api.post_flavor({'flavor': flavor})['id']
        if extra_specs:
            self.api.post_extra_spec(flavor_id, {'extra_specs': extra_specs})
        return flavor_id

    def _wait_until_active(self, server):
        def active():
            shown = self.api.get_server(server.id)
            if shown['status'] == 'ERROR' and 'fault' in shown:
                raise kernel_package.RigError(
                    f'the server failed: {shown["fault"]["message"]}'
                )
            return shown['status'] == 'ACTIVE'

        _wait_for('the server to be ACTIVE', active)


def _wait_for(what, condition):
    deadline = time.monotonic() + _TIMEOUT
    while not condition():
        if time.monotonic() > deadline:
            raise kernel_package.RigError(f'waited {_TIMEOUT} s for {what}')
        time.sleep(0.5)


def _mapping(disk, image_id):
    mapping = {'destination_type': 'local', 'delete_on_termination': True}
    if disk.tag:
        mapping['tag'] = disk.tag
    if disk.kind == 'root':
        return mapping | {
            'source_type': 'image',
            'uuid': image_id,
            'boot_index': 0,
        }
    mapping |= {'source_type': 'blank', 'boot_index': -1}
    if disk.kind == 'swap':
        return mapping | {'guest_format': 'swap', 'volume_size': disk.size_mb}
    return mapping | {'volume_size': disk.size_mb // 1024}


def _bdm_uuids(server):
    """Read from Nova's database what its API shows only for volumes."""
    bdms = objects.BlockDeviceMappingList.get_by_instance_uuid(
        context.get_admin_context(), server.id
    )
    return {
        disk: next(bdm.uuid for bdm in bdms if _is_bdm_of(disk, bdm))
        for disk in server.disks
    }


def _is_bdm_of(disk, bdm):
    if bdm.is_root:
        return disk.kind == 'root'
    if bdm.guest_format == 'swap':
        return disk.kind == 'swap'
    return disk.kind == 'ephemeral' and bdm.volume_size * 1024 == disk.size_mb
