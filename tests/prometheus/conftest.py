"""Prometheus' programs, unpacked into a cache.

Installing their packages would start services.
"""

import pytest

from tests.rigs.drives import loop_devices
from tests.rigs.kernel import kernel_package


def _unpack(root):
    packages = ('prometheus', 'prometheus-node-exporter')
    # Later releases of Debian have promtool in a package of its own.
    if ' promtool' in kernel_package.run('apt-cache', 'depends', 'prometheus'):
        packages += ('promtool',)
    kernel_package.run('apt-get', 'download', *packages, cwd=root.parent)
    for package in root.parent.glob('*.deb'):
        kernel_package.run('dpkg-deb', '--extract', package, root)


@pytest.fixture(scope='session')
def programs():
    return kernel_package.cached('prometheus', _unpack) / 'usr/bin'


@pytest.fixture
def host(tmp_path):
    with loop_devices.Host(tmp_path) as host:
        yield host
