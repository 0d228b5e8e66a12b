import functools

import pytest

from tests.rigs.ceph import cluster
from tests.rigs.ceph.fixtures import ceph  # noqa: F401
from tests.rigs.ceph.fixtures import running_ceph  # noqa: F401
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


@pytest.fixture
def ceph_host(host, ceph):  # noqa: F811
    """The host, as "host1", with the group "ceph"."""
    host.use_ceph(ceph, cluster.group())
    return host


@pytest.fixture
def other_ceph_host(tmp_path, ceph):  # noqa: F811
    with loop_devices.Host(tmp_path / 'host2') as host:
        host.use_ceph(ceph, cluster.group(), name='host2')
        yield host
