"""The kinds of disks that the servers have, with their images and flavors."""

import dataclasses
import threading

from oslo_utils import uuidutils

from nova_serials.flavors import flavor_specs
from tests.rigs.guests import stamper

RAM_MIB = 32


@dataclasses.dataclass(frozen=True)
class Kind:
    name: str
    #: The group of each role that has one.
    groups: dict[str, str]
    encrypted: bool = False

    @property
    def disks(self):
        return len({'root', *self.groups})

    @property
    def sizes(self):
        """The flavor's root and ephemeral in GiB, and its swap in MiB."""
        swap = stamper.SPAN_MIB * ('swap' in self.groups)
        return 1, int('ephemeral' in self.groups), swap

    @property
    def grouped_mib(self):
        return self.sizes[2] or 1024

    @property
    def specs(self):
        asked = {f'disk_group:{r}': group for r, group in self.groups.items()}
        asked['disk_group:encrypted'] = str(self.encrypted)
        return flavor_specs.parse(asked, *self.sizes).specs()

    def charges(self, ram):
        """Return what placement must charge for such a server."""
        charges = {'VCPU': 1, 'MEMORY_MB': ram}
        for key, amount in self.specs.items():
            if key.startswith('resources') and int(amount):
                charges[key.partition(':')[2]] = int(amount)
        return charges


PLAIN = Kind('plain', {'root': 'wide'})
ENCRYPTED = Kind('encrypted', {'root': 'wide'}, encrypted=True)
DIRECTORY = Kind('directory', {'root': 'files'})
MIXED = Kind('mixed', {'ephemeral': 'wide'})
# A live migration sends every byte, and keeps swap, which can be small.
SMALL_MIXED = Kind('mixed', {'swap': 'wide'})


def choose(case, turn):
    """Over the faults, each state meets each kind."""
    if case.in_flight:
        # Of the others, too little is sent to meet the copy.
        return (SMALL_MIXED, PLAIN)[turn % 2]
    mixed = SMALL_MIXED if case.is_live else MIXED
    return (PLAIN, ENCRYPTED, DIRECTORY, mixed)[turn % 4]


class Catalog:
    """Makes each image and flavor once."""

    def __init__(self, client, directory):
        self._client = client
        self._flavors = {}
        self._lock = threading.Lock()
        path = directory / 'stamper'
        path.write_bytes(stamper.image())
        self._images = {
            disks: client.create_image(
                'stamper', path, os_shutdown_timeout='120', **bus
            )
            for disks, bus in ((1, {}), (2, {'hw_disk_bus': 'ide'}))
        }

    def image(self, kind):
        return self._images[kind.disks]

    def flavor(self, kind, ram, host=None):
        """:param host: the only one that takes it, for a resize names none."""
        key = (repr(kind), ram, host)
        specs = kind.specs | ({'capabilities:host': host} if host else {})
        with self._lock:
            if key not in self._flavors:
                self._flavors[key] = self._client.create_flavor(
                    uuidutils.generate_uuid(), ram, *kind.sizes, specs=specs
                )
            return self._flavors[key]
