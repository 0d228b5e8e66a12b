"""Nova's own pool, as a test changes it behind Nova's back."""

import contextlib
import functools

import fixtures
from nova.storage import rbd_utils

from tests.rigs.ceph import cluster


class Image:
    """It is open only for each call, so that Nova can lock or remove it."""

    def __init__(self, ioctx, name):
        self._open = functools.partial(rbd_utils.rbd.Image, ioctx, name)

    def __getattr__(self, method):
        def call(*args):
            with self._open() as image:
                return getattr(image, method)(*args)

        return call

    def snapshots(self):
        with self._open() as image:
            return [each['name'] for each in image.list_snaps()]


class Pool(fixtures.Fixture):
    def __init__(self, ceph):
        self._ceph = ceph

    def _setUp(self):
        stack = contextlib.ExitStack()
        self.addCleanup(stack.close)
        client = rbd_utils.rados.Rados(conffile=str(self._ceph.admin_conf))
        stack.enter_context(client)
        self._ioctx = stack.enter_context(
            client.open_ioctx(cluster.NOVAS_POOL)
        )
        for name in ('get_mon_addrs', 'get_pool_info'):
            self._ask_once(name)

    def _ask_once(self, name):
        """Nova runs the slow command ``ceph`` for each answer."""
        method, answers = getattr(rbd_utils.RBDDriver, name), []

        def once(driver):
            if not answers:
                answers.append(method(driver))
            return answers[0]

        self.useFixture(
            fixtures.MockPatchObject(rbd_utils.RBDDriver, name, once)
        )

    def list(self):
        return rbd_utils.rbd.RBD().list(self._ioctx)

    def create(self, name, size):
        rbd_utils.rbd.RBD().create(self._ioctx, name, size)

    def image(self, name):
        return Image(self._ioctx, name)

    def store(self, name, data):
        """Do as Glance does, and return the image's location."""
        self.create(name, len(data))
        image = self.image(name)
        image.write(data, 0)
        image.create_snap('snap')
        image.protect_snap('snap')
        fsid = self._ceph.facts['fsid']
        return {'url': f'rbd://{fsid}/{cluster.NOVAS_POOL}/{name}/snap'}
