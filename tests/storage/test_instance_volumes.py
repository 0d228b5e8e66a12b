"""``volume receive``, ``volume orphans`` and ``doctor`` on real drives."""

import io
import json
import os
import pathlib
import sys
import uuid

from oslo_config import cfg
import pytest

from nova_serials import conf
from nova_serials import exceptions
from nova_serials.groups import errors
from nova_serials.groups import naming
from nova_serials.groups import spec
from nova_serials.moves import transfer
from nova_serials.moves.hosts import journal
from nova_serials.moves.hosts import relay
from nova_serials.moves.hosts import transfer_stream
from nova_serials.servers import admission
from nova_serials.servers import disk_lists
from nova_serials.servers import links
from nova_serials.servers.access import contents
from nova_serials.volumes import api
from tests.rigs.drives import library
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import MIB

BIN = pathlib.Path(sys.executable).parent
DATA = os.urandom(5 * MIB) + bytes(8 * MIB) + os.urandom(MIB)


def disks(size=16 * MIB, *names):
    instance = str(uuid.uuid4())
    return {
        name: spec.VolumeSpec(f'nova-{instance}-0123abcd-{name}', 'fast', size)
        for name in names or ['disk']
    }


def lines(*messages):
    return b''.join(json.dumps(each).encode() + b'\n' for each in messages)


def add_settings(host, text):
    with host.config_file.open('a') as file:
        file.write(text)


@pytest.fixture
def volumes(host, raw):
    raw(64)
    add_settings(
        host,
        f'[DEFAULT]\ninstances_path = {host.directory}\n',
    )
    config = cfg.ConfigOpts()
    conf.register_opts(config)
    config([f'--config-file={host.config_file}'])
    return api.Volumes(config)


@pytest.fixture
def original(host, volumes):
    volume = host.door.ensure(spec.VolumeSpec('original', 'fast', len(DATA)))
    loop_devices.write(volume.device, DATA)
    return volume


@pytest.fixture
def service(host, volumes):
    """Stand in for a nova-compute that expects any move, beside two others."""

    def refuse(source, sink):
        source.readline()
        raise relay.Unexpected('Not mine')

    def serve(source, sink):
        transfer_stream.receive(source, sink, intake_of(volumes))

    listeners = [
        relay.Listener(str(host.directory), name, function)
        for name, function in (('a', serve), ('b', refuse), ('c', refuse))
    ]
    for listener in listeners:
        listener.start()
    listeners.pop().stop()
    yield listeners[0]
    for listener in listeners:
        listener.stop()


def intake_of(volumes):
    return lambda disks, files, staying: transfer.Intake(volumes, disks, files)


def sender(host, disk_list, **options):
    argv = [BIN / 'nova-serials', 'volume', 'receive']
    argv.append(f'--config-file={host.config_file}')
    return transfer_stream.Sender(argv, 'there', disk_list, **options)


def owned(volumes):
    return [v.name for v in disk_lists.owned(volumes.overview()).values()]


def copy(volumes, original, destination):
    source = contents.idle(volumes, original.name, original.size)
    stream = transfer.Stream({'disk': source}, destination)
    stream.copy(bool)
    stream.verify(bool)


def test_a_disk_arrives_whole_in_a_larger_volume(
    host, volumes, original, service
):
    disk_list = disks()
    with sender(host, disk_list) as destination:
        copy(volumes, original, destination)
    device = volumes.device_of(disk_list['disk'].name)
    assert loop_devices.read(device) == DATA + bytes(2 * MIB)


def test_a_failure_after_the_copy_takes_it_back(
    host, volumes, original, service
):
    with pytest.raises(KeyError), sender(host, disks()) as destination:
        copy(volumes, original, destination)
        raise KeyError
    assert owned(volumes) == []


def test_the_source_is_told_why_a_move_fails(host, volumes, original, service):
    with (
        pytest.raises(transfer.CopyFailed, match='there: The data is larger'),
        sender(host, disks(4 * MIB)) as destination,
    ):
        copy(volumes, original, destination)
    assert owned(volumes) == []

    service.stop()
    with pytest.raises(transfer.CopyFailed, match='there: Not mine'):
        sender(host, disks()).__enter__()


def test_a_host_with_files_takes_nothing_from_one_on_ceph(
    host, volumes, service
):
    with pytest.raises(transfer.CopyFailed, match='Only one of the two'):
        sender(host, disks(), ceph=True).__enter__()
    assert owned(volumes) == []


def test_a_host_without_the_service_takes_nothing(host, volumes):
    with pytest.raises(transfer.CopyFailed, match='No nova-compute listens'):
        sender(host, disks()).__enter__()


@pytest.mark.parametrize(
    ('rest', 'message'),
    [
        (b'', 'cancelled the move'),
        (lines(['write', 'disk', 0, 9]) + b'short', 'cancelled the move'),
        (lines(['write', 'disk', 16 * MIB, 1]) + b'x', 'larger than'),
        (lines(['write', 'disk', -1, 1]) + b'x', 'larger than'),
        (lines(['write', 'disk.swap', 0, 1]) + b'x', 'No volume is waiting'),
        (lines(['write', 'disk', 0, 1 << 40]), 'not a stream'),
        (lines(['write', 'disk', 0, 1]) + b'x["keep"]\n', 'not verified'),
        (lines(['verify', 'disk', MIB, 'f00']), 'differs'),
        (b'\xff\n', 'not a stream'),
    ],
)
def test_a_broken_stream_leaves_nothing(volumes, rest, message):
    stream = lines(disk_lists.to_document(disks().values())) + rest
    with pytest.raises(exceptions.Error, match=message):
        transfer_stream.receive(
            io.BytesIO(stream), io.BytesIO(), intake_of(volumes)
        )
    assert owned(volumes) == []


def test_a_volume_that_exists_is_neither_written_nor_erased(volumes):
    disk_list = disks()
    admission.create(volumes, disk_list)
    device = volumes.device_of(disk_list['disk'].name)
    loop_devices.write(device, b'mine')

    with pytest.raises(errors.Conflict):
        transfer.Intake(volumes, disk_list).__enter__()

    assert loop_devices.read(device, 0, 4) == b'mine'


def test_disks_that_fit_in_part_take_no_room(volumes):
    with pytest.raises(errors.NoSpace):
        admission.create(volumes, disks(40 * MIB, 'disk', 'disk.eph0'))
    assert owned(volumes) == []


NOT_ROOT = """
import os, sys, uuid
from oslo_config import cfg
from nova_serials import conf
from nova_serials.groups import spec
from nova_serials.host import privsep
from nova_serials.moves import transfer
from nova_serials.servers import links
from nova_serials.servers.access import contents
from nova_serials.volumes import api, channel

conf.register_opts(cfg.CONF)
cfg.CONF(['--config-file', sys.argv[1]])
volumes = api.Volumes(cfg.CONF)
volumes.groups.file
privsep.CONTEXT.start()
os.setgid(65534)
os.setuid(65534)

instance = str(uuid.uuid4())
(source,) = volumes.activate(['original'])
disk = spec.VolumeSpec(f'nova-{instance}-0123abcd-disk', 'fast', source.size)
with transfer.Intake(volumes, {'disk': disk}) as intake:
    idle = contents.idle(volumes, source.name, source.size)
    stream = transfer.Stream({'disk': idle}, intake)
    stream.copy(bool)
    stream.verify(bool)
links.replace(volumes, instance, [disk.name])
print(links.path(volumes.links_path, instance, 'disk'))
"""


def test_a_service_that_is_not_root_copies_and_links(host, original):
    add_settings(
        host,
        f'[nova_serials_privsep]\nhelper_command = {BIN}/privsep-helper\n'
        f'[grouped_disks]\nlinks_path = {host.directory}/links\n',
    )
    link = loop_devices.run(
        sys.executable, '-c', NOT_ROOT, host.config_file
    ).strip()
    assert loop_devices.read(link) == DATA
    assert os.stat(link).st_uid == os.stat(original.device).st_uid == 0


def test_only_orphans_are_erased_and_only_by_name(host, volumes):
    names_by_state = {}
    for state, directory, listed in (
        ('current', '{}', True),
        ('kept', '{}_resize', True),
        ('arriving', '{}', False),
        ('open', 'other', False),
        ('moving', 'other', False),
        ('orphan', 'other', False),
    ):
        disk_list = disks(MIB)
        admission.create(volumes, disk_list)
        names_by_state[state] = disk_list['disk'].name
        owner = naming.owner_of(names_by_state[state])
        path = host.directory / directory.format(owner.instance)
        path.mkdir(exist_ok=True)
        disk_lists.save(path, disk_list if listed else {})
    host.door.ensure(spec.VolumeSpec('by-hand', 'fast', MIB))
    moving = naming.owner_of(names_by_state['moving']).instance
    journal.Journal(str(host.directory), 'here').open(
        journal.Entry(
            moving, 'm', journal.Kind.COLD, journal.Role.DESTINATION, 'a', 'a'
        )
    )

    with open(library.volume(host.door, names_by_state['open']).device):
        _, out, _ = host.cli('volume', 'orphans', '-f', 'json')
        for state in names_by_state.keys() - {'orphan'}:
            names = (names_by_state['orphan'], names_by_state[state])
            code, _, err = host.cli('volume', 'orphans', '--erase', *names)
            assert code == 1
            assert 'nothing was erased' in err

    assert {row['name']: row['state'] for row in json.loads(out)} == {
        names_by_state['kept']: 'kept',
        names_by_state['arriving']: 'unsure',
        names_by_state['open']: 'unsure',
        names_by_state['moving']: 'unsure',
        names_by_state['orphan']: 'orphan',
    }
    with pytest.raises(SystemExit, match='2'):
        host.cli('volume', 'orphans', '--erase')
    assert len(owned(volumes)) == 6
    assert (
        host.cli('volume', 'orphans', '--erase', names_by_state['orphan'])[0]
        == 0
    )
    assert names_by_state['orphan'] not in owned(volumes)
    assert len(library.volumes(host.door)) == 6


def test_no_link_leads_to_the_place_of_an_erased_orphan(host, volumes):
    volumes.links_path = str(host.directory / 'links')
    add_settings(host, f'[grouped_disks]\nlinks_path = {volumes.links_path}\n')
    disk_list = disks(MIB)
    linked = disk_list['disk'].name
    older = linked.replace('-0123abcd-', '-00000000-')
    instance = naming.owner_of(linked).instance
    admission.create(volumes, disk_list)
    host.door.ensure(spec.VolumeSpec(older, 'fast', MIB))
    links.replace(volumes, instance, [linked])
    paths = links.both(volumes.links_path, instance, 'disk')

    assert host.cli('volume', 'orphans', '--erase', older)[0] == 0
    assert all(map(os.path.exists, paths))
    assert host.cli('volume', 'orphans', '--erase', linked)[0] == 0
    assert not any(map(os.path.lexists, paths))


def test_the_volumes_of_a_build_under_way_are_no_orphans(host, volumes):
    disk_list = disks(MIB)
    admission.create(volumes, disk_list)
    made = disk_list['disk'].name
    host.door.ensure(spec.VolumeSpec(f'{made}.swap', 'fast', MIB))
    host.door.delete(f'{made}.swap', wait=False)

    code, _, err = host.cli('volume', 'orphans', '--erase', made)

    assert code == 1
    assert 'being made or erased' in err
    host.groups.apply()
    assert [volume.name for volume in library.volumes(host.door)] == [made]


def test_doctor_names_what_is_wrong_with_the_groups(host, volumes):
    def doctor():
        rows = json.loads(host.cli('doctor', '-f', 'json')[1])
        return {row['check']: row['status'] for row in rows}

    healthy = {'groups file': 'ok', 'group fast': 'ok', 'orphans': 'ok'}
    assert doctor().items() >= healthy.items()

    admission.create(volumes, disks(MIB))
    host.write_groups(**{'a-b': ('RAW', ['x']), 'a.b': ('RAW', ['y'])})
    add_settings(host, '[ephemeral_storage_encryption]\nenabled = true\n')
    ailing = {
        'groups file': 'failed',
        'encryption': 'failed',
        'group fast': 'warning',
        'orphans': 'warning',
    }
    assert doctor().items() >= ailing.items()

    host.groups_file.write_text('[')
    assert doctor()['disk groups'] == 'failed'
