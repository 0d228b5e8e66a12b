import functools

import pytest

from tests.rigs.drives import loop_devices


@pytest.fixture
def host(tmp_path, monkeypatch):
    # LVM keeps its backups here, and reads none of the machine's settings.
    settings = tmp_path / 'lvm'
    settings.mkdir()
    (settings / 'lvm.conf').write_text('global { activation = 0 }\n')
    monkeypatch.setenv('LVM_SYSTEM_DIR', str(settings))
    with loop_devices.Host(tmp_path) as host:
        yield host


@pytest.fixture
def raw(host):
    """``a, b = raw(64, 128)`` makes the RAW group "fast" of such disks."""

    return functools.partial(host.make_group, 'fast', 'RAW')
