"""A server on host1 whose guest writes numbered sectors to its root."""

import os

from tests.rigs.cloud import node
from tests.rigs.cloud import server
from tests.rigs.guests import boot_sector

RAM_MIB = 32
#: Random data behind the guest's program, which it leaves alone.
DATA_MIB = 16


class Writer(server.Server):
    """:param specs: those of a flavor with only a root, of 1 GiB."""

    def __init__(self, cloud, scratch, specs):
        self.cloud = cloud
        program = boot_sector.image(pauses=1).ljust(4096, b'\0')
        self._data = program + os.urandom(DATA_MIB << 20)
        (scratch / 'image').write_bytes(self._data)
        image = cloud.client.create_image('writer', scratch / 'image')
        flavor = cloud.client.create_flavor(image, RAM_MIB, specs=specs)
        super().__init__(cloud.client, 'writer', image, flavor, host='host1')
        self.wait()

    def printed(self, host):
        """This is there while the host is off, too."""
        log = self.cloud.hosts[host].instances / self.id / 'console.log'
        return log.read_text()

    def keeps_writing(self, host):
        """Return how many sectors it has written, once it has added some."""

        def count():
            return self.printed(host).rpartition('^')[2].count('.')

        goal = count() + 3
        node.wait_until(lambda: count() >= goal, f'a write on {host}')
        return boot_sector.written(self.printed(host))

    def virsh(self, command, *arguments):
        libvirtd = self.cloud.hosts[self.host].libvirtd
        return libvirtd.virsh(command, self.id, *arguments)

    @property
    def place(self):
        lines = map(str.split, self.virsh('domblklist').splitlines())
        return next(line[1] for line in lines if line[:1] == ['vda'])

    def is_intact(self, sectors, read):
        """:param read: gets the root's place, an offset and a size."""
        expected = {
            0: self._data,
            boot_sector.FIRST * 512: boot_sector.contents(sectors),
        }
        return all(
            read(self.place, offset, len(data)) == data
            for offset, data in expected.items()
        )
