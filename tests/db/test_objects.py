from concurrent import futures
import subprocess
import sys
import uuid

from oslo_versionedobjects import exception as ovo_exception
import pytest

from nova_serials.db import errors
from nova_serials.db import mappings
from nova_serials.objects import disk_mapping
from tests.db import support
from tests.db.support import LIVE

Mapping = disk_mapping.DiskMapping
MappingList = disk_mapping.DiskMappingList


def verbs(statements):
    words = [statement.split()[0] for statement in statements]
    return [word for word in words if word != 'BEGIN']


def test_a_new_mapping_has_a_uuid_until_it_is_destroyed(db):
    tag = "it's 100% :text"
    mapping = Mapping(db.cell, instance_uuid=db.add_instance(), tag=tag)
    mapping.create()
    db.assert_filled()
    assert db.uuids() == {mapping.id: mapping.uuid}
    assert Mapping.get_by_uuid(db.cell, mapping.uuid).tag == tag
    with pytest.raises(ovo_exception.ObjectActionError):
        mapping.create()

    mapping.destroy()

    assert db.sql(f'SELECT deleted FROM {LIVE}') == [(mapping.id,)]
    for gone in mapping.save, mapping.destroy:
        with pytest.raises(mappings.MappingNotFound):
            gone()


@pytest.mark.parametrize('missing', [None, ''])
def test_reading_or_writing_assigns_a_uuid(db, missing):
    db.add(ids=[1], uuid=missing)
    read = Mapping.get_by_id(db.cell, 1)
    db.add(ids=[2], uuid=missing)
    written = Mapping(db.cell, id=2, tag='new')
    written.save()

    db.assert_filled()
    assert db.uuids() == {1: read.uuid, 2: written.uuid}
    assert not read.obj_what_changed()
    assert Mapping.get_by_id(db.cell, 2).tag == 'new'


def test_a_stored_uuid_is_never_overwritten(db):
    stored = str(uuid.uuid4())
    db.add(ids=[1], uuid=stored)
    stale = Mapping(db.cell, id=1, uuid=str(uuid.uuid4()), tag='new')
    stale.save()
    assert db.uuids() == {1: stored}
    assert stale.uuid == stored
    with pytest.raises(ovo_exception.ReadOnlyFieldError):
        stale.uuid = str(uuid.uuid4())


def test_many_old_mappings_cost_one_update_once(db):
    instances = [db.add_instance() for _ in range(5)]
    for instance in instances:
        db.add(4, instance_uuid=instance)
    db.add(instance_uuid=instances[0], deleted=1)
    assert db.cell.engine

    with support.statements() as first:
        found = MappingList.get_by_instance_uuids(db.cell, instances)
    with support.statements() as second:
        again = MappingList.get_by_instance_uuid(db.cell, instances[0])

    assert verbs(first) == ['SELECT', 'UPDATE', 'SELECT']
    assert verbs(second) == ['SELECT']
    assert {m.id: m.uuid for m in found} | {21: None} == db.uuids()
    assert [m.id for m in again] == [1, 2, 3, 4]
    assert list(found.by_instance()) == instances


def test_a_uuid_outlives_the_reader_that_caused_it(db):
    db.add(ids=[1])
    with pytest.raises(KeyError), db.cell.reader():
        seen = {Mapping.get_by_id(db.cell, 1).uuid for _ in range(2)}
        raise KeyError
    assert seen == {db.uuids()[1]}


def test_reading_inside_a_write_joins_it(db):
    db.add(ids=[1])

    def work(connection):
        connection.exec_driver_sql(f"UPDATE {LIVE} SET tag = 'locked'")
        return Mapping.get_by_id(db.cell, 1)

    assert db.cell.write(work).uuid == db.uuids()[1]


def test_the_loser_of_a_race_returns_the_winners_uuid(db):
    db.add(ids=[1])
    winner = str(uuid.uuid4())
    with support.just_before(
        'UPDATE', lambda: db.sql(f"UPDATE {LIVE} SET uuid = '{winner}'")
    ):
        assert Mapping.get_by_id(db.cell, 1).uuid == winner


def test_a_row_that_is_archived_meanwhile_is_left_out(db):
    instance = db.add_instance()
    db.add(2, instance_uuid=instance)
    with support.just_before(
        'UPDATE', lambda: db.sql(f'DELETE FROM {LIVE} WHERE id = 1')
    ):
        found = MappingList.get_by_instance_uuid(db.cell, instance)
    assert {m.id: m.uuid for m in found} == db.uuids()


@support.only('mariadb')
def test_the_victim_of_a_real_deadlock_tries_again(db):
    instance = db.add_instance()
    db.add(2, instance_uuid=instance)
    db.add(100)
    waits = "SHOW GLOBAL STATUS LIKE 'Innodb_row_lock_current_waits'"
    # InnoDB sacrifices the transaction that has written less.
    with (
        support.statements() as seen,
        futures.ThreadPoolExecutor() as pool,
        db.holding(f"UPDATE {LIVE} SET tag = 'x' WHERE id > 1") as rival,
    ):
        ours = pool.submit(MappingList.get_by_instance_uuid, db.cell, instance)
        support.wait_until(lambda: db.sql(waits)[0][1] == '1')
        rival.exec_driver_sql(f"UPDATE {LIVE} SET tag = 'x' WHERE id = 1")
    assert {m.id: m.uuid for m in ours.result()}.items() <= db.uuids().items()
    assert sum('SET uuid' in statement for statement in seen) == 2


# MySQL has no sequences, and Galera's own tests cause real conflicts.
@pytest.mark.not_on('mysql', 'galera')
@pytest.mark.parametrize(
    ('server', 'code'),
    [
        ('mariadb', 1213),
        ('mariadb', 1020),
        ('postgresql', '40001'),
        ('postgresql', '40P01'),
    ],
    indirect=['server'],
)
def test_conflicts_are_retried(cli, db, code):
    db.add(3)
    # A sequence is not rolled back, so two of every three updates fail.
    db.sql('CREATE SEQUENCE tries')
    if db.kind == 'mariadb':
        db.sql(
            f'CREATE TRIGGER clash BEFORE UPDATE ON {LIVE} FOR EACH ROW '
            "IF NEXTVAL(tries) % 3 THEN SIGNAL SQLSTATE '40001' SET "
            f"MYSQL_ERRNO = {code}, MESSAGE_TEXT = 'WSREP conflict'; END IF"
        )
    else:
        db.sql(
            'CREATE FUNCTION clash() RETURNS trigger LANGUAGE plpgsql AS $$ '
            "BEGIN IF nextval('tries') % 3 > 0 THEN RAISE SQLSTATE "
            f"'{code}'; END IF; RETURN NEW; END $$; CREATE TRIGGER clash "
            f'BEFORE UPDATE ON {LIVE} FOR EACH ROW EXECUTE FUNCTION clash()'
        )
    Mapping.get_by_id(db.cell, 1)
    Mapping(db.cell, id=2).save()
    result = cli('migrate', *db.args)
    assert (result.code, result.err) == (0, '')
    db.assert_filled()


def test_an_unexpanded_database_gets_one_line(db):
    db.make_pike()
    with pytest.raises(errors.DatabaseError, match=r'^Cell .*db status"\.$'):
        Mapping.get_by_id(db.cell, 1)


@support.only('sqlite')
def test_objects_and_commands_work_without_nova(db):
    db.add(2)
    program = """
import sys
sys.modules['nova'] = None
from nova_serials.cmd import main, manage
from nova_serials.db import cells
from nova_serials.objects import disk_mapping
disk_mapping.DiskMapping.get_by_id(cells.from_url(sys.argv[2]), 1)
assert manage.main() == 255
for command in 'status', 'expand', 'migrate', 'contract':
    assert main.main(['db', command, *sys.argv[1:]]) == 0
"""
    subprocess.run([sys.executable, '-c', program, *db.args], check=True)
    db.assert_filled()
