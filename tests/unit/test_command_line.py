import pathlib
import subprocess
import sys

import pytest

from nova_serials.cmd import terminal

URL = 'mysql+pymysql://nova:SEC@RET@db/nova'


def run(*arguments):
    return subprocess.run(
        [pathlib.Path(sys.executable).with_name('nova-serials'), *arguments],
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    'arguments',
    [
        ['db', 'migrat', '--connection', URL],
        ['db', URL],
        [URL],
        ['doctor', URL],
        ['doctor', '--config-file', '/nonexistent/nova.conf'],
    ],
)
def test_a_mistake_shows_no_traceback_and_no_password(arguments):
    result = run(*arguments)
    output = result.stdout + result.stderr
    assert result.returncode != 0
    assert output
    assert 'Traceback' not in output
    assert 'SEC' not in output
    assert 'RET' not in output


@pytest.mark.parametrize(
    'line', [f' connection = {URL}', ' password = SECRET']
)
def test_a_malformed_configuration_is_not_repeated(tmp_path, line):
    config, log = tmp_path / 'nova.conf', tmp_path / 'log'
    config.write_text(f'[database]\n{line}\n')
    result = run(
        '--debug',
        f'--log-file={log}',
        'db',
        'status',
        f'--config-file={config}',
    )
    assert f'{config}:2' in result.stderr
    assert 'RET' not in result.stderr + log.read_text()


def test_a_mistyped_audit_is_not_taken_for_a_finding():
    assert run('disk', 'audit', '--bogus').returncode == 3


def test_no_arguments_list_the_commands():
    assert 'db migrate' in run().stdout


def test_text_stays_text():
    assert terminal.printable('é\x1b[2J\n') == 'é\\x1b[2J\\n'
    assert terminal.csv_cell('=1+1') == "'=1+1"
