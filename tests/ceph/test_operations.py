"""Each operation on one host: as it should go, and through two faults.

One server for each operation meets the same fault, which saves time.
"""

import dataclasses
import functools

from keystoneauth1 import exceptions
import pytest

from tests.ceph import guests
from tests.cloud.matrix import subject
from tests.rigs.ceph import cluster
from tests.rigs.cloud import node
from tests.rigs.guests import boot_sector
from tests.rigs.guests import stamper
from tests.rigs.kernel import kernel_package

HARD = {'type': 'HARD'}


@pytest.fixture(scope='module')
def idle_image(cloud, tmp_path_factory):
    """A guest for a rescue, which writes nothing."""
    path = tmp_path_factory.mktemp('idle') / 'image'
    path.write_bytes(boot_sector.assemble('.code16\n1: hlt\njmp 1b\n'))
    return cloud.client.create_image('idle', path)


@dataclasses.dataclass
class Operation:
    """A server, and one operation on it. Its images must stay."""

    guest: guests.Guest
    idle_image: str

    kind = guests.ROOT
    #: Where nova-compute is killed. ``holding.py`` has the points.
    point = 'after-destroy'

    def __post_init__(self):
        self.places = self.guest.places()

    def finish(self):
        """Follow the operation to its end, with no fault."""
        self.guest.rests('active')

    def recover(self):
        """Do as an operator would with any server that a fault has hit."""
        self.guest.has_images(self.places)
        self.guest.begin('os-resetState', {'state': 'active'})
        self.guest.act('reboot', HARD)

    def check(self):
        assert self.guest.places() == self.places
        self.guest.has_images(self.places)
        self.guest.check(self.guest.record['host'])


class Reboot(Operation):
    kind = guests.ENCRYPTED
    point = 'after-createWithFlags'

    def begin(self):
        self.guest.begin('reboot', HARD)

    def finish(self):
        super().finish()
        self.guest.act('reboot', {'type': 'SOFT'})
        self.guest.wait_for_writes('host1')
        assert self.guest.ledger.boots == 3


class Rescue(Operation):
    point = 'after-createWithFlags'

    def begin(self):
        self.guest.begin('rescue', {'rescue_image_ref': self.idle_image})

    def finish(self):
        self.guest.rests('rescued')
        assert self.guest.places() == self.places
        self.guest.act('unrescue')


class Snapshot(Operation):
    point = 'after-blockCopy'

    def begin(self):
        self.written = self.guest.acknowledged()
        reply = self.guest.begin('createImage', {'name': 'snapshot'})
        self.image = f'/v2/images/{reply.json()["image_id"]}'

    def finish(self):
        super().finish()
        glance, scratch = self.guest.cloud.client.image, self.guest.scratch
        assert glance.get(self.image).json()['status'] == 'active'
        (scratch / 'in').write_bytes(glance.get(f'{self.image}/file').content)
        kernel_package.run(
            *('qemu-img', 'convert', '-f', 'qcow2', '-O', 'raw', 'in', 'out'),
            cwd=scratch,
        )
        with (scratch / 'out').open('rb') as disk:
            found = stamper.blocks(disk.read(stamper.SPAN_MIB << 20))
        assert self.written <= found
        glance.delete(self.image)


class Replacing(Operation):
    """Its disks are new afterwards, and the old images go."""

    def finish(self):
        earlier, self.places = self.places, self.guest.places()
        assert len(self.places) == len(earlier)
        assert not set(self.places) & set(earlier)


class Rebuild(Replacing):
    kind = guests.WITH_SWAP
    point = 'after-createWithFlags'

    def begin(self):
        self.guest.begin('rebuild', {'imageRef': self.guest.image})

    def finish(self):
        self.guest.rests('active')
        super().finish()
        self.guest.wait_for_writes('host1')
        self.guest.forget_earlier_boots()
        assert self.guest.ledger.writes[0][0] == 0

    def recover(self):
        self.guest.begin('os-resetState', {'state': 'error'})
        self.begin()
        self.finish()


class Shelve(Replacing):
    point = 'before-snapshot'

    def begin(self):
        self.guest.begin('shelve')

    def finish(self):
        self.guest.rests('shelved_offloaded')
        # Nova clears the host last, even if it has been unshelved by then.
        node.wait_until(lambda: not self.guest.record['host'], 'the offload')
        self.guest.has_images([])
        self.guest.act('unshelve', {'host': 'host2'})
        super().finish()


class Delete(Operation):
    kind = guests.BESIDE_LOCAL

    def begin(self):
        self.guest.cloud.client.compute.delete(f'/servers/{self.guest.id}')

    def finish(self):
        pass

    def recover(self):
        try:
            self.begin()
        except exceptions.NotFound:
            assert not self.guest.exists()

    def check(self):
        self.guest.leaves_nothing()


OPERATIONS = (Reboot, Rescue, Snapshot, Rebuild, Shelve, Delete)


@pytest.fixture
def everyone(stage, idle_image):
    """Return a function that takes one step of every operation at once."""
    booted = stage.boot(*(operation.kind for operation in OPERATIONS))
    operations = {
        guest: operation(guest, idle_image)
        for guest, operation in zip(booted, OPERATIONS, strict=True)
    }

    def take(step):
        @functools.wraps(step)
        def of_guest(guest):
            try:
                step(operations[guest])
            except (AssertionError, node.CloudError) as error:
                name = type(operations[guest]).__name__
                raise AssertionError(f'{name}: {error}') from error

        stage.all(of_guest, booted)

    return take


def recover(operation):
    operation.recover()
    operation.check()


def test_each_operation(everyone):
    def run(operation):
        operation.begin()
        operation.finish()
        operation.check()

    everyone(run)


def test_nova_compute_is_killed_in_each_operation(stage, everyone):
    def approach(operation):
        def is_held():
            assert operation.guest.hold.is_reached, 'It is not at its point'

        operation.guest.hold_at(operation.point)
        operation.begin()
        subject.eventually(is_held)

    everyone(approach)
    host = stage.cloud.hosts['host1']
    host.stop('nova-compute')
    stage.release()
    host.restart('nova-compute')

    everyone(recover)


def test_each_operation_meets_a_ceph_with_no_quorum(stage, everyone):
    def fail(operation):
        def has_ended():
            guest = operation.guest
            assert not guest.record['task_state'] or not guest.exists()

        operation.begin()
        subject.eventually(has_ended)

    with stage.cloud.ceph.killed(*cluster.OSDS[:2]):
        everyone(fail)

    everyone(recover)
