"""The file that users edit, and the record on the drives."""

import dataclasses
import json
import zlib

import pytest
import yaml

from nova_serials.groups import errors as groups_errors
from nova_serials.groups import naming
from nova_serials.replicas import spec_file
from nova_serials.replicas import watcher
from nova_serials.replicas.record import codec
from nova_serials.replicas.record import copies
from nova_serials.replicas.record import records
from nova_serials.replicas.rules import errors
from nova_serials.replicas.rules import model

# YAML would read these as an octal and as a floating-point number.
KNOWN = (('0' * 31 + '7', '0123'), ('1E' + '5' * 30, '6475964221803202402'))
RECORD = model.ReplicaSet(
    'no',
    '12' * 16,
    'fast',
    4 << 20,
    False,
    2,
    model.Spec(2, 2, 2, KNOWN),
    model.Status(
        model.HEALTHY,
        KNOWN,
        tuple(model.Replica(i, model.HEALTHY, 'drive') for i, _ in KNOWN),
    ),
    epoch=7,
    generation=3,
).with_event(1.5, model.NORMAL, 'Created', 'Replicas: 2')
TEXT = yaml.safe_dump(spec_file.dump(RECORD), sort_keys=False)


def load(tmp_path, data):
    path = tmp_path / 'edit'
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return spec_file.load(str(path))


@pytest.mark.parametrize(
    'data',
    [
        TEXT,
        TEXT.replace("'", ''),
        TEXT.replace('1E', '1e'),
        TEXT.replace('Factor: 2', 'Factor: "2" ## as in cStor'),
        TEXT.replace('\n', '\r\n').encode('utf-16'),
        TEXT.partition('status:')[0],
        TEXT.replace('phase: Healthy', 'phase: Anything'),
        json.dumps(spec_file.dump(RECORD), indent='\t'),
    ],
    ids=range(8),
)
def test_what_show_prints_is_read_back(tmp_path, data):
    edit = model.Edit(RECORD.uid, RECORD.revision, RECORD.spec)
    assert load(tmp_path, data) == ('no', edit)


@pytest.mark.parametrize(
    ('data', 'reason'),
    [
        ('', '0 documents'),
        (f'{TEXT}---\n{TEXT}', '2 documents'),
        ('[1', 'line 1: not valid YAML'),
        (TEXT.replace('/v1', '/v2'), 'this release reads nova-serials/v1'),
        (TEXT.replace("  resourceVersion: '1'\n", ''), 'no resourceVersion'),
        (TEXT.replace('desired', 'desird'), 'use desiredReplicationFactor'),
        (TEXT.replace('Factor: 2', 'Factor: 1.5'), 'whole number'),
        (TEXT.replace('spec:', 'spec:\n  replicationFactor: 1'), 'duplicate'),
        ('#' * 300_000, 'limit for a replica set file'),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused_in_one_line(tmp_path, data, reason):
    with pytest.raises(errors.InvalidEdit, match=reason) as caught:
        load(tmp_path, data)
    assert '\n' not in str(caught.value)


def test_a_replica_is_known_by_its_volume_name():
    volume = naming.replica('a.r-b' + 'c' * 88, 'F' * 32)
    assert len(volume) == 128
    assert len(naming.mirror_of(volume)) == model.MAX_NAME_LENGTH
    assert naming.parse(volume).id == 'F' * 32
    assert naming.mirror_of('a.r-b') is None


def test_the_stored_fields_of_version_1_0_stay():
    def fields(primitive):
        assert primitive['nova_serials_object.version'] == '1.0'
        return primitive['nova_serials_object.data']

    assert codec.loads(codec.dumps(RECORD)) == RECORD
    top = fields(json.loads(zlib.decompress(codec.dumps(RECORD))))
    status = fields(top['status'])
    parts = (top, fields(top['spec']), status, fields(status['replicas'][0]))
    assert [' '.join(p) for p in (*parts, fields(top['events'][0]))] == [
        'epoch events exclusive generation group initial_replicas name '
        'revision size spec status uid',
        'consistency_factor desired known replication_factor',
        'known paused phase replicas waived',
        'drive id state',
        'count message reason time type',
    ]


def test_a_newer_record_is_refused():
    text = zlib.decompress(codec.dumps(RECORD)).replace(b'"1.0"', b'"1.1"')
    with pytest.raises(groups_errors.Unavailable, match='upgrade'):
        codec.loads(zlib.compress(text))


def test_a_damaged_host_copy_is_no_copy(tmp_path):
    on_host = copies.HostCopies(str(tmp_path))
    on_host.write('v', copies.Copy.of(RECORD))
    assert (on_host.names(), on_host.read('v').record()) == ({'v'}, RECORD)
    path = tmp_path / 'replicas' / 'v.record'
    whole = path.read_bytes()

    path.write_bytes(whole[:-1])
    assert on_host.read('v') is None
    path.write_bytes(whole[:12] + b'\2' + whole[13:])
    with pytest.raises(groups_errors.Unavailable, match='format 2'):
        on_host.read('v')


def test_which_record_is_the_newest():
    def on_drive(**changes):
        record = dataclasses.replace(RECORD, **changes)
        return copies.Header(record.uid, '', None, copies.Copy.of(record), 0)

    busy = on_drive(generation=90)
    forced = on_drive(epoch=8, generation=4)
    namesake = on_drive(uid='0' * 32, epoch=9)
    headers = {'a': busy, 'b': forced, 'c': namesake}

    assert records.newest(copies.Copy.of(RECORD), headers).version == (8, 4)
    assert records.newest(None, headers).uid == namesake.uid
    assert records.newest(None, {}) is None


def test_the_watcher_is_not_woken_by_progress_or_by_other_arrays():
    mdstat = (
        'md0 : active raid1 sda1[0]\n  8 blocks [1/1] [U]\n\n'
        'md_nova_1 : active raid1 sdc1[1] sdb1[0]\n  8 blocks [2/1] [U_]\n'
        '  [=>..]  recovery = 12.5%\n\nunused devices: <none>\n'
    )
    seen = watcher.arrays_in(mdstat)
    assert list(seen) == ['md_nova_1']
    assert seen == watcher.arrays_in(mdstat.replace('12.5', '50.0'))
    assert seen != watcher.arrays_in(mdstat.replace('U_', 'UU'))
    assert seen != watcher.arrays_in(mdstat.replace('[1]', '[1](F)'))
