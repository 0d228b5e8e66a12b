"""Ceph's Python modules, on sparse files. Nova's own code above them is real.

The ``ceph`` suite has the real cluster.
"""

import os
import pathlib
import types
from unittest import mock

import fixtures
from nova.storage import rbd_utils

from nova_serials.host.qemu import qemu_images
from tests.rigs.drives import loop_devices

FSID = 'cluster'


class Error(Exception):
    pass


_ERRORS = {
    name: type(name, (Error,), {})
    for name in (
        *('ImageBusy', 'ImageExists', 'ImageHasSnapshots'),
        *('ImageNotFound', 'PermissionError'),
    )
}


def _copy(source, target):
    loop_devices.run('cp', '--sparse=always', source, target)


def _new(path):
    if path.exists():
        raise _ERRORS['ImageExists'](path.name)
    return path


class _Pool:
    """Each image is a directory, with its data and its snapshots."""

    def __init__(self, directory):
        self.directory = directory

    def list(self, ioctx=None):
        return sorted(os.listdir(self.directory))

    def create(self, ioctx, name, size):
        _new(self.directory / name).mkdir()
        with (self.directory / name / 'data').open('wb') as file:
            file.truncate(size)

    def clone(self, ioctx, parent, snapshot, to, name, features):
        self.create(to, name, 0)
        source = self.directory / parent / f'@{snapshot}'
        _copy(source, self.directory / name / 'data')

    def rename(self, ioctx, old, new):
        (self.directory / old).rename(_new(self.directory / new))

    def remove(self, ioctx, name):
        if _Image(self.directory, name).list_snaps():
            raise _ERRORS['ImageHasSnapshots'](name)
        (self.directory / name / 'data').unlink()
        (self.directory / name).rmdir()


class _Image:
    def __init__(self, directory, name, snapshot=None, read_only=False):
        self._home = directory / name
        self.path = self._home / (f'@{snapshot}' if snapshot else 'data')
        if not self.path.exists():
            raise _ERRORS['ImageNotFound'](name)

    def close(self):
        pass

    flush = close

    def size(self):
        return self.path.stat().st_size

    def resize(self, size):
        os.truncate(self.path, size)

    def read(self, offset, count):
        return loop_devices.read(self.path, offset, count)

    def write(self, data, offset):
        loop_devices.write(self.path, data, offset)

    def list_snaps(self):
        return [{'name': path.name[1:]} for path in self._home.glob('@*')]

    def is_protected_snap(self, name):
        return False

    def create_snap(self, name):
        _copy(self.path, _new(self._home / f'@{name}'))

    def rollback_to_snap(self, name):
        _copy(self._home / f'@{name}', self.path)

    def remove_snap(self, name):
        (self._home / f'@{name}').unlink()


class Cluster(fixtures.Fixture):
    def _setUp(self):
        directory = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        self.pool = _Pool(directory)
        client = mock.Mock()
        client.open_ioctx.return_value = mock.Mock()
        client.conf_get.return_value = 1
        client.get_fsid.return_value = FSID
        rbd = types.SimpleNamespace(
            Error=Error,
            RBD=lambda: self.pool,
            Image=lambda ioctx, name, **how: self.image(name, **how),
            **_ERRORS,
        )
        rados = types.SimpleNamespace(Error=Error, Rados=lambda **_: client)
        fill = qemu_images.fill

        def fill_from_file(image, source, *args, **kwargs):
            if source.startswith('rbd:'):
                name = source.split(':')[1].partition('/')[2]
                source = str(self.image(name).path)
            fill(image, source, *args, **kwargs)

        # Nova runs Ceph's commands for the last two.
        room = {'total': 1 << 40, 'free': 1 << 40, 'used': 0}
        driver = f'{rbd_utils.__name__}.RBDDriver'
        for name, value in {
            f'{rbd_utils.__name__}.rbd': rbd,
            f'{rbd_utils.__name__}.rados': rados,
            f'{qemu_images.__name__}.fill': fill_from_file,
            f'{driver}.get_mon_addrs': lambda _: (['monitor'], ['6789']),
            f'{driver}.get_pool_info': lambda _: room,
        }.items():
            self.useFixture(fixtures.MonkeyPatch(name, value))

    def image(self, name, **how):
        return _Image(self.pool.directory, name, **how)

    def store(self, name, data):
        """Do as Glance does, and return the image's location."""
        self.pool.create(None, name, len(data))
        self.image(name).write(data, 0)
        self.image(name).create_snap('snap')
        return {'url': f'rbd://{FSID}/images/{name}/snap'}
