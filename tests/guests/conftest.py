import pathlib
import tempfile

import pytest


@pytest.fixture
def short_tmp_path():
    """A directory whose path leaves room for libvirt's sockets."""
    with tempfile.TemporaryDirectory(prefix='serials-') as directory:
        yield pathlib.Path(directory)
