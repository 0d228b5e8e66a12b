"""Start-up and ``doctor`` on a Nova that is not what the driver expects."""

import collections
from importlib import metadata
import inspect
import json
from unittest import mock

from nova import exception
from nova.compute import manager
from nova.virt import driver as virt_driver
from nova.virt.libvirt import driver as libvirt_driver
import pytest

from nova_serials.cmd import main
from nova_serials.virt import compat
from nova_serials.virt import driver

STOCK = libvirt_driver.LibvirtDriver


@pytest.fixture
def doctor(capsys, tmp_path):
    def run(config='[DEFAULT]\ncompute_driver = serials.LibvirtDriver\n'):
        path = tmp_path / 'nova.conf'
        path.write_text(config)
        code = main.main(['doctor', '-f', 'json', f'--config-file={path}'])
        return code, {
            row['check']: row['detail']
            for row in json.loads(capsys.readouterr().out)
            if row['status'] != 'ok'
        }

    return run


def rename_an_argument(patch):
    patch.setattr(STOCK, '_build_disk_metadata', lambda self, disk, bdms: None)


def remove_a_hook(patch):
    patch.delattr(STOCK, '_get_guest_disk_config')


def stop_calling_a_hook(patch):
    patch.setattr(STOCK, '_build_device_metadata', lambda self, c, i: None)


@pytest.mark.parametrize(
    ('change', 'cause'),
    [
        (rename_an_argument, '_build_disk_metadata now takes (disk, bdms)'),
        (remove_a_hook, '_get_guest_disk_config is gone'),
        (stop_calling_a_hook, 'does not call _build_disk_metadata'),
    ],
)
def test_changed_hooks_stop_the_service(monkeypatch, doctor, change, cause):
    change(monkeypatch)
    monkeypatch.setattr(compat, 'nova_version', lambda: '99.0.0')

    with pytest.raises(exception.NovaException) as caught:
        virt_driver.load_compute_driver(None, 'serials.LibvirtDriver')
    code, problems = doctor()

    assert cause in str(caught.value)
    assert 'cannot drive Nova 99.0.0' in str(caught.value)
    assert (code, set(problems)) == (1, {'release', 'hooks'})
    assert cause in problems['hooks']


def test_an_added_argument_passes_through(monkeypatch):
    received = []
    monkeypatch.setattr(
        STOCK,
        'power_off',
        lambda self, instance, timeout, retry_interval, new: received.append(
            new
        ),
    )
    ours = virt_driver.load_compute_driver(None, 'serials.LibvirtDriver')

    ours.power_off(mock.Mock(uuid='server'), 0, 0, 'by place')
    ours.power_off(mock.Mock(uuid='server'), new='by name')

    assert received == ['by place', 'by name']


def test_a_healthy_host(doctor):
    assert doctor() == (0, {})


@pytest.mark.parametrize(
    ('config', 'advice'),
    [
        ('', 'compute_driver = serials.LibvirtDriver'),
        ('[DEFAULT]\ncompute_driver = libvirt.LibvirtDriver', 'is libvirt.'),
        ('[serials]\nexisting_instances = some', 'existing_instances'),
    ],
)
def test_a_wrong_configuration(doctor, config, advice):
    code, problems = doctor(config)
    assert code == 1
    assert advice in problems['configuration']


def test_no_nova(monkeypatch, doctor):
    version = metadata.version
    monkeypatch.setattr(
        metadata, 'version', lambda n: version('absent' if n == 'nova' else n)
    )
    code, problems = doctor()
    assert code == 1
    assert 'not installed' in problems['nova']


def test_a_request_is_under_way_until_the_manager_has_returned():
    def save():
        tests.append(compat.request_under_way())
        raise exception.InstanceNotFound(instance_id='gone')

    def handle_the_error(*args, **kwargs):
        seen.append(tests[0]())

    tests, seen = [], []
    instance = mock.Mock(uuid='a', save=save)
    with mock.patch.object(manager.LOG, 'debug', handle_the_error):
        manager.ComputeManager._set_instance_obj_error_state(None, instance)

    assert seen == [True]
    assert not tests[0]()
    assert not compat.request_under_way()()


def test_each_of_novas_methods_is_overridden_once():
    ours = driver.LibvirtDriver.__mro__[: -len(STOCK.__mro__)]
    counts = collections.Counter(
        name
        for cls in ours
        for name, value in vars(cls).items()
        if inspect.isfunction(value) and name != '__init__'
    )
    assert counts.most_common(1)[0][1] == 1, counts.most_common(3)
