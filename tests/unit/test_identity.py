import uuid

import hypothesis
from hypothesis import strategies as st
import pytest

from nova_serials.identity import domain as domains
from nova_serials.identity import domain_xml
from nova_serials.identity import names
from nova_serials.identity import record as records
from nova_serials.identity import rules
from nova_serials.identity import serial
from tests.rigs.released import released_record

INSTANCE = '6f1c2a34-0b5d-4e6f-8a7b-9c0d1e2f3a4b'
A = 'aaaaaaaa-1111-4111-8111-111111111111'
B = 'bbbbbbbb-2222-4222-8222-222222222222'
GOOD = f'v=1;serial={A};bdm=-;state=shown'

quick = hypothesis.settings(
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
# Few prefixes, so that collisions are common.
similar_uuids = st.builds(
    '{}0000000-0000-4000-8000-00000000000{}'.format,
    st.sampled_from('abc'),
    st.sampled_from('012'),
)


def domain(copied=(), **disks):
    return domains.Domain(
        INSTANCE,
        tuple(
            domains.Disk(name.replace('_', '.'), target, 'scsi', shown, None)
            for name, (target, shown) in disks.items()
        ),
        dict(copied),
    )


@pytest.mark.parametrize(
    'text',
    [
        A,
        A.upper(),
        f'{{{A}}}',
        f'urn:uuid:{A}',
        f'URN:UUID:{A}',
        A.replace('-', ''),
    ],
)
def test_canonical_spelling(text):
    assert serial.canonical(text) == A


@pytest.mark.parametrize('text', [None, '', A[:-1], '<serial>', A + '\n'])
def test_what_is_no_uuid(text):
    assert serial.canonical(text) is None


def test_derived_serials_are_version_5_of_instance_and_name():
    expected = uuid.uuid5(uuid.UUID(INSTANCE), 'disk.local')
    assert serial.derived(INSTANCE, 'disk.local') == str(expected)


@pytest.mark.parametrize(
    ('source', 'name'),
    [
        (f'/var/lib/nova/instances/{INSTANCE}/disk', 'disk'),
        (f'/dev/vg/{INSTANCE}_disk.eph12', 'disk.eph12'),
        (f'/dev/mapper/{INSTANCE}_disk.eph0-dmcrypt', 'disk.eph0'),
        (f'vms/{INSTANCE}_disk.swap', 'disk.swap'),
        (f'vms/{INSTANCE}_disk.config', 'disk.config'),
        (f'p/serials.nova-{INSTANCE}-0123abcd-disk.4567abcd', 'disk'),
        (
            f'rbd:p/serials.nova-{INSTANCE}-0123abcd-luks-disk.eph1.01234567',
            'disk.eph1',
        ),
        (f'p/serials.nova-{A}-0123abcd-disk.4567abcd', None),
        (f'p/volume-{INSTANCE}-0123abcd-disk.4567abcd', None),
        (f'/mnt/{A}/disk', None),
        (f'/mnt/{INSTANCE}/volume-1', None),
        ('/dev/disk/by-id/disk', None),
        (None, None),
    ],
)
def test_names_from_sources(source, name):
    assert names.from_source(INSTANCE, source) == name


def test_format_1_is_read():
    stored = {
        'nova_serials:disk': GOOD,
        'nova_serials:disk.swap': f'v=1;serial={B};bdm={A};state=held;tag=a;b',
        'image_nova_serials:disk.eph0': 'from a snapshot',
    }
    assert records.load(stored) == {
        'disk': records.Entry(A),
        'disk.swap': records.Entry(B, A, True, 'a;b'),
    }


@quick
@hypothesis.given(st.text(min_size=1, max_size=300), st.booleans())
def test_any_tag_fits_a_value_and_survives_the_domain(tag, held):
    bdm = rules.Bdm(1, 'swap', A, tag=tag)
    record = rules.complete(
        INSTANCE, {'disk.swap': bdm}, {}, held={'disk.swap'} if held else ()
    )
    stored = records.dump(record)
    xml = domain_xml.with_copy('<domain/>', records.stored_values(stored))

    assert max(map(len, stored.values())) <= 255
    assert records.load(stored) == record
    assert rules.recover({}, domains.parse(xml)) == record
    assert record['disk.swap'].tag == (tag if len(tag) <= 150 else None)


@quick
@hypothesis.given(st.text(max_size=150), st.booleans(), st.booleans())
def test_the_first_release_reads_all_that_is_written(tag, held, short):
    record = {'disk.swap': records.Entry(A, B, held, tag or None, short)}
    stored = records.dump(record)
    xml = domain_xml.with_copy(
        '<domain/>',
        records.stored_values(stored),
        records.short_on_usb(stored),
    )

    assert released_record.read(stored) == {'disk.swap': A}
    assert released_record.read_copy(xml) == {'disk.swap': A}
    assert records.load(stored) == record
    assert rules.recover({}, domains.parse(xml)) == record


def test_a_newer_usb_key_is_refused():
    stored = {'nova_serials:disk': GOOD, 'nova_serials_usb:disk': 'v=2;x'}
    with pytest.raises(records.NewerRecord):
        records.load(stored)


def test_a_short_usb_serial_is_recovered_with_no_copy():
    disk = domains.Disk('disk', 'sda', 'usb', A[:20], None)
    (entry,) = rules.recover(
        {}, domains.Domain(INSTANCE, (disk,), {})
    ).values()
    assert entry.shown_on('usb') == A[:20]
    assert entry.serial == serial.canonical(entry.serial)


def test_the_longest_tag_fits_a_value():
    entry = records.Entry(A, B, tag='x' * records.MAX_TAG_LENGTH)
    assert len(records.format_entry(entry)) == 255


@pytest.mark.parametrize(
    'values',
    [
        *({'disk': GOOD[:length]} for length in range(0, len(GOOD), 7)),
        {'disk': None},
        {'disk': GOOD.upper()},
        {'disk': GOOD + '\n'},
        {'disk': GOOD.replace('v=1', 'v=0')},
        {'disk.eph01': GOOD},
        {'disk': GOOD, 'disk.swap': GOOD.replace('111;', '222;')},
    ],
)
def test_damage_is_noticed(values):
    with pytest.raises(records.DamagedRecord, match='disk repair'):
        records.parse(values)


def test_a_newer_record_is_not_called_damaged():
    with pytest.raises(records.NewerRecord, match='format 2'):
        records.parse({'disk': 'unknown', 'disk.new': 'v=2;what=ever'})


def test_a_lost_adoption_is_recovered():
    held = {'disk': records.Entry(A, held=True)}
    assert rules.recover(held, domain(disk=('sda', A))) == records.adopt(held)
    assert rules.recover(held, domain(disk=('sda', None))) == held


def test_the_copy_is_read_only_where_the_record_is_missing():
    damaged = domain(copied={'disk': 'damaged'})
    record = {'disk': records.Entry(A)}
    assert rules.recover(record, damaged) == record
    with pytest.raises(records.DamagedRecord):
        rules.recover({}, damaged)


def test_binding_prefers_the_record_then_the_domain_then_ids():
    first = rules.Bdm(1, 'ephemeral', A, '/dev/sdb')
    second = rules.Bdm(2, 'ephemeral', B, '/dev/sdc')
    crossed = domain(disk_eph0=('sdc', None), disk_eph1=('sdb', None))
    record = {'disk.eph0': records.Entry(B, A)}

    assert rules.bind([second, first], {}, None)['disk.eph0'] == first
    assert rules.bind([first, second], {}, crossed)['disk.eph0'] == second
    assert rules.bind([second, first], record, crossed)['disk.eph0'] == first


@quick
@hypothesis.given(
    st.lists(st.none() | similar_uuids, max_size=12),
    st.lists(similar_uuids, unique_by=serial.short, max_size=2),
    st.randoms(),
)
def test_serials_are_distinct_and_hold_in_any_order(uuids, volumes, random):
    bdms = [rules.Bdm(n, 'ephemeral', u) for n, u in enumerate(uuids)]
    bound = rules.bind(bdms, {}, None)
    record = rules.complete(INSTANCE, bound, {}, volumes)

    every = [entry.serial for entry in record.values()] + volumes
    assert len({text[:20] for text in every}) == len(every)
    random.shuffle(bdms)
    assert rules.bind(bdms, record, None) == bound
    assert rules.complete(INSTANCE, bound, record, volumes) == record
