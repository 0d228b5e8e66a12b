"""A compute host: libvirtd, sshd and nova-compute."""

import importlib.machinery
import importlib.util
import os
import shutil
import uuid

from tests.rigs.cloud import kolla
from tests.rigs.cloud import node
from tests.rigs.cloud import nova_node
from tests.rigs.cloud import settings
from tests.rigs.cloud import ssh
from tests.rigs.guests import libvirtd
from tests.rigs.kernel import kernel_package
from tests.rigs.nova import concurrency


def _compute_program():
    """Nova finds the driver of a wheel, but not of an editable install."""
    [nova] = importlib.util.find_spec('nova').submodule_search_locations
    if importlib.machinery.PathFinder.find_spec('serials', [f'{nova}/virt']):
        return 'nova-compute'
    return 'nova-serials-compute'


class Host(nova_node.NovaNode):
    """Shares the machine's /dev, so every loop device shows in every host."""

    def __init__(self, cloud_directory, name, control):
        super().__init__(cloud_directory, name)
        self._control = control
        self._libvirtd = None
        #: The instances directory, by a name that holds while the host is off.
        self.instances = self.directory / 'var/lib/nova/instances'

    def boot(self, detached):
        super().boot(detached)
        self._join_network()
        if self.is_like_kolla:
            kolla.prepare(self)

    @property
    def is_like_kolla(self):
        """If not, everything runs as root and sees everything."""
        return not (self.directory.parent / 'as-root').exists()

    def _join_network(self):
        # The link of a host that lost power goes some time after the host.
        self._control.run('ip', 'link', 'delete', self.name, check=False)
        kernel_package.run(
            *('ip', 'link', 'add', 'name', 'eth0', 'netns', self.pid),
            *('type', 'veth', 'peer', 'name', self.name),
            *('netns', self._control.pid),
        )
        self._control.run(
            'ip', 'link', 'set', self.name, 'master', 'lan', 'up'
        )
        # The others remember the hardware address across a power cut.
        hardware = f'02:00:00:00:00:{self.address.rpartition(".")[2]}'
        self.run('ip', 'link', 'set', 'eth0', 'address', hardware, 'up')
        self.run('ip', 'address', 'add', f'{self.address}/24', 'dev', 'eth0')

    def write_configuration(self, password):
        self.write(
            nova_node.NOVA_CONF, settings.render(settings.nova(password, self))
        )
        self.configure(settings.nova_compute(self, self.libvirtd.uri))
        self.instances.mkdir()
        if self.is_like_kolla:
            os.chown(self.instances, kolla.UID, kolla.UID)
        else:
            helper = {'helper_command': 'privsep-helper'}
            self.configure({'nova_sys_admin': helper})

    @property
    def libvirtd(self):
        """The host's libvirt: ``host.libvirtd.virsh('list')``."""
        return libvirtd.Libvirtd(
            self.directory / 'libvirt',
            settings={
                'listen_tcp': True,
                'listen_tls': False,
                'listen_addr': self.address,
                'auth_tcp': 'none',
                'host_uuid': str(uuid.uuid5(uuid.NAMESPACE_DNS, self.name)),
                **kolla.LIBVIRTD_CONF,
            },
            qemu_settings=kolla.QEMU_CONF if self.is_like_kolla else None,
            prefix=self.command(),
            detach=True,
            respawn=True,
        )

    def start_daemons(self):
        self._start_ssh()
        self._libvirtd = self.libvirtd
        self._libvirtd.start()

    def _start_ssh(self):
        prefix = kolla.AS_NOVA_SSH if self.is_like_kolla else ()
        ssh.start(self, self.directory.parent / 'key', prefix=prefix)

    def replace_the_container(self):
        """nova-compute starts with none of what it had written in /var/lib."""
        self.stop('nova-compute')
        self.run('sh', '-c', 'rm -rf /var/lib/nova-serials*')
        self.restart('nova-compute')

    def set_variables(self, variables):
        """Set them for commands, for SSH, and for the next nova-compute."""
        self.variables = variables
        self.stop('sshd')
        self._start_ssh()

    def check_threads(self):
        """Fail unless nova-compute has the threads of its release."""
        log = self.log('nova-compute').read_text()
        if ('oslo_service.backend._threading' in log) != concurrency.IS_NATIVE:
            raise node.CloudError(
                f'nova-compute on {self.name} is not on the threads of its '
                f'release; see {self.log("nova-compute")}'
            )

    def power_on(self):
        """Come back from ``power_off``, with the same files."""
        self.boot(self._control.is_detached)
        # libvirtd would take the ids there for those of its guests.
        shutil.rmtree(self.libvirtd.directory / 'run')
        self.start_daemons()
        self.restart('nova-compute')

    def power_off(self):
        super().power_off()
        if self._libvirtd:
            self._libvirtd.stop()

    @property
    def launcher(self):
        """If this file exists, it is started in place of nova-compute."""
        return f'/etc/nova/bin/{_compute_program()}'

    def program(self, service):
        has_launcher = self.path(self.launcher).exists()
        name = self.launcher if has_launcher else _compute_program()
        return [*(kolla.AS_NOVA if self.is_like_kolla else ()), name]
