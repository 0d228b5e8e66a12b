"""A server with tagged disks, and the checks of the contract on it."""

from oslo_utils import units
from oslo_utils import uuidutils

from tests.rigs.cloud import server
from tests.rigs.guests import tiny_guest

KINDS = {
    'root': 'root',
    'data': 'ephemeral',
    'logs': 'ephemeral',
    'swap': 'swap',
}
_EPHEMERAL_GIB = {'data': 1, 'logs': 2}


def tag_of(disk):
    """Tell a disk by its size, which owes nothing to the code under test."""
    for tag, gib in _EPHEMERAL_GIB.items():
        if disk.size == gib * units.Gi:
            return tag
    if disk.size == tiny_guest.image().stat().st_size:
        return 'rescue'
    return 'root' if disk.size > units.Gi else 'swap'


def serials_by_tag(metadata):
    pairs = [
        (tag, device.get('serial'))
        for device in metadata['devices']
        for tag in device['tags']
    ]
    assert len(pairs) == len(dict(pairs)), f'a tag is on two disks: {pairs}'
    return dict(pairs)


class Guest(server.Server):
    """``logs`` is on SCSI, which shows a whole serial; the rest on virtio."""

    def __init__(self, cloud, image):
        self.cloud = cloud
        self.image = image
        self._root_gib = 2
        self._swap_mib = 4
        flavor = self.larger_flavor()
        disks = [
            server.root_disk('root', image),
            server.local_disk('data', _EPHEMERAL_GIB['data']),
            server.local_disk('logs', _EPHEMERAL_GIB['logs'], disk_bus='scsi'),
            server.local_disk('swap', self._swap_mib, guest_format='swap'),
        ]
        super().__init__(cloud.client, 'guest', image, flavor, disks)
        self.serials = {}
        self.markers = {}

    def larger_flavor(self):
        """Make a flavor whose root and swap outgrow all earlier ones."""
        self._root_gib += 1
        self._swap_mib += 4
        return self.cloud.client.create_flavor(
            uuidutils.generate_uuid(),
            tiny_guest.MEMORY_MB,
            disk=self._root_gib,
            ephemeral=sum(_EPHEMERAL_GIB.values()),
            swap=self._swap_mib,
        )

    def first_boot(self):
        """Note the serials, which Nova's database gives, and the markers."""
        self.wait()
        rows = self.cloud.control.query(
            'nova_cell1',
            'SELECT tag, uuid FROM block_device_mapping '
            f"WHERE instance_uuid = '{self.id}'",
        )
        self.serials = dict(rows)
        self.markers = self.look()

    def look(self, tags=frozenset(KINDS)):
        """Check the serials at the next boot. Return the markers, by tag."""
        report = self.next_report()
        disks = {tag_of(disk): disk for disk in report.disks}
        assert sorted(map(tag_of, report.disks)) == sorted(tags)
        expected = {t: s for t, s in self.serials.items() if t in tags}
        for tag, serial in expected.items():
            if tag == 'logs':
                link = f'scsi-0QEMU_QEMU_HARDDISK_{serial}'
            else:
                serial = serial[:20]
                link = f'virtio-{serial}'
            assert disks[tag].serial == serial, tag
            assert link in disks[tag].links, tag
        assert len({disk.serial for disk in report.disks}) == len(disks)
        assert report.metadata, 'no config drive'
        assert serials_by_tag(report.metadata) == expected, 'config drive'
        served = self.cloud.client.metadata(self.id)
        assert serials_by_tag(served) == expected, 'metadata service'
        assert all(disk.marker for disk in report.disks)
        return {tag: disks[tag].marker for tag in expected}

    def fates(self, markers):
        """Say of each disk whether its data was kept, or is new."""
        owners = {marker: tag for tag, marker in self.markers.items()}
        fates = {}
        for tag, marker in markers.items():
            owner = owners.get(marker)
            fates[tag] = {tag: 'kept', None: 'new'}.get(owner, f'was {owner}')
        return fates
