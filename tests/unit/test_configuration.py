"""Commands read Nova's configuration as the real nova-manage does."""

import argparse
import functools
import http.server
import os
import pathlib
import socket
import subprocess
import sys
import threading

import pytest

from nova_serials.cmd import base
from nova_serials.cmd import main
from nova_serials.host import nova_options

WITHOUT_NOVA = """
import sys
sys.modules['nova'] = None
from nova_serials.cmd import main
sys.exit(main.main())
"""
COMPUTE = """
import sys
from nova.cmd import compute
from nova import config
from nova_serials.cmd.compute import main

def show():
    config.parse_args(sys.argv, configure_db=False, init_rpc=False)
    print(config.CONF.host, config.CONF.compute_driver)

compute.main = show
main()
"""
GROUPS = 'diskSelector: [{name: found, re: none, policy: RAW}]'


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """oslo.config looks in ``~/.nova`` before it looks in ``/etc``."""
    monkeypatch.setenv('HOME', str(tmp_path))
    monkeypatch.setenv('no_proxy', '127.0.0.1')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr('logging.root.handlers', [])
    monkeypatch.setattr('logging.root.level', 30)
    return tmp_path


def write(name, text='', **defaults):
    path = pathlib.Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = ''.join(f'{key} = {value}\n' for key, value in defaults.items())
    path.write_text(f'[DEFAULT]\n{lines}{text}\n')


def database(name):
    return f'[database]\nconnection = sqlite:///{name}.db'


def run(program, *arguments):
    path = pathlib.Path(sys.executable).with_name(program)
    return subprocess.run([path, *arguments], capture_output=True, text=True)


def opened_by(program, *flags):
    """Return the SQLite file that nova-manage creates by looking at it."""
    result = run(program, *flags, 'db', 'version')
    assert result.returncode == 0, result.stdout + result.stderr
    (path,) = pathlib.Path.cwd().rglob('*.db')
    return path


def assert_both_open(name, *flags):
    path = opened_by('nova-manage', *flags)
    assert path.name == f'{name}.db'
    ours = run('nova-serials', *flags, 'db', 'status')
    assert f'Cell {path}: it has no block_device_mapping' in ours.stderr


@pytest.fixture
def served(home):
    handler = functools.partial(
        http.server.SimpleHTTPRequestHandler, directory=home
    )
    with http.server.HTTPServer(('127.0.0.1', 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f'http://127.0.0.1:{server.server_port}'
        server.shutdown()


def test_variables_from_every_source(home, served, monkeypatch):
    # $state_path is Nova's own directory, so that goes below a scratch one.
    novas = os.path.dirname(pytest.__path__[0])
    pathlib.Path(f'{home}{novas}').mkdir(parents=True)
    variables = (
        *('host', 'my_block_storage_ip', 'compute_driver', 'console_host'),
        *('max_pool_size', 'libvirt.virt_type', 'use_cow_images', 'log_dir'),
    )
    name = '-'.join(f'${{{variable}}}' for variable in variables)
    write(
        'nova.conf',
        # Nova has no such option in [database], and takes no notice of it.
        f'{database(f"{home}$state_path/{name}-$$")}\nhost = wrong\n'
        f'[remote]\ndriver = remote_file\nuri = {served}/remote.conf',
        my_ip='127.0.0.1',
        compute_driver='file',
        use_cow_images='no',
        log_dir='.',
        config_source='remote',
    )
    write('remote.conf', console_host='remote', my_ip='127.0.0.2')
    monkeypatch.setenv('OS_DEFAULT__COMPUTE_DRIVER', 'environment')

    assert_both_open(
        f'{socket.gethostname()}-127.0.0.1-environment-remote-5-kvm-False-.-$',
        '--config-file=nova.conf',
    )


def test_files_and_directories_count_in_their_order(home):
    names = ('host', 'console_host', 'compute_driver', 'tempdir')
    name = '-'.join(f'${{{name}}}' for name in names)
    places = ('a/1.conf', 'a/2.conf', 'file', 'b/0.conf')
    write('first', database(f'{home}/{name}'), **dict.fromkeys(names, 'x'))
    for index, place in enumerate(places):
        write(place, **dict.fromkeys(names[index:], f'v{index}'))
    for unread in ('b/9.conf.bak', '.nova/nova.conf.d/0.conf'):
        write(unread, database('wrong'))

    assert_both_open(
        'v0-v1-v2-v3',
        *('--config-file', 'first', '--config-dir=a'),
        *('--config-file=file', '--config-dir', 'b'),
    )


def test_the_default_files_and_directories(home):
    name = f'{home}/$host-$console_host-${{tempdir}}'
    write('.nova/nova.conf', database(name), host='x', tempdir='x')
    write('.nova/nova-manage.conf', host='file', console_host='x')
    write('.nova/nova.conf.d/1.conf', console_host='directory', tempdir='x')
    write('.nova/nova-manage.conf.d/0.conf', tempdir='last')

    assert_both_open('file-directory-last')
    (home / 'file-directory-last.db').unlink()
    assert opened_by('nova-serials-manage').name == 'file-directory-last.db'


def test_the_file_of_nova_compute_does_not_choose_the_database(home):
    write('.nova/nova.conf', database(f'{home}/right'))
    write('.nova/nova-compute.conf', database(f'{home}/wrong'))
    assert_both_open('right')


def test_the_file_of_nova_manage_does_not_choose_the_groups(home):
    (home / 'right.yaml').write_text(GROUPS)
    write('.nova/nova.conf', f'[disk_groups]\ngroups_file = {home}/right.yaml')
    write('.nova/nova-manage.conf', '[disk_groups]\ngroups_file = /wrong.yaml')
    result = run('nova-serials', 'group', 'validate', '-fvalue', '-cname')
    assert (result.stdout, result.stderr) == ('found\n', '')


def test_the_compute_wrapper_reads_the_files_of_nova_compute():
    write('.nova/nova.conf', host='x', compute_driver='x')
    write('.nova/nova-compute.conf', host='x', compute_driver='ours')
    write('given/0.conf', host='given')
    result = run('python', '-c', COMPUTE, '--config-dir', 'given')
    assert result.stdout.split() == ['given', 'ours'], result.stderr


def test_variables_work_without_nova(home):
    (home / f'{socket.gethostname()}-r1.yaml').write_text(GROUPS)
    write(
        'nova.conf',
        '[disk_groups]\ngroups_file = $state_path/$host-${cinder.region}.yaml'
        '\n[cinder]\nregion = r1',
        state_path=home,
    )
    arguments = ('group', 'validate', '-fvalue', '-cname')
    result = run('python', '-c', WITHOUT_NOVA, *arguments)
    assert (result.stdout, result.stderr) == ('found\n', '')


@pytest.mark.parametrize(
    'flag', ['--config-file', '--config', '--conf', '--config-f']
)
def test_a_flag_may_be_shortened(home, capsys, flag):
    (home / 'groups').write_text(GROUPS)
    write('given', '[disk_groups]\ngroups_file = groups')
    assert main.main(['group', 'validate', flag, 'given']) == 0
    assert 'found' in capsys.readouterr().out


@pytest.mark.parametrize(
    ('value', 'flags', 'message'),
    [
        ('$sate_path/g', [], '$sate_path is not set'),
        ('${nova.path}', [], '$nova.path is not set'),
        ('$groups_file.d', [], '$groups_file.d is not set'),
        ('$groups_file/g', [], '$groups_file refers to itself'),
        ('g', ['--config-dir=absent'], 'directory: absent'),
    ],
)
def test_a_mistake_is_named(capsys, value, flags, message):
    write('nova.conf', f'[disk_groups]\ngroups_file = {value}')
    assert main.main(['group', 'validate', *flags]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ('encoding', 'message'),
    [('utf-8-sig', 'byte order mark'), ('utf-16', 'Save it as UTF-8')],
)
def test_an_encoding_that_nova_cannot_read(home, capsys, encoding, message):
    (home / 'nova.conf').write_text('[DEFAULT]\n', encoding=encoding)
    assert main.main(['group', 'validate']) == 1
    assert message in capsys.readouterr().err


def test_a_mistake_in_an_option_that_is_not_used_does_no_harm(home):
    (home / 'groups').write_text(GROUPS)
    write('nova.conf', f'{database("$x")}\n[disk_groups]\ngroups_file=groups')
    assert main.main(['group', 'validate']) == 0


def test_doctor_finds_a_default_directory():
    write('.nova/nova.conf.d/0.conf', compute_driver='serials.LibvirtDriver')
    result = run('python', '-c', WITHOUT_NOVA, 'doctor', '-fvalue')
    assert 'configuration ok' in result.stdout


@pytest.mark.parametrize(
    ('options', 'expected'),
    [
        ({}, '/var/lib/nova/instances'),
        ({'pybasedir': '/opt'}, '/opt/instances'),
        ({'state_path': '/srv/$host', 'host': 'h'}, '/srv/h/instances'),
        ({'instances_path': '/srv/$my_ip', 'my_ip': '::1'}, '/srv/::1'),
    ],
)
def test_orphans_are_judged_by_novas_instances_path(options, expected):
    write('nova.conf', **options)
    config = base.load_config(argparse.Namespace(config_file=[]))
    assert nova_options.instances_path(config) == expected


def test_a_state_path_in_the_file_spares_the_import_of_nova(monkeypatch):
    monkeypatch.delattr(nova_options, '_novas_options')
    write('nova.conf', state_path='/srv')
    config = base.load_config(argparse.Namespace(config_file=[]))
    assert nova_options.instances_path(config) == '/srv/instances'
