# It chooses Nova's threads, which must come before anything else.
from tests.rigs.guests import real_guests

# isort: split
import contextlib
import dataclasses
import pathlib
import tempfile

import libvirt
import pytest

from tests.rigs.drives import loop_devices
from tests.rigs.guests import libvirtd
from tests.rigs.guests import new_qemu


@dataclasses.dataclass
class Host:
    cloud: real_guests.Cloud
    daemon: libvirtd.Libvirtd
    emulator: new_qemu.Emulator
    #: It has the disk group "fast", which holds a few swap disks.
    drives: loop_devices.Host

    @property
    def qemu(self):
        """The major and minor version that libvirt reports."""
        with contextlib.closing(libvirt.open(self.daemon.uri)) as connection:
            return divmod(connection.getVersion() // 1000, 1000)


@pytest.fixture(scope='session')
def _host():
    with tempfile.TemporaryDirectory(prefix='serials-') as directory:
        emulator = new_qemu.Emulator(pathlib.Path(directory, 'bin'))
        emulator.use_qemu_10()
        with (
            libvirtd.Libvirtd(
                directory,
                path=[emulator.directory],
                unpacked=new_qemu.libvirt_11(),
            ) as daemon,
            loop_devices.Host(pathlib.Path(directory, 'drives')) as drives,
        ):
            drives.write_groups(fast=('RAW', [drives.add_disk(1100)]))
            settings = {
                'disk_groups': drives.options,
                'grouped_disks': {'links_path': f'{directory}/links'},
                'replicas': {'state_path': f'{drives.directory}/state'},
            }
            with real_guests.running(directory, daemon.uri, settings) as cloud:
                yield Host(cloud, daemon, emulator, drives)


@pytest.fixture
def host(_host):
    """A host with QEMU 10, libvirt 11.3 and no guests."""
    assert _host.qemu[0] == 10
    yield _host
    for server in _host.cloud.api.get_servers():
        _host.cloud.delete_server(real_guests.Server(server['id'], '', ()))
