"""A server with a grouped root disk, on real libvirt, and without Nova.

It has the volume, the list, the links and the disk's XML that the driver would
give it. Its guest writes numbered sectors all the time.
"""

import os
import uuid

from nova_serials.groups import naming
from nova_serials.groups import spec
from nova_serials.host import retry
from nova_serials.servers import disk_lists
from nova_serials.servers import links
from tests.rigs.drives import loop_devices
from tests.rigs.guests import boot_sector
from tests.rigs.guests import libvirtd
from tests.rigs.guests import writer

#: As libvirt is packaged: QEMU is not root, and sees only its own devices.
CONFINED = {
    'user': 'libvirt-qemu',
    'group': 'libvirt-qemu',
    'dynamic_ownership': 1,
    'namespaces': ['mount'],
}
_DOMAIN = """<domain type='qemu'>
  <name>{id}</name><uuid>{id}</uuid><memory unit='MiB'>32</memory>
  <os><type arch='x86_64' machine='pc'>hvm</type></os>
  <devices>
    <disk type='block' device='disk'>
      <driver name='qemu' type='raw' cache='none' io='native'/>
      <source dev='{link}'/><target dev='vda' bus='virtio'/>
      <serial>{serial}</serial>
    </disk>
    <serial type='file'><source path='{console}'/></serial>
    <controller type='usb' model='none'/><memballoon model='none'/>
  </devices>
</domain>"""


def daemon_for(host, **options):
    """Return a ``Libvirtd`` that the host's commands will use."""
    daemon = libvirtd.Libvirtd(host.directory / 'virt', **options)
    host.configure(
        f'[DEFAULT]\ninstances_path = {host.directory}/instances\n'
        f'[libvirt]\nconnection_uri = {daemon.uri}\n'
        f'[grouped_disks]\nlinks_path = {host.directory}/links\n'
    )
    return daemon


class Server:
    """``data`` follows the boot sector, and the guest leaves it alone.

    :param options: more of its ``VolumeSpec``.
    """

    def __init__(
        self,
        host,
        daemon,
        group,
        mib,
        data=b'',
        pauses=1,
        program=None,
        **options,
    ):
        self.id = str(uuid.uuid4())
        owner = naming.Owner(self.id, naming.new_generation(), 'disk')
        self.volume = owner.volume
        self._daemon = daemon
        self._door = host.door
        self._home = host.directory / 'instances' / self.id
        self.console = self._home / 'console.log'
        program = program or boot_sector.image(pauses)
        self._image = program.ljust(4096, b'\0') + data
        self.link = links.path(f'{host.directory}/links', self.id, 'disk')
        wanted = spec.VolumeSpec(self.volume, group, mib << 20, **options)
        (volume,) = self._door.create([wanted])
        loop_devices.write(volume.device, self._image)
        disk_lists.save(str(self._home), {'disk': wanted})

    @property
    def device(self):
        return self._door.device_of(self.volume)

    def start(self):
        links.point(self.link, self.device)
        xml = self._home / 'domain.xml'
        names = {'link': self.link, 'console': self.console}
        xml.write_text(_DOMAIN.format(id=self.id, serial=self.id, **names))
        self._daemon.virsh('define', xml)
        self._daemon.virsh('start', self.id)
        self.keeps_writing()

    def stop(self):
        self._daemon.virsh('destroy', self.id)

    def written(self):
        return boot_sector.written(self.console.read_text())

    def keeps_writing(self):
        goal = self.written() + 3
        assert retry.until(lambda: self.written() >= goal, 300), 'No writes'

    def compare(self):
        """Return how many writes have ended, and if the volume is right."""
        self.keeps_writing()
        count, device = self.written(), self.device
        expected = {
            0: self._image,
            boot_sector.FIRST * 512: boot_sector.contents(count),
        }
        page = os.sysconf('SC_PAGESIZE')
        return count, all(
            writer.read(device, at, len(data) + -len(data) % page).startswith(
                data
            )
            for at, data in expected.items()
        )
