"""Scaling real md mirrors up and down under a writer."""

import dataclasses
import json
import os

import pytest
import yaml

from nova_serials.groups import errors as groups_errors
from nova_serials.groups import spec as specs
from nova_serials.replicas.record import copies
from nova_serials.replicas.rules import errors
from nova_serials.replicas.rules import model
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.guests import writer
from tests.rigs.kernel import mirrors

MiB = mirrors.MiB


@pytest.fixture
def host(tmp_path):
    return mirrors.Host(tmp_path)


def factors(found):
    spec = found.spec
    return spec.desired, spec.replication_factor, spec.consistency_factor


def data_of(host, replica):
    device = library.activate_replica(host.door, replica.volume)
    return writer.read(device, model.HEADER_SIZE)


@pytest.mark.parametrize('policy', ['RAW', 'LVM'])
def test_three_two_one_two_three(scratch_disks, tmp_path, policy):
    scratch_disks(16 * MiB, 16 * MiB, 16 * MiB)
    host = mirrors.Host(tmp_path, policy)
    found = host.create(3)
    assert writer.read(found.device) == bytes(4 * MiB)
    assert mirrors.md_file(found, 'sync_action').read_text() == 'idle\n'
    assert mirrors.md_file(found, 'bitmap/location').read_text()[0] == '+'
    assert len(set(found.disks)) == 3
    seen = [factors(found)]

    with writer.Writer(found.device) as guest:
        for replica in found.status.replicas[:2]:
            seen.append(factors(host.sets.remove('v', replica.id)))
            guest.advance()
            assert guest.lost() == []
        for _ in range(2):
            host.sets.add('v')
            found = host.rebuilt()
            seen.append(factors(found))
            guest.advance()

    assert seen == [(3, 3, 2), (2, 2, 2), (1, 1, 1), (2, 2, 2), (3, 3, 2)]
    assert found.status.known == found.spec.known
    assert len(set(found.disks)) == 3
    assert mirrors.md_file(found, 'degraded').read_text() == '0\n'
    assert [e for e in found.events if e.type == model.WARNING] == []
    data = writer.read(found.device)
    for replica in found.status.replicas:
        if replica.state == model.HEALTHY:
            assert data_of(host, replica) == data
    host.reboot()
    assert writer.read(host.sets.activate('v').device) == data


def test_the_procedure_by_its_commands(scratch_disks, host, tmp_path):
    scratch_disks(8 * MiB, 8 * MiB, 8 * MiB)
    found = host.create(3)
    leaving = found.status.replicas[1]
    file = tmp_path / 'edit.yaml'
    shown = yaml.safe_load(host.cli('replica', 'show', 'v', '-f', 'yaml')[1])

    def apply():
        file.write_text(yaml.safe_dump(shown))
        return host.cli('replica', 'apply', file)

    with writer.Writer(found.device) as guest:
        code, _, said = host.cli('replica', 'delete', 'v', leaving.id)
        assert code == 1 and 'still known' in said
        shown['spec']['desiredReplicationFactor'] = 2
        code, _, said = apply()
        assert code == 1 and 'only half' in said and said.count('\n') == 1
        assert library.mirror(host.door, 'v').spec == found.spec
        del shown['spec']['replicaDetails']['knownReplicas'][leaving.id]
        before = guest.acknowledged
        assert apply()[0] == 0
        code, _, said = apply()
        assert code == 1 and 'stale' in said

    events = json.loads(host.cli('replica', 'events', '-f', 'json')[1])
    assert [(e['type'], e['reason']) for e in events[2:]] == [
        ('Warning', 'FailUpdate'),
        ('Normal', 'Updated'),
        ('Warning', 'FailUpdate'),
    ]
    assert events[3]['message'].endswith('desiredReplicationFactor to 2')
    assert writer.lost(data_of(host, leaving), before) == []
    device = library.volume(host.door, leaving.volume).device
    assert copies.read_header(device).superblock is None
    rows = json.loads(host.cli('replica', 'list', '-f', 'json')[1])
    assert [row['state'] for row in rows] == ['Healthy', 'Healthy', 'Removed']

    assert host.cli('replica', 'delete', 'v', leaving.disk)[0] == 0
    with pytest.raises(groups_errors.VolumeNotFound):
        library.volume(host.door, leaving.volume)


def test_a_newcomer_does_not_count_until_rebuilt(scratch_disks, host):
    disks = scratch_disks(*[8 * MiB] * 4)
    found = host.create(2)
    spare = [disk for disk in disks if disk.path not in found.disks]

    with writer.Writer(found.device), mirrors.slow_rebuild(found):
        growing = host.sets.add('v', spare[0].path)
        newcomer = mirrors.replica_on(growing, spare[0])
        assert newcomer.state == model.REBUILDING and newcomer.progress < 100
        assert factors(growing) == (3, 2, 2)
        with pytest.raises(errors.Refused, match='scale-up'):
            host.sets.remove('v', found.status.replicas[0].id)
        with pytest.raises(groups_errors.Busy, match='rebuilding'):
            host.door.extend('v', 5 * MiB)
        assert factors(host.sets.cancel_add('v')) == (2, 2, 2)

    with writer.Writer(found.device), mirrors.slow_rebuild(found):
        assert spare[1].path in host.sets.add('v').disks
        spare[1].unplug()
        found = library.mirror(host.door, 'v')
        assert factors(found) == (2, 2, 2)
        assert 'Discarded new replica' in found.events[-1].message
        with pytest.raises(groups_errors.NoSpace, match='drive of its own'):
            host.sets.add('v')
        assert library.mirror(host.door, 'v').spec == found.spec


@pytest.mark.parametrize(
    'policy', ['RAW', pytest.param('LVM', marks=pytest.mark.periodic)]
)
def test_extending_online(scratch_disks, tmp_path, policy):
    scratch_disks(12 * MiB, 16 * MiB)
    host = mirrors.Host(tmp_path, policy)
    found = host.create(2)
    loop_devices.write(found.device, b'kept')

    with open(found.device, 'rb') as opened:
        with pytest.raises(groups_errors.NoSpace):
            host.door.extend('v', 12 * MiB)
        host.door.extend('v', 6 * MiB)
        replicas = library.mirror(host.door, 'v').status.replicas
        assert [replica.size for replica in replicas] == [7 * MiB] * 2
        assert os.lseek(opened.fileno(), 0, os.SEEK_END) == 6 * MiB
        with pytest.raises(groups_errors.Busy, match='open in process'):
            host.door.delete('v')

    host.reboot()
    data = writer.read(host.sets.activate('v').device)
    assert data == b'kept'.ljust(6 * MiB, b'\0')
    host.door.delete('v')
    assert library.volumes(host.door) == []
    assert host.door.overview().mirrors == ()


@pytest.mark.periodic
def test_detected_zeros_reach_each_replica(scratch_disks, host):
    """A live migration's destination gets them as this request."""
    scratch_disks(16 * MiB, 16 * MiB)
    found = host.create(2)
    loop_devices.run(
        *('qemu-io', '-fraw', '-tnone', '-dunmap', found.device),
        *('-cwrite -P 1 0 4M', '-cwrite -z -u 512 3M'),
    )

    expected = (b'\1' * 512 + bytes(3 * MiB)).ljust(4 * MiB, b'\1')
    held = [data_of(host, replica) for replica in found.status.replicas]
    assert [data.startswith(expected) for data in held] == [True, True]


def test_a_create_that_cannot_be_done_leaves_nothing(scratch_disks, host):
    scratch_disks(32 * MiB, 8 * MiB)
    with pytest.raises(groups_errors.NoSpace, match='room for 2 of 3'):
        host.create(3)
    assert library.volumes(host.door) == []
    assert host.door.overview().mirrors == ()

    wanted = specs.VolumeSpec('v', mirrors.GROUP, 4 * MiB, True, replicas=2)
    made = host.door.ensure(wanted), library.mirror(host.door, 'v')
    assert (host.door.ensure(wanted), library.mirror(host.door, 'v')) == made
    assert host.door.overview().group(mirrors.GROUP).capacity.free == 0
    with pytest.raises(groups_errors.Conflict, match='with 2 replicas'):
        host.door.ensure(dataclasses.replace(wanted, replicas=1))


@pytest.mark.parametrize(
    'policy', ['RAW', pytest.param('LVM', marks=pytest.mark.periodic)]
)
def test_a_guest_cannot_forge_a_group(scratch_disks, tmp_path, policy):
    scratch_disks(16 * MiB)
    host = mirrors.Host(tmp_path, policy)
    found = host.create(1, size=8 * MiB)
    host.write_groups(
        mirrors=(policy, ['vd[a-z]+']), forged=('LVM', ['md_.*'])
    )
    assert host.groups.apply().failures == ()
    assert writer.read(found.device) == bytes(8 * MiB)

    loop_devices.run(
        'vgcreate', f'--devices={found.device}', 'forged', found.device
    )

    assert host.door.overview().group('forged').drives == ()


def test_the_volume_commands_act_on_the_whole_set(scratch_disks, host):
    def run(line):
        code, out, err = host.cli('volume', *line.split())
        return err if code else json.loads(out or 'null')

    scratch_disks(16 * MiB, 16 * MiB)
    host.groups.apply()
    options = f'--group {mirrors.GROUP} --size 2M -f json'
    made = run(f'create v {options} --replicas 2')
    assert (made['size'], made['replicas']) == (2 * MiB, 2)
    more = dict.fromkeys(('server_name', 'iops', 'bandwidth'))
    more['encrypted'] = False
    assert run('list -f json') == [made | more]
    assert 'belongs to a mirrored' in run(f'create v {options}')
    assert 'ask for 1 to 5' in run(f'create w {options} --replicas 0')
    assert run('extend v --size 3M -f json') == {**made, 'size': 3 * MiB}
    replica = library.volumes(host.door)[0].name
    assert 'is a replica' in run(f'extend {replica} --size 9M')

    host.reboot()
    assert 'is a replica' in run(f'delete {replica}')
    assert run('list -f json')[0]['state'] == 'offline'
    assert run('delete v') is None
    assert library.volumes(host.door) == []
    assert run(f'create v {options}')['replicas'] is None
    assert 'without replicas' in run(f'create v {options} --replicas 1')
