from importlib import metadata
import pathlib
import subprocess
import sys

import pytest

from nova_serials.cmd import main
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


@pytest.mark.parametrize(
    'entry',
    metadata.entry_points(group='nova_serials.commands'),
    ids=lambda entry: entry.name,
)
def test_every_command_and_argument_has_help(entry):
    parser = entry.load()(main.App(), None).get_parser(entry.name)
    assert parser.description
    assert [action.dest for action in parser._actions if not action.help] == []
    text = parser.format_help()
    needs_none = ('host_install', 'host_uninstall', 'guest_user-data')
    assert ('--config-dir DIR' in text) == (entry.name not in needs_none)


def test_the_first_help_says_how_to_continue():
    words = ' '.join(run('--help').stdout.split())
    assert 'COMMAND --help' in words
    assert '--config-dir' in words


def test_help_may_be_added_to_a_whole_command_line():
    result = run('--config-dir=d', 'volume', 'create', 'v', '--size=1G', '-h')
    assert result.stdout.startswith('usage: nova-serials volume create')


@pytest.mark.parametrize('name', ['compute', 'manage'])
def test_a_wrapper_says_what_it_is_even_without_nova(name):
    code = (
        "import sys; sys.modules['nova'] = None\n"
        f'from nova_serials.cmd import {name}; {name}.main()'
    )
    result = subprocess.run(
        [sys.executable, '-c', code, '--help'], capture_output=True, text=True
    )
    assert f'arguments of nova-{name}' in ' '.join(result.stdout.split())
    assert 'Traceback' not in result.stderr


def test_a_mistake_in_a_volume_command_is_one_line():
    result = run('volume', 'create', 'v', '--size=1G', '--group=g', URL)
    assert (result.returncode, result.stderr.count('\n')) == (2, 1)
    assert 'RET' not in result.stderr


def test_text_stays_text():
    assert terminal.printable('é\x1b[2J\n') == 'é\\x1b[2J\\n'
    assert terminal.csv_cell('=1+1') == "'=1+1"


@pytest.mark.parametrize('noun', ['volume', 'group'])
def test_a_command_does_not_import_the_others(noun):
    script = (
        'import sys; from nova_serials.cmd import main; '
        f'main.main(["{noun}", "list", "--config-file=/dev/null"])'
    )
    imports = subprocess.run(
        [sys.executable, '-X', 'importtime', '-c', script],
        capture_output=True,
        text=True,
    ).stderr
    assert 'nova_serials.volumes.api' in imports
    assert 'sqlalchemy' not in imports
