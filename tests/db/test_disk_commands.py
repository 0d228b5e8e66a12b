"""``nova-serials disk`` on Nova's schema, and libvirt's own test driver."""

import json
import logging
import pathlib
import subprocess
import sys
import uuid

import libvirt
import pytest

from nova_serials.cmd import main
from tests.db import servers
from tests.db import support
from tests.rigs.released import released_record

OTHER = 'cccccccc-3333-4333-8333-333333333333'
TWO_EPHEMERALS = ('disk', 'disk.eph0', 'disk.eph1')
one_kind = support.only('sqlite')


@pytest.fixture
def disk(capsys, tmp_path):
    """Run a command on a database; the machine's nova.conf is not read."""
    (tmp_path / 'empty.conf').touch()

    def run(db, command, *arguments, output='json'):
        argv = ['disk', command, '-f', output, *db.args, *arguments]
        argv += ['--config-file', tmp_path / 'empty.conf']
        root = logging.getLogger()
        handlers, level = root.handlers[:], root.level
        try:
            code = main.main(list(map(str, argv)))
        finally:
            root.handlers[:] = handlers
            root.setLevel(level)
        return support.Result(code, *capsys.readouterr())

    return run


@pytest.fixture
def host(tmp_path):
    """Return the argument that leads to a host with these domains."""

    def make(*domains, running=True):
        if not running:
            state = (
                '<t:runstate xmlns:t="http://libvirt.org/schemas/domain/test/'
                '1.0">5</t:runstate></domain>'
            )
            domains = [xml.replace('</domain>', state) for xml in domains]
        path = tmp_path / f'{uuid.uuid4()}.xml'
        path.write_text(f'<node>{"".join(domains)}</node>')
        return f'--libvirt-uri=test://{path}'

    return make


def column(result, *names):
    assert result.out, result.err
    rows = [tuple(row[name] for name in names) for row in result.json]
    return rows if len(names) > 1 else [value for (value,) in rows]


def writes(statements):
    return [s for s in statements if s.startswith(('INS', 'UPD', 'DEL'))]


def test_list_shows_local_disks_and_volumes(db, disk):
    server = servers.Server(db, 'scsi', swap=64)
    volume = server.attach('backup')
    server.store(server.entries(swap=OTHER))
    root, data = server.serials.values()

    result = disk(db, 'list', server.uuid.upper())

    by_id = '/dev/disk/by-id/scsi-0QEMU_QEMU_HARDDISK_'
    assert column(
        result, 'disk', 'tag', 'serial', 'bus', 'by_id', 'state'
    ) == [
        ('disk', 'root', root, 'scsi', by_id + root, 'recorded'),
        ('disk.eph0', 'data', data, 'scsi', by_id + data, 'recorded'),
        ('disk.swap', None, OTHER, 'scsi', by_id + OTHER, 'recorded'),
        ('/dev/sdz', 'backup', volume, 'scsi', by_id + volume, 'volume'),
    ]


def test_one_row_answers_a_ticket(db, disk):
    server = servers.Server(
        db,
        swap=64,
        flavor={'root_gb': 9, 'extra_specs': {'disk_group:ephemeral': 'fast'}},
        display_name='=db\x1b[2J',
        project_id='shop',
        ephemeral_gb=50,
    )
    server.attach('backup')
    db.sql('UPDATE block_device_mapping SET volume_size = 3')
    # The flavor's tags, of which the tenant's own leave one.
    roles = {'root': 'system', 'ephemeral': 'scratch', 'swap': 'paging'}
    server.store(
        {f'nova_serials_tag:{r}': f'v=1;tag={t}' for r, t in roles.items()}
    )
    serial = server.serials['disk.eph0']

    listed, found = disk(db, 'list', server.uuid), disk(db, 'find', serial)

    of_disk = ('size', 'group', 'tag')
    assert column(listed, *of_disk) == [
        (9 << 30, None, 'root'),
        (3 << 30, 'fast', 'data'),
        (64 << 20, None, 'paging'),
        (3 << 30, None, 'backup'),
    ]
    assert column(found, *of_disk) == [(3 << 30, 'fast', 'data')]
    for result in listed, found:
        assert set(
            column(result, 'server_name', 'project', 'server_state', 'host')
        ) == {('=db\x1b[2J', 'shop', 'active', 'host1')}
    assert "'=db" in disk(db, 'find', serial, output='csv').out
    assert '\x1b' not in disk(db, 'find', serial, output='table').out

    server.store({'nova_serials_size:disk.eph0': 'v=1;mib=4000'})
    grown = disk(db, 'list', server.uuid)
    assert column(grown, 'size', 'tag')[1] == (4000 << 20, 'data')


@one_kind
def test_list_promises_no_path_that_the_guest_will_not_have(db, disk):
    held = servers.Server(db, 'sata', ['disk'])
    nameless = servers.Server(db, disks=['disk'])
    db.sql(
        "UPDATE block_device_mapping SET uuid = NULL WHERE disk_bus = 'virtio'"
    )

    with support.statements() as sent:
        assert column(disk(db, 'list', held.uuid), 'state', 'by_id') == [
            ('held', None)
        ]
        assert column(disk(db, 'list', nameless.uuid), 'serial', 'by_id') == [
            (None, None)
        ]
    assert not writes(sent)


@one_kind
def test_a_tag_stays_text(db, disk):
    server = servers.Server(db)
    server.attach('=1\x1b[2J')

    out = disk(db, 'list', server.uuid, output='csv').out

    assert "'=1" in out
    assert '\x1b' not in out


@one_kind
@pytest.mark.parametrize('command', ['list', 'adopt', 'repair'])
def test_an_unknown_instance_is_refused(db, disk, host, command):
    gone = servers.Server(db, deleted=1)

    for text, words in (
        (gone.uuid, 'no instance'),
        ("x' --", 'no server named'),
    ):
        disk(db, command, text, host()).assert_refused(words)


def test_a_server_is_found_by_its_exact_name(db, disk):
    ours = servers.Server(db, display_name='db')
    servers.Server(db, display_name='DB')
    servers.Server(db, display_name='db', deleted=1)

    found = column(disk(db, 'list', 'db'), 'serial')
    assert found == list(ours.serials.values())

    twin = servers.Server(db, display_name='db')
    for command in 'list', 'adopt':
        ids = ', '.join(sorted((ours.uuid, twin.uuid)))
        disk(db, command, 'db').assert_refused(ids)


@one_kind
def test_a_name_cannot_pass_for_an_id(db, disk):
    ours = servers.Server(db, display_name='ours')
    bare = ours.uuid.replace('-', '')
    assert set(column(disk(db, 'list', bare), 'server_name')) == {'ours'}
    for name in ours.uuid, ours.uuid.upper(), OTHER, bare:
        last = servers.Server(db, display_name=name)

    for text in ours.uuid, ours.uuid.upper():
        assert set(column(disk(db, 'list', text), 'server_name')) == {'ours'}
    disk(db, 'list', OTHER).assert_refused('no instance')
    ids = ', '.join(sorted((ours.uuid, last.uuid)))
    disk(db, 'list', bare).assert_refused(ids)


def test_find_takes_what_a_tenant_would_paste(db, disk):
    servers.Server(db)
    server = servers.Server(db)
    server.store(server.entries())
    serial = server.serials['disk.eph0']

    for text in (
        serial,
        serial.replace('-', ''),
        f' {serial[:20].upper()}\n',
        serial[:30],
        f'/dev/disk/by-id/virtio-{serial[:20]}-part1',
        f'ata-QEMU_HARDDISK_{serial[:20]} -> ../../sdb',
        f'/dev/disk/by-id/scsi-0QEMU_QEMU_HARDDISK_{serial}-part2'.upper(),
        f'usb-QEMU_QEMU_HARDDISK_{serial}-0:0',
    ):
        with support.statements() as sent:
            result = disk(db, 'find', text)
        assert column(result, 'instance', 'host', 'disk', 'serial') == [
            (server.uuid, 'host1', 'disk.eph0', serial)
        ]
        assert not any('value LIKE' in statement for statement in sent)


@one_kind
@pytest.mark.parametrize(
    ('link', 'length'),
    [
        ('virtio-{}', 20),
        ('ata-QEMU_HARDDISK_{}', 20),
        ('scsi-0QEMU_QEMU_HARDDISK_{}', 36),
        ('usb-QEMU_QEMU_HARDDISK_{}-0:0', 20),
        ('usb-QEMU_QEMU_HARDDISK_{}-0:0', 36),
    ],
)
def test_find_reads_the_names_of_systemds_units(db, disk, link, length):
    server = servers.Server(db)
    serial = server.serials['disk.eph0']

    for part in '', '-part1':
        name = f'by-id/{link.format(serial[:length])}{part}'
        unit = 'dev-disk-' + name.replace('-', r'\x2d').replace('/', '-')
        line = f'systemd[1]: Timed out waiting for device {unit}.device.'
        for text in (
            line,
            line.upper(),
            f'Failed to start systemd-fsck@{unit}.service - /dev/disk/{name}.',
            json.dumps({'MESSAGE': line}),
            json.dumps({'log': json.dumps({'MESSAGE': line})}),
            # As a shell passes it on without quotes.
            unit.replace('\\', ''),
        ):
            assert column(disk(db, 'find', text), 'serial') == [serial], text


def test_find_knows_volumes_and_serials_from_no_mapping(db, disk):
    server = servers.Server(db, ephemeral_gb=1, disks=['disk'])
    volume = server.attach()
    server.store(server.entries(local=OTHER))
    # A snapshot takes the keys to other instances.
    leaked = {f'image_{key}': value for key, value in server.metadata.items()}
    servers.Server(db).store(leaked)

    for text, name in (OTHER[:20], 'disk.local'), (volume[:20], '/dev/vdz'):
        assert column(disk(db, 'find', text), 'instance', 'disk') == [
            (server.uuid, name)
        ]


@one_kind
def test_find_names_every_match(db, disk):
    first, second = servers.Server(db), servers.Server(db)
    serial = first.serials['disk']
    second.store(second.entries(swap=serial))

    result = disk(db, 'find', serial, '--exhaustive')

    assert column(result, 'instance') == [first.uuid, second.uuid]


@one_kind
def test_find_sees_through_a_damaged_record(db, disk):
    server = servers.Server(db).store({'nova_serials:disk': 'rubbish'})

    result = disk(db, 'find', server.serials['disk'])

    assert column(result, 'disk', 'state') == [('disk', 'damaged')]
    assert 'disk repair' in result.err


@one_kind
@pytest.mark.parametrize(
    ('text', 'words'),
    [
        (OTHER, 'No disk has the serial'),
        (OTHER[:19], 'first 20 characters'),
        ('%' * 20, 'first 20 characters'),
        ('ata-QEMU_HARDDISK_QM00001', 'made up by QEMU'),
        (f'{OTHER} {OTHER.replace("c", "d")}', 'more than one'),
        ('a' * 2000, 'over 1024'),
    ],
    ids=range(6),
)
def test_find_refuses(db, disk, text, words):
    disk(db, 'find', text).assert_refused(words)


def test_cells_that_are_down_or_hold_a_hidden_copy(cloud, disk, host):
    server = servers.Server(cloud.cell1)
    servers.Server(cloud.cell0, uuid=server.uuid, hidden=True)
    cloud.map_unreachable()

    found = disk(cloud, 'find', server.serials['disk'])
    assert (found.code, column(found, 'cell')) == (0, ['cell1'])
    assert 'Cell down' in found.err
    assert column(disk(cloud, 'list', server.uuid), 'serial') == list(
        server.serials.values()
    )
    disk(cloud, 'find', OTHER).assert_refused('Cell down')
    disk(cloud, 'list', 'db').assert_refused('Cell down')
    unknown = host(servers.domain_xml(OTHER, []))
    disk(cloud, 'audit', unknown).assert_refused('Cell down', code=3)


def test_audit_gives_each_status_and_its_exit_code(db, disk, host):
    def audit(server, xml):
        with support.statements() as sent:
            result = disk(db, 'audit', host(xml))
        assert not writes(sent)
        assert set(column(result, 'instance')) == {server.uuid}
        return result.code, column(result, 'status')

    new = servers.Server(db)
    new.store(new.entries()).attach()
    assert audit(new, new.xml(new.serials)) == (0, ['ok'] * 3)
    changed = new.xml(new.serials | {'disk': OTHER})
    assert audit(new, changed) == (2, ['mismatched', 'ok', 'ok'])
    new.volumes['vdz'] = OTHER
    assert audit(new, new.xml(new.serials)) == (1, ['ok', 'ok', 'pending'])
    new.volumes = {'vdx': OTHER}
    assert audit(new, new.xml(new.serials)) == (2, ['ok', 'ok', 'mismatched'])

    virtio, scsi = servers.Server(db), servers.Server(db, 'scsi')
    assert audit(virtio, virtio.xml()) == (1, ['pending'] * 2)
    assert audit(scsi, scsi.xml()) == (0, ['held'] * 2)
    # With the record lost, an evacuation would hold these back.
    assert audit(scsi, scsi.xml(scsi.serials)) == (2, ['mismatched'] * 2)
    assert audit(virtio, virtio.xml(virtio.serials)) == (0, ['ok'] * 2)
    lost = virtio.xml(virtio.serials | {'disk': OTHER})
    assert audit(virtio, lost) == (2, ['mismatched', 'ok'])

    damaged = servers.Server(db).store({'nova_serials:disk': 'v=1;'})
    assert audit(damaged, damaged.xml()) == (2, ['mismatched'] * 2)
    gone = servers.Server(db, deleted=1)
    assert audit(gone, gone.xml()) == (2, ['mismatched'] * 2)


@one_kind
def test_audit_warns_of_a_whole_usb_serial_and_still_passes(db, disk, host):
    server = servers.Server(db, 'usb')
    server.store(server.entries())

    result = disk(db, 'audit', host(server.xml(server.serials)))

    assert (result.code, column(result, 'status')) == (0, ['ok'] * 2)
    assert all('QEMU 9.1' in detail for detail in column(result, 'detail'))
    assert server.uuid in result.err


def test_an_adopted_usb_disk_is_short_and_the_release_reads_it(db, disk):
    server = servers.Server(db, 'usb')
    server.store(server.entries(held=True))
    short = [serial[:20] for serial in server.serials.values()]

    assert column(disk(db, 'adopt', server.uuid), 'serial') == short

    assert column(disk(db, 'list', server.uuid), 'serial') == short
    assert disk(db, 'adopt', server.uuid).json == []
    stored = released_record.read(server.metadata)
    assert stored.items() >= server.serials.items()


@one_kind
def test_audit_reads_the_hosts_configuration(db, disk, host, tmp_path):
    server = servers.Server(db, 'sata')
    uri = host(server.xml()).partition('=')[2]
    conf = tmp_path / 'compute.conf'
    conf.write_text(
        f'[serials]\nexisting_instances=all\n[libvirt]\nconnection_uri={uri}\n'
    )

    result = disk(db, 'audit', '--config-file', conf)

    assert column(result, 'status', 'next_serial') == [
        ('pending', serial) for serial in server.serials.values()
    ]


@one_kind
def test_audit_covers_stopped_guests_and_no_foreign_ones(db, disk, host):
    stopped = servers.Server(db)
    moved_away = servers.Server(db, node='elsewhere')
    foreign = servers.domain_xml(OTHER, [('/x/a.img', 'vda', None)])
    uri = host(stopped.xml(), moved_away.xml(), foreign, running=False)
    node = libvirt.openReadOnly(uri.partition('=')[2]).getHostname()
    db.sql(
        'UPDATE instances SET node = :n WHERE uuid = :u',
        {'n': node, 'u': stopped.uuid},
    )

    assert set(column(disk(db, 'audit', uri), 'instance')) == {stopped.uuid}
    disk(db, 'repair', moved_away.uuid, uri).assert_refused('its host (host1)')


@one_kind
def test_an_audit_without_libvirt_is_unknown(db, disk, tmp_path, monkeypatch):
    uri = f'--libvirt-uri=test://{tmp_path}/missing.xml'
    disk(db, 'audit', uri).assert_refused('Cannot read the domains', code=3)
    monkeypatch.setitem(sys.modules, 'libvirt', None)
    disk(db, 'audit', uri).assert_refused('libvirt-python', code=3)


@support.only('mariadb')
def test_a_thousand_domains_take_as_many_queries_as_one(db, disk, host):
    made = [servers.Server(db, disks=['disk']) for _ in range(1000)]
    counts = []
    for some in made[:1], made:
        uri = host(*(server.xml() for server in some))
        with support.statements() as sent:
            result = disk(db, 'audit', uri)
        assert column(result, 'status') == ['pending'] * len(some)
        counts.append(sum('instance' in statement for statement in sent))

    assert counts == [3, 3]


def test_adopt_has_a_dry_run_and_is_idempotent(db, disk):
    server = servers.Server(db, 'scsi')
    others = {'owner': 'me', 'NOVA_SERIALS:disk': 'x', 'novaXserials:y': 'z'}
    server.store(server.entries(held=True) | others)
    expected = [(name, 'adopt', s) for name, s in server.serials.items()]

    with support.statements() as sent:
        planned = disk(db, 'adopt', server.uuid, '--dry-run')
    done = disk(db, 'adopt', server.uuid, server.uuid)
    with support.statements() as sent_again:
        again = disk(db, 'adopt', server.uuid)

    assert not writes(sent + sent_again)
    assert column(planned, 'disk', 'action', 'serial') == expected
    assert (done.code, done.json) == (0, planned.json)
    assert (again.code, again.json) == (0, [])
    assert server.metadata == server.entries() | others


def test_adopt_gives_old_mappings_the_uuids_that_it_records(db, disk):
    server = servers.Server(db, 'scsi')
    db.sql('UPDATE block_device_mapping SET uuid = NULL')

    assert disk(db, 'adopt', server.uuid).code == 0

    db.assert_filled()
    server.serials = dict(
        zip(server.serials, db.uuids().values(), strict=True)
    )
    assert server.metadata == server.entries()


@support.only('postgresql')
def test_adopt_does_not_guess_the_order_of_ephemerals(db, disk, host):
    server = servers.Server(db, 'scsi', TWO_EPHEMERALS)
    root, first, second = server.serials.values()
    swapped = {'disk': None, 'disk.eph1': None, 'disk.eph0': None}

    refused = disk(db, 'adopt', server.uuid)
    assert (refused.code, server.metadata) == (1, {})
    assert '--libvirt-uri' in refused.err

    disk(db, 'adopt', server.uuid, host(server.xml(swapped)))
    server.serials = {'disk': root, 'disk.eph0': second, 'disk.eph1': first}
    assert server.metadata == server.entries()


@one_kind
def test_adopt_refuses_a_busy_instance_and_continues(db, disk):
    busy = servers.Server(db, 'scsi', task_state='migrating')
    idle = servers.Server(db, 'scsi')

    result = disk(db, 'adopt', busy.uuid, idle.uuid)

    assert result.code == 1
    assert f'{busy.uuid}: A task is under way (migrating)' in result.err
    assert (busy.metadata, idle.metadata) == ({}, idle.entries())


def test_adopt_refuses_a_task_that_starts_after_the_plan(db, disk):
    server = servers.Server(db, 'scsi')

    def start_task():
        db.sql("UPDATE instances SET task_state = 'rebooting_hard'")

    with support.just_before('UPDATE instances', start_task):
        result = disk(db, 'adopt', server.uuid)

    assert (result.code, server.metadata) == (1, {})
    assert 'rebooting_hard' in result.err


@pytest.mark.parametrize('mirrored', [True, False])
def test_repair_restores_what_the_guest_sees(db, disk, host, mirrored):
    server = servers.Server(db, 'scsi', swap=64)
    sound = server.entries(swap=OTHER)
    shown = server.serials | {'disk.swap': OTHER}
    uri = host(server.xml(shown, sound if mirrored else None))
    server.store(
        {
            'nova_serials:disk': sound['nova_serials:disk.eph0'],
            'nova_serials:disk.eph0': sound['nova_serials:disk.eph0'],
            'nova_serials:disk.swap': None,
            'nova_serials:rubbish': 'x',
        }
    )
    damaged = server.metadata

    planned = disk(db, 'repair', server.uuid, uri, '--dry-run')
    assert server.metadata == damaged
    done = disk(db, 'repair', server.uuid, uri)

    assert (done.code, done.json) == (0, planned.json)
    assert server.metadata == sound
    assert disk(db, 'repair', server.uuid, uri).json == []
    assert disk(db, 'audit', uri).code == 0


@one_kind
def test_repair_of_an_instance_with_no_domain(db, disk):
    server = servers.Server(db, 'scsi')
    sound = server.entries()
    server.store(sound | {'nova_serials:disk': 'v=1;'})

    assert disk(db, 'repair', server.uuid, '--no-domain').code == 0

    assert server.metadata == sound


@one_kind
def test_repair_keeps_a_hold_and_an_adoption(db, disk, host):
    server = servers.Server(db)
    held, adopted = server.entries(held=True), server.entries()
    server.store(adopted | {'nova_serials:disk': ''})

    disk(db, 'repair', server.uuid, host(server.xml(copied=held)))

    key = 'nova_serials:disk'
    assert server.metadata == adopted | {key: held[key]}


@one_kind
def test_a_newer_record_is_never_rewritten(db, disk, host):
    newer = {'nova_serials:disk': 'v=2;x', 'nova_serials:disk.eph0': ''}
    server = servers.Server(db).store(newer)
    uri = host(server.xml(server.serials))

    disk(db, 'repair', server.uuid, uri).assert_refused('newer release')
    assert disk(db, 'adopt', server.uuid).code == 1
    assert server.metadata == newer


@pytest.mark.parametrize(
    ('command', 'words'),
    [
        ('list', 'name or id'),
        ('find', 'single quotes'),
        ('audit', 'Run it on the compute host'),
        ('adopt', 'cannot be undone'),
        ('repair', 'does not touch the guest'),
    ],
)
def test_the_help_says_what_a_newcomer_must_know(command, words):
    script = pathlib.Path(sys.executable).with_name('nova-serials')
    out = subprocess.check_output(
        [script, 'disk', command, '--help'], text=True
    )
    assert words in ' '.join(out.split())


def test_the_commands_import_neither_nova_nor_libvirt():
    check = (
        'import sys, nova_serials.cmd.disk; '
        "print({'nova', 'libvirt'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, '-c', check]) == b'set()\n'
