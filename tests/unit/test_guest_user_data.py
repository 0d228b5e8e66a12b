"""``guest user-data``. tests/kernel and tests/powershell run its output."""

import base64
import gzip
import pathlib
import re
import subprocess
import sys

from nova.api.openstack.compute.schemas import servers
import pytest
import yaml

from nova_serials import guest
from nova_serials.cmd import guest as command
from nova_serials.cmd import main
from tests.rigs.guests import cloud_init

ETC = pathlib.Path(__file__).parents[2] / 'etc/guest'


@pytest.fixture
def run(capsys):
    def run(*options):
        code = main.main(['guest', 'user-data', *options])
        return (code, *capsys.readouterr())

    return run


def test_it_carries_the_files_and_leaves_mnt_alone(run):
    config = yaml.safe_load(run()[1])

    assert config.keys() == {'merge_how', 'write_files', 'runcmd'}
    assert [
        gzip.decompress(base64.b64decode(file['content']))
        for file in config['write_files']
    ] == [
        pathlib.Path(guest.__file__).read_bytes(),
        (ETC / '61-nova-serials-guest.rules').read_bytes(),
        (ETC / 'nova-serials-guest.service').read_bytes(),
    ]


def test_tags_and_paths_stay_text_and_parents_come_first(run):
    mounts = [
        ('-x: "#\\$(y)\'', '/a'),
        ('é😀:', '/a/b:/c, {d}'),
        ('null', '/c'),
        ('t' * 60 + '-part1', '/d'),
    ]

    out = run(*(f'--mount={t}:{p}/' for t, p in reversed(mounts)))[1]

    assert out.isascii()
    assert yaml.safe_load(out)['runcmd'][3:] == [
        [command.PROGRAM, 'mount', '--', *mount] for mount in mounts
    ]


@pytest.mark.parametrize(
    'path',
    ['/mnt', '/etcd', '/library', '/var/lib/etcd', '/usr/local/pgsql/data'],
)
def test_a_place_for_data_is_taken(run, path):
    assert run(f'--mount=a:{path}')[0] == 0


@pytest.mark.slow
@pytest.mark.periodic
def test_cloud_init_joins_it_with_a_tenants_own_part(run):
    own = {
        'write_files': [{'path': '/etc/app.conf'}],
        'runcmd': ['start app'],
        'mounts': [['ephemeral0', '/data']],
    }
    text = run('--mount=db:/srv/db')[1]
    ours = yaml.safe_load(text)
    # A later entry of "mounts" would cancel the tenant's for that disk.
    joined = {key: ours[key] + own[key] for key in own}

    def part(config):
        return f'#cloud-config\n{yaml.safe_dump(config)}'

    assert cloud_init.merged(part(own), text) == joined
    # The last part decides, so there the tenant has to ask as the manual says.
    manual = (ETC.parents[1] / 'docs/tenants.rst').read_text()
    (line,) = re.findall(r'(?m)^   (merge_how: .*)$', manual)
    assert cloud_init.merged(text, f'{part(own)}{line}') == joined


@pytest.mark.parametrize(
    ('options', 'words'),
    [
        (['--mount=a'], 'not TAG:PATH'),
        (['--mount=a:S:'], 'add --windows'),
        (['--mount=:/a'], 'tag is empty'),
        (['--mount=a,b:/a'], 'allows no tag'),
        ([f'--mount={"a" * 61}:/a'], 'allows no tag'),
        ([f'--mount={"é" * 30}:/a'], 'too long for systemd'),
        ([f'--mount=a:/{"a" * 250}'], 'too long for systemd'),
        (['--mount=a\n\udcff:/a'], 'cannot be printed'),
        *(
            ([f'--mount=a:{path}'], 'full path')
            for path in ('/', '/a/../b', '//a', '/a\\', '/a /')
        ),
        *(
            ([f'--mount=a:{path}'], 'system needs')
            for path in (
                *('/etc', '/etc/ssh/', '/usr', '/usr/local/bin', '/lib64'),
                *('/dev/a', '/var', '/var/lib', '/var/lib/cloud', '/home'),
            )
        ),
        (['--mount=a:/x', '--mount=b:/x/'], 'Two tags'),
        (['--windows', '--mount=a:s:', '--mount=b:S:\\'], 'Two tags'),
        *(
            (['--windows', f'--mount=a:{path}'], 'for Windows')
            for path in ('/a', 'C:a', 'C:\\a\\..', 'C:\\a*')
        ),
        (['--metadata=http://a:s3cret@127.0.0.1'], 'plain URL'),
        (['--metadata=http://127.0.0.1/"$x'], 'plain URL'),
    ],
)
def test_a_mistake_gets_one_line(run, caplog, options, words):
    assert run(*options)[:2] == (2, '')
    (message,) = caplog.messages
    assert words in message
    assert 's3cret' not in message


@pytest.mark.parametrize('system', [[], ['--windows']])
def test_it_fits_nova_or_is_refused(run, caplog, system):
    schema = servers.create['properties']['server']['properties']
    assert schema['user_data']['maxLength'] == command.MAX_USER_DATA
    root = 'C:\\' if system else '/'
    mounts = [f'--mount={n:060}:{root}{n:060}' for n in range(400)]

    code, out, _ = run(*system, *mounts[:100])

    assert code == 0
    assert len(base64.b64encode(out.encode())) <= command.MAX_USER_DATA
    assert run(*system, *mounts)[:2] == (2, '')
    assert 'Nova takes 65535' in caplog.text


def test_the_help_is_found_despite_the_hyphen(run):
    assert '--mount TAG:PATH' in run('--help')[1]


def test_it_needs_no_nova_and_no_configuration(tmp_path):
    code = (
        "import sys; sys.modules['nova'] = None\n"
        'from nova_serials.cmd import base, main; del base.load_config\n'
        "sys.exit(main.main(['guest', 'user-data', '--windows']))"
    )

    out = subprocess.check_output([sys.executable, '-c', code], cwd=tmp_path)

    assert out.startswith(b'#ps1_sysnative\n\n')
