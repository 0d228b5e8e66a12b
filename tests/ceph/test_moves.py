"""Servers on the group "ceph" move between real hosts, also through kills."""

import pytest

from tests.ceph import guests
from tests.cloud.matrix import cases
from tests.cloud.matrix import faults
from tests.cloud.matrix import subject
from tests.cloud.matrix.cases import DESTINATION
from tests.cloud.matrix.cases import SOURCE

pytestmark = pytest.mark.timeout(2400)

CASES = {case.name: case for case in cases.CASES}
FAULTS = {fault.name: fault for fault in faults.FAULTS}


class _Ungrouped(guests.Kind):
    @property
    def specs(self):
        return {'resources:DISK_GB': '1'}


DEFAULT = _Ungrouped('default storage', {})
# A cold move would recreate a local swap disk, on which the guest counts.
WITH_LOCAL_DATA = guests.Kind(
    'with local data', {'root': guests.GROUP, 'ephemeral': 'wide'}
)


def migrate_live(guest, host, block_migration='auto'):
    places = guest.places()
    guest.begin(
        'os-migrateLive', {'host': host, 'block_migration': block_migration}
    )
    guest.check(host)
    assert guest.places() == places
    guest.has_images(places)


def resize(guest, kind, host):
    flavor = guest._stage.catalog.flavor(kind, guest._ram + 8)
    guest.begin('resize', {'flavorRef': flavor})
    assert guest.rests('resized', 'active', 'error')['vm_state'] == 'resized'
    guest.check_writes(host)


def revert_and_confirm(guest, wanted):
    kind, places = wanted.get(guest.kind.name, guest.kind), guest.places()
    resize(guest, kind, DESTINATION)
    guest.begin('revertResize')
    guest.rests('active')
    guest.forget_writes_on(DESTINATION)
    guest.check(SOURCE)
    assert guest.places() == places
    guest.has_images(places)

    resize(guest, kind, DESTINATION)
    assert (guest.places() == places) == (kind == guest.kind)
    guest.kind = kind
    guest._confirm(DESTINATION)
    guest.check(DESTINATION)
    guest.has_images(guest.places())


@pytest.mark.parametrize('images_type', ['qcow2', 'rbd'])
def test_the_disks_stay_in_a_live_migration_and_a_resize(stage, images_type):
    fenced = stage.cloud.ceph.fenced()
    alone = stage.boot(guests.ROOT, guests.ENCRYPTED)
    mixed = stage.boot(WITH_LOCAL_DATA, guests.EPHEMERAL)

    stage.all(revert_and_confirm, alone + mixed, {})
    stage.all(migrate_live, alone + mixed, SOURCE)
    stage.all(migrate_live, alone, DESTINATION, False)
    stage.all(migrate_live, mixed, DESTINATION, True)

    assert stage.cloud.ceph.fenced().keys() <= fenced.keys()


@pytest.mark.parametrize('images_type', ['qcow2', 'rbd'])
def test_a_resize_copies_a_disk_under_its_guest(stage, images_type):
    ways = [(guests.ROOT, DEFAULT), (DEFAULT, guests.ROOT)]
    if images_type == 'qcow2':
        ways += [
            (guests.TWO_COPIES, guests.ENCRYPTED),
            (guests.LOCAL, guests.TWO_COPIES),
        ]
    servers = stage.boot(*(kind for kind, _ in ways))

    wanted = {kind.name: to for kind, to in ways}
    stage.all(revert_and_confirm, servers, wanted)


def has_its_images(guest):
    guest.has_images(guest.places())


@pytest.mark.parametrize(
    ('fault', 'states'),
    [
        ('compute_source', 'cold_verified cold_revert_back live_verified'),
        ('compute_destination', 'cold_switched cold_started live_switched'),
        ('power_source', 'cold_reserved cold_confirm live_reserved'),
        (
            'power_destination',
            'cold_started cold_revert_leaving live_verified',
        ),
    ],
    ids=lambda value: value.split()[0],
)
def test_a_move_recovers(stage, fault, states):
    fault, kinds = FAULTS[fault], (guests.ROOT, guests.ENCRYPTED, guests.ROOT)
    stage.servers += [
        guests.Guest(stage, kind, CASES[name])
        for kind, name in zip(kinds, states.split(), strict=True)
    ]
    stage.all(guests.Guest.boot, stage.servers)
    stage.all(subject.Subject.approach, stage.servers)

    with fault.inject(stage.cloud.hosts[fault.host], stage.servers):
        stage.release()

    stage.all(subject.Subject.recovers, stage.servers)
    stage.all(has_its_images, stage.servers)
    stage.wait_for_services()
    stage.all(subject.Subject.moves_again, stage.servers)
