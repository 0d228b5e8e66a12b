"""A server that runs the tiny guest, driven through the compute API."""

import time

from keystoneauth1 import exceptions

from tests.rigs.cloud import node
from tests.rigs.guests import tiny_guest


def local_disk(tag, size, **fields):
    """Return the mapping of a tagged ephemeral disk (GiB), or swap (MiB)."""
    return {
        'source_type': 'blank',
        'destination_type': 'local',
        'boot_index': -1,
        'volume_size': size,
        'tag': tag,
        **fields,
    }


def root_disk(tag, image):
    return {
        'source_type': 'image',
        'destination_type': 'local',
        'boot_index': 0,
        'uuid': image,
        'tag': tag,
    }


class Server:
    def __init__(self, client, name, image, flavor, disks=(), **fields):
        """Ask for a server. ``wait`` says when it is there."""
        self._client = client
        self._boots = set()
        fields |= {'name': name, 'imageRef': image, 'flavorRef': flavor}
        if disks:
            fields['block_device_mapping_v2'] = list(disks)
        reply = client.compute.post(
            '/servers', json={'server': {'networks': 'none', **fields}}
        )
        self.id = reply.json()['server']['id']
        self._path = f'/servers/{self.id}'

    def show(self):
        return self._client.compute.get(self._path).json()['server']

    @property
    def host(self):
        return self.show()['OS-EXT-SRV-ATTR:host']

    def act(self, action, arguments=None, status='ACTIVE'):
        """Do a server action, and wait for the status that it leads to.

        If the action fails, raise with Nova's reason as soon as it has one.
        """
        reply = self._post(action, arguments)
        self.wait(status, reply.headers['x-openstack-request-id'])
        if action in ('os-migrateLive', 'confirmResize'):
            self._wait_for_the_source()
        if action == 'evacuate' and status != 'ERROR':
            self._wait_for_the_new_host()
        return reply

    def _last_migration(self):
        path = f'/os-migrations?instance_uuid={self.id}'
        migrations = self._client.compute.get(path).json()['migrations']
        return max(migrations, key=lambda each: each['id'])

    @property
    def last_migration(self):
        return self._last_migration()['uuid']

    def _wait_for_the_new_host(self):
        """Nova gives an evacuated server its status before its host."""
        node.wait_until(
            lambda: self._last_migration()['status'] in ('done', 'completed'),
            f'the evacuation of {self.id} to end',
        )

    def _wait_for_the_source(self):
        """The server is ACTIVE before the source has given its room back."""
        path = f'/allocations/{self.last_migration}'
        node.wait_until(
            lambda: not self._client.placement.get(path).json()['allocations'],
            f'the source of {self.id} to finish',
        )

    def _post(self, action, arguments):
        return self._client.compute.post(
            f'{self._path}/action', json={action: arguments}
        )

    def _check_events(self, request):
        """Fail if an action did, for most go back to ACTIVE all the same."""
        path = f'{self._path}/os-instance-actions/{request}'
        action = self._client.compute.get(path).json()['instanceAction']
        failures = [
            f'{event["event"]} failed: {event["traceback"]}{event["details"]}'
            for event in action['events']
            if event['result'] == 'Error'
        ]
        if failures:
            raise node.CloudError('\n'.join(failures))

    def wait(self, status='ACTIVE', request=None):
        def arrived():
            server = self.show()
            if request:
                self._check_events(request)
            idle = server['OS-EXT-STS:task_state'] is None
            if idle and server['status'] == 'ERROR' and status != 'ERROR':
                raise node.CloudError(f'the server failed: {server["fault"]}')
            # Nova clears the host last, even if it has been unshelved by then.
            if (
                status == 'SHELVED_OFFLOADED'
                and server['OS-EXT-SRV-ATTR:host']
            ):
                return False
            return idle and server['status'] == status

        node.wait_until(arrived, f'{self.id} to be {status}', interval=1)

    def console(self):
        try:
            return self._post('os-getConsoleOutput', {}).json()['output']
        except (exceptions.Conflict, exceptions.NotFound):
            # The domain is between two definitions.
            return ''

    def next_report(self):
        """Wait for the report of a boot that no earlier call returned."""

        def read_console():
            # Each reading costs three services time that the guest needs.
            time.sleep(1)
            return self.console()

        report = tiny_guest.wait_for_report(
            read_console, self._boots, node.TIMEOUT
        )
        self._boots.add(report.boot_id)
        return report

    def exists(self):
        return self._client.exists(self._path)

    def delete(self):
        self._client.compute.delete(self._path)
        node.wait_until(lambda: not self.exists(), f'{self.id} to go')
