"""nova-serials-guest, on a made-up sysfs and metadata of our own."""

import ast
import collections
import io
import json
import os
import pathlib
import re
import shutil
import subprocess
import sys

import hypothesis
from hypothesis import strategies
import pytest

from nova_serials import guest
from tests.rigs.guests import guest_cases
from tests.rigs.guests.guest_cases import A
from tests.rigs.guests.guest_cases import B
from tests.rigs.guests.guest_cases import disk

BUSES = ['virtio', 'scsi', 'sata', 'usb', 'nvme']


class Guest:
    def __init__(self, root, capsys):
        self.sysfs = root / 'sys'
        self.links = root / 'dev/by-tag'
        self.file = root / 'meta_data.json'
        self._capsys = capsys
        (self.sysfs / 'block').mkdir(parents=True)
        self.describe()

    def describe(self, *devices):
        self.file.write_text(guest_cases.document(devices))

    def plug(self, name, serial, bus='virtio', partitions=()):
        block = self.sysfs / 'block' / name
        hub = self.sysfs / 'devices' / name
        device = hub / 'port/host/target'
        device.mkdir(parents=True)
        block.mkdir()
        (block / 'device').symlink_to(device)
        if bus == 'virtio':
            (block / 'serial').write_text(serial[:20])
        elif bus == 'nvme':
            (device / 'serial').write_text(f'{serial[:20]}\n')
        elif bus == 'usb':
            for path, text in (hub, 'the hub'), (hub / 'port', serial):
                (path / 'idVendor').touch()
                (path / 'serial').write_text(f'{text}\n')
        else:
            text = serial if bus == 'scsi' else serial[:20].ljust(20)
            page = bytes([0, 0x80, 0, len(text)]) + text.encode()
            (device / 'vpd_pg80').write_bytes(page + b'padding')
        for number in partitions:
            (block / f'{name}{number}').mkdir()
            (block / f'{name}{number}/partition').write_text(f'{number}\n')

    def run(self, *argv, sources=None):
        sources = [self.file] if sources is None else sources
        code = guest.main([*argv, *(f'--metadata={s}' for s in sources)])
        return (code, *self._capsys.readouterr())

    def refuses(self, *argv, **options):
        code, out, err = self.run(*argv, **options)
        assert (code, out, err.count('\n')) == (1, '', 1), err
        return err

    @property
    def linked(self):
        return {p.name: os.readlink(p) for p in self.links.iterdir()}


@pytest.fixture(autouse=True)
def vm(tmp_path, capsys, monkeypatch):
    """No default leads out of the test's own directory."""
    made = Guest(tmp_path, capsys)
    monkeypatch.delenv('NOVA_SERIALS_METADATA', raising=False)
    for name, path in {
        'SERVICE': tmp_path / 'no-service',
        'SYSFS': made.sysfs,
        'LINKS': made.links,
        'SAVED': tmp_path / 'run/devices.json',
        'UDEV': tmp_path / 'udev',
        'FSTAB': tmp_path / 'fstab',
        'UNITS': tmp_path / 'units',
    }.items():
        monkeypatch.setattr(guest, name, str(path))
    monkeypatch.setattr(
        guest, '_read_config_drive', lambda timeout: made.file.read_bytes()
    )
    return made


@pytest.fixture
def service(monkeypatch):
    with guest_cases.service() as httpd:
        monkeypatch.setattr(guest, 'SERVICE', httpd.url)
        yield httpd


@pytest.mark.parametrize('bus', BUSES)
@pytest.mark.parametrize('spelling', [str.lower, str.upper])
def test_resolves_whole_and_truncated_serials(vm, bus, spelling):
    vm.describe(disk(spelling(A), 'a'), disk(B, 'b'))
    vm.plug('sda', B, bus)
    vm.plug('sdb', A, bus)

    assert vm.run('resolve', 'a') == (0, '/dev/sdb\n', '')


@pytest.mark.parametrize('shown', [A, A[:20]])
@pytest.mark.parametrize('listed', [A, A[:20]])
def test_a_usb_serial_may_have_changed_its_length(vm, shown, listed):
    vm.describe(disk(listed, 'a'), disk(A[:19], 'too short'))
    vm.plug('sda', B, 'usb')
    vm.plug('sdb', shown, 'usb')

    assert vm.run('resolve', 'a') == (0, '/dev/sdb\n', '')
    assert 'not attached' in vm.refuses('resolve', 'too short')


@pytest.mark.parametrize(
    ('command', 'words'),
    [
        ([], 'inside the guest'),
        (['list'], 'gets a warning'),
        (['resolve'], 'Exits with 1'),
        (['link'], 'Needs root'),
        (['mount'], 'nothing but zeros'),
    ],
)
def test_the_help_says_what_a_command_does(capsys, command, words):
    with pytest.raises(SystemExit):
        guest.main([*command, '--help'])
    assert words in ' '.join(capsys.readouterr().out.split())


def test_lists_every_disk_and_ignores_what_is_no_tagged_disk(vm):
    vm.describe(
        disk(A, 'a', 'also'),
        disk(A, 'a'),
        disk(None, 'old'),
        {'type': 'disk', 'serial': 7, 'tags': 'text'},
        {'type': 'disk', 'tags': [None, '', []]},
        {'type': 'nic', 'mac': '02:00:00:00:00:01', 'tags': ['a']},
        None,
    )
    for name, serial in ('vda', ''), ('vdb', A), ('vdaa', B), ('loop0', A):
        vm.plug(name, serial)

    code, out, _ = vm.run('list', '-f', 'json')

    assert code == 0
    assert json.loads(out) == [
        {'device': '/dev/vda', 'serial': None, 'tags': []},
        {'device': '/dev/vdb', 'serial': A, 'tags': ['a', 'also']},
        {'device': '/dev/vdaa', 'serial': B[:20], 'tags': []},
    ]
    assert vm.run('link')[0] == 0
    assert vm.linked == {'a': '/dev/vdb', 'also': '/dev/vdb'}


@pytest.mark.parametrize('name', guest_cases.CASES)
def test_the_shared_cases(vm, name):
    case = guest_cases.CASES[name]
    vm.describe(*case.devices)
    names = [f'sd{letter}' for letter in 'abcd'[: len(case.shown)]]
    for device, serial in zip(names, case.shown, strict=True):
        vm.plug(device, serial, 'scsi')

    code, out, _ = vm.run('list', '-f', 'json')
    vm.run('link')

    assert code == 0
    assert json.loads(out) == [
        {'device': f'/dev/{device}', 'serial': serial, 'tags': tags}
        for device, (serial, tags) in zip(names, case.rows, strict=True)
    ]
    for tag, answer in case.answers.items():
        if isinstance(answer, str):
            assert answer in vm.refuses('resolve', tag)
            assert guest.link_name(tag) not in vm.linked
        else:
            node = f'/dev/{names[answer]}'
            assert vm.run('resolve', tag) == (0, f'{node}\n', '')
            assert vm.linked[guest.link_name(tag)] == node


@pytest.mark.parametrize(
    ('pattern', 'bus'),
    [('{:08x}' + A[8:], 'virtio'), (A[:28] + '{:08x}', 'scsi')],
    ids=['cut', 'alike in their first 20'],
)
def test_the_work_is_linear_in_the_disks(vm, monkeypatch, pattern, bus):
    """Count the lines that the tool runs, and so its comparisons."""
    pathlib.Path(guest.UDEV, 'control').mkdir(parents=True)
    monkeypatch.setattr(guest, '_run', lambda *args: (b'', ''))
    monkeypatch.setattr(guest, '_udev_knows', lambda *args: {'serial'})
    lines = collections.Counter()

    def trace(frame, event, argument):
        if frame.f_code.co_filename != guest.__file__:
            return None
        lines[count] += 1
        return trace

    for first, count in (0, 20), (20, 160):
        for n in range(first, count):
            vm.plug(f'sd{n:03}', pattern.format(n), bus, partitions=[1])
        vm.describe(
            *(disk(pattern.format(n), f'{n:03}') for n in range(count))
        )
        before = sys.gettrace()
        sys.settrace(trace)
        try:
            codes = vm.run('link')[0], vm.run('list')[0]
        finally:
            sys.settrace(before)
        assert (codes, len(vm.linked)) == ((0, 0), 2 * count)
        shutil.rmtree(vm.links)

    assert 6 < lines[160] / lines[20] <= 8


@pytest.fixture
def commands(monkeypatch, tmp_path):
    """Record what ``mount`` runs. tests/kernel has real disks and systemd."""
    ran = []
    monkeypatch.setattr(guest, '_node', lambda name: str(tmp_path / name))
    monkeypatch.setattr(guest, 'write_links', lambda *args: None)
    monkeypatch.setattr(
        guest,
        '_run',
        lambda command, timeout: ran.append(command) or (b'', ''),
    )
    return ran


@pytest.mark.parametrize('last', [b'\0', b'x'])
def test_mount_formats_only_a_disk_of_zeros(vm, commands, tmp_path, last):
    vm.describe(disk(A, 'a'))
    vm.plug('vda', A)
    (tmp_path / 'vda').write_bytes(bytes(3 << 20) + last)

    assert vm.run('mount', 'a', '/srv/a') == (0, '', '')

    mkfs = ['mkfs.ext4', '-q', str(tmp_path / 'vda')]
    assert (mkfs in commands) == (last == b'\0')
    assert commands[-1] == ['systemctl', 'start', '--', 'srv-a.mount']


def test_mount_hides_nothing_that_the_system_needs(vm, commands, tmp_path):
    pathlib.Path(guest.FSTAB).write_text('')
    (tmp_path / 'settings').symlink_to('/etc')

    for path in ('/etc', str(tmp_path / 'settings')):
        assert 'system needs' in vm.refuses('mount', 'a', path)

    assert pathlib.Path(guest.FSTAB).read_text() == '' and not commands


def test_mount_adds_one_line_and_never_guesses(vm, commands):
    vm.describe(disk(A, 'twice'), disk(B, 'twice'))
    fstab = pathlib.Path(guest.FSTAB)
    old = '# /dev/vdz /srv/b\n/dev/vdy /srv/a/ auto'
    fstab.write_text(old)

    assert 'something else' in vm.refuses('mount', 'a', '/srv/a')
    assert 'full path' in vm.refuses('mount', 'a', '/srv\n/b')
    assert fstab.read_text() == old
    for _ in range(2):
        code, _, err = vm.run('mount', 'my é', '/.a b/[c]-%/')
        assert (code, 'when it appears' in err) == (0, True)
    assert 'is on 2 disks' in vm.refuses('mount', 'twice', '/srv/b')

    assert {tuple(c) for c in commands} == {('systemctl', 'daemon-reload')}
    table = subprocess.check_output(['findmnt', '-JF', fstab, '-Onofail'])
    assert [
        (line['source'], line['target'])
        for line in json.loads(table)['filesystems']
    ] == [
        (rf'{vm.links}/my\x20é', '/.a b/[c]-%'),
        (f'{vm.links}/twice', '/srv/b'),
    ]
    device, mount = subprocess.check_output(
        ['systemd-escape', '-p', rf'{vm.links}/my\x20é', '/.a b/[c]-%'],
        text=True,
    ).split()
    wants = pathlib.Path(guest.UNITS, f'{device}.device.wants')
    assert os.listdir(wants) == [f'{mount}.mount']


def test_link_follows_the_metadata_and_spares_other_files(vm):
    vm.plug('vda', A, partitions=[1, 15])
    vm.plug('vdb', B)
    vm.describe(disk(A, 'data'), disk(B, 'gone'))
    assert vm.run('link') == (0, '', '')
    assert vm.linked == {
        'data': '/dev/vda',
        'data-part1': '/dev/vda1',
        'data-part15': '/dev/vda15',
        'gone': '/dev/vdb',
    }

    vm.describe(disk(B, 'data'))
    (vm.links / 'notes').symlink_to('mine')
    assert vm.run('link') == (0, '', '')
    assert vm.linked == {'data': '/dev/vdb', 'notes': 'mine'}

    vm.describe(disk(B, 'notes'))
    assert 'in the way' in vm.refuses('link')
    assert vm.linked == {'notes': 'mine'}


def test_one_bad_tag_fails_link_and_the_rest_are_made(vm):
    vm.plug('vda', A, partitions=[1])
    vm.plug('vdb', B)
    vm.describe(disk(A, 'x'), disk(B, 'x-part1', 'b', ' ' * 64))

    code, _, err = vm.run('link')

    assert code == 1
    assert '"x-part1" could mean /dev/vda1, /dev/vdb' in err
    assert 'too long' in err
    assert vm.linked == {'x': '/dev/vda', 'b': '/dev/vdb'}


def test_awkward_tags_stay_in_the_directory_and_off_the_terminal(vm, tmp_path):
    tags = ['.', '..', '../../x', '/etc/x', '\0', '\x1b[2J\n', '\ud800', 'é']
    vm.describe(disk(A, *tags))
    vm.plug('vda', A)

    assert vm.run('link')[0] == 0

    assert len(vm.linked) == len(tags)
    assert os.listdir(tmp_path / 'dev') == ['by-tag']
    assert all(map(str.isprintable, vm.run('list')[1].split('\n')))


@hypothesis.settings(derandomize=True, database=None, deadline=None)
@hypothesis.given(strategies.text(min_size=1))
def test_a_link_name_is_inert_and_spells_one_tag(tag):
    name = guest.link_name(tag)

    assert re.fullmatch(r'(?!\.)(?:[\w#+.:=@-]|\\x[0-9a-f]{2})+', name)
    spelled = re.sub(
        rb'\\x(..)', lambda m: bytes.fromhex(m[1].decode()), name.encode()
    )
    assert spelled.decode() == tag


def test_a_rule_leaves_a_partitions_name_to_the_tag_that_has_it():
    whole, partition = guest.udev_rules('x', 'vda', 'a"*', ['x', 'x-part2'])

    assert 'ENV{ID_SERIAL}=="a??"' in whole
    assert 'ATTR{partition}!="2"' in partition


def test_prefers_the_service_then_its_last_answer_then_the_drive(vm, service):
    vm.plug('vda', A)
    vm.plug('vdb', B)
    vm.describe(disk(A, 'data'))

    def outage(out):
        out.write(b'HTTP/1.0 503 Unavailable\r\n\r\n')

    service.answer = outage
    assert vm.run('link', sources=[]) == (0, '', '')
    assert vm.linked == {'data': '/dev/vda'}
    assert 's3cret' not in pathlib.Path(guest.SAVED).read_text()

    service.serve(disk(B, 'data'))
    assert vm.run('link', sources=[]) == (0, '', '')
    assert vm.linked == {'data': '/dev/vdb'}

    service.answer = outage
    code, _, err = vm.run('link', sources=[])
    assert (code, vm.linked) == (0, {'data': '/dev/vdb'})
    assert 'status 503; using its last answer' in err


def test_unreadable_metadata_removes_no_link(vm):
    vm.plug('vda', A)
    vm.describe(disk(A, 'a'))
    vm.run('link')
    vm.file.unlink()

    assert 'No such file' in vm.refuses('link')
    assert vm.linked == {'a': '/dev/vda'}


def test_follow_waits_for_late_metadata(vm, monkeypatch):
    vm.plug('vda', A)
    vm.file.unlink()
    clock = [0]

    def sleep(seconds):
        clock[0] += seconds
        if clock[0] > 20:
            vm.describe(disk(A, 'late'))

    monkeypatch.setattr(guest.time, 'monotonic', lambda: clock[0])
    monkeypatch.setattr(guest.time, 'sleep', sleep)
    code, _, err = vm.run('link', '--follow', '60')

    assert (code, clock, vm.linked) == (0, [60], {'late': '/dev/vda'})
    assert err.count('\n') == 1


@pytest.mark.parametrize(('up_at', 'first'), [(10, 'vdb'), (99, 'vda')])
def test_follow_gives_the_service_time_before_the_drive(
    vm, service, monkeypatch, up_at, first
):
    vm.plug('vda', A)
    vm.plug('vdb', B)
    vm.describe(disk(A, 'db'))
    vm.links.mkdir(parents=True, exist_ok=True)
    service.answer = lambda out: out.write(b'HTTP/1.0 503 Down\r\n\r\n')
    clock, seen = [0], []

    def sleep(seconds):
        seen.extend(vm.linked.values())
        clock[0] += seconds
        if clock[0] > up_at:
            service.serve(disk(B, 'db'))

    monkeypatch.setattr(guest.time, 'monotonic', lambda: clock[0])
    monkeypatch.setattr(guest.time, 'sleep', sleep)
    vm.run('link', '--follow', '60', sources=[])

    assert set(seen) == {f'/dev/{first}'}


def test_link_removes_only_links_to_disks(vm):
    vm.describe()
    vm.links.mkdir(parents=True, exist_ok=True)
    mine = {'data': '../../srv/data', 'masked': '/dev/null'}
    for name, target in (mine | {'stale': '../../vdq'}).items():
        (vm.links / name).symlink_to(target)
    vm.run('link')
    assert vm.linked == mine


def test_the_time_out_holds_against_a_trickle(vm, service):
    with guest_cases.trickling(service):
        err = vm.refuses('list', '--timeout=0.3', sources=[service.url])
    assert 'no answer in 0.3 s' in err


def test_uses_no_proxy_and_follows_no_redirect(vm, service, monkeypatch):
    # Through this proxy the handler would see a whole URL, and fail.
    monkeypatch.setenv('http_proxy', service.url)
    monkeypatch.delenv('no_proxy', raising=False)
    service.answer = lambda out: out.write(
        b'HTTP/1.0 302 Found\r\nLocation: /elsewhere\r\n\r\n'
    )

    assert 'status 302' in vm.refuses('list', sources=[service.url])


def test_a_password_in_a_url_is_not_repeated(vm, service):
    url = service.url.replace('//', '//user:s3cret@')

    assert 's3cret' not in vm.refuses('list', sources=[url])


@pytest.mark.parametrize(
    ('content', 'words'),
    guest_cases.BAD_DOCUMENTS,
    ids=range(len(guest_cases.BAD_DOCUMENTS)),
)
def test_bad_metadata_gets_one_line(vm, content, words):
    vm.file.write_bytes(content)

    assert words in vm.refuses('list')


def test_a_wrong_sysfs_gets_one_line(vm, tmp_path):
    assert '--sysfs' in vm.refuses('list', '--sysfs', str(tmp_path))


def test_runs_as_a_lone_file_with_options_on_either_side(vm, tmp_path):
    vm.describe(disk(A, 'é'))
    vm.plug('vda', A)
    script = tmp_path / 'nova-serials-guest'
    script.write_bytes(pathlib.Path(guest.__file__).read_bytes())
    python = [sys.executable, '-I', '-S', '-X', 'utf8=0', script]

    out = subprocess.check_output(
        [*python, '--metadata', vm.file, 'resolve', 'é', '--sysfs', vm.sysfs],
        env={'LC_ALL': 'C'},
    )

    assert out == b'/dev/vda\n'
    ast.parse(script.read_text(), feature_version=(3, 6))


@pytest.mark.parametrize('written', [b'', b'LUKS'])
def test_a_disk_that_is_set_up_while_it_is_read_is_not_blank(
    tmp_path, written
):
    path = tmp_path / 'disk'
    path.write_bytes(bytes(3 << 20))

    class Busy(io.BufferedReader):
        def read(self, size):
            chunk = super().read(size)
            with path.open('r+b') as other:
                other.write(written)
            return chunk

    with Busy(io.FileIO(path)) as opened:
        assert guest._is_blank(opened) == (not written)
