"""host install, host uninstall, and what doctor says of the host's files."""

import json
import os
import subprocess

import pytest

from nova_serials.cmd import main
from nova_serials.health import host_checks
from nova_serials.health import host_files

RULES, UNIT = host_files.RULES[1:], host_files.WATCH_UNIT[1:]


@pytest.fixture
def host(tmp_path, capsys):
    def run(*argv):
        code = main.main(['host', *argv, f'--root={tmp_path}', '-fjson'])
        assert code == 0
        return {
            os.path.relpath(row['file'], tmp_path): row['result']
            for row in json.loads(capsys.readouterr().out)
        }

    return run


def verdict(root):
    return ' '.join(host_checks.installed_files(str(root))[1:])


def files_in(root):
    return {p.name for p in root.rglob('*') if p.is_symlink() or p.is_file()}


def test_there_and_back(host, tmp_path):
    assert 'warning Missing: 63-nova-serials.rules' in verdict(tmp_path)
    umask = os.umask(0o077)
    try:
        assert set(host('install').values()) == {'installed'}
    finally:
        os.umask(umask)
    assert all(path.stat().st_mode & 4 for path in tmp_path.rglob('*'))
    assert set(host('install').values()) == {'unchanged'}
    assert verdict(tmp_path) == 'ok They are up to date.'
    wants = tmp_path / 'etc/systemd/system/multi-user.target.wants'
    wants.mkdir()
    (wants / os.path.basename(UNIT)).symlink_to(tmp_path / UNIT)

    assert set(host('uninstall').values()) == {'removed'}

    assert files_in(tmp_path) == set() and host('uninstall') == {}


def test_a_new_place_of_the_command_updates_the_unit(
    host, tmp_path, monkeypatch
):
    with monkeypatch.context() as earlier:
        earlier.setattr(host_files, '_command', lambda: '/old/nova-serials')
        host('install')
    assert 'warning Outdated: nova-serials-replica' in verdict(tmp_path)

    changed = {f: r for f, r in host('install').items() if r != 'unchanged'}

    assert changed == {UNIT: 'updated'}
    assert '/old/' not in (tmp_path / UNIT).read_text()


@pytest.mark.parametrize(
    'edit',
    [
        lambda path: path.write_text(path.read_text() + '# mine\n'),
        lambda path: path.write_text('# mine\n' + path.read_text()),
        lambda path: path.write_text(''),
        lambda path: (path.unlink(), path.symlink_to('/dev/null')),
    ],
)
def test_an_edit_is_never_lost(host, tmp_path, edit):
    host('install')
    rules = tmp_path / RULES
    edit(rules)
    edited = rules.read_bytes()

    assert host('install')[RULES] == host('uninstall')[RULES] == 'kept'
    assert rules.read_bytes() == edited
    assert host('install', '--force')[RULES] == 'updated'

    assert (tmp_path / f'{RULES}.edited').read_bytes() == edited
    assert verdict(tmp_path) == 'ok They are up to date.'


def test_no_backup_replaces_another(host, tmp_path):
    for text in ('first', 'second'):
        host('install')
        (tmp_path / UNIT).write_text(text)
        assert 'does not start this nova-serials' in verdict(tmp_path)
        host('install', '--force')
    backups = sorted(tmp_path.glob(f'{UNIT}.*'))
    assert [path.read_text() for path in backups] == ['first', 'second']


@pytest.mark.parametrize(
    'save',
    [
        lambda path: path.write_text(path.read_text(), newline='\r\n'),
        lambda path: path.write_text(path.read_text().strip(), 'utf-8-sig'),
        lambda path: path.chmod(0o644),
    ],
)
def test_a_file_that_was_only_saved_again_is_renewed(host, tmp_path, save):
    host('install')
    tool = f'{host_files.SHARE[1:]}/guest/nova-serials-guest'
    save(tmp_path / tool)
    assert host('install')[tool] == 'updated'
    assert verdict(tmp_path) == 'ok They are up to date.'


def test_a_link_does_not_lead_out_of_the_root(tmp_path, capsys):
    (tmp_path / 'root').mkdir()
    (tmp_path / 'root/usr').symlink_to(tmp_path)
    assert main.main(['host', 'install', f'--root={tmp_path}/root']) == 1
    assert 'make that link relative' in capsys.readouterr().err
    assert files_in(tmp_path) == {'usr'}


def test_a_wrong_root_gets_one_line(tmp_path, capsys):
    (tmp_path / 'etc').touch()
    for root, cause in (
        (tmp_path / 'no', 'no directory'),
        (tmp_path, 'Not a'),
    ):
        assert main.main(['host', 'install', f'--root={root}']) == 1
        assert cause in capsys.readouterr().err
    assert files_in(tmp_path) == {'etc'}


def test_doctor_reads_the_initramfs(host, tmp_path):
    image = tmp_path / f'boot/initrd.img-{os.uname().release}'
    assert host_checks.initramfs(str(tmp_path)) is None
    image.parent.mkdir()
    host('install')

    def verdict_with(path):
        script = f'echo {path} | cpio -oH newc --quiet | gzip >{image}'
        subprocess.run(script, shell=True, cwd=tmp_path, check=True)
        return host_checks.initramfs(str(tmp_path))

    assert 'lacks 63-nova-serials.rules' in verdict_with(UNIT)[2]
    assert verdict_with(RULES)[1] == 'ok'
    os.utime(image, (0, 0))
    assert 'is older than' in host_checks.initramfs(str(tmp_path))[2]
