"""What tools/demo and tools/test decide before they install anything."""

import pathlib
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
