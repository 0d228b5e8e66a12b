"""One cloud for the whole suite."""

import shutil

import pytest

from tests.rigs.cloud import deployment


@pytest.fixture(scope='session')
def cloud(tmp_path_factory):
    cloud = deployment.Cloud(tmp_path_factory.mktemp('cloud') / 'up')
    cloud.up()
    try:
        yield cloud
    finally:
        cloud.down()
        # The logs stay; the images and databases are too big to.
        for machine in cloud.nodes.values():
            shutil.rmtree(machine.directory / 'var')
