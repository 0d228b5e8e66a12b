"""What tools/demo and tools/test decide before they install anything."""

import os
import pathlib
import re
import shutil
import subprocess

import pytest

TOOLS = pathlib.Path(__file__).parents[2] / 'tools'


def wanted(profile, platform):
    script = 'source "$0"; wanted_packages "$@"'
    command = ['bash', '-ec', script, TOOLS / 'setup.sh', profile, platform]
    return set(subprocess.check_output(command, text=True).split())


def test_the_demo_installs_no_database_or_message_queue():
    servers = {'mariadb-server', 'postgresql', 'rabbitmq-server'}
    demo = wanted('demo', 'debian-bookworm')

    assert 'qemu-system-x86' in demo
    assert not demo & servers
    assert wanted('test', 'debian-bookworm') > demo | servers


@pytest.mark.parametrize(
    ('platform', 'separate'),
    [
        ('debian-bookworm', False),
        ('ubuntu-jammy', False),
        ('ubuntu-noble', True),
    ],
)
def test_virtiofsd_is_wanted_where_it_is_a_package(platform, separate):
    assert ('virtiofsd' in wanted('test', platform)) is separate


@pytest.mark.parametrize(
    'command',
    [
        'demo --jsno',
        'test --al',
        'test --all unit',
        'test --periodic unit',
        'test unit -k',
    ],
)
def test_a_bad_argument_gets_one_line(command):
    tool, *arguments = command.split()

    result = subprocess.run(
        [TOOLS / tool, *arguments], capture_output=True, text=True
    )

    assert (result.returncode, result.stdout) == (2, '')
    (line,) = result.stderr.splitlines()
    assert repr(arguments[-1]) in line


def tox_command(tmp_path, arguments):
    """Return what tools/test would run, with an argument on each line."""
    tool = shutil.copy(TOOLS / 'test', tmp_path)
    (tmp_path / 'setup.sh').write_text(
        'toolbox=.; set_up() { :; }; run_last() { printf "%s\\n" "$@"; }'
    )
    tox = tmp_path / 'bin/tox'
    tox.parent.mkdir(exist_ok=True)
    tox.write_text('#!/bin/sh\necho guests')
    tox.chmod(0o755)

    return subprocess.check_output(
        [tool, *arguments.split()],
        cwd=tmp_path,
        # Bash trusts this, so the tool does not turn to sudo.
        env={**os.environ, 'EUID': '0'},
        text=True,
    )


@pytest.mark.parametrize(
    ('arguments', 'for_pytest'),
    [
        ('', ['-m', 'not slow']),
        ('--all', []),
        ('--periodic', []),
        ('guests', []),
        ('guests -- -k usb', ['-k', 'usb']),
    ],
)
def test_only_the_plain_run_leaves_tests_out(tmp_path, arguments, for_pytest):
    output = tox_command(tmp_path, arguments)

    assert output.partition('\n--\n')[2].splitlines() == for_pytest


def test_the_periodic_run_has_every_suite(tmp_path):
    sections = re.findall(
        r'^\[testenv:([\w-]+)(?:{(.*)})?]$',
        (TOOLS.parent / 'tox.ini').read_text(),
        re.MULTILINE,
    )
    names = {name + end for name, ends in sections for end in ends.split(',')}

    periodic = tox_command(tmp_path, '--periodic').split()[-1].split(',')

    assert sorted(periodic) == sorted(names - {'lint', 'docs', 'genconfig'})
