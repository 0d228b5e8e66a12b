"""What makes a backup whole, and the files of ``[backups]``. No repository."""

import base64
import dataclasses

import pytest

from nova_serials.backups import manifest
from nova_serials.backups import record
from nova_serials.backups import settings
from nova_serials.backups import watching
from tests.rigs import restic


def backup(number, time=0, server='s'):
    disk = manifest.Disk('disk', 'serial', 1, f'd{number}')
    made = manifest.Backup(
        f'{number}', server, number, time, True, 'h', (disk,)
    )
    return [
        manifest.Snapshot(f'd{number}ff', [manifest.DISK_TAG]),
        manifest.Snapshot(f'm{number}', [manifest.tag(made)]),
    ]


def test_only_a_manifest_with_all_its_disks_makes_a_backup():
    found = [
        # The second host's clock is behind.
        *(*backup(2, time=5), *backup(1, time=9)),
        *(backup(3)[0], backup(4)[1], *backup(5, server='another')),
        manifest.Snapshot('by hand', []),
    ]

    whole = manifest.whole(found, 's')

    assert list(whole) == ['m1', 'm2']
    assert manifest.unneeded(found, whole) == ['d3ff', 'm4', 'd5ff', 'm5']


def test_a_newer_format_is_not_passed_over():
    tag = base64.b64encode(b'{"version": 2}').decode()
    newer = manifest.Snapshot('m', [f'nova-serials-manifest={tag}'])

    with pytest.raises(settings.BackupError, match='upgrade'):
        manifest.whole([*backup(1), newer], 's')


def test_a_note_follows_the_record_of_a_host_whose_clock_is_ahead(tmp_path):
    theirs = record.Record('old', 4e9, 4e9)
    metadata = {record.KEY: theirs.encode()}
    record.adopt(str(tmp_path), theirs)

    record.note(str(tmp_path), None)

    assert record.newest(str(tmp_path), metadata).id is None


@pytest.mark.parametrize(
    ('interval', 'newest', 'overdue'),
    [(10, 81, False), (10, 79, True), (10, None, True), (None, 1, False)],
)
def test_a_backup_may_be_one_interval_late(interval, newest, overdue):
    server = watching.Server('uuid', 'name', interval, newest, since=70)

    assert server.is_overdue(100) == overdue


def variables(tmp_path, data):
    (tmp_path / 'env').write_bytes(data)
    place = restic.directory(tmp_path, environment_file=f'{tmp_path}/env')
    return place.environment()


@pytest.mark.parametrize(
    'data',
    [
        b'KEY=a/b#c=',
        b'# S3\r\n\r\n  export KEY = "a/b#c="  # ours\r\n',
        b"\xef\xbb\xbfKEY='a/b#c='\rRESTIC_PASSWORD=other\r",
        'KEY=a/b#c=\xa0 # ours\n'.encode('utf-16'),
    ],
)
def test_credentials_as_people_save_them(tmp_path, data):
    assert variables(tmp_path, data) == {
        'KEY': 'a/b#c=',
        'RESTIC_PASSWORD_FILE': f'{tmp_path}/password',
    }


@pytest.mark.parametrize(
    'line',
    [
        *('hush', 'KEY: hush', 'KEY="hush', 'KEY=$hush', 'KEY=hush hush'),
        *('KEY=\u201chush\u201d', 'KEY=hush\0'),
    ],
)
def test_a_bad_line_is_named_and_not_shown(tmp_path, line):
    with pytest.raises(settings.BackupError, match='Line 2 ') as caught:
        variables(tmp_path, f'A=b\n{line}\n'.encode())

    assert 'hush' not in str(caught.value)


@pytest.mark.parametrize(
    ('changes', 'said'),
    [
        ({'place': 'https://me:hush@example.com'}, 'me:***@'),
        ({'place': 'backups'}, 'absolute path'),
        ({'password_file': None}, 'is not set'),
        ({'password_file': '/dev/null'}, 'is empty'),
        ({'password_file': '/no/such'}, 'No such file'),
    ],
)
def test_a_wrong_option_is_an_obstacle(tmp_path, changes, said):
    right = restic.directory(tmp_path)

    assert right.obstacle() is None
    assert said in dataclasses.replace(right, **changes).obstacle()
