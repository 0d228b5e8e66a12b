"""Our driver's live migration to a second libvirtd, with its traffic counted.

Import this module first, as ``real_guests``. The destination has no Nova: the
rig gives it a drive with old bytes, under the name that the domain uses.
"""

from tests.rigs.guests import real_guests  # isort: skip

import contextlib
import dataclasses
import os
import pathlib
import tempfile
import uuid

from nova import context
from nova import objects

from nova_serials.flavors import flavor_specs
from nova_serials.host import retry
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.guests import boot_sector
from tests.rigs.guests import libvirtd
from tests.rigs.guests import new_qemu

# Both daemons are in one network, in which nothing else has traffic.
_NETWORK = 'ip link set lo up && exec "$@"'
_DESTINATION = """
hostname there
mount --bind "$0/links" "$0/../links"
mount --bind "$0/instances" "$0/../instances"
exec "$@"
"""


@contextlib.contextmanager
def hosts(mib):
    """Yield ``Hosts``. The source has QEMU 10, and room for so many MiB."""
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        home = pathlib.Path(enter(tempfile.TemporaryDirectory(dir='/var/tmp')))
        for name in 'links', 'there/links', 'there/instances':
            (home / name).mkdir(parents=True)
        drives = enter(loop_devices.Host(home / 'drives'))
        drives.make_group('g', 'RAW', mib + 64)
        emulator = new_qemu.Emulator(home / 'bin')
        emulator.use_qemu_10()
        # Before Nova's fixtures replace $HOME, and with it the cache.
        libvirt_11 = new_qemu.libvirt_11()
        source = enter(
            libvirtd.Libvirtd(
                home,
                prefix=['unshare', '--net', 'sh', '-c', _NETWORK, 'sh'],
                path=[emulator.directory],
                unpacked=libvirt_11,
            )
        )
        settings = {
            'DEFAULT': {'force_config_drive': False},
            'disk_groups': drives.options,
            'grouped_disks': {'links_path': f'{home}/links'},
            'replicas': {'state_path': f'{drives.directory}/state'},
        }
        cloud = enter(real_guests.running(home, source.uri, settings))
        yield Hosts(home, drives, source, cloud, libvirt_11)


@dataclasses.dataclass
class Hosts:
    home: pathlib.Path
    drives: loop_devices.Host
    source: libvirtd.Libvirtd
    cloud: real_guests.Cloud
    libvirt_11: pathlib.Path

    def destination(self, is_new=True):
        """Return a daemon with libvirt 11.3, or else with the machine's."""
        there = self.home / 'there'
        return libvirtd.Libvirtd(
            there,
            settings={'host_uuid': str(uuid.uuid4())},
            prefix=[
                *('nsenter', f'--net=/proc/{self.source.pid}/ns/net'),
                *('unshare', '--uts', '--mount', '--propagation=slave'),
                *('sh', '-ec', _DESTINATION, there),
            ],
            path=[self.home / 'bin'],
            unpacked=self.libvirt_11 if is_new else None,
        )

    @contextlib.contextmanager
    def server(self, gib):
        """Yield the id of a server that writes to its root, and the root."""
        api, image = self.cloud.api, boot_sector.image()
        flavor = {'name': str(uuid.uuid4()), 'vcpus': 1, 'ram': 32}
        flavor_id = api.post_flavor({'flavor': flavor | {'disk': gib}})['id']
        specs = flavor_specs.parse({'disk_group:root': 'g'}, gib, 0, 0).specs()
        api.post_extra_spec(flavor_id, {'extra_specs': specs})
        request = {
            'name': 'server',
            'imageRef': self.cloud._upload(image, 'raw'),
            'flavorRef': flavor_id,
            'networks': 'none',
        }
        server_id = api.post_server({'server': request})['id']
        server = real_guests.Server(server_id, '', ())
        try:
            self.cloud._wait_until_active(server)
            yield server_id, self.home / 'links' / server_id / 'disk'
        finally:
            self.cloud.delete_server(server)
            assert retry.until(lambda: not self.drives.states(), 600)

    @contextlib.contextmanager
    def target(self, mib):
        with loop_devices.Host(self.home / 'there/drives') as drives:
            drive = drives.add_disk(mib)
            with open(drive, 'r+b') as file:
                for offset in range(5000, mib * MIB, MIB):
                    os.pwrite(file.fileno(), b'old bytes', offset)
                os.fsync(file.fileno())
            yield drive

    def migrate(self, server_id, destination, target, check=None, **more):
        """Move a server's root to a device, and return the bytes sent.

        :param check: is called while the guest runs at the destination.
        :param more: fields of Nova's migration data.
        """
        there = destination.directory
        (there / 'instances' / server_id).mkdir()
        (there / 'links' / server_id).mkdir()
        (there / 'links' / server_id / 'disk').symlink_to(target)
        admin, driver = context.get_admin_context(), self.cloud.compute.driver
        instance = objects.Instance.get_by_uuid(admin, server_id)
        data = objects.LibvirtLiveMigrateData(
            block_migration=True,
            bdms=[],
            serial_listen_addr=None,
            serial_listen_ports=[],
            target_connect_addr='127.0.0.1',
            **more,
        )
        driver._live_migration_uri = lambda _: destination.uri
        before = self._traffic()
        driver._live_migration_operation(
            *(admin, instance, 'there', True, data),
            *(driver._host.get_guest(instance), ['vda']),
        )
        sent = self._traffic() - before
        assert destination.virsh('domstate', server_id).strip() == 'running'
        if check:
            check()
        destination.virsh('destroy', server_id)
        _compare(self.home / 'links' / server_id / 'disk', target)
        return sent

    def _traffic(self):
        table = pathlib.Path(f'/proc/{self.source.pid}/net/dev').read_text()
        return int(table.partition('lo:')[2].split()[0])


def _compare(source, target):
    with open(source, 'rb') as old, open(target, 'rb') as new:
        while ours := old.read(MIB):
            theirs = new.read(MIB)
            if 0 < old.tell() - boot_sector.FIRST * 512 <= 2 * MIB:
                # The guest has gone on writing here.
                assert theirs.startswith(ours.rstrip(b'\0'))
                assert b'old bytes' not in theirs
            else:
                assert ours == theirs, f'They differ before {old.tell()}'
