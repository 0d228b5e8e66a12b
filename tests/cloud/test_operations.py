"""A real guest keeps its serials through each operation of the table.

A guest reports when it boots. So an operation that boots nothing ends with a
soft reboot, which starts the domain as it stands.
"""

import contextlib

import pytest

from tests import operations
from tests.cloud import guest as guests
from tests.cloud import keeper as keepers
from tests.rigs.guests import tiny_guest

STEPS = {}
#: The others are periodic. The functional suite has all, on a fake libvirt.
IN_CI = ('rebuild', 'evacuate', 'resize and confirm', 'live migration')


def step(name):
    def register(function):
        STEPS[name] = function
        return function

    return register


@contextlib.contextmanager
def changing_host(guest):
    source = guest.host
    yield
    assert guest.host != source


def expected_fates(name):
    operation = operations.OPERATIONS[name]
    return {
        tag: 'kept' if operation.keeps_data(kind) else 'new'
        for tag, kind in guests.KINDS.items()
    }


@step('soft reboot')
def soft_reboot(guest):
    guest.act('reboot', {'type': 'SOFT'})


@step('hard reboot')
def hard_reboot(guest):
    guest.act('reboot', {'type': 'HARD'})


@step('stop and start')
def stop_and_start(guest):
    guest.act('os-stop', status='SHUTOFF')
    guest.act('os-start')


@step('suspend and resume')
def suspend_and_resume(guest):
    guest.act('suspend', status='SUSPENDED')
    guest.act('resume')
    soft_reboot(guest)


@step('host reboot')
def host_reboot(guest):
    host = guest.cloud.hosts[guest.host]
    host.power_off()
    host.power_on()


def rescue(guest, image, tags):
    guest.act('rescue', {'rescue_image_ref': image}, status='RESCUE')
    markers = guest.look({'rescue', *tags})
    assert guest.fates(markers) == dict.fromkeys(tags, 'kept')
    guest.act('unrescue')


@step('legacy rescue and unrescue')
def legacy_rescue(guest):
    rescue(guest, guest.image, ['root'])


@step('stable rescue and unrescue')
def stable_rescue(guest):
    image = guest.cloud.client.create_image(
        'stable-rescue',
        tiny_guest.image(),
        hw_rescue_device='disk',
        hw_rescue_bus='virtio',
        hw_scsi_model='virtio-scsi',
    )
    rescue(guest, image, guests.KINDS)


@step('rebuild')
def rebuild(guest):
    guest.act('rebuild', {'imageRef': guest.image})


@step('evacuate')
def evacuate(guest):
    host = guest.cloud.hosts[guest.host]
    guest.cloud.lose(host.name)
    try:
        with changing_host(guest):
            guest.act('evacuate', {}, status='SHUTOFF')
        guest.act('os-start')
    finally:
        host.power_on()
        guest.cloud.client.force_down(host.name, False)


def resize(guest):
    with changing_host(guest):
        flavor = guest.larger_flavor()
        guest.act('resize', {'flavorRef': flavor}, status='VERIFY_RESIZE')


@step('resize and confirm')
def resize_and_confirm(guest):
    resize(guest)
    guest.act('confirmResize')


@step('resize and revert')
def resize_and_revert(guest):
    resize(guest)
    assert guest.fates(guest.look()) == expected_fates('resize and confirm')
    with changing_host(guest):
        guest.act('revertResize')


@step('cold migration')
def cold_migration(guest):
    with changing_host(guest):
        guest.act('migrate', status='VERIFY_RESIZE')
    guest.act('confirmResize')


@step('live migration')
def live_migration(guest):
    with changing_host(guest):
        guest.act('os-migrateLive', {'host': None, 'block_migration': True})
    soft_reboot(guest)


@step('shelve and unshelve')
def shelve_and_unshelve(guest):
    [other] = set(guest.cloud.hosts) - {guest.host}
    with changing_host(guest):
        guest.act('shelve', status='SHELVED_OFFLOADED')
        guest.act('unshelve', {'host': other})


@step('snapshot')
def snapshot(guest):
    guest.act('createImage', {'name': 'snapshot'})
    soft_reboot(guest)


@pytest.fixture(scope='module')
def keeper(cloud):
    """Hands one guest from test to test, so that its history grows long."""
    image = cloud.client.create_image(
        'tiny-scsi', tiny_guest.image(), hw_scsi_model='virtio-scsi'
    )
    keeper = keepers.Keeper(lambda: guests.Guest(cloud, image))
    yield keeper
    keeper.discard()


def test_every_row_shown_in_a_real_guest_is_run_here():
    table = operations.OPERATIONS.values()
    assert {row.name for row in table if row.in_real_guest} <= set(STEPS)


@pytest.mark.parametrize(
    'name',
    [
        pytest.param(name, marks=() if name in IN_CI else pytest.mark.periodic)
        for name in STEPS
    ],
)
def test_serials_stay_with_their_disks(state, keeper, name):
    state.remove_groups()
    with keeper.lend() as guest:
        STEPS[name](guest)
        markers = guest.look()
        assert guest.fates(markers) == expected_fates(name)
        guest.markers = markers
