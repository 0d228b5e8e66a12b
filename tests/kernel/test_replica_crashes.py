"""A kill after each step of each change, and power cuts."""

import errno
import itertools
import json
import os
import signal
import traceback

import pytest

from nova_serials.groups import errors
from nova_serials.groups import spec as specs
from nova_serials.groups.pools import allocation
from nova_serials.groups.pools import lookup
from nova_serials.host.devices import blockio
from nova_serials.host.devices import mdadm
from nova_serials.replicas.record import copies
from nova_serials.replicas.rules import model
from tests.rigs.drives import library
from tests.rigs.guests import writer
from tests.rigs.kernel import kernel
from tests.rigs.kernel import mirrors

MiB = mirrors.MiB
#: All that changes a drive, an array or the host's copy.
STEPS = (
    (mdadm, '_mdadm'),
    (mdadm, '_set'),
    (copies, '_write'),
    (copies.HostCopies, 'write'),
    (allocation, 'reserve'),
    (allocation, 'prepare'),
    (allocation, 'extend'),
    (lookup, 'retire'),
)


def killed(after, change, *args):
    """Make a change in a child, and tell whether it died at that step."""
    pid = os.fork()
    if pid:
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code in (0, -signal.SIGKILL)
        return bool(code)
    taken = itertools.count(1)

    def deadly(step):
        def take(*args, **options):
            result = step(*args, **options)
            if next(taken) == after:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        return take

    try:
        for owner, name in STEPS:
            setattr(owner, name, deadly(getattr(owner, name)))
        change(*args)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def check_at_rest(found, count):
    spec = found.spec
    assert spec.desired == spec.replication_factor == len(spec.known) == count
    assert found.status.known == spec.known
    assert found.healthy == len(set(found.disks)) == count
    array = mdadm.read(found.array)
    assert array.slots == len(array.members) == count


def test_a_killed_scaling_is_rolled_forward(scratch_disks, tmp_path):
    scratch_disks(48 * MiB, 48 * MiB)
    host = mirrors.Host(tmp_path)
    found = host.create(2, size=MiB)

    with writer.Writer(found.device, pause=0.1) as guest:
        for step in itertools.count(1):
            leaving = found.spec.known[0][0]
            down = killed(step, host.sets.remove, 'v', leaving)
            found = host.sets.advance('v')
            check_at_rest(found, 1)
            device = library.volume(host.door, f'v.r-{leaving}').device
            assert copies.read_header(device).superblock is None

            up = killed(step, host.sets.add, 'v')
            found = host.rebuilt()
            check_at_rest(found, 2)
            assert len(found.states) == 2 + step
            assert guest.lost() == []
            if not (down or up):
                break
    assert step > 8


@pytest.mark.periodic
def test_a_killed_create_extend_or_delete_is_rolled_forward(
    scratch_disks, tmp_path
):
    scratch_disks(8 * MiB, 8 * MiB)
    host = mirrors.Host(tmp_path)
    host.groups.apply()
    wanted = specs.VolumeSpec('v', mirrors.GROUP, MiB, replicas=2)

    for step in itertools.count(1):
        died = [killed(step, host.door.ensure, wanted)]
        found = host.sets.activate('v')
        check_at_rest(found, 2)
        sizes = [replica.size for replica in found.status.replicas]
        assert sizes == [model.replica_size(MiB)] * 2

        died.append(killed(step, host.door.extend, 'v', 2 * MiB))
        assert writer.read(host.sets.advance('v').device) == bytes(2 * MiB)

        died.append(killed(step, host.door.delete, 'v'))
        if step == 1:
            # Only stopped so far, which decides nothing.
            host.door.delete('v')
        with pytest.raises(errors.VolumeNotFound):
            host.sets.advance('v')
        assert not host.groups.apply().failures
        assert library.volumes(host.door) == []
        if not any(died):
            break
    assert step > 8


def test_a_torn_or_unreadable_record_leaves_the_one_before(
    scratch_disks, tmp_path, monkeypatch
):
    scratch_disks(8 * MiB)
    host = mirrors.Host(tmp_path)
    found = host.create(1)
    device = library.volume(host.door, found.status.replicas[0].volume).device
    before = copies.read_header(device)
    torn = copies._pack(copies.Copy((found.epoch, 99), os.urandom(9000)))

    copies._write(device, before.spare_slot, torn[:4096])

    assert copies.read_header(device) == before

    def read(descriptor, offset, size, real=blockio.read):
        if offset <= before.spare_slot < offset + size:
            raise OSError(errno.EIO, 'A bad sector')
        return real(descriptor, offset, size)

    monkeypatch.setattr(blockio, 'read', read)
    assert copies.read_header(device) == before


@pytest.mark.host
def test_no_acknowledged_write_is_lost_in_a_power_cut(boot, tmp_path):
    disks = [kernel.Disk.blank(tmp_path / name, 32 * MiB) for name in 'abc']
    machine = boot(disks)

    def guest(*args):
        return mirrors.module('tests.kernel.replica_guest', *args)

    writing = machine.start(guest('scale'))
    count = mirrors.until_power_cut(machine, writing, 'rebuilding')
    machine.disks.reverse()
    machine.boot()

    # The first drive misses the last writes, and is back after the cut.
    writing = machine.start(guest('go-on', count))
    assert 'whole' in writing.lines(), writing.stderr
    machine.detach(disks[0])
    count = mirrors.until_power_cut(machine, writing, 'degraded')
    machine.disks.insert(0, disks[0])
    machine.boot()

    # This time the unit assembles the set, beside udev.
    machine.run(guest('install'))
    machine.start_systemd('nova-serials-replica-watch.service')
    outcome = json.loads(machine.run(guest('verify', count)).stdout)
    assert outcome == {'lost': [], 'members': 2}

    # A shutdown, after which a second drive does not come up.
    machine.run(['systemctl', 'start', 'rig-shutdown.target'])
    assert 'md_nova' not in machine.run('cat /proc/mdstat').stdout
    machine.detach(disks[1])
    outcome = json.loads(machine.run(guest('start', count)).stdout)
    assert outcome == {'lost': [], 'members': 1}
