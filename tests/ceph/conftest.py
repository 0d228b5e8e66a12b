"""The cloud, with its default storage on Ceph, and with disk groups."""

import contextlib

import pytest

from tests.cloud import groups
from tests.cloud.conftest import cloud  # noqa: F401
from tests.cloud.conftest import like_kolla  # noqa: F401
from tests.rigs.cloud import ceph


@pytest.fixture(scope='session')
def drives(cloud):  # noqa: F811
    ceph.start(cloud)
    cloud.control.restart('nova-scheduler', groups.SCHEDULER)
    with contextlib.ExitStack() as stack:
        for host in cloud.hosts.values():
            ceph.use(host)
        # Many Ceph clouds have it, and it deletes more than Nova else would.
        workaround = {'ensure_libvirt_rbd_instance_dir_cleanup': True}
        cloud.hosts['host2'].configure({'workarounds': workaround})
        yield {
            name: stack.enter_context(groups.with_groups(host))
            for name, host in cloud.hosts.items()
        }
