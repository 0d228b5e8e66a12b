import pytest

from tests.db import support
from tests.rigs.databases import databases

COMMANDS = {'status': 1, 'expand': 1, 'contract': 1, 'migrate': 2}
SECRET = databases.PASSWORD


def assert_all_refuse(cli, words, *arguments):
    for command, code in COMMANDS.items():
        cli(command, *arguments).assert_refused(words, code)


@pytest.mark.parametrize(
    ('url', 'words'),
    [
        ('', 'malformed'),
        ('nonsense', 'malformed'),
        (f'mysql+pymysql://nova:{SECRET}/nova', 'malformed'),
        (f'mysql+pymysql://nova:x@{SECRET}@db.invalid/nova', '%40'),
        (f'mysql+pymysql://nova:{SECRET}@db.invalid', 'names no database'),
        (f'rabbit://nova:{SECRET}@db.invalid/nova', 'not for MySQL'),
        (f'mysql+nothing://nova:{SECRET}@db.invalid/nova', 'driver'),
        (f'mysql+cymysql://nova:{SECRET}@db.invalid/nova', 'driver'),
        ('{scheme}://{username}@{hostname}/nova', 'template'),
        ('sqlite://', 'no SQLite file'),
    ],
)
def test_a_wrong_url(cli, url, words):
    assert_all_refuse(cli, words, '--connection', url)


@support.servers_only
def test_a_wrong_password_name_socket_or_option(cli, server, db):
    for url, words in (
        (db.url.replace(SECRET, f'{SECRET}x'), 'password'),
        (server.url('absent'), 'absent'),
        (db.url.replace('nova-serials-db', 'no-such'), 'server is up'),
        (f'{db.url}&colour=red', 'colour'),
    ):
        assert_all_refuse(cli, words, '--connection', url)


def test_a_missing_sqlite_file_is_not_created(cli, tmp_path):
    url = f'sqlite:///{tmp_path}/nova.db'
    assert_all_refuse(cli, 'no SQLite file', '--connection', url)
    assert not list(tmp_path.iterdir())


def test_a_file_that_is_no_database_is_left_alone(cli, tmp_path):
    path = tmp_path / 'notes'
    path.write_text('text ' * 100)
    url = f'sqlite:///{path}'
    assert_all_refuse(cli, 'not a database', '--connection', url)
    assert path.read_text() == 'text ' * 100


def test_a_database_that_is_not_novas_gains_no_table(cli, server):
    url = server.create_database()
    assert_all_refuse(cli, 'not a Nova cell database', '--connection', url)
    with databases.connect(url) as connection:
        assert not connection.dialect.get_table_names(connection)


@support.only('mariadb')
def test_a_missing_right_is_one_line_from_the_real_command(server, db):
    db.add()
    server.execute(
        f"CREATE USER reader@localhost IDENTIFIED BY '{SECRET}'",
        f'GRANT SELECT ON {db.name}.* TO reader@localhost',
    )
    url = db.url.replace('//nova:', '//reader:')
    process = support.start('db', 'migrate', '--connection', url)
    support.finish(process).assert_refused('UPDATE command denied', code=2)


def test_debug_output_has_no_password(cli, cloud):
    cloud.map_unreachable()
    result = cli('migrate', *cloud.args, '-vvv', '--debug')
    assert 'Cell down' in result.err
    assert SECRET not in result.out + result.err


@support.only('sqlite')
def test_a_configuration_with_one_database_is_one_cell(cli, db, tmp_path):
    conf = databases.write_nova_conf(tmp_path / 'nova.conf', db.url)
    [row] = cli('status', '--config-file', conf, '-f', 'json').json
    assert (row['cell'], row['cell_uuid']) == (db.name, None)
    assert_all_refuse(cli, 'not both', '--config-file', conf, *db.args)

    databases.write_nova_conf(conf, db.url, api_database=db.url)
    assert_all_refuse(cli, 'not a Nova API database', '--config-file', conf)


def test_a_configuration_that_leads_nowhere(cli, tmp_path):
    conf = tmp_path / 'nova.conf'
    assert_all_refuse(cli, 'nova.conf', '--config-file', conf)
    databases.write_nova_conf(conf)
    assert_all_refuse(cli, 'no cell', '--config-file', conf)
    databases.write_nova_conf(conf, f'sqlite://u:${SECRET}@/nova')
    assert_all_refuse(cli, '"$$"', '--config-file', conf)


def test_a_template_needs_the_database_option(cli, cloud):
    databases.write_nova_conf(cloud.conf, api_database=cloud.api_url)
    result = cli('status', *cloud.args, '-f', 'json')
    assert [row['phase'] for row in result.json] == ['unreachable', 'migrated']
    assert 'Cell cell0: its URL is a template' in result.err


def test_a_cells_name_stays_in_its_sql_comment(cli, cloud):
    cloud.map('x\nDROP TABLE instances;', cloud.cell1.url)
    lines = cli('expand', *cloud.args, '--sql').out.splitlines()
    assert len(lines) == 6
    assert all(line.startswith('-- ') for line in lines)
