"""A host's report of its volumes is small, and older readers pass it by."""

import base64
import random
import uuid
import zlib

import pytest

from nova_serials.flavors import reports
from nova_serials.flavors import volume_reports
from nova_serials.flavors.volume_reports import FAULTS


def lost(servers):
    generator = random.Random(0)
    owners = [
        f'{uuid.UUID(int=generator.getrandbits(128))}-'
        f'{generator.getrandbits(32):08x}'
        for _ in range(servers)
    ]
    return [
        volume_reports.Entry('lost', f'nova-{owner}-{disk}', 'fast', gib << 30)
        for owner in owners
        for disk, gib in (('disk', 20), ('disk.eph0', 500), ('disk.swap', 2))
    ]


@pytest.mark.parametrize(('servers', 'most'), [(0, 20), (200, 12_400)])
def test_each_disk_is_named(servers, most):
    stats = volume_reports.item(FAULTS, 1767225600, lost(servers))

    assert len(stats[FAULTS]) <= most + 1
    assert volume_reports.find(stats, FAULTS) == (1767225600, lost(servers), 0)
    assert reports.read(stats) == []


@pytest.mark.parametrize(('key', 'limit'), volume_reports.LIMITS.items())
def test_what_does_not_fit_is_counted(key, limit):
    entries = lost(2000)

    stats = volume_reports.item(key, 0, entries)

    _, named, left_out = volume_reports.find(stats, key)
    assert 0.95 * limit < len(stats[key]) < limit + 30
    assert [*named, *entries[-left_out:]] == entries


def packed(text):
    return base64.b64encode(zlib.compress(text.encode())).decode()


def test_a_later_release_may_append():
    entries = packed('[["lost","v","fast",1,"","more"]]')

    found = volume_reports.find({FAULTS: f'[1,5,1,"{entries}",0]'}, FAULTS)

    assert found == (5, [('lost', 'v', 'fast', 1, '')], 0)


@pytest.mark.parametrize(
    'text',
    [
        *('', 'null', '[2,0,0,""]', '[1,"now",0,""]', '[1,0,"1",""]'),
        *('[1,Infinity,0,""]', '[1,0,1,"AAAA"]', '[1,0,1,7]'),
        *(f'[1,0,1,"{packed(bad)}"]' for bad in ('[[]]', '[[1,2]]', '7', '{')),
    ],
)
def test_damage_is_one_kind_of_error(text):
    with pytest.raises(ValueError, match=r'.'):
        volume_reports.find({FAULTS: text}, FAULTS)
