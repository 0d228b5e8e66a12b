"""One cloud for the whole suite.

To use one that ``tools/cloud up`` left running, name its directory in
NOVA_SERIALS_CLOUD.
"""

import os
import shutil

import pytest

from tests.rigs.cloud import deployment


@pytest.fixture(scope='session')
def cloud(tmp_path_factory):
    if directory := os.environ.get('NOVA_SERIALS_CLOUD'):
        yield deployment.Cloud(directory)
        return
    cloud = deployment.Cloud(tmp_path_factory.mktemp('cloud') / 'up')
    cloud.up()
    try:
        yield cloud
    finally:
        cloud.down()
        # The logs stay; the images and databases are too big to.
        for machine in cloud.nodes.values():
            shutil.rmtree(machine.directory / 'var')
