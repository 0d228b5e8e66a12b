"""A server with a disk on each kind of bus, and what it must see of them."""

import contextlib
import json

from oslo_utils import units
from oslo_utils import uuidutils

from tests.cloud import groups
from tests.cloud import guest as guests
from tests.fleet import hosts
from tests.rigs.cloud import server
from tests.rigs.guests import tiny_guest

_SWAP_MIB = 8
_GROUPS = ['fast', 'fast', 'roomy']
_LINKS = {
    'root': 'virtio-{}',
    'swap': 'virtio-{}',
    'scsi': 'scsi-0QEMU_QEMU_HARDDISK_{}',
    'usb': 'usb-QEMU_QEMU_HARDDISK_{}-0:0',
}


class Guest(server.Server):
    """Its disks are Nova's files, or else they are all on groups."""

    def __init__(self, cloud, image, home, grouped):
        self.cloud = cloud
        self.home = home
        self.grouped = grouped
        self.away = hosts.other(home)
        # A move copies every byte of a grouped disk, so it has one fewer.
        buses = ['usb'] if grouped else ['scsi', 'usb']
        disks = [
            server.root_disk('root', image),
            *(server.local_disk(bus, 1, disk_bus=bus) for bus in buses),
            server.local_disk('swap', _SWAP_MIB, guest_format='swap'),
        ]
        flavor = cloud.client.create_flavor(
            uuidutils.generate_uuid(),
            tiny_guest.MEMORY_MB,
            ephemeral=len(buses),
            swap=_SWAP_MIB,
            specs=self._group_specs() if grouped else (),
        )
        super().__init__(
            cloud.client, 'guest', image, flavor, disks, host=home
        )
        self._serials = {}
        self._markers = {}

    def _group_specs(self):
        # An operator's flavors are older than the upgrade.
        printed = self.cloud.hosts[hosts.RELEASED].run(
            *('nova-serials', 'flavor', 'specs', '-f', 'json', '--disk=1'),
            *('--ephemeral=1', f'--swap={_SWAP_MIB}', '--root-group=fast'),
            *('--ephemeral-group=fast', '--swap-group=roomy'),
        )
        return json.loads(printed.stdout)

    def first_boot(self):
        """Note the serials, which Nova's database gives, and the markers."""
        self.wait()
        rows = self.cloud.control.query(
            'nova_cell1',
            'SELECT tag, uuid FROM block_device_mapping '
            f"WHERE instance_uuid = '{self.id}'",
        )
        self._serials = dict(rows)
        self._markers = self._look()
        assert len(set(self._markers.values()) - {None}) == len(rows) - 1
        assert self.host == self.home

    def check(self, host):
        """Check the next boot."""
        assert self._look() == self._markers
        assert self.host == host

    def _look(self):
        """Check the serials. Return the markers of all disks but swap."""
        shown = {
            tag: serial if tag == 'scsi' else serial[:20]
            for tag, serial in self._serials.items()
        }
        report = self.next_report()
        assert sorted(d.serial for d in report.disks) == sorted(shown.values())
        disks = {tag: report.disk_with_serial(shown[tag]) for tag in shown}
        for tag, disk in disks.items():
            assert _LINKS[tag].format(shown[tag]) in disk.links, disk
            size = _SWAP_MIB * units.Mi if tag == 'swap' else units.Gi
            assert disk.size == size
        served = guests.serials_by_tag(self.cloud.client.metadata(self.id))
        assert served == self._serials | {'usb': shown['usb']}
        return {tag: disks[tag].marker for tag in disks if tag != 'swap'}

    def wait_for_volumes(self, *holders):
        """Wait until these hosts have its volumes, and the other has none."""
        if self.grouped:
            groups.wait_for_volumes(
                self.cloud,
                {
                    name: _GROUPS if name in holders else []
                    for name in self.cloud.hosts
                },
            )


@contextlib.contextmanager
def booted(cloud, image, home, grouped):
    guest = Guest(cloud, image, home, grouped)
    try:
        guest.first_boot()
        yield guest
    finally:
        guest.delete()
    guest.wait_for_volumes()
