"""nova-serials-guest, on a made-up sysfs and metadata of our own."""

import ast
import contextlib
from http import server
import json
import os
import pathlib
import re
import subprocess
import sys
import threading

import hypothesis
from hypothesis import strategies
import pytest

from nova_serials import guest

A = 'aaaaaaaa-1111-4111-8111-111111111111'
B = 'bbbbbbbb-2222-4222-8222-222222222222'
A_TWIN = A[:20] + '999-999999999999'
BUSES = ['virtio', 'scsi', 'sata', 'usb', 'nvme']


def disk(serial, *tags):
    return {'type': 'disk', 'serial': serial, 'tags': list(tags)}


class Guest:
    def __init__(self, root, capsys):
        self.sysfs = root / 'sys'
        self.links = root / 'dev/by-tag'
        self.file = root / 'meta_data.json'
        self._capsys = capsys
        (self.sysfs / 'block').mkdir(parents=True)
        self.describe()

    def describe(self, *devices):
        document = {'admin_pass': 's3cret', 'devices': devices}
        self.file.write_text(json.dumps(document))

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
    }.items():
        monkeypatch.setattr(guest, name, str(path))
    monkeypatch.setattr(
        guest, '_read_config_drive', lambda timeout: made.file.read_bytes()
    )
    return made


@pytest.fixture
def service(monkeypatch):
    """A metadata service on loopback, whose ``answer`` a test replaces."""

    class Handler(server.BaseHTTPRequestHandler):
        def do_GET(self):
            assert self.path == '/openstack/latest/meta_data.json'
            with contextlib.suppress(OSError):
                httpd.answer(self.wfile)

    def serve(*devices):
        body = json.dumps({'devices': devices}).encode()
        httpd.answer = lambda out: out.write(b'HTTP/1.0 200 OK\r\n\r\n' + body)

    with server.ThreadingHTTPServer(('127.0.0.1', 0), Handler) as httpd:
        httpd.serve = serve
        httpd.url = f'http://127.0.0.1:{httpd.server_port}'
        monkeypatch.setattr(guest, 'SERVICE', httpd.url)
        threading.Thread(target=httpd.serve_forever, args=[0.01]).start()
        yield httpd
        httpd.shutdown()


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


@pytest.mark.parametrize(
    ('devices', 'serials', 'words'),
    [
        (
            [disk(A, 'other')],
            [A],
            'No disk has the tag "a". Known tags: other',
        ),
        ([disk(A, 'a'), disk(B, 'a')], [A, B], 'is on 2 disks'),
        ([disk(A, 'a'), disk(B, 'a')], [A], 'is on 2 disks'),
        ([disk(A, 'a'), disk(None, 'a')], [A, ''], 'is on 2 disks'),
        ([disk(A, 'a')], [A, A_TWIN], 'ambiguous'),
        ([disk(A, 'a'), disk(A_TWIN)], [A_TWIN], 'ambiguous'),
        ([disk(A, 'a')], [A[:19]], 'not attached'),
        ([disk(None, 'a')], [''], 'has no serial'),
    ],
)
def test_never_guesses(vm, devices, serials, words):
    vm.describe(*devices)
    for letter, serial in zip('ab', serials, strict=False):
        vm.plug(f'vd{letter}', serial)

    assert words in vm.refuses('resolve', 'a')
    vm.run('link')
    assert 'a' not in vm.linked


def test_whole_serials_tell_twins_apart(vm):
    vm.describe(disk(A, 'a'), disk(A_TWIN, 'twin'))
    vm.plug('sda', A_TWIN, 'scsi')
    vm.plug('sdb', A, 'scsi')

    assert vm.run('resolve', 'a')[:2] == (0, '/dev/sdb\n')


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
    done = threading.Event()

    def trickle(out):
        out.write(b'HTTP/1.0 200 OK\r\n\r\n')
        while not done.wait(0.02):
            out.write(b' ')

    service.answer = trickle
    try:
        err = vm.refuses('list', '--timeout=0.3', sources=[service.url])
    finally:
        done.set()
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
    [
        (b'', 'not JSON'),
        (b'\xff\xff\xff', 'not JSON'),
        (b'[' * 100_000, 'not JSON'),
        (b'[]', 'no list of "devices"'),
        (b'{"devices": 1}', 'no list of "devices"'),
        (b' ' * (5 << 20), 'larger than 4 MiB'),
    ],
    ids=range(6),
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
