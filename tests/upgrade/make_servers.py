"""The sample that the driver writes. ``make`` runs this on the release."""

# First, since it patches the standard library.
import tests.functional.conftest  # noqa: F401

# isort: split
import inspect
import os
import pathlib
import sys
import unittest

from lxml import etree
from nova import objects
import nova.conf

import nova_serials
from nova_serials.servers import disk_lists
from tests.functional import bdm_order
from tests.rigs.drives import encrypted
from tests.rigs.drives import loop_devices
from tests.rigs.nova import fake_cloud
from tests.rigs.nova import fake_server
from tests.rigs.nova import grouped_cloud
from tests.upgrade import agent
from tests.upgrade import hosts
from tests.upgrade import make_volumes
from tests.upgrade import samples
from tests.upgrade import servers

CONF = nova.conf.CONF

#: Each group has one drive, of so many MiB.
_GROUPS = {'fast': 6200, 'slow': 4300, 'solo': 1500, 'big': 264}
#: With what the record, XML and URLs each give a meaning to.
_AWKWARD_TAG = 'swap;state=held %41 <&"> \N{SNOWMAN}'
_ROOT = fake_server.root(None)


def _flavor(root=1, ephemeral=0, swap=0, **extra_spec):
    sizes = {'root': root, 'ephemeral': ephemeral, 'swap': swap}
    return sizes | {'extra_spec': extra_spec}


def _swap(tag):
    return fake_server.swap(tag) | {'volume_size': 8}


class Writer(grouped_cloud.GroupedCloud):
    def grouped(self, *sizes, **roles):
        made = self.grouped_flavor(*sizes, **roles)
        specs = self.api.api_get(f'/flavors/{made}/os-extra_specs')
        return _flavor(*sizes, **specs.body['extra_specs'])

    def add(self, name, flavor, *bdms, **image):
        request = {'flavor': flavor, 'image': image, 'bdms': [_ROOT, *bdms]}
        server = self.servers[name] = servers.boot(self, request)
        self.stored[name] = {'uuid': server.id, 'request': request}
        self.use(server, name)
        return server

    def use(self, server, text):
        for disk, path in server.paths.items():
            data = f'{text}: {disk}\n'.encode() * 100
            spec = disk_lists.load(f'{CONF.instances_path}/{server.id}')[disk]
            if spec.encrypted:
                # Beside the image, since each cluster makes the sample grow.
                door = self.drives['host1'].groups.door
                encrypted.write(door, spec, data, len(grouped_cloud.IMAGE))
                continue
            for offset in (4 << 20, (server.sizes[disk] << 20) - len(data)):
                loop_devices.write(path, data, offset)

    def resize(self, name, flavor, confirm):
        server = self.servers[name]
        self.stored[name]['resize'] = {
            'flavor': flavor,
            'confirmed': confirm,
            'guest_before': servers.guest_view(server),
            'volumes_before': self.volumes_of(server),
        }
        server.resize_to(self.flavor(**flavor))
        if confirm:
            server.confirm()
        self.use(server, 'after the resize')

    def volumes_of(self, server):
        return [name for name in self.volumes() if server.id in name]

    def older_server(self):
        """Older than the driver, with its ephemerals out of id order."""
        self.restart_host(driver=fake_cloud.STOCK)
        server = self.add(
            'older',
            _flavor(1, 3),
            fake_server.ephemeral('data', disk_bus='scsi'),
            fake_server.ephemeral('logs', 2),
        )
        with bdm_order.reversed_ids():
            server.hard_reboot()
        self.restart_host()
        server.hard_reboot()
        assert 'state=held' in str(server.record)

    def runTest(self):
        site, directory = sys.argv[1], pathlib.Path(sys.argv[2])
        self.servers, self.stored = {}, {}
        self.add_host(**{group: [mib] for group, mib in _GROUPS.items()})
        make_volumes.check_release(list(nova_serials.__path__), site)
        driver = inspect.getfile(type(self.computes['host1'].driver))
        assert driver.startswith(f'{site}/'), driver

        self.older_server()
        self.add('usb', _flavor(), hw_disk_bus='usb')
        self.add('swapless', _flavor(swap=8), _swap(_AWKWARD_TAG))
        self.resize('swapless', _flavor(), confirm=True)
        # The tag outlives the flavor that gave it.
        tagging = _flavor(1, 1, **{'disk_tag:ephemeral': 'scratch;v=2'})
        self.add('tagged', tagging)
        self.resize('tagged', _flavor(1, 1), confirm=True)
        self.add(
            'encrypted', self.grouped(1, root_in='slow', encrypted='true')
        )
        fast = {'root_in': 'fast', 'swap_in': 'fast'}
        self.add(
            'grouped',
            self.grouped(1, 1, 8, ephemeral_in='fast', **fast),
            fake_server.ephemeral('data'),
            _swap('swap'),
            hw_disk_bus='scsi',
            hw_scsi_model='virtio-scsi',
        )
        self.add(
            'exclusive', self.grouped(1, root_in='solo', exclusive='true')
        )
        self.add('resized', self.grouped(1, 0, 8, **fast), _swap('swap'))
        larger = self.grouped(2, 0, 16, root_in='slow', swap_in='fast')
        self.resize('resized', larger, confirm=False)
        self.save(site, directory)

    def save(self, site, directory):
        drives = self.drives['host1']
        disks = {group: disk for group, (disk,) in drives.members.items()}
        images = {group: drives.images[disk] for group, disk in disks.items()}
        for name, server in self.servers.items():
            self.stored[name] |= self.describe(server, disks)
        with hosts.beside(self.directory, disks, images) as host:
            make_volumes.check_release(host.call('package'), site)
            host.configure(
                {g: {'policy': 'RAW', 'drives': [g]} for g in _GROUPS},
                agent.get_files(CONF.replicas.state_path),
            )
            make_volumes.leave_half_erased(host, 'big')
            state = agent.get_files(host.state_path)
        samples.save_drives(directory, images)
        self.report()
        top = pathlib.Path(CONF.instances_path)
        server = self.servers['grouped']
        (node,) = objects.ComputeNodeList.get_all(self.cell_context(server.id))
        sample = {
            'state': state,
            'stats': {
                key: value
                for key, value in node.stats.items()
                if key.startswith('disk_group')
            },
            'fleet': servers.fleet_list(self, server),
            'inventory': {
                group: self.inventory(group)
                for group in ('fast', 'slow', 'solo')
            },
            'instances_path': {
                str(path.relative_to(top)): path.read_text()
                for path in sorted(top.glob('*/disk.groups*'))
            },
            'servers': self.stored,
        }
        samples.save(directory, sample)

    def describe(self, server, disks):
        domain = etree.fromstring(server.domain.XMLDesc(0))
        # The rest of the domain is Nova's, and differs between its releases.
        ours = domain.xpath(
            'devices/disk | metadata/*[contains(namespace-uri(), "serials")]'
        )
        drives = {disk: name for name, disk in disks.items()}
        links = {}
        for name, path in server.paths.items():
            disk, _, number = os.path.realpath(path).rpartition('p')
            links[name] = [drives[disk], int(number)]
        return {
            'record': server.record,
            'other_keys': servers.other_keys(server),
            'mappings': [
                {
                    field: getattr(bdm, field)
                    for field in servers.MAPPING_FIELDS
                }
                for bdm in servers.mappings(server)
            ],
            'domain': [
                [
                    element.getparent().tag,
                    etree.tostring(element, encoding='unicode')
                    .strip()
                    .replace(CONF.instances_path, '@INSTANCES@')
                    .replace(CONF.grouped_disks.links_path, '@LINKS@'),
                ]
                for element in ours
            ],
            'links': links,
            'guest': servers.guest_view(server),
        }


if __name__ == '__main__':
    sys.exit(not unittest.TextTestRunner().run(Writer()).wasSuccessful())
