"""A server that writes numbered sectors all the time, and its root volume."""

import os
from xml.etree import ElementTree

from nova_serials.servers import disk_lists
from tests.groupguests import rig
from tests.rigs.guests import boot_sector
from tests.rigs.guests import stepping
from tests.rigs.guests import writer

#: The boot sector, and data that the guest never writes.
IMAGE = boot_sector.image(pauses=1).ljust(4096, b'\0') + b'the image ' * 4096


class Server(rig.Server):
    def __init__(self, host, flavor):
        super().__init__(host, host.boot(host.upload(IMAGE), flavor).id)
        self._host = host
        self._drives = host.drives
        self._log = host.directory / 'instances' / self.id / 'console.log'
        self.acknowledged = 0
        self.keeps_writing()

    @property
    def volume(self):
        return disk_lists.load(str(self._log.parent))['disk'].name

    @property
    def drive(self):
        (disk,) = (
            ','.join(volume.disks)
            for volume in self._drives.door.overview().volumes
            if volume.name == self.volume and volume.state == 'ready'
        )
        return disk

    def disks(self, *options):
        """Return the domain's ``<disk>`` elements, by their targets."""
        xml = self._host.daemon.virsh('dumpxml', self.id, *options)
        found = ElementTree.fromstring(xml).iterfind('*/disk[@device="disk"]')
        return {disk.find('target').get('dev'): disk for disk in found}

    def state(self):
        return self._host.daemon.virsh('domstate', self.id).strip()

    def move(self, *options):
        return self.command('volume', 'move', self.volume, *options)

    def command(self, *argv):
        return stepping.Command(self._host.arguments(*argv))

    def count(self):
        """Return how many writes the guest has seen end, in all its boots."""
        written = boot_sector.written(self._log.read_text())
        self.acknowledged = max(self.acknowledged, written)
        return self.acknowledged

    def keeps_writing(self):
        goal = self.count() + 3
        rig.wait_for('a write', lambda: self.count() >= goal)

    def has_lost_nothing(self):
        """Check the volume itself, and that the guest's writes reach it."""
        self.keeps_writing()
        data = boot_sector.contents(self.count())
        device = self._drives.door.device_of(self.volume)
        start = boot_sector.FIRST * 512
        assert writer.read(device, start, 4 << 20)[: len(data)] == data
        assert writer.read(device, 0, len(IMAGE)) == IMAGE
        source = self.disks('--inactive')['vda'].find('source').get('dev')
        assert os.path.samefile(source, device)

    def starts_with_everything(self, action='reboot', body=None):
        """Boot again, and let the guest itself look for its old writes."""
        body = {'type': 'HARD'} if action == 'reboot' else body
        self._boots_with(self.count(), action, body)

    def revert(self, count):
        """Revert a resize, before which there were so many writes."""
        self.acknowledged = 0
        self._boots_with(count, 'revertResize', None)

    def _boots_with(self, count, action, body):
        self.act(action, body)
        self.has_booted_with(count)

    def has_booted_with(self, count):
        rig.wait_for('the boot', lambda: '.' in self._last_boot())
        assert boot_sector.found(self._last_boot()) >= count

    def _last_boot(self):
        return self._log.read_text().rpartition('^')[2]
