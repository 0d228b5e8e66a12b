"""Servers on the group "ceph", whose guests write numbered blocks."""

import dataclasses
import functools
import json
import re

from lxml import etree

from nova_serials.flavors import flavor_specs
from tests.cloud import hosts
from tests.cloud.matrix import cases
from tests.cloud.matrix import kinds
from tests.cloud.matrix import rounds
from tests.cloud.matrix import subject
from tests.rigs.cloud import ceph
from tests.rigs.cloud import holds
from tests.rigs.guests import stamper
from tests.rigs.kernel import kernel_package

GROUP = ceph.GROUP['name']
RESOURCE_CLASS = flavor_specs.resource_class(GROUP)
_FAILURE = re.compile(rb'x[0-9a-f]{8}')


@dataclasses.dataclass(frozen=True)
class Kind(kinds.Kind):
    copies: int | None = None

    @property
    def specs(self):
        asked = {f'disk_group:{r}': group for r, group in self.groups.items()}
        asked['disk_group:encrypted'] = str(self.encrypted)
        if self.copies:
            asked['disk_group:replicas'] = str(self.copies)
        return ceph.specs(asked, *self.sizes)


ROOT = Kind('root', {'root': GROUP})
TWO_COPIES = Kind('two copies', {'root': GROUP}, copies=2)
ENCRYPTED = Kind('encrypted', {'root': GROUP}, encrypted=True)
WITH_SWAP = Kind('with swap', {'root': GROUP, 'swap': GROUP})
#: Its root is on the default storage.
EPHEMERAL = Kind('ephemeral', {'ephemeral': GROUP})
BESIDE_LOCAL = Kind('beside local', {'root': GROUP, 'swap': 'wide'})
LOCAL = Kind('local', {'root': 'wide'})


def provider(cloud):
    """Return the group's one provider in placement."""
    path = f'/resource_providers?resources={RESOURCE_CLASS}:1'
    (found,) = cloud.client.placement.get(path).json()['resource_providers']
    return found


class Guest(subject.Subject):
    """It begins on host1."""

    def __init__(self, stage, kind, case=None):
        case = case or cases.Case(kind.name, cases.SOURCE, '')
        super().__init__(stage, case, kind)
        self.image = stage.catalog.image(kind)
        self.scratch = stage.scratch
        self._earlier_boots = 0
        self._forgives = False

    @property
    def ledger(self):
        logs = self._stage.consoles.of(self.id)[self._earlier_boots :]
        if self._forgives:
            logs = [
                (host, _FAILURE.sub(b'', text) if host == 'host1' else text)
                for host, text in logs
            ]
        return stamper.Ledger(logs)

    def forget_earlier_boots(self):
        """Its disks are new."""
        self._earlier_boots = len(self._stage.consoles.of(self.id)) - 1

    def forgive_failures(self):
        """The guest on host1 was meant to fail."""
        self._forgives = True

    def _provider(self, resource_class, host):
        is_shared = resource_class == RESOURCE_CLASS
        return provider(self.cloud)['name'] if is_shared else host

    def begin(self, action, arguments=None):
        """Ask for an action, and do not wait for it."""
        return self._post(action, arguments)

    def hold_at(self, point):
        host = self.cloud.hosts[self.record['host']]
        self.hold = holds.Hold(host, self.id, point)

    def rests(self, *states):
        """Wait until it has no task, and is in one of these states."""
        return subject.eventually(lambda: self._is(*states))

    def places(self):
        """Return the ``POOL/IMAGE`` that QEMU has for each of the group's."""
        xml = etree.fromstring(self._virsh(self.record['host'], 'dumpxml'))
        found = xml.xpath('devices/disk/source[@protocol="rbd"]/@name')
        return [str(p) for p in found if not p.startswith(f'{ceph.POOL}/')]

    def images(self):
        """Return its images in the group's pools, in use or not."""
        return [name for name in self.cloud.ceph.images() if self.id in name]

    def has_images(self, places):
        """Wait until it has just these."""

        def has_them():
            assert self.images() == sorted(places)

        subject.eventually(has_them)

    def stored(self, place):
        """Return the blocks in an image that is not encrypted."""
        size = stamper.offset(len(self.ledger.writes) + 16)
        return stamper.blocks(self.cloud.ceph.read(place, 0, size))

    def acknowledged(self):
        return {write[:2] for write in self.ledger.writes}

    def leaves_nothing(self):
        """No image and no record names it, and it is charged nothing."""

        def is_gone():
            assert not self.exists()
            assert not self.cloud.ceph.mentions(self.id)
            assert not ceph.images(self.cloud, self.id)
            charged = self.cloud.client.placement.get(
                f'/allocations/{self.id}'
            )
            assert not charged.json()['allocations']

        subject.eventually(is_gone)

    def command(self, *argv, host=None, check=True):
        """Run ``nova-serials`` on its host."""
        machine = self.cloud.hosts[host or self.record['host']]
        return machine.run('nova-serials', *argv, check=check)

    def volume(self):
        """Return the name of its only volume."""
        listed = json.loads(self.command('volume', 'list', '-fjson').stdout)
        (name,) = (row['name'] for row in listed if self.id in row['name'])
        return name


class Stage(rounds.Stage):
    def __init__(self, cloud, catalog, logs, scratch):
        super().__init__(cloud, catalog, logs)
        self.scratch = scratch

    def wait_for_the_group(self):
        """A host that has met a sick Ceph offers it at a later report."""
        query = f'resources=VCPU:1&resources1={RESOURCE_CLASS}:1'

        def is_offered():
            path = f'/allocation_candidates?{query}'
            found = self.cloud.client.placement.get(path).json()
            assert len(found['allocation_requests']) == len(self.cloud.hosts)

        subject.eventually(is_offered)

    def boot(self, *wanted):
        """Return a writing ``Guest`` of each ``Kind``."""
        guests = [Guest(self, kind) for kind in wanted]
        self.servers += guests
        self.all(Guest.boot, guests)
        return guests

    def all(self, step, guests, *arguments):
        """Take a step with these guests at once, and raise any failure."""

        def take(guest):
            try:
                step(guest, *arguments)
            except (AssertionError, kernel_package.RigError) as error:
                raise AssertionError(
                    f'{guest.case.name}: {error}\n{guest.describe()}'
                ) from error

        if guests:
            hosts.all_at_once(*(functools.partial(take, g) for g in guests))
        self.note(step.__name__)
