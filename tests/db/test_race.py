import pathlib

import pytest

from tests.db import support
from tests.rigs.databases import databases

ROUNDS = 10


@support.servers_only
@pytest.mark.parametrize('level', ['REPEATABLE READ', 'READ COMMITTED'])
def test_every_reader_sees_the_uuid_that_is_stored(db, level, tmp_path):
    url = db.url
    if db.kind != 'postgresql':
        url += f'&init_command=SET SESSION TRANSACTION ISOLATION LEVEL {level}'
        prefix = 'transaction' if db.kind == 'mysql' else 'tx'
        show = f'SELECT @@{prefix}_isolation'
    else:
        db.sql(
            f'ALTER DATABASE {db.name} '
            f"SET default_transaction_isolation = '{level}'"
        )
        show = 'SHOW transaction_isolation'
    with databases.connect(url) as connection:
        actual = connection.exec_driver_sql(show).scalar()
    assert actual.upper().replace('-', ' ') == level
    conf = databases.write_nova_conf(tmp_path / 'nova.conf', url)
    script = pathlib.Path(__file__).with_name('race.py')

    result = support.finish(
        support.start(script, conf, str(ROUNDS), program='python')
    )

    assert result.code == 0, result.err
    db.assert_filled()
    stored = set(db.uuids().items())
    assert len(stored) == 4 * ROUNDS
    assert [set(map(tuple, seen)) for seen in result.json] == [stored] * 10
