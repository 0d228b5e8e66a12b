import collections
import types
from unittest import mock
import uuid

from nova import objects as nova_objects
from nova.objects import cell_mapping
from oslo_versionedobjects import base as ovo_base
from oslo_versionedobjects import fixture
import pytest

from nova_serials.db import pacing
from nova_serials.db import urls
from nova_serials.db import uuids
from nova_serials.objects import disk_mapping


def test_generated_uuids_are_random_and_version_4():
    text = uuids.generate(4000)
    values = [text[start : start + 36] for start in range(0, len(text), 36)]
    assert len(set(values)) == 4000
    assert all(str(uuid.UUID(value, version=4)) == value for value in values)
    choices = collections.Counter(len(set(text[n::36])) for n in range(36))
    # Four hyphens and the version, the variant, and thirty free digits.
    assert choices == {1: 5, 4: 1, 16: 30}


@pytest.mark.parametrize('rows_a_second', [3000, 30_000, 90_000])
@pytest.mark.parametrize('size', [1, pacing.FIRST_SIZE, 5000])
def test_batches_settle_at_50_ms(rows_a_second, size):
    for _ in range(20):
        size = pacing.next_size(size, size, 0.002 + size / rows_a_second)
    assert 0.002 + size / rows_a_second == pytest.approx(0.05, abs=0.002)


def test_batch_sizes_have_bounds():
    assert pacing.next_size(100, 100, 0) == 200
    assert pacing.next_size(5000, 5000, 0.001) == 5000
    assert pacing.next_size(100, 100, 30) == 100
    assert pacing.next_size(2000, 2000, 30) == 1000
    assert pacing.next_size(2000, 3, 0.002) == 2000
    assert pacing.size_after_conflict(1) == 1


def test_the_throttle():
    assert pacing.allowed(2000, None, max_rate=1000) == 100
    assert pacing.allowed(2000, 7, max_rate=1000) == 7
    assert pacing.allowed(2000, None, max_rate=1) == 1
    assert pacing.pause(100, 0.02, max_rate=1000) == pytest.approx(0.08)
    assert pacing.pause(100, 5, max_rate=1000) == 0
    assert pacing.pause(100, 0.02, max_rate=None) == 0


@pytest.mark.parametrize(
    'base',
    [
        None,
        'mysql+pymysql://nova:p%40ss@DB.example:3307/nova?charset=utf8#f',
        'postgresql://nova@[2001:db8::1]/nova',
        'mysql://a:b@one:1,c:d@two:2/nova',
        'mysql://a:b@one,c:d@two/nova',
        'sqlite:////var/lib/nova.db',
    ],
)
@pytest.mark.parametrize(
    'template',
    [
        '{scheme}://{username}:{password}@{hostname}:{port}/{path}_cell0',
        'mysql://u:p@h/{path}?{query}#{fragment}',
        'mysql://{username2}:{password2}@{hostname2}:{port2}/nova',
        'mysql://u:{unknown}@h/nova',
        'mysql://u:pa{ss@h/nova',
        'mysql://u:{{braces}}@h/nova',
        'mysql://u:p@h/nova',
    ],
)
def test_templates_resolve_as_in_nova(template, base):
    conf = types.SimpleNamespace(
        database=types.SimpleNamespace(connection=base)
    )
    with mock.patch.object(cell_mapping, 'CONF', conf):
        novas = cell_mapping.CellMapping.format_db_url(template)
    assert urls.resolve_template(template, base) == novas


def test_a_urls_own_timeouts_win():
    url = urls.validate('mysql+pymysql://u@h/nova?connect_timeout=3')
    assert urls.with_timeouts(url).query['connect_timeout'] == '3'
    assert 'read_timeout' in urls.with_timeouts(url).query
    assert 'read_timeout' not in urls.with_timeouts(url, True).query


def test_a_mapping_backports_to_its_version_without_a_uuid():
    mapping = disk_mapping.DiskMapping(id=1, uuid=str(uuid.uuid4()), tag='t')
    listed = disk_mapping.DiskMappingList(objects=[mapping])
    primitive = listed.obj_to_primitive(
        version_manifest={'DiskMappingList': '1.0', 'DiskMapping': '1.0'}
    )
    [old] = disk_mapping.DiskMappingList.obj_from_primitive(primitive)
    assert (old.VERSION, old.tag, 'uuid' in old) == ('1.0', 't', False)
    same = mapping.obj_from_primitive(mapping.obj_to_primitive())
    assert same.uuid == mapping.uuid


def test_fields_do_not_change_without_the_version():
    nova_objects.register_all()
    registry = ovo_base.VersionedObjectRegistry.obj_classes()
    ours = {
        name: registry[name] for name in ('DiskMapping', 'DiskMappingList')
    }
    # A second class would be one of Nova's with the same name.
    assert [len(classes) for classes in ours.values()] == [1, 1]
    assert fixture.ObjectVersionChecker(ours).get_hashes() == {
        'DiskMapping': '1.1-654fa34a29edf35a35aefc5fca3d765c',
        'DiskMappingList': '1.0-15ecf022a68ddbb8c2a6739cfc9f8f5e',
    }
