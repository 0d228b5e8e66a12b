"""``doctor``, the metrics, ``flavor specs`` and orphans, on a real Ceph."""

import json
import uuid

import pytest
import sqlalchemy as sa

from nova_serials.db import tables
from nova_serials.groups import naming
from nova_serials.groups import spec
from nova_serials.health import shared_checks
from nova_serials.host import retry
from tests.rigs.ceph import cluster
from tests.rigs.drives import scrapes

MIB = 1 << 20


@pytest.fixture(autouse=True)
def no_libvirt(monkeypatch):
    """This suite has no libvirtd, and must not ask the machine's."""
    monkeypatch.setattr(shared_checks, '_secret', lambda *_: ('', 'ok', ''))


def doctor(host, *checks):
    rows = json.loads(host.cli('doctor', '-f', 'json')[1])
    return [(r['status'], r['detail']) for r in rows if r['check'] in checks]


def database(path, **rows):
    engine = sa.create_engine(f'sqlite:///{path}')
    tables.INSTANCES.metadata.create_all(engine)
    with engine.begin() as connection:
        for name, some in rows.items():
            connection.execute(getattr(tables, name).insert(), some)
    engine.dispose()
    return str(engine.url)


def test_only_a_server_that_no_cell_has_leaves_orphans(
    ceph, ceph_host, other_ceph_host, tmp_path
):
    servers = {
        fate: str(uuid.uuid4())
        for fate in ('alive', 'far', 'deleted', 'archived', 'foreign')
    }
    names = {
        fate: naming.Owner(server, '0123abcd', 'disk').volume
        for fate, server in servers.items()
    }
    for fate, name in [*names.items(), ('own', 'own')]:
        maker = ceph_host if fate == 'foreign' else other_ceph_host
        maker.door.create([spec.VolumeSpec(name, 'ceph', MIB, replicas=1)])
    near = database(
        tmp_path / 'near',
        COMPUTE_NODES=[{'host': 'host2', 'deleted': 1}],
        INSTANCES=[
            {'uuid': servers[fate], 'deleted': int(fate != 'alive')}
            for fate in ('alive', 'deleted', 'far')
        ],
    )
    far = database(tmp_path / 'far', INSTANCES=[{'uuid': servers['far']}])
    api = database(
        tmp_path / 'api',
        CELL_MAPPINGS=[
            {'uuid': str(uuid.uuid4()), 'database_connection': url}
            for url in (near, far)
        ],
    )
    paths = tmp_path / 'paths.conf'
    paths.write_text(f'[DEFAULT]\ninstances_path = {tmp_path}')
    cloud = tmp_path / 'cloud.conf'
    cloud.write_text(f'[api_database]\nconnection = {api}')
    alone = ('volume', 'orphans', f'--config-file={paths}')
    orphans = (*alone, f'--config-file={cloud}')

    code, out, err = other_ceph_host.cli(*alone, '-f', 'json')
    assert (code, json.loads(out)) == (0, [])
    assert '[api_database]' in err
    assert dict(ceph_host.rows(*orphans, columns='name state')) == {
        names['deleted']: 'orphan',
        names['archived']: 'orphan',
        names['foreign']: 'unsure',
    }
    for name in names['alive'], names['far'], names['foreign'], 'own':
        assert ceph_host.cli(*orphans, '--erase', names['deleted'], name)[0]
    (tmp_path / 'far').rename(tmp_path / 'down')
    assert ceph_host.cli(*orphans, '--erase', names['far'])[0] == 1
    assert len(ceph.images()) == 6
    (tmp_path / 'down').replace(tmp_path / 'far')

    gone = (names['deleted'], names['archived'])
    left = ceph_host.rows(*orphans, '--erase', *gone, columns='name')

    assert left == [(names['foreign'],)]
    assert len(ceph.images()) == 4
    assert not any(name in place for name in gone for place in ceph.images())


def test_a_pool_that_is_not_offered_is_named_with_its_fix(ceph, ceph_host):
    with ceph.pool(2, min_size=1) as unsafe:
        group = cluster.group(copies=(3,))
        ceph_host.use_ceph(ceph, group | {'re': [*group['re'], unsafe]})
        ceph_host.door.create([spec.VolumeSpec('own', 'ceph', MIB)])

        (failed, fix), (ok, room) = doctor(ceph_host, 'group ceph')
        scrape = scrapes.Scrape(ceph_host.cli('metrics')[1])
        specs = 'flavor specs --disk 2 --root-group ceph'
        options = ceph_host.cli(*specs.split())[1]

    assert (failed, ok) == ('failed', 'ok')
    assert f'"ceph osd pool set {unsafe} min_size 2"' in fix
    assert room.endswith('Copies: 3.')
    assert scrape('pool_offered', pool=unsafe) == 0
    assert scrape('pool_offered', pool='copies3') == 1
    assert scrape('shared_unpaid_bytes') == 3 * MIB
    assert 'resources_CEPH:CUSTOM_DISK_GROUP_CEPH=6' in options


@pytest.mark.periodic
def test_a_time_limit_for_qemu_is_found(ceph, ceph_host):
    check = 'ceph time limits'
    option = {'who': 'client.nova', 'name': 'rados_osd_op_timeout'}
    assert doctor(ceph_host, check)[0][0] == 'ok'

    ceph.command('config set', **option, value='9')
    try:
        ((status, detail),) = doctor(ceph_host, check)
    finally:
        ceph.command('config rm', **option)
    assert (status, '"ceph config"' in detail) == ('failed', True)

    text = ceph.conf.read_text()
    ceph.conf.write_text(f'{text}\n[client]\nrados osd op timeout = 9\n')
    try:
        ((status, detail),) = doctor(ceph_host, check)
    finally:
        ceph.conf.write_text(text)
    assert (status, str(ceph.conf) in detail) == ('failed', True)


@pytest.mark.periodic
def test_doctor_and_scrapes_answer_while_ceph_does_not(ceph, ceph_host):
    with ceph.frozen(cluster.MONITOR):
        ((status, detail),) = doctor(ceph_host, 'group ceph')
        scrape = scrapes.Scrape(ceph_host.cli('metrics')[1])
        code, out, err = ceph_host.cli(
            'volume', 'list', '--whole-cloud', '-f', 'json'
        )

    assert (code, json.loads(out), 'unavailable' in err) == (1, [], True)
    assert (status, 'It is unavailable' in detail) == ('failed', True)
    assert scrape('reading_fresh') == 1
    assert scrape('group_state', state='unavailable') == 1


@pytest.mark.periodic
def test_doctor_names_the_pool_whose_guests_wait(ceph, ceph_host):
    def failures():
        found = doctor(ceph_host, 'group ceph')
        return [detail for status, detail in found if status == 'failed']

    def only_two_copies_wait():
        return ['pool copies2 has' in each for each in failures()] == [True]

    ceph_host.door.create([spec.VolumeSpec('first', 'ceph', MIB)])
    assert failures() == []
    with ceph.killed(cluster.OSDS[0]):
        assert retry.until(only_two_copies_wait, 60)
