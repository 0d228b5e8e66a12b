"""A server of rig 1 with disks on a real Ceph, and a stand-in for its QEMU."""

import contextlib
import importlib

from lxml import etree

from tests.rigs.ceph import settings
from tests.rigs.nova import ceph_cloud
from tests.rigs.nova import grouped_cloud

_SPOT = (4 << 20) - 8


class Client(contextlib.ExitStack):
    """It keeps an image open, at an address of its own."""

    def __init__(self, ceph, place):
        super().__init__()
        rados, self._rbd = map(importlib.import_module, ('rados', 'rbd'))
        pool, name = place.split('/')
        cluster = self.enter_context(
            rados.Rados(conffile=str(ceph.conf), rados_id=settings.USER)
        )
        ioctx = self.enter_context(cluster.open_ioctx(pool))
        self.image = self._rbd.Image(ioctx, name)
        self.callback(self._close)

    def _close(self):
        with contextlib.suppress(self._rbd.Error):
            self.image.close()

    def write(self, text):
        """Tell whether Ceph has taken it."""
        try:
            self.image.write(text.ljust(16), _SPOT)
            self.image.flush()
        except self._rbd.Error:
            return False
        return True

    def read(self):
        return self.image.read(_SPOT, 16).strip(b' \0')


def sources(domain):
    """Return the ``<source>`` of each disk on a shared group, by its name."""
    found = etree.fromstring(domain.XMLDesc(0)).xpath(
        'devices/disk/source[contains(@name, "/serials.")]'
    )
    return {
        source.get('name').rpartition('-')[2].rpartition('.')[0]: source
        for source in found
    }


class Server(grouped_cloud.Server):
    @property
    def places(self):
        return {n: s.get('name') for n, s in sources(self.domain).items()}

    def opened(self, disk='disk'):
        return Client(self.cloud.ceph, self.places[disk])

    @property
    def sizes(self):
        sizes = super().sizes
        for name in self.places:
            with self.opened(name) as client:
                sizes[name] = client.image.size() >> 20
        return sizes

    @property
    def block_serials(self):
        return super().block_serials | {
            name: source.getparent().findtext('serial')
            for name, source in sources(self.domain).items()
        }

    def write(self, text, disk='disk'):
        if disk not in self.places:
            super().write(text, disk)
            return
        with self.opened(disk) as client:
            assert client.write(text)

    def read(self, disk='disk'):
        if disk not in self.places:
            return super().read(disk)
        with self.opened(disk) as client:
            return client.read()


class Cloud(ceph_cloud.CephCloud):
    def boot(self, flavor, bdms=(), **request):
        return Server.boot(self, bdms=list(bdms), flavorRef=flavor, **request)

    def shared_entries(self, server, host='host1'):
        return self.drives[host].door.shared.of_server(server.id)

    def assert_only(self, server):
        """Ceph has only the server's present disks, held by its host."""
        places = sorted(server.places.values())
        self.wait(lambda: sorted(self.ceph.images()) == places, 'the removal')
        self.assertEqual(
            [(place, server.host, 'current', '') for place in places],
            sorted(
                (entry.image.place, entry.host, entry.state, entry.snapshot)
                for entry in self.shared_entries(server, server.host)
            ),
        )
        for name in server.places:
            with server.opened(name) as client:
                self.assertEqual([], list(client.image.list_snaps()))
