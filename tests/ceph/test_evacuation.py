"""A host is lost. Its servers keep their data, and it never writes again."""

import contextlib
import datetime
import json
import shutil

import pytest

from tests.ceph import guests
from tests.ceph.guests import Guest
from tests.cloud.matrix import subject
from tests.rigs.ceph import cluster
from tests.rigs.guests import stepping

#: Each step of a scale-down, and the copies of the image that is then current.
STEPS = {'start_copy': 3, 'pause': 3, 'pivot': 3, 'resume': 2}


def evacuate(guest):
    guest.act('evacuate', {}, status='SHUTOFF')
    assert guest.record['host'] == 'host2'


def start(guest):
    guest.act('os-start')
    guest.check_writes('host2')


def watchers(ceph, place):
    shown = json.loads(ceph.run('rbd', 'status', '--format=json', place))
    return [watcher['address'] for watcher in shown['watchers']]


def wait_until_unwatched(ceph, places):
    def is_unwatched():
        assert not any(watchers(ceph, place) for place in places)

    subject.eventually(is_unwatched, interval=2)


def is_fenced_for_good(ceph, addresses):
    fenced = ceph.fenced()
    years = [int(fenced[address][:4]) for address in addresses]
    assert min(years) >= datetime.date.today().year + 5


def fails_on_host1(guest):
    def has_failed():
        assert guest.ledger.failures, 'The old guest has met no error'

    subject.eventually(has_failed)
    assert [place for *_, place in guest.ledger.failures] == ['host1']


@pytest.mark.parametrize('images_type', ['qcow2', 'rbd'])
def test_a_host_that_was_only_frozen_never_writes_again(stage, images_type):
    cloud, ceph = stage.cloud, stage.cloud.ceph
    old = cloud.hosts['host1']
    everyone = stage.boot(
        guests.WITH_SWAP, guests.ENCRYPTED, guests.ROOT, guests.EPHEMERAL
    )
    running, stopped = everyone[:2], everyone[2:]
    places = {guest: guest.places() for guest in everyone}
    every_place = [place for some in places.values() for place in some]
    for _ in range(10):
        everyone[-1].wait_for_writes('host1')
    qemus = [a for place in every_place for a in watchers(ceph, place)]
    assert len(qemus) == len(every_place) == 5

    def stored():
        return {guest: guest.stored(*places[guest]) for guest in stopped}

    with old.frozen():
        # From now on, Ceph itself no longer shows who has the images open.
        wait_until_unwatched(ceph, every_place)
        cloud.client.force_down(old.name, True)
        stage.all(evacuate, everyone)
        is_fenced_for_good(ceph, qemus)
        stage.all(start, running)
        before = stored()

    stage.all(fails_on_host1, everyone)
    assert stored() == before
    for guest in stopped:
        # Nova lets it run for a moment. With a new root, it begins at block 0.
        writes = guest.ledger.writes
        again = 1 + sum(place == 'host2' for *_, place in writes)
        kept = {write[:2] for write in writes if write[0] >= again}
        assert kept and kept <= before[guest]
    for guest in everyone:
        guest.forgive_failures()

    # Nova now destroys the disks of the servers that have left.
    old.restart('nova-compute')
    cloud.client.force_down(old.name, False)
    assert stored() == before
    assert {guest: guest.places() for guest in everyone} == places
    if images_type == 'rbd':
        # Stock Nova leaves these there, unless a workaround is set.
        for guest in everyone:
            shutil.rmtree(old.instances / guest.id, ignore_errors=True)
    start(stopped[0])
    stage.all(Guest.check, everyone[:3], 'host2')


def test_a_host_dies_at_each_step_of_a_scale_down(stage):
    cloud, old = stage.cloud, stage.cloud.hosts['host1']
    wanted = [guests.ROOT, guests.ENCRYPTED, guests.ROOT, guests.ENCRYPTED]
    steps = dict(zip(stage.boot(*wanted), STEPS, strict=True))

    with contextlib.ExitStack() as stack:
        for guest, step in steps.items():
            argv = ['replica', 'remove', guest.volume()]
            command = stepping.Command(argv, old.command())
            stack.enter_context(command).run_to(step)
            assert len(guest.images()) == 2
        # Only the new image has these.
        guest.wait_for_writes('host1')
        old.power_off()
    cloud.client.force_down(old.name, True)

    def continues(guest):
        evacuate(guest)
        start(guest)
        (place,) = guest.places()
        copies = STEPS[steps[guest]]
        assert place.partition('/')[0] == cluster.POOLS[copies]
        if copies == 3:
            guest.has_images([place])
            guest.command('replica', 'remove', guest.volume())
        guest.command('replica', 'delete', guest.volume())
        guest.has_images(guest.places())

    stage.all(continues, steps)
    old.power_on()
    cloud.client.force_down(old.name, False)
    stage.all(Guest.check, steps, 'host2')
    assert {guest.places()[0].partition('/')[0] for guest in steps} == {
        cluster.POOLS[2]
    }


def test_a_server_is_deleted_while_its_host_is_off(stage):
    cloud, old = stage.cloud, stage.cloud.hosts['host1']
    deleted, spared = stage.boot(guests.WITH_SWAP, guests.ROOT)

    old.power_off()
    cloud.client.force_down(old.name, True)
    deleted.delete()
    old.power_on()
    cloud.client.force_down(old.name, False)

    deleted.leaves_nothing()
    spared.check('host1')
