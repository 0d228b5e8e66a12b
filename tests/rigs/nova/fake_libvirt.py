"""Teaches Nova's fake libvirt to keep the disks that it was given.

Its ``XMLDesc()`` makes the disks up again without ``<serial>``, and drops
``<metadata>``. Real libvirt keeps both.
"""

import copy
import os

import fixtures
from lxml import etree
from nova.tests.fixtures import libvirt as fakelibvirt


def _target(disk):
    return disk.find('target').get('dev')


class Domain(fakelibvirt.Domain):
    def __init__(self, connection, xml, running=False, transient=False):
        super().__init__(connection, xml, running, transient)
        self.defined_xml = xml
        root = etree.fromstring(xml)
        self._metadata = root.find('metadata')
        self._disks = {_target(d): d for d in root.iterfind('devices/disk')}
        self._copying_to = None
        #: By state: the reason that libvirt gives for it.
        self.reasons = {}
        self.persistent = True
        # Nova 31's fake has a job from the start.
        self._job_type = fakelibvirt.VIR_DOMAIN_JOB_NONE

    def state(self, flags=0):
        return [self._state, self.reasons.get(self._state, 0)]

    def isPersistent(self):
        return self.persistent

    def createWithFlags(self, flags):
        # As QEMU does; tests/newqemu shows it on the real one.
        if self._connection.getVersion() >= 9_001_000 and any(
            disk.xpath('target/@bus = "usb" and string-length(serial) > 20')
            for disk in self._disks.values()
        ):
            raise fakelibvirt.make_libvirtError(
                fakelibvirt.libvirtError,
                "The serial number can't be longer than 20 characters",
            )
        # Nova waits for the id to change in a soft reboot, and the fake
        # gives none to a domain that starts again.
        self._id = self._connection._id_counter
        return super().createWithFlags(flags)

    def isActive(self):
        paused = self._state == fakelibvirt.VIR_DOMAIN_PAUSED
        return paused or super().isActive()

    def managedSave(self, flags):
        super().managedSave(flags)
        self._state = fakelibvirt.VIR_DOMAIN_SHUTOFF

    def managedSaveGetXMLDesc(self, flags=0):
        return self.XMLDesc()

    def blockInfo(self, disk, flags=0):
        # It has no QEMU, whose idea of the size could be an old one.
        (path,) = self._disks[disk].xpath('source/@dev | source/@file')
        with open(path, 'rb') as device:
            return [device.seek(0, os.SEEK_END)] * 3

    def managedSaveRemove(self, flags=0):
        # The fake's own undefineFlags() passes no flags.
        return super().managedSaveRemove(flags)

    def XMLDesc(self, flags=0):
        root = etree.fromstring(super().XMLDesc(flags))
        devices = root.find('devices')
        for disk in devices.findall('disk'):
            devices.remove(disk)
        devices[:0] = copy.deepcopy(list(self._disks.values()))
        if self._metadata is not None:
            root.append(copy.deepcopy(self._metadata))
        return etree.tostring(root, encoding='unicode')

    def attachDevice(self, xml):
        device = etree.fromstring(xml)
        if device.tag == 'disk':
            assert _target(device) not in self._disks, 'target is taken'
            self._disks[_target(device)] = device
        return super().attachDevice(xml)

    def detachDevice(self, xml):
        device = etree.fromstring(xml)
        if device.tag == 'disk':
            self._disks.pop(_target(device), None)
        return super().detachDevice(xml)

    def blockCopy(self, disk, base, flags=0):
        # A pivot replaces the source, and the guest's disk keeps its serial.
        mirror = etree.SubElement(self._disks[disk], 'mirror', ready='yes')
        mirror.set('job', 'copy')
        self._copying_to = etree.fromstring(base).find('source')

    def blockJobAbort(self, disk, flags):
        if self._copying_to is not None:
            element = self._disks[disk]
            element.remove(element.find('mirror'))
            element.replace(element.find('source'), self._copying_to)
            self._copying_to = None


class FaithfulDomains(fixtures.Fixture):
    """Also makes live migration work.

    :param connection_of: gives the fake connection of the migration's
        destination, from the domain's uuid.
    """

    def __init__(self, connection_of):
        super().__init__()
        self._connection_of = connection_of

    def _setUp(self):
        def migrate(domain, destination, params, flags):
            connection = self._connection_of(domain.UUIDString())
            connection.defineXML(params['destination_xml']).create()
            domain.destroy()
            domain.undefine()
            domain.complete_job()

        self.useFixture(
            fixtures.MockPatchObject(fakelibvirt, 'Domain', Domain)
        )
        self.useFixture(
            fixtures.MockPatchObject(Domain, 'migrateToURI3', migrate)
        )
