"""Transports, labels and multipath, from a sysfs as real hosts have it."""

import pytest

from nova_serials.host import hardware
from nova_serials.host import sysfs


@pytest.fixture
def add(tmp_path, monkeypatch):
    block = tmp_path / 'block'
    block.mkdir()
    monkeypatch.setattr(sysfs, 'BLOCK', str(block))

    def add(place, attributes=None):
        device = tmp_path / place
        device.mkdir(parents=True)
        for name, value in ({'size': '2048'} | (attributes or {})).items():
            path = (device / name).resolve()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(value)
        (block / device.name).symlink_to(device)

    return add


def scsi(driver):
    return {'../../../../scsi_host/host0/proc_name': driver}


HOST = 'pci0/host0/target0:2:0/0:2:0:0/block/sda'
PCIE, TCP = ({'device/nvme0/transport': each} for each in ('pcie', 'tcp'))


@pytest.mark.parametrize(
    ('place', 'attributes', 'transport', 'local'),
    [
        ('pci0/ata1/host0/target0/block/sda', {}, 'sata', True),
        ('host0/port-0:1/end_device-0:1/target0/block/sda', {}, 'sas', True),
        ('pci0/nvme/nvme0/nvme0n1', {}, 'nvme', True),
        ('virtual/nvme-subsystem/nvme-subsys0/nvme0n1', PCIE, 'nvme', True),
        ('pci0/virtio2/block/vda', {}, 'virtio', True),
        (HOST, scsi('megaraid_sas'), 'megaraid_sas', True),
        (HOST, scsi('tcm_loopback'), 'tcm_loopback', False),
        ('virtual/block/sp-12', {}, 'sp', False),
        ('virtual/block/emcpowerab', {}, 'emcpower', False),
        ('virtual/nvme-subsystem/nvme-subsys0/nvme0n1', TCP, 'network', False),
        ('host3/session1/target3/block/sdb', {}, 'network', False),
        ('host4/rport-4:0-1/target4/block/sdc', {}, 'network', False),
        ('virtual/block/rbd0', {}, 'network', False),
    ],
)
def test_transports(add, place, attributes, transport, local):
    add(place, attributes)
    (disk,) = sysfs.disks()
    assert (disk.transport, disk.local) == (transport, local)
    assert disk.remote == (transport == 'network')


def test_paths_to_one_drive_agree_in_more_than_the_wwn(add):
    for name, serial, size in (
        ('sda', 'A', '8'),
        ('sdb', 'A', '8'),
        ('sdc', 'C', '8'),
        ('sdd', 'A', '9'),
    ):
        facts = {'device/wwid': 'naa.0', 'device/serial': serial, 'size': size}
        add(f'{name}/{name}', facts)
    assert hardware.multipath_members() == {'sda', 'sdb'}


def test_a_label_is_read_as_scsi_gives_it(add):
    add(
        HOST,
        {
            'device/model': 'ST16000NM001G   \n',
            'device/wwid': 'naa.5000c500\n',
            'device/vpd_pg80': '\0?\0\x0a  ZL2ABCDE',
        },
    )
    links = ('/dev/disk/by-id/x', '/dev/disk/by-path/pci-0-sas-phy3-lun-0')
    assert hardware.of(sysfs.Disk('sda', 1, links=links)) == hardware.Hardware(
        '/dev/sda',
        'ST16000NM001G',
        'ZL2ABCDE',
        'naa.5000c500',
        'pci-0-sas-phy3-lun-0',
    )
