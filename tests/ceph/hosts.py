"""The hosts' state, in a cloud that has Ceph."""

import os

from tests.cloud import hosts
from tests.rigs.cloud import ceph

#: The group's secret, where nova-compute in a container keeps its records.
SECRET = f'/var/lib/libvirt/nova-serials/secret-{ceph.GROUP["name"]}'


class Hosts(hosts.Hosts):
    """Each has the group "ceph" and its secret, beside the local groups."""

    def __init__(self, cloud):
        super().__init__(cloud)
        self._images_type = 'qcow2'
        # A cloud that stays up knows the secret of earlier runs.
        self._secret = f'nova-serials-secret-1:{"5e" * 32}\n'

    def use(self, images_type):
        """Choose the default storage, and return each host's drives."""
        if images_type != self._images_type:
            self._images_type = images_type
            if self._drives:
                self.delete_servers()
                for host in self.cloud.hosts.values():
                    self._configure(host)
                hosts.all_at_once(
                    *self._on_hosts(lambda host: host.restart('nova-compute'))
                )
        return self.add_groups()

    def _adapt(self, host, drives):
        drives.use_ceph(self.cloud.ceph, ceph.GROUP, name=host.name)
        host.write(SECRET, self._secret, 0o400)
        os.chmod(host.path(SECRET).parent, 0o755)
        self._configure(host)

    def _configure(self, host):
        # Many Ceph clouds have it, and it deletes more than Nova else would.
        cleans = host.name == 'host2' and self._images_type == 'rbd'
        host.configure(
            {
                'DEFAULT': {'update_resources_interval': 30},
                'libvirt': {
                    'images_type': self._images_type,
                    'rbd_destroy_volume_retries': 2,
                    'snapshot_image_format': 'qcow2'
                    if self._images_type == 'qcow2'
                    else 'raw',
                },
                'workarounds': {
                    'ensure_libvirt_rbd_instance_dir_cleanup': cleans
                },
            }
        )

    def reset(self):
        self.cloud.ceph.heal()
        super().reset()
        self.cloud.ceph.reset()
