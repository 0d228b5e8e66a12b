"""``nova-serials metrics`` on drives that are sound, busy, hung and dead."""

from concurrent import futures
import contextlib
import os
import socket
import uuid

import psutil
import pytest

from nova_serials.groups import spec
from nova_serials.health import readings
from nova_serials.host import retry
from nova_serials.host.locking import host_lock
from nova_serials.host.locking import liveness
from nova_serials.moves.hosts import journal
from nova_serials.servers import disk_lists
from nova_serials.volumes import eraser
from nova_serials.volumes import keys
from tests.rigs.drives import encrypted
from tests.rigs.drives import library
from tests.rigs.drives import scrapes
from tests.rigs.drives.loop_devices import MIB
from tests.rigs.drives.loop_devices import read
from tests.rigs.guests import stepping

PATIENT = '--timeout=120'


def disk_of(number):
    return f'nova-{uuid.UUID(int=number)}-0123abcd-disk'


def test_a_scrape_agrees_with_the_listings_and_changes_nothing(host):
    disks = host.add_disk(18), host.add_disk(10), host.add_disk(16)
    host.write_groups(fast=('RAW', disks[:2]), pool=('LVM', disks[2:]))
    host.configure(f'[DEFAULT]\nstate_path = {host.directory}\n')
    door = host.door
    door.groups.apply()
    door.groups.cordon(disks[1])
    listed, opened, _, _ = (
        door.ensure(spec.VolumeSpec(name, 'fast', 2 * MIB))
        for name in (disk_of(1), disk_of(2), disk_of(3), 'retired')
    )
    door.delete('retired', wait=False)
    scraped = scrapes.once(host, PATIENT)
    assert scraped('reading_complete', part='orphans') == 0
    assert scraped('orphaned_volumes') is None
    disk_lists.save(
        host.directory / 'instances' / str(uuid.UUID(int=1)),
        {'disk': spec.VolumeSpec(listed.name, 'fast', listed.size)},
    )
    before = list(map(read, disks))

    with open(opened.device, 'rb'):
        scraped = scrapes.once(host, PATIENT)

    assert list(map(read, disks)) == before
    sizes = 'size_bytes free_bytes largest_volume_bytes empty_drives'
    assert host.rows(
        'group', 'list', columns='total free largest empty_disks'
    ) == [
        tuple(scraped(f'group_{size}', group=name) for size in sizes.split())
        for name in ('fast', 'pool')
    ]
    assert scraped('group_available_bytes', group='fast') == 10 * MIB
    columns = 'id disk size free to_erase cordoned'
    names = ['size_bytes', 'free_bytes', 'erase_backlog_bytes', 'cordoned']
    for drive, disk, *values in host.rows('group', 'show', columns=columns):
        assert scraped('drive_info', drive=drive, disk=disk) == 1
        assert scraped('drive_state', drive=drive, state='ok') == 1
        assert [scraped(f'drive_{n}', drive=drive) for n in names] == values
    assert [
        scraped('volumes', group='fast', state=state)
        for state in ('ready', 'erasing', 'lost')
    ] == [3, 1, 0]
    assert scraped('orphaned_volumes', group='fast') == 1
    assert scraped('orphaned_bytes', group='fast') == 2 * MIB
    assert scraped('reading_complete', part='orphans') == 1


def test_an_erase_a_move_and_a_dead_drive(host):
    slow, dying = host.add_disk(4098, slow=True), host.add_mortal_disk(16)
    host.write_groups(
        old=('RAW', [slow]), ill=('RAW', [dying, host.add_disk(16)])
    )
    door = host.door
    door.groups.apply()
    ids = {d.disk: d.id for d in door.overview().group('ill').drives}
    drive = ids.pop(dying)
    library.place(
        door, spec.VolumeSpec('small', 'ill', MIB), avoid=ids.values()
    )
    door.ensure(spec.VolumeSpec('old', 'old', 4096 * MIB))
    host.slow[slow].throttle()
    door.delete('old', wait=False)

    def is_erasing():
        scraped = scrapes.once(host, PATIENT)
        left = scraped('drive_erase_backlog_bytes', group='old')
        rate = scraped('drive_erase_rate_bytes_per_second', group='old')
        return rate and 0 < left < 4096 * MIB

    erasing = eraser.Eraser(door, lambda: None)
    erasing.notice(door.overview())
    try:
        assert retry.until(is_erasing, 120)
    finally:
        erasing.stop()

    argv = ['volume', 'move', 'small', f'--config-file={host.config_file}']
    with stepping.Command(argv) as move:
        # It now holds the host's lock.
        move.run_to('copying')
        assert scrapes.once(host, '--timeout=0.2')('reading_fresh') == 0
    scraped = scrapes.once(host, PATIENT)
    assert (scraped('moves'), scraped('move_running', volume='small')) == (
        1,
        0,
    )
    with door.relocating('small', 5):
        assert scrapes.once(host, PATIENT)('move_running') == 1

    host.kill(dying)
    scraped = scrapes.once(host, PATIENT)
    assert scraped('drive_state', drive=drive, state='failed') == 1
    assert scraped('group_state', group='ill', state='degraded') == 1
    assert scraped('volumes', group='ill', state='lost') == 1


def test_the_secret_smart_and_a_move_between_hosts(host, raw, monkeypatch):
    (disk,) = raw(32)
    host.configure(f'[DEFAULT]\nstate_path = {host.directory}\nhost = one\n')
    (instances := host.directory / 'instances').mkdir()
    tool = host.directory / 'smartctl'
    tool.write_text(
        '#!/bin/sh\necho \'{"smart_status": {"passed": false}, '
        '"nvme_smart_health_information_log": {"percentage_used": 93}}\''
    )
    tool.chmod(0o755)
    monkeypatch.setenv('PATH', f'{host.directory}:{os.environ["PATH"]}')
    scraped = scrapes.once(host, PATIENT)
    assert (scraped('secret_usable'), scraped('host_moves')) == (None, 0)
    host.door.create([encrypted.new_spec(8)])
    move = ('s1', 'm1', journal.Kind.COLD, journal.Role.SOURCE, 'two', '')
    journal.Journal(str(instances), 'one').open(journal.Entry(*move))

    assert retry.until(
        lambda: scrapes.once(host, PATIENT)('drive_wear_ratio') == 0.93, 60
    )
    scraped = scrapes.once(host, PATIENT)
    ((drive,),) = host.rows('group', 'show', columns='id')
    assert scraped('drive_info', drive=drive, disk=disk) == 1
    assert scraped('drive_smart_passed', drive=drive) == 0
    assert (scraped('secret_usable'), scraped('secret_rotating')) == (1, 0)
    # No nova-compute runs here.
    assert scraped('host_move_state', server='s1', state='interrupted') == 1

    (host.directory / 'state/secret').unlink()
    assert scrapes.once(host, PATIENT)('secret_usable') == 0


@pytest.mark.periodic
def test_only_the_right_secret_is_usable(host, raw):
    def said():
        scraped = scrapes.once(host, PATIENT)
        return scraped('secret_usable'), scraped('secret_rotating')

    raw(32)
    host.door.create([encrypted.new_spec(8)])
    state = host.directory / 'state'
    right = (state / 'secret').read_text()

    for _ in 'with its check value', 'without':
        for text in f'nova-serials-secret-1:{"0" * 64}', right[:-5], right:
            (state / 'secret').write_text(text)
            assert said() == (text == right, 0)
        (state / 'secret.check').unlink(missing_ok=True)
    keys.begin_rotation(str(state), host.options['lock_path'])
    assert said() == (1, 1)
    # The real smartctl has nothing to say of a loop device.
    assert scrapes.once(host, PATIENT)('drive_smart_passed') is None


def left_behind(host):
    """Return the readers, and the tools that they run on the host's disks."""
    marks = {f'--config-file={host.config_file}'}
    marks.update(f'if={disk}' for disk in host.images)
    return [
        process
        for process in psutil.process_iter(['cmdline'])
        if marks.intersection(process.info['cmdline'] or ())
    ]


def test_scrapes_do_not_pile_up_behind_the_lock(host, raw):
    raw(16)
    place = scrapes.free_place('::1')

    def scrape(_=None):
        return scrapes.Scrape(scrapes.get(place))

    with contextlib.ExitStack() as stack:
        server = stack.enter_context(
            scrapes.listening(host, place, '--timeout=1')
        )
        # A client that says nothing holds up no other.
        port = int(place.rpartition(':')[2])
        with socket.create_connection(('::1', port)):
            assert retry.until(lambda: scrape()('reading_fresh'), 120)
        assert retry.until(lambda: len(left_behind(host)) == 1, 60)

        with host_lock.taken(host.options['lock_path']):
            with futures.ThreadPoolExecutor(6) as clients:
                late = list(clients.map(scrape, range(6)))
            assert {each('reading_fresh') for each in late} == {0}
            assert {each('group_size_bytes') for each in late} == {14 * MIB}
            assert retry.until(
                lambda: len(left_behind(host)) == 1 + readings._READERS, 60
            )
            # The waiting readers keep neither the port nor a pipe.
            server.terminate()
            server.wait()
            stack.enter_context(scrapes.listening(host, place, '--timeout=1'))

        assert retry.until(lambda: scrape()('reading_fresh'), 120)
        assert scrape()('reading_timestamp_seconds') > late[0](
            'reading_timestamp_seconds'
        )
    assert retry.until(lambda: not left_behind(host), 60)


def test_a_hung_drive_is_named_by_a_later_scrape(host, raw, monkeypatch):
    monkeypatch.setattr(liveness, 'ANSWER_SECONDS', 4)
    (disk,) = raw(16, slow=True)
    with host.hung(disk):
        code, out, err = host.cli('metrics', '--timeout=0.1')
        assert code == 0 and 'not read within 0.1 seconds' in err
        assert [s.value for s in scrapes.Scrape(out).samples] == [0, 0]

        def is_named():
            scraped = scrapes.once(host, '--timeout=0.1')
            return scraped('drive_state', state='failed')

        assert retry.until(is_named, 120)
        scraped = scrapes.once(host, PATIENT)
        assert scraped('reading_fresh') == scraped('silent_disks') == 1
        assert scraped('reading_complete', part='drives') == 0
        assert 0 < len(left_behind(host)) <= readings._READERS
    assert retry.until(lambda: not left_behind(host), 60)


def test_the_file_is_replaced_and_mistakes_get_one_line(
    host, raw, monkeypatch
):
    raw(16)
    directory = host.directory / 'textfiles'
    directory.mkdir()
    monkeypatch.chdir(directory)
    file = directory / 'a.prom'
    file.write_text('old')
    (directory / 'link').symlink_to(file)
    umask = os.umask(0o077)
    try:
        with file.open() as old:
            assert host.cli('metrics', PATIENT, '--output=a.prom') == (
                0,
                '',
                '',
            )
            assert old.read() == 'old'
    finally:
        os.umask(umask)
    assert file.stat().st_mode & 0o777 == 0o644
    assert sorted(os.listdir()) == ['a.prom', 'link']

    def refusal(*argv):
        code, out, err = host.cli('metrics', PATIENT, *argv)
        assert (code, out, err.count('\n')) == (1, '', 1)
        return err

    assert 'not a regular file' in refusal('--output=link')
    assert 'No such file' in refusal('--output=no/a.prom')
    with socket.create_server(('127.0.0.1', 0)) as taken:
        place = f'127.0.0.1:{taken.getsockname()[1]}'
        assert 'already in use' in refusal(f'--listen={place}')
    (host.directory / 'state/drives.json').write_text('{')
    assert 'is damaged' in refusal('--output=a.prom')
    scraped = scrapes.Scrape(file.read_text())
    assert scraped('reading_fresh') == 0 and scraped('group_size_bytes')
    host.groups_file.write_text('{')
    assert str(host.groups_file) in refusal()
