"""The public block device API, through Nova's own conversion."""

import copy
import uuid

from nova import objects
from nova.virt import block_device as stock
from nova.virt import driver
import pytest

from nova_serials.virt import block_device

objects.register_all()

INSTANCE = objects.Instance(root_device_name='/dev/vda')
KINDS = {
    stock.DriverImageBlockDevice: ('image', 'local', None),
    stock.DriverEphemeralBlockDevice: ('blank', 'local', None),
    stock.DriverSwapBlockDevice: ('blank', 'local', 'swap'),
    stock.DriverVolumeBlockDevice: ('volume', 'volume', None),
    stock.DriverVolSnapshotBlockDevice: ('snapshot', 'volume', None),
    stock.DriverVolImageBlockDevice: ('image', 'volume', None),
    stock.DriverVolBlankBlockDevice: ('blank', 'volume', None),
}


def mapping(kind, boot_index=None):
    source, destination, guest_format = KINDS[kind]
    bdm = objects.BlockDeviceMapping(
        uuid=str(uuid.uuid4()),
        source_type=source,
        destination_type=destination,
        guest_format=guest_format,
        boot_index=boot_index,
        volume_id=str(uuid.uuid4()) if destination == 'volume' else None,
        no_device=False,
        encrypted=False,
        delete_on_termination=True,
    )
    for name, field in bdm.fields.items():
        if name not in bdm and field.nullable and name != 'instance':
            setattr(bdm, name, None)
    return bdm


def devices(info):
    return block_device.local_devices(info) + info['block_device_mapping']


def test_every_class_of_novas_is_covered():
    assert set(KINDS) == set(stock._IMPLEMENTED_CLASSES)


@pytest.mark.parametrize('kind', KINDS)
def test_serial(kind):
    bdm = mapping(kind)
    expected = (
        bdm.volume_id
        if issubclass(kind, stock.DriverVolumeBlockDevice)
        else bdm.uuid
    )

    (device,) = devices(block_device.get_block_device_info(INSTANCE, [bdm]))

    assert type(device) is kind
    assert 'serial' in device
    assert (
        device['serial'] == device.get('serial') == device.serial == expected
    )
    assert copy.deepcopy(device).serial == expected


@pytest.mark.parametrize('kind', KINDS)
def test_novas_classes_are_untouched(kind):
    bdm = mapping(kind)
    block_device.get_block_device_info(INSTANCE, [bdm])

    info = driver.get_block_device_info(INSTANCE, [bdm])

    assert 'root_disk' not in info
    assert 'serial' not in kind._fields
    assert 'serial' not in devices(info)[0]


@pytest.mark.parametrize(
    'kind', [k for k in KINDS if KINDS[k][:2] != ('blank', 'local')]
)
def test_root_disk_is_the_very_device(kind):
    root = mapping(kind, boot_index=0)
    others = [
        mapping(stock.DriverVolumeBlockDevice, boot_index=1),
        mapping(stock.DriverEphemeralBlockDevice),
    ]

    info = block_device.get_block_device_info(INSTANCE, [*others, root])

    (device,) = [d for d in devices(info) if d['uuid'] == root.uuid]
    assert info['root_disk'] is block_device.get_root_disk(info) is device


def test_a_root_with_no_mapping():
    info = block_device.get_block_device_info(INSTANCE, [])
    assert info['root_disk'] is None
    assert block_device.get_root_disk(None) is None


def test_a_volume_gains_its_serial_once_it_is_created():
    bdm = mapping(stock.DriverVolBlankBlockDevice)
    volume_id, bdm.volume_id = bdm.volume_id, None
    info = block_device.get_block_device_info(INSTANCE, [bdm])
    (device,) = devices(info)
    assert device.serial is None

    device['volume_id'] = volume_id
    block_device.add_serials(info)

    assert device.serial == volume_id
