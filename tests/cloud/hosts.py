"""The state of the hosts, which each test asks for.

Adding or removing the groups restarts three services, so the hosts stay as
they are until a test needs them otherwise, or fails.
"""

import contextlib
import shutil

from tests.cloud import groups
from tests.rigs.cloud import node

_RECORDS = '/var/lib/libvirt/nova-serials /var/lib/nova-serials*'


class Hosts:
    def __init__(self, cloud):
        self._cloud = cloud
        self._undo = contextlib.ExitStack()
        self._drives = {}

    def add_groups(self):
        """Return each host's drives, with "fast", "roomy" and "files"."""
        if not self._drives:
            self.delete_servers()
            control = self._cloud.control
            with contextlib.ExitStack() as stack:
                drives = {}
                for name, host in self._cloud.hosts.items():
                    stack.callback(_forget_the_drives, host)
                    drives[name] = stack.enter_context(
                        groups.with_groups(host, files=True)
                    )
                stack.callback(control.restart, 'nova-scheduler')
                control.restart('nova-scheduler', groups.SCHEDULER)
                self._drives, self._undo = drives, stack.pop_all()
        return self._drives

    def remove_groups(self):
        if self._drives:
            self._drives = {}
            with self._undo:
                self.delete_servers()

    def delete_servers(self):
        compute = self._cloud.client.compute

        def servers():
            return compute.get('/servers').json()['servers']

        found = servers()
        for server in found:
            compute.delete(f'/servers/{server["id"]}')
        node.wait_until(lambda: not servers(), 'the servers to go')
        if found and self._drives:
            empty = {name: [] for name in self._drives}
            groups.wait_for_volumes(self._cloud, empty)

    def reset(self):
        """Undo whatever a failed test may have left."""
        for name, host in self._cloud.hosts.items():
            if host.is_up:
                host.restart('nova-compute')
            else:
                host.power_on()
            self._cloud.client.force_down(name, False)
        self.remove_groups()
        self.delete_servers()


def _forget_the_drives(host):
    """Or the next groups would begin with missing drives."""
    host.run('sh', '-c', f'rm -rf {_RECORDS}')
    shutil.rmtree(host.directory / 'drives')
