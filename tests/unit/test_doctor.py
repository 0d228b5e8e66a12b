"""``doctor`` on a controller, and what keeps it quick."""

import json
import os
import subprocess
import sys
import threading
import time

from nova.api.validation.extra_specs import validators
import pytest

from nova_serials import exceptions
from nova_serials.cmd import main
from nova_serials.health import remembering
from nova_serials.health import results
from tests.rigs import manual_settings
from tests.rigs.cloud import settings

MANUAL = manual_settings.read('install', 'filter_scheduler')
NOVAS, OURS = MANUAL['available_filters']
API = {'api_database': {'connection': 'mysql+pymysql://nova:pa$s@db/api'}}
DRIVER = {'DEFAULT': {'compute_driver': 'serials.LibvirtDriver'}}
PLUGINS = {'filter', 'weigher', 'validators'}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """oslo.config looks in ``~/.nova`` before it looks in ``/etc``."""
    monkeypatch.setenv('HOME', str(tmp_path))
    monkeypatch.delenv('XDG_CACHE_HOME', raising=False)
    monkeypatch.setattr('logging.root.handlers', [])
    (tmp_path / '.nova').mkdir()
    return tmp_path


@pytest.fixture
def doctor(home, capsys):
    def run(nova=API, **scheduler):
        (home / '.nova/nova.conf').write_text(settings.render(nova))
        (home / '.nova/nova-scheduler.conf').write_text(
            settings.render({'filter_scheduler': scheduler})
        )
        code = main.main(['doctor', '-f', 'json'])
        out, err = capsys.readouterr()
        assert 'pa$s' not in out + err
        rows = json.loads(out)
        return code, {
            r['check']: f'{r["status"]}: {r["detail"]}' for r in rows
        }

    return run


def troubles(said):
    return {check for check in said if not said[check].startswith('ok')}


def test_the_manuals_controller_needs_no_compute_driver(doctor):
    code, said = doctor(**MANUAL)

    assert (code, troubles(said)) == (0, set())
    assert said.keys() == {'nova', 'release', 'configuration', *PLUGINS}


def test_a_controller_for_serials_alone_only_gets_advice(doctor):
    code, said = doctor()

    assert (code, troubles(said)) == (0, {'filter', 'weigher'})
    assert f'available_filters = {OURS}' in said['filter']


@pytest.mark.parametrize(
    ('mistake', 'check', 'status', 'words'),
    [
        ({'available_filters': NOVAS}, 'filter', 'failed', OURS),
        ({'available_filters': OURS}, 'filter', 'failed', NOVAS),
        (
            {'available_filters': [NOVAS, f'{OURS}s']},
            'filter',
            'failed',
            'found',
        ),
        (
            {'enabled_filters': 'ComputeFilter'},
            'filter',
            'warning',
            'enabled_',
        ),
        ({'weight_classes': 'no.such.Weigher'}, 'weigher', 'failed', "'no'"),
    ],
)
def test_a_mistake_in_the_scheduler(doctor, mistake, check, status, words):
    code, said = doctor(**MANUAL | mistake)

    assert (code, troubles(said)) == (status == 'failed', {check})
    assert said[check].startswith(status) and words in said[check]
    assert 'Traceback' not in said[check]


def test_validators_that_the_api_has_not_loaded(doctor, monkeypatch):
    monkeypatch.delitem(validators.VALIDATORS, 'disk_tag:root')
    code, said = doctor(**MANUAL)

    assert (code, troubles(said)) == (1, {'validators'})


def test_which_hosts_are_controllers(doctor, monkeypatch):
    def checks(nova):
        return doctor(nova, **MANUAL)[1].keys() & {'hooks', 'filter'}

    packaged = {'api_database': {'connection': 'sqlite:////var/lib/nova/api'}}
    assert checks(DRIVER | API) == {'hooks', 'filter'}
    assert checks(DRIVER | packaged) == checks(packaged) == {'hooks'}
    monkeypatch.setitem(sys.modules, 'libvirt', None)
    assert checks(DRIVER | API) == {'filter'}


@pytest.mark.slow
def test_nova_is_imported_again_only_after_a_change(home):
    (home / '.nova/nova.conf').write_text(settings.render(DRIVER))
    site = home / 'site'
    site.mkdir()
    script = (
        'import sys\n'
        'from nova_serials.cmd import main\n'
        "code = main.main(['doctor', '-f', 'value', '-c', 'status'])\n"
        "print(code, 'nova.virt.libvirt' in sys.modules)"
    )

    def run():
        environment = os.environ | {'PYTHONPATH': str(site)}
        said = subprocess.check_output(
            [sys.executable, '-c', script],
            cwd=site,
            env=environment,
            text=True,
        )
        *statuses, code, imported = said.split()
        return len(statuses), code, imported

    assert [run(), run()] == [(6, '0', 'True'), (6, '0', 'False')]
    (site / 'os_brick.py').write_text('raise ImportError')
    assert run()[1] == '1'


def test_a_result_is_kept_only_while_it_is_sure(home):
    file = home / 'file'

    def is_checked(status='ok', meanwhile=lambda: None):
        def check():
            calls.append(meanwhile())
            return [('check', status, 'detail')]

        calls = []
        time.sleep(2 * remembering._LAG_SECONDS)
        found = remembering.results('question', check, lambda: [str(file)])
        assert found == [('check', status, 'detail')]
        return bool(calls)

    assert is_checked('failed') and is_checked() and not is_checked()
    file.write_text('new')
    assert is_checked(meanwhile=lambda: file.write_text('newer'))
    assert is_checked() and not is_checked()
    (kept,) = (home / '.cache/nova-serials').iterdir()
    kept.write_text('{')
    assert is_checked()


def test_checks_run_side_by_side_and_an_error_comes_in_its_turn():
    both = threading.Barrier(2, timeout=60)

    def check():
        both.wait()
        yield 'check', 'ok', 'first'
        raise exceptions.Error('second')

    for begun in [results.begin(check), results.begin(check)]:
        assert next(begun)[2] == 'first'
        with pytest.raises(exceptions.Error, match='second'):
            next(begun)
