"""Dead drives, stale replicas and the watcher, on real md."""

import pathlib
import shutil
import subprocess
import sys
import time

import pytest

from nova_serials.groups import errors as groups_errors
from nova_serials.host import sysfs
from nova_serials.host.devices import mdadm
from nova_serials.replicas.operations import lifecycle
from nova_serials.replicas.record import inventory
from nova_serials.replicas.rules import errors
from nova_serials.replicas.rules import model
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.guests import writer
from tests.rigs.kernel import kernel_devices
from tests.rigs.kernel import mirrors

MiB = mirrors.MiB


@pytest.fixture
def host(tmp_path):
    return mirrors.Host(tmp_path)


def wait_for_start(host, found):
    kernel_devices.wait_for(lambda: mdadm.read(found.array), 'a start', 120)
    # Whoever started it holds the lock until mdadm has finished.
    with lifecycle.opened(
        inventory.Inventory(host.sets.settings()), found.name
    ):
        pass


def first_bytes(found):
    return writer.read(found.device)[:3]


@pytest.mark.parametrize(
    'policy', ['RAW', pytest.param('LVM', marks=pytest.mark.periodic)]
)
def test_replacing_a_dead_drive(scratch_disks, tmp_path, policy):
    dead, _ = scratch_disks(8 * MiB, 8 * MiB)
    host = mirrors.Host(tmp_path, policy)
    found = host.create(2)
    lost = mirrors.replica_on(found, dead)
    (survivor,) = found.states.keys() - {lost.id}

    with writer.Writer(found.device) as guest:
        dead.unplug()
        guest.advance()
        with pytest.raises(errors.Refused, match=f'{lost.id} is Failed'):
            host.sets.remove('v', survivor)
        found = host.sets.remove('v', lost.id)
        if lost.id in found.states:
            host.sets.delete_replica('v', lost.id)
        host.groups.release(lost.drive)
        scratch_disks(8 * MiB)
        host.groups.apply()
        host.sets.add('v')
        found = host.rebuilt()

    assert list(found.states.values()) == [model.HEALTHY] * 2
    reasons = [event.reason for event in found.events]
    assert reasons[1:4] == ['ReplicaFailed', 'QuorumLost', 'FailUpdate']


def test_a_stale_replica_is_not_read_without_force(scratch_disks, host):
    stale, current = scratch_disks(8 * MiB, 8 * MiB)
    found = host.create(2)
    loop_devices.write(found.device, b'old')
    stale.unplug()
    loop_devices.write(found.device, b'new')
    # Nothing of ours ran, so only md's superblock knows of the failure.
    host.reboot()
    current.unplug()
    stale.plug()
    with pytest.raises(errors.NotCurrent, match='--force'):
        host.sets.activate('v')
    assert library.mirror(host.door, 'v').status.phase == model.OFFLINE

    current.plug()
    shutil.rmtree(host.state_path)
    found = host.sets.activate('v')
    assert first_bytes(found) == b'new'
    assert mirrors.replica_on(found, stale).state == model.FAILED
    assert len(mdadm.read(found.array).members) == 1

    host.reboot()
    current.unplug()
    code, _, said = host.cli('replica', 'start')
    assert code == 1 and 'shown to be current' in said
    assert first_bytes(host.sets.activate('v', force=True)) == b'old'

    # The other one is the stale one now, though it takes itself for current.
    host.reboot()
    stale.unplug()
    current.plug()
    with pytest.raises(errors.NotCurrent):
        host.sets.activate('v')
    stale.plug()
    shutil.rmtree(host.state_path)
    assert first_bytes(host.sets.activate('v')) == b'old'


def test_a_removed_replica_never_comes_back(udev, scratch_disks, host):
    """With udev, and without the rule that keeps it off our volumes."""
    removed, kept = scratch_disks(8 * MiB, 8 * MiB)
    found = host.create(2)
    gone = mirrors.replica_on(found, removed)
    removed.unplug()
    host.sets.remove('v', gone.id)
    loop_devices.write(found.device, b'new')

    host.reboot()
    kept.unplug()
    removed.plug()
    with pytest.raises(errors.NotCurrent, match='No whole replica'):
        host.sets.activate('v', force=True)

    kept.plug()
    found = host.sets.activate('v')
    assert first_bytes(found) == b'new'
    assert found.states[gone.id] == model.REMOVED
    device = library.activate_replica(host.door, gone.volume)
    examined = subprocess.run(['mdadm', '-E', device], capture_output=True)
    assert b'No md superblock' in examined.stderr

    loop_devices.run('mdadm', found.device, '--add', device)
    host.sets.advance('v')
    assert len(mdadm.read(found.array).members) == 1
    host.door.delete('v')
    assert library.volumes(host.door) == []


@pytest.mark.parametrize(
    'policy', ['RAW', pytest.param('LVM', marks=pytest.mark.periodic)]
)
def test_a_set_starts_again_once_its_last_drive_is_back(
    scratch_disks, tmp_path, policy
):
    (disk,) = scratch_disks(8 * MiB)
    host = mirrors.Host(tmp_path, policy)
    found = host.create(1)
    loop_devices.write(found.device, b'old')

    with open(found.device, 'rb'):
        disk.unplug()
        disk.plug()
        with pytest.raises(groups_errors.Busy, match='lost its drives'):
            host.sets.activate('v')

    found = host.sets.activate('v')
    assert (found.healthy, first_bytes(found)) == (1, b'old')


def test_another_hosts_set_of_the_same_name_is_kept(scratch_disks, host):
    (moved,) = scratch_disks(8 * MiB)
    theirs = host.create(1)
    (foreign,) = theirs.status.replicas
    loop_devices.write(theirs.device, b'far')
    host.reboot()
    moved.unplug()
    shutil.rmtree(host.state_path)
    scratch_disks(8 * MiB)
    ours = host.create(1)
    moved.plug()

    assert library.mirror(host.door, 'v').states == ours.states
    assert foreign.volume in host.cli('volume', 'list', '-f', 'json')[1]
    with pytest.raises(groups_errors.VolumeNotFound):
        host.sets.delete_replica('v', foreign.id)
    host.door.delete('v')
    assert first_bytes(host.sets.activate('v')) == b'far'

    host.reboot()
    moved.unplug()
    shutil.rmtree(host.state_path)
    ours = host.create(1)
    moved.plug()
    assert host.cli('volume', 'delete', foreign.volume)[0] == 0
    (left,) = library.volumes(host.door)
    assert left.name == ours.status.replicas[0].volume


def test_bad_blocks_are_noticed_and_their_replicas_can_leave(
    scratch_disks, host, monkeypatch
):
    monkeypatch.setattr('nova_serials.replicas.watcher._SWEEP_SECONDS', 9999)
    scratch_disks(8 * MiB, 8 * MiB, 8 * MiB)
    found = host.create(3)
    *sick, sound = found.status.replicas

    host.reboot()
    with mirrors.watching(host) as watcher:
        wait_for_start(host, found)
        for replica in sick:
            member = sysfs.kernel_name(
                library.volume(host.door, replica.volume).device
            )
            listed = mirrors.md_file(found, f'dev-{member}/bad_blocks')
            listed.write_text('4096 8\n')
            assert replica.id in mirrors.next_event(watcher, 'ReplicaDegraded')

    for replica in sick:
        found = host.sets.remove('v', replica.id)
    assert model.ids(found.status.known) == {sound.id}


def test_a_waiver_ends_with_a_reboot(scratch_disks, tmp_path):
    dead, _ = scratch_disks(8 * MiB, 8 * MiB)
    host = mirrors.Host(tmp_path, on_quorum_loss='pause')
    found = host.create(2)
    dead.unplug()
    host.door.resume_writes(['v'])
    assert not mdadm.read(found.array).writes_held
    host.reboot()

    # As the watcher starts it.
    with lifecycle.opened(
        inventory.Inventory(host.sets.settings()), 'v'
    ) as work:
        work.start()

    assert mdadm.read(found.array).writes_held


def test_two_dead_replicas_do_not_block_each_other(scratch_disks, host):
    *dead, _ = scratch_disks(8 * MiB, 8 * MiB, 8 * MiB)
    found = host.create(3)
    first = mirrors.replica_on(found, dead[0])
    for disk in dead:
        disk.unplug()
    with pytest.raises(errors.Refused, match='remove --failed'):
        host.sets.remove('v', first.id)

    assert host.cli('replica', 'remove', 'v', '--failed')[0] == 0

    spec = library.mirror(host.door, 'v').spec
    assert (spec.desired, spec.consistency_factor, len(spec.known)) == (
        1,
        1,
        1,
    )


def test_the_watcher_starts_records_pauses_and_resumes(
    scratch_disks, tmp_path
):
    first, second, _ = scratch_disks(8 * MiB, 8 * MiB, 8 * MiB)
    host = mirrors.Host(tmp_path, on_quorum_loss='pause')
    found = host.create(3)
    failing = mirrors.replica_on(found, first)
    host.reboot()

    with mirrors.watching(host) as watcher:
        wait_for_start(host, found)
        # From an idle array, where md notices nothing.
        first.unplug()
        assert failing.id in mirrors.next_event(watcher, 'ReplicaFailed')
        with writer.Writer(found.device) as guest:
            second.unplug()
            mirrors.next_event(watcher, 'Paused')
            time.sleep(0.2)
            held_at = guest.acknowledged
            assert guest.lost() == []
            time.sleep(0.5)
            assert guest.acknowledged == held_at

            host.door.resume_writes(['v'])
            guest.advance()
        assert host.sets.activate('v').status.paused
        assert not host.sets.remove_failed('v').status.paused

        with writer.Writer(found.device):
            scratch_disks(8 * MiB)
            host.groups.apply()
            with mirrors.slow_rebuild(found):
                host.sets.add('v')
            mirrors.next_event(watcher, 'Rebuilt')


SERVICE = """
import os, sys
from oslo_config import cfg
from nova_serials import conf
from nova_serials.host import privsep
from nova_serials.groups import spec
from nova_serials.volumes import api, channel

conf.register_opts(cfg.CONF)
cfg.CONF(['--config-file', sys.argv[1]])
volumes = api.Volumes(cfg.CONF)
privsep.CONTEXT.start()
os.setgid(65534)
os.setuid(65534)

(made,) = volumes.create([spec.VolumeSpec('v', 'mirrors', 1 << 20, False, 2)])
assert volumes.overview().volumes == [made]
print(volumes.overview().mirrors[0].status.phase)
volumes.retire(['v'])
"""


def test_a_service_that_is_not_root_goes_through_privsep(scratch_disks, host):
    scratch_disks(8 * MiB, 8 * MiB)
    host.groups.apply()
    helper = pathlib.Path(sys.executable).with_name('privsep-helper')
    with host.config_file.open('a') as file:
        file.write(f'[nova_serials_privsep]\nhelper_command = {helper}\n')

    said = loop_devices.run(sys.executable, '-c', SERVICE, host.config_file)

    assert said == 'Healthy\n'
    assert [v.state for v in library.volumes(host.door)] == ['erasing'] * 2
