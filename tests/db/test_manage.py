import pytest

from tests.db import support
from tests.db.support import LIVE
from tests.rigs.databases import databases

COMMAND = 'online_data_migrations'


@pytest.mark.parametrize(
    'options',
    [[], ['--max-count', '7'], ['--max-count', '100'], ['--max-count', '0']],
    ids=' '.join,
)
def test_output_and_exit_code_are_nova_manages(cloud, manage, options):
    runs = []
    for ours in False, True:
        cloud.cell1.sql(f'DELETE FROM {LIVE}')
        cloud.cell1.add(20)
        result = manage(cloud.conf, COMMAND, *options, ours=ours)
        runs.append((result.code, result.out, cloud.cell1.missing()))
    assert runs[0] == runs[1]


def test_the_command_does_every_cell_in_one_call(cloud):
    cloud.cell0.add(300)
    cloud.cell1.add(700)
    process = support.start(
        *cloud.args, 'db', COMMAND, program='nova-serials-manage'
    )
    result = support.finish(process)
    assert result.code == 0, result.err
    assert '1000 rows matched query populate_uuids, 1000 migr' in result.out
    cloud.cell0.assert_filled()
    cloud.cell1.assert_filled()


def test_an_unreachable_cell_fails_the_run_and_no_other_cell(cloud, manage):
    cloud.map_unreachable()
    cloud.cell1.add(5)
    result = manage(cloud.conf, COMMAND, ours=True)
    assert result.code == 2
    assert '5 rows matched query populate_uuids' in result.out
    assert 'Error attempting to run populate_uuids' in result.out
    assert 'Cell down: cannot connect' in result.out + result.err
    assert databases.PASSWORD not in result.out + result.err
    cloud.cell1.assert_filled()


def test_novas_own_database_is_migrated_mapped_or_not(cloud, manage):
    with databases.connect(cloud.api_url) as connection:
        connection.exec_driver_sql(
            "DELETE FROM cell_mappings WHERE name = 'cell1'"
        )
    cloud.cell1.add(5)
    assert manage(cloud.conf, COMMAND, ours=True).code == 0
    cloud.cell1.assert_filled()
