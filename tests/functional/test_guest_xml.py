"""The guest's XML beside stock Nova's, with Nova's real image backends."""

import re
from unittest import mock
import uuid

import ddt
import fixtures
from lxml import etree
from nova import objects
from nova.virt.libvirt import blockinfo
from nova.virt.libvirt import driver as libvirt_driver
from nova.virt.libvirt import imagebackend
from nova.virt.libvirt import migration
import pytest

from tests.functional import contract
from tests.rigs.nova import fake_cloud
from tests.rigs.nova.fake_server import Server

# Taken before the rig replaces it with a fake.
REAL_BACKEND = imagebackend.Backend.backend

BUSES = ('virtio', 'scsi', 'sata', 'ide', 'usb')
IMAGES_TYPES = ('default', 'raw', 'flat', 'qcow2', 'lvm', 'rbd', 'ploop')


def without(xml, *paths):
    root = etree.fromstring(xml, etree.XMLParser(remove_blank_text=True))
    for path in paths:
        for element in root.findall(path):
            element.getparent().remove(element)
    text = etree.tostring(root, encoding='unicode', pretty_print=True)
    return re.sub('<nova:creationTime>[^<]*', '', text)


@ddt.ddt
class GuestXmlTest(fake_cloud.FakeCloud):
    def setUp(self):
        super().setUp()
        self.start_host('ours')
        self.start_host('stock', fake_cloud.STOCK)
        self.ceph = mock.Mock(pool='vms', rbd_user=None, ceph_conf=None)
        self.ceph.get_mon_addrs.return_value = (['source-mon'], ['6789'])
        self.useFixture(
            fixtures.MonkeyPatch(
                'nova.storage.rbd_utils.RBDDriver', lambda **kwargs: self.ceph
            )
        )

    def generate(self, server, host, images_type):
        self.flags(
            images_type=images_type, images_volume_group='vg', group='libvirt'
        )
        compute = self.computes[host]
        instance = server.instance
        context = instance.obj_context
        info = compute.manager._get_instance_block_device_info(
            context, instance
        )
        layout = blockinfo.get_disk_info(
            'kvm', instance, instance.image_meta, info
        )
        with mock.patch.object(imagebackend.Backend, 'backend', REAL_BACKEND):
            return compute.driver._get_guest_xml(
                context,
                instance,
                [],
                layout,
                instance.image_meta,
                block_device_info=info,
            )

    @ddt.data(*BUSES)
    def test_equals_stock_but_for_the_serials(self, bus):
        server = Server.boot(self, bus, host='ours')
        volumes = [server.attach()] if bus == 'virtio' else []
        by_tag = {bdm.tag: bdm.uuid for bdm in server.bdms}
        length = 20 if bus == 'usb' else 36
        local = [by_tag[tag][:length] for tag in contract.TAGS.values()]

        for images_type in IMAGES_TYPES:
            ours = self.generate(server, 'ours', images_type)
            stock = self.generate(server, 'stock', images_type)

            disks = etree.fromstring(ours).findall('devices/disk')
            self.assertEqual(
                local + volumes, [disk.findtext('serial') for disk in disks]
            )
            self.assertEqual(bus, disks[0].find('target').get('bus'))
            self.assertEqual(
                without(stock),
                without(
                    ours, *(f"devices/disk/serial[.='{s}']" for s in local)
                ),
            )

    def test_each_serial_comes_from_the_disks_device(self):
        server = Server.boot(self, host='ours')
        volume = server.attach()
        key, recorded = 'nova_serials:disk.eph0', str(uuid.uuid4())
        edited = server.record[key].replace(
            server.serials['disk.eph0'], recorded, 1
        )
        server.store_record(server.record | {key: edited})
        expected = server.serials | {'disk.eph0': recorded}
        stock = libvirt_driver.LibvirtDriver._get_guest_storage_config

        def change_the_fields(*args):
            info = args[6]
            for device in (
                *info['image'],
                *info['ephemerals'],
                info['swap'],
                *info['block_device_mapping'],
            ):
                device.serial = device.serial.upper()
            return stock(*args)

        with mock.patch.object(
            libvirt_driver.LibvirtDriver,
            '_get_guest_storage_config',
            change_the_fields,
        ):
            server.hard_reboot()

        self.assertIn(volume, expected.values())
        self.assertEqual(
            {name: serial.upper() for name, serial in expected.items()},
            server.serials,
        )

    def test_the_defined_domain_adds_only_the_copy_of_the_record(self):
        server = Server.boot(self, host='ours')
        server.hard_reboot()
        ours = server.domain.defined_xml
        self.restart_host('ours', fake_cloud.STOCK)
        server.hard_reboot()
        mirror = 'metadata/{urn:nova-serials:record}record'

        self.assertEqual(
            without(server.domain.defined_xml),
            without(ours, 'devices/disk/serial', mirror),
        )
        self.assertEqual(5, len(etree.fromstring(ours).find(mirror)))

    @pytest.mark.slow
    @ddt.data(*IMAGES_TYPES[3:])
    def test_metadata_finds_the_disks_of_a_backend(self, images_type):
        server = Server.boot(self, host='ours')
        xml = self.generate(server, 'ours', images_type)
        self.connection('ours').defineXML(xml).create()
        before = server.tagged

        volume = server.attach(tag='volume')

        self.assertEqual(sorted([*before, ('volume', volume)]), server.tagged)

    def test_a_config_drive_has_no_serial(self):
        self.useFixture(
            fixtures.MockPatch('nova.virt.configdrive.ConfigDriveBuilder')
        )
        server = Server.boot(self, host='ours', config_drive=True)
        self.assertIsNone(server.serials['disk.config'])
        server.rescue()
        self.assertIsNone(server.serials['disk.config.rescue'])

    def test_a_floppy_drive_has_no_serial(self):
        server = Server.boot(self, host='ours')
        image = self.image(hw_rescue_device='floppy', hw_rescue_bus='fdc')
        server.act('rescue', {'rescue_image_ref': image}, 'RESCUE')
        self.assertIsNone(server.serials['disk.rescue'])

    def test_ceph_live_migration_treats_local_disks_as_stock_does(self):
        server = Server.boot(self, host='ours')
        sources = {
            host: etree.fromstring(self.generate(server, host, 'rbd'))
            for host in ('ours', 'stock')
        }
        self.ceph.get_mon_addrs.return_value = (['new-mon'], ['6789'])

        moved = {}
        for host, source in sources.items():
            etree.SubElement(
                source.find('devices'), 'disk', type='network'
            ).extend(
                etree.fromstring(
                    '<_><source protocol="rbd" name="volumes/volume-1">'
                    '<host name="cinder-mon" port="6789"/></source>'
                    '<serial>1</serial></_>'
                )
            )
            guest = mock.Mock()
            guest.get_xml_desc.return_value = etree.tostring(source)
            moved[host] = etree.fromstring(
                migration.get_updated_guest_xml(
                    server.instance,
                    guest,
                    objects.LibvirtLiveMigrateData(
                        image_type='rbd',
                        bdms=[],
                        serial_listen_addr=None,
                        serial_listen_ports=[],
                    ),
                    None,
                )
            )

        monitors = 'devices/disk/source/host/@name'
        serials = 'devices/disk/serial/text()'
        # Only Nova 34 and later rewrite the monitors at all.
        rewrites = hasattr(migration, '_update_rbd_xml')
        self.assertEqual(
            ['new-mon' if rewrites else 'source-mon'] * 4 + ['cinder-mon'],
            moved['ours'].xpath(monitors),
        )
        self.assertEqual(
            moved['stock'].xpath(monitors), moved['ours'].xpath(monitors)
        )
        self.assertEqual(
            [*server.serials.values(), '1'], moved['ours'].xpath(serials)
        )
