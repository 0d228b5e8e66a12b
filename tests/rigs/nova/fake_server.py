"""A server on rig 1: what the API can do to it, and what it then looks like.

The domain is read here with no help from the code under test.
"""

import contextlib
import dataclasses
import os
import uuid

from lxml import etree
from nova import exception
from nova import objects
from nova.tests.functional.api import client

_ENDED = {'completed', 'confirmed', 'done', 'error', 'reverted'}
_LOCAL = {'destination_type': 'local', 'delete_on_termination': True}


def root(image, tag='root'):
    return _LOCAL | {
        'source_type': 'image',
        'uuid': image,
        'boot_index': 0,
        'tag': tag,
    }


def ephemeral(tag=None, size=1, **more):
    blank = _LOCAL | {'source_type': 'blank', 'boot_index': -1}
    return blank | {'volume_size': size} | ({'tag': tag} if tag else {}) | more


def swap(tag='swap'):
    return ephemeral(tag, 64, guest_format='swap', device_type='disk')


def volume(volume_id, **more):
    return {
        'source_type': 'volume',
        'destination_type': 'volume',
        'uuid': volume_id,
    } | more


@dataclasses.dataclass(frozen=True)
class Disk:
    target: str
    bus: str
    serial: str | None


class Server:
    def __init__(self, cloud, server_id):
        self.cloud = cloud
        self.id = server_id
        self._source = None

    @classmethod
    def boot(cls, cloud, bus='virtio', bdms=None, status='ACTIVE', **request):
        """By default: a tagged root, two tagged ephemerals and tagged swap."""
        if 'imageRef' not in request:
            request['imageRef'] = cloud.image(
                hw_disk_bus=bus,
                **({'hw_scsi_model': 'virtio-scsi'} if bus == 'scsi' else {}),
            )
        if bdms is None:
            bdms = [
                root(request['imageRef']),
                ephemeral('data'),
                ephemeral('logs', 2),
                swap(),
            ]
        if bdms:
            request['block_device_mapping_v2'] = bdms
        if 'flavorRef' not in request:
            request['flavorRef'] = cloud.flavor()
        created = cloud.api.post_server(
            {'server': {'name': 'server', 'networks': 'none'} | request}
        )
        server = cls(cloud, created['id'])
        server.settle(status)
        return server

    # What it looks like.

    def show(self):
        return self.cloud.api.get_server(self.id)

    def _row(self):
        """The bare instance, which is much quicker to get than ``show()``."""
        return objects.Instance.get_by_uuid(
            self.cloud.cell_context(self.id), self.id, expected_attrs=[]
        )

    @property
    def host(self):
        return self._row().host

    @property
    def instance(self):
        return objects.Instance.get_by_uuid(
            self.cloud.cell_context(self.id),
            self.id,
            expected_attrs=['system_metadata', 'device_metadata'],
        )

    @property
    def bdms(self):
        return objects.BlockDeviceMappingList.get_by_instance_uuid(
            self.cloud.cell_context(self.id), self.id
        )

    @property
    def domain(self):
        return self.cloud.connection(self.host).lookupByUUIDString(self.id)

    @property
    def disks(self):
        """Local disks by name, and volumes as 'volume <target>'."""
        disks = {}
        for element in etree.fromstring(self.domain.XMLDesc(0)).iter('disk'):
            target = element.find('target').attrib
            path = element.xpath('string(source/@file)')
            name = os.path.basename(path) or f'volume {target["dev"]}'
            disks[name] = Disk(
                target['dev'], target['bus'], element.findtext('serial')
            )
        return disks

    @property
    def serials(self):
        return {name: disk.serial for name, disk in self.disks.items()}

    @property
    def tagged(self):
        """The device metadata, as sorted (tag, serial) pairs."""
        metadata = self.instance.device_metadata
        return sorted(
            (tag, device.serial)
            for device in (metadata.devices if metadata else [])
            if isinstance(device, objects.DiskMetadata)
            for tag in device.tags
        )

    @property
    def record(self):
        return {
            key: value
            for key, value in self.instance.system_metadata.items()
            if key.startswith('nova_serials:')
        }

    @property
    def fault(self):
        """The newest fault's message; the API shows it only in ERROR."""
        fault = objects.InstanceFault.get_latest_for_instance(
            self.cloud.cell_context(self.id), self.id
        )
        return fault.message if fault else ''

    def store_record(self, items):
        instance = self.instance
        for key in self.record:
            del instance.system_metadata[key]
        instance.system_metadata.update(items)
        instance.save()

    def settle(self, status=None):
        def idle():
            # A new server is in no cell yet.
            with contextlib.suppress(exception.NotFound):
                if self._row().task_state:
                    return False
            shown = self.show()
            busy = shown['OS-EXT-STS:task_state'] or shown['status'] == 'BUILD'
            return not busy and shown

        shown = self.cloud.wait(idle, 'the task to end')
        assert status in (None, shown['status']), (shown['status'], self.fault)

    # What can be done to it.

    def act(self, action, body=None, status='ACTIVE'):
        self.cloud.api.post_server_action(self.id, {action: body})
        self.settle(status)

    def attempt(self, operation):
        """Run an operation that is to fail, and return the fault."""
        # Casts are calls here, so a failure may reach the API's client.
        with contextlib.suppress(client.OpenStackApiException, AssertionError):
            operation()
        self.settle()
        return self.fault

    def hard_reboot(self):
        self.act('reboot', {'type': 'HARD'})

    def soft_reboot(self):
        self.act('reboot', {'type': 'SOFT'})

    def stop(self):
        self.act('os-stop', status='SHUTOFF')

    def start(self):
        self.act('os-start')

    def suspend(self):
        self.act('suspend', status='SUSPENDED')

    def resume(self):
        self.act('resume')

    def reboot_host(self):
        self.domain.destroy()
        self.cloud.restart_host(self.host)
        assert self.domain.isActive()

    def lose_domain(self):
        self.domain.destroy()
        self.domain.undefine()

    def rescue(self, stable=False):
        properties = {'hw_rescue_bus': 'virtio'} if stable else {}
        image = self.cloud.image(**properties)
        self.act('rescue', {'rescue_image_ref': image}, 'RESCUE')

    def unrescue(self):
        self.act('unrescue')

    def rebuild(self):
        self.act('rebuild', {'imageRef': self.show()['image']['id']})

    def evacuate(self):
        source = self.host
        (service,) = self.cloud.api.get_services(
            binary='nova-compute', host=source
        )
        self.cloud.api.put_service(service['id'], {'forced_down': True})
        self.act('evacuate', {}, 'SHUTOFF')
        self._wait_for_migration('done')
        self.cloud.restart_host(source)
        self.cloud.api.put_service(service['id'], {'forced_down': False})
        self.start()
        assert self.host != source

    def resize(self, **flavor):
        self._source = self.host
        flavor_id = self.cloud.flavor(**flavor)
        self.act('resize', {'flavorRef': flavor_id}, 'VERIFY_RESIZE')

    def migrate(self):
        self._source = self.host
        self.act('migrate', {'host': self._other_host()}, 'VERIFY_RESIZE')

    def confirm(self):
        self._pose_as(self._source)
        self.act('confirmResize')
        self._wait_for_migration('confirmed')

    def revert(self):
        self.act('revertResize')
        self._wait_for_migration('reverted')

    def live_migrate(self):
        host = self._other_host()
        self.act('os-migrateLive', {'host': host, 'block_migration': 'auto'})
        self._wait_for_migration('completed')
        assert self.host == host

    def shelve(self):
        self.act('shelve', status='SHELVED_OFFLOADED')

    def unshelve(self):
        self.act('unshelve')

    def snapshot(self):
        response = self.cloud.api.post_server_action(
            self.id, {'createImage': {'name': 'snapshot'}}
        )
        self.settle('ACTIVE')
        # Nova's client of the real Glance leaves out an empty kernel_id.
        image = self.cloud.glance.images[response['image_id']]
        image['properties'] = {
            key: value for key, value in image['properties'].items() if value
        }
        return image['id']

    def attach(self, volume_id=None, tag=None):
        request = {'volumeId': volume_id or str(uuid.uuid4())}
        self.cloud.api.post_server_volume(
            self.id,
            {'volumeAttachment': request | ({'tag': tag} if tag else {})},
        )
        return request['volumeId']

    def detach(self, volume_id):
        self._pose_as(self.host)
        self.cloud.api.delete_server_volume(self.id, volume_id)
        assert not self.host or volume_id not in self.serials.values()

    def swap_volume(self, new_id):
        """Replace the one volume that Nova's fake Cinder can migrate."""
        old_id = self.cloud.cinder.SWAP_OLD_VOL
        self.cloud.api.put_server_volume(self.id, old_id, new_id)

    def _pose_as(self, host):
        # The hosts share one configuration, and some code reads its name.
        if host:
            self.cloud.flags(host=host)

    def _other_host(self):
        return min(self.cloud.computes.keys() - {self.host})

    def _wait_for_migration(self, status):
        def reached():
            ours = self.cloud.api.api_get(
                f'/os-migrations?instance_uuid={self.id}'
            ).body['migrations']
            statuses = {migration['status'] for migration in ours}
            return status in statuses and statuses <= _ENDED

        self.cloud.wait(reached, f'the migration to be {status}')
