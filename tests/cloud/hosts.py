"""The state of the hosts, which each test asks for.

Adding or removing the groups restarts three services, so the hosts stay as
they are until a test needs them otherwise, or fails.
"""

from concurrent import futures
import contextlib
import functools
import shutil

from tests.cloud import groups
from tests.rigs.cloud import holds
from tests.rigs.cloud import node
from tests.rigs.kernel import kernel_package

_RECORDS = '/var/lib/libvirt/nova-serials /var/lib/nova-serials*'
# Nova's default, which ends the wait for an answer from a killed service.
_TIMEOUT = {'DEFAULT': {'rpc_response_timeout': 60}}


class Hosts:
    def __init__(self, cloud):
        self.cloud = cloud
        self._undo = contextlib.ExitStack()
        self._drives = {}

    def add_groups(self):
        """Return each host's drives, with the groups of ``with_groups``."""
        if not self._drives:
            self.delete_servers()
            with contextlib.ExitStack() as stack:
                stack.callback(self._restart)
                drives = {}
                for name, host in self.cloud.hosts.items():
                    stack.callback(_forget_the_drives, host)
                    stack.enter_context(holds.installed(host))
                    drives[name] = stack.enter_context(
                        groups.configured(host, files=True, extra=_TIMEOUT)
                    )
                    self._adapt(host, drives[name])
                self._restart(groups.SCHEDULER)
                self._drives, self._undo = drives, stack.pop_all()
        return self._drives

    def _adapt(self, host, drives):
        """Change a host's groups, before nova-compute starts with them."""

    def _restart(self, scheduler=None):
        all_at_once(
            lambda: self.cloud.control.restart('nova-scheduler', scheduler),
            *self._on_hosts(lambda host: host.restart('nova-compute')),
        )

    def _on_hosts(self, function):
        hosts = self.cloud.hosts.values()
        return [functools.partial(function, host) for host in hosts]

    def remove_groups(self):
        if self._drives:
            self._drives = {}
            with self._undo:
                self.delete_servers()
                all_at_once(*self._on_hosts(_remove_leftovers))

    def delete_servers(self):
        compute = self.cloud.client.compute

        def servers():
            return compute.get('/servers').json()['servers']

        found = servers()
        for server in found:
            compute.delete(f'/servers/{server["id"]}')
        node.wait_until(lambda: not servers(), 'the servers to go')
        if found and self._drives:
            empty = {name: [] for name in self._drives}
            groups.wait_for_volumes(self.cloud, empty)

    def revive(self):
        """Start both nova-computes again, and a host that has no power."""

        def revive(host):
            if host.is_up:
                host.restart('nova-compute')
            else:
                host.power_on()
            self.cloud.client.force_down(host.name, False)

        all_at_once(*self._on_hosts(revive))

    def reset(self):
        """Undo whatever a failed test may have left."""
        self.revive()
        self.remove_groups()
        self.delete_servers()


def all_at_once(*jobs):
    """Run functions at once. All have ended before a failure is raised."""
    with futures.ThreadPoolExecutor(len(jobs)) as pool:
        for job in [pool.submit(job) for job in jobs]:
            job.result()


def _remove_leftovers(host):
    """A failed move can leave a guest that keeps a drive open."""
    for options, command in (((), 'destroy'), (('--all',), 'undefine')):
        for uuid in host.libvirtd.virsh('list', '--uuid', *options).split():
            with contextlib.suppress(kernel_package.RigError):
                host.libvirtd.virsh(command, uuid)
    for directory in host.instances.glob('*-*-*-*-*'):
        shutil.rmtree(directory, ignore_errors=True)
    for entry in host.instances.glob('nova-serials/moves-*/*-*-*-*-*'):
        entry.unlink(missing_ok=True)


def _forget_the_drives(host):
    """Or the next groups would begin with missing drives."""
    host.run('sh', '-c', f'rm -rf {_RECORDS}')
    shutil.rmtree(host.directory / 'drives')
