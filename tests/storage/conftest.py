import pytest

from tests.rigs import loop_devices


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

    def make(*sizes, **options):
        disks = [host.add_disk(size, **options) for size in sizes]
        host.write_groups(fast=('RAW', disks))
        assert not host.groups.apply().failures
        return disks

    return make
