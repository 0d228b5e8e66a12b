"""A tiny guest with a root and an ephemeral on groups, and a plain swap."""

import json

from oslo_utils import units
from oslo_utils import uuidutils

from tests.cloud import groups
from tests.cloud import guest as guests
from tests.rigs.cloud import node
from tests.rigs.cloud import server
from tests.rigs.guests import tiny_guest

LIVE = {'host': None, 'block_migration': 'auto'}


class Guest(server.Server):
    def __init__(
        self,
        cloud,
        root_group='fast',
        data_group='fast',
        encrypted=False,
        root_gib=1,
        backup=None,
    ):
        self.cloud = cloud
        self._encrypted = encrypted
        self._backup = backup
        self._data_group = data_group or 'fast'
        image = cloud.facts['image']
        disks = [
            server.root_disk('root', image),
            server.local_disk('data', 1),
            server.local_disk('swap', 8, guest_format='swap'),
        ]
        is_plain = not (root_group or data_group)
        flavor = (
            self.plain_flavor()
            if is_plain
            else self.flavor(root_group, root_gib)
        )
        super().__init__(
            cloud.client, 'grouped', image, flavor, disks, host='host1'
        )
        self.serials = {}
        self.here, self.there = cloud.hosts
        self.markers = {}

    def plain_flavor(self):
        return self.cloud.client.create_flavor(
            uuidutils.generate_uuid(),
            tiny_guest.MEMORY_MB,
            1,
            ephemeral=1,
            swap=8,
        )

    def flavor(self, root_group, root_gib):
        printed = self.cloud.control.run(
            *('nova-serials', 'flavor', 'specs', '-f', 'json'),
            *('--disk', str(root_gib), '--ephemeral', '1', '--swap', '8'),
            *(('--root-group', root_group) if root_group else ()),
            *('--ephemeral-group', self._data_group),
            *['--encrypted'] * self._encrypted,
            *(('--backup', self._backup) if self._backup else ()),
        )
        return self.cloud.client.create_flavor(
            uuidutils.generate_uuid(),
            tiny_guest.MEMORY_MB,
            root_gib,
            ephemeral=1,
            swap=8,
            specs=json.loads(printed.stdout),
        )

    def first_boot(self, root_gib=1):
        self.wait()
        rows = self.cloud.control.query(
            'nova_cell1',
            'SELECT tag, uuid FROM block_device_mapping '
            f"WHERE instance_uuid = '{self.id}'",
        )
        self.serials = dict(rows)
        self.markers = self.look(root_gib)

    def look(self, root_gib=1):
        """Check the next boot's serials and sizes; return the markers."""
        report = self.next_report()
        by_serial = {disk.serial: disk for disk in report.disks}
        disks = {t: by_serial.pop(s[:20]) for t, s in self.serials.items()}
        assert not by_serial
        served = self.cloud.client.metadata(self.id)
        assert guests.serials_by_tag(served) == self.serials
        assert {tag: disk.size for tag, disk in disks.items()} == {
            'root': root_gib * units.Gi,
            'data': units.Gi,
            'swap': 8 * units.Mi,
        }
        return {tag: disks[tag].marker for tag in ('root', 'data')}

    def check(self, host, root_gib=1):
        assert self.look(root_gib) == self.markers
        assert self.host == host

    def begin_live_migration(self):
        """Return the migration's path, once QEMU is copying."""
        compute = self.cloud.client.compute
        path = f'/servers/{self.id}/migrations'

        def copying():
            migrations = compute.get(path).json()['migrations']
            return [m['id'] for m in migrations if m['disk_processed_bytes']]

        self._post('os-migrateLive', LIVE)
        found = node.wait_until(copying, 'the copy to begin', interval=1)
        return f'{path}/{found[0]}'

    def abort(self, migration):
        self.cloud.client.compute.delete(migration)

    def faults(self):
        return self.cloud.control.query(
            'nova_cell1',
            'SELECT message FROM instance_faults '
            f"WHERE instance_uuid = '{self.id}' ORDER BY id",
        )

    def _by_host(self, expected):
        """A key is a host's name, or "here" or "there" as the test began."""
        names = {'here': self.here, 'there': self.there}
        return {names.get(key, key): each for key, each in expected.items()}

    def wait_for_charges(self, **expected):
        """Wait until each host has charged so much for files and groups."""
        expected = self._by_host(expected)
        placement = self.cloud.client.placement

        def charged(host):
            path = f'/resource_providers?name={host}'
            [provider] = placement.get(path).json()['resource_providers']
            path = f'/resource_providers/{provider["uuid"]}/usages'
            used = placement.get(path).json()['usages']
            ours = (n for name, n in used.items() if 'DISK_GROUP' in name)
            return used['DISK_GB'], sum(ours)

        node.wait_until(
            lambda: all(charged(h) == n for h, n in expected.items()),
            f'the charges to be {expected}',
        )

    def wait_for_volumes(self, **expected):
        groups.wait_for_volumes(self.cloud, self._by_host(expected))
