"""For a suite's conftest.py. Ceph starts with the first test that asks."""

import tempfile

import pytest

from tests.rigs.ceph import cluster


@pytest.fixture(scope='session')
def running_ceph():
    # BlueStore needs direct I/O, which /tmp may lack.
    with (
        tempfile.TemporaryDirectory(prefix='ceph-', dir='/var/tmp') as path,
        cluster.Cluster(path) as running,
    ):
        yield running


@pytest.fixture
def ceph(running_ceph):
    """A healthy ``Cluster`` with empty pools."""
    yield running_ceph
    running_ceph.reset()
