"""Numbers that an operator types, and text that a shell reads back."""

import io
import subprocess
import types

import pytest

from nova_serials.cmd import base
from tests.unit.surface import command_line

SPECS = ('flavor', 'specs', '--root-group=a')
TEXTS = ('/a/$(echo ran)', '`echo ran` $HOME', '\\"; echo ran; "', "'\n\\")


@pytest.mark.parametrize(
    'argv',
    [
        (*SPECS, '--disk'),
        (*SPECS, '--disk=1', '--ephemeral'),
        (*SPECS, '--disk=1', '--swap'),
        ('db', 'expand', '--connection=sqlite://', '--lock-timeout'),
        ('db', 'migrate', '--connection=sqlite://', '--max-rate'),
    ],
)
@pytest.mark.parametrize(
    'number',
    ['0' * 11 + '9' * 11, '9' * 5000, '0' * 5000 + 'x', '1_0', '-1', '1.5'],
    ids=range(6),
)
def test_the_whole_of_a_number_is_checked(argv, number):
    code, out, err = command_line.run('nova-serials', *argv, number)

    assert (code, out, err.count('\n')) == (2, '', 1)
    assert 'give a whole number from' in err and len(err) < 200


def test_leading_zeros_change_nothing():
    padded, plain = (
        command_line.run('nova-serials', *SPECS, '--disk', number)
        for number in ('0' * 20 + '20', '20')
    )

    assert padded == plain and '=20' in plain[1]


def shown(text, formatter):
    class Show(base.ShowOne):
        """Show a text."""

        def take_action(self, parsed_args):
            return ['device', 'size'], [text, 1]

    out = io.StringIO()
    command = Show(types.SimpleNamespace(stdout=out), None)
    command.run(command.get_parser('show').parse_args(['-f', formatter]))
    return out.getvalue()


@pytest.mark.parametrize('text', TEXTS)
def test_a_shell_reads_the_very_text(text):
    script = shown(text, 'shell') + 'printf %s "$size$device"'

    assert (
        subprocess.check_output(['sh', '-c', script], text=True) == f'1{text}'
    )


@pytest.mark.parametrize('formatter', ['table', 'value'])
def test_a_terminal_obeys_nothing(formatter):
    assert r'a\x1b[2J' in shown('a\x1b[2J', formatter)
