"""The cloud's Ceph. It runs on the control node, and so outlives a host."""

import contextlib

from nova_serials.flavors import flavor_specs
from tests.rigs.ceph import cluster
from tests.rigs.ceph import settings as ceph_settings
from tests.rigs.cloud import settings
from tests.rigs.guests import tiny_guest

POOL = cluster.NOVAS_POOL
GROUP = cluster.group()
_CONF = '/etc/ceph/ceph.conf'


def of(control):
    """Return the ``Cluster``. The control node must be up."""
    return cluster.Cluster(
        control.directory / 'var/ceph', control.address, control.command()
    )


def start(cloud):
    """Start it, and give the nodes what the manual says, before Nova runs."""
    ceph = cloud.ceph
    ceph.start()
    for machine in cloud.nodes.values():
        for path, text in ceph.client_files('/etc/ceph').items():
            machine.write(path, text)
        machine.configure(
            {
                'libvirt': ceph.options
                | {'images_rbd_ceph_conf': _CONF, 'images_rbd_pool': POOL}
            }
        )
    # On the control node, Ceph's commands run as the administrator.
    facts, keyring = ceph.facts, ceph.directory / 'all.keyring'
    admin = ceph_settings.client(facts['fsid'], facts['monitor'], keyring)
    cloud.control.write(_CONF, settings.render(admin))


def specs(asked, *sizes):
    """Return a flavor's extra specs, with what it pays for the group."""
    disks = flavor_specs.parse(asked, *sizes)
    return disks.on({GROUP['name']: max(cluster.POOLS)}).specs()


def create_flavor(client):
    """Make the flavor "shared", which is "small" with its disks on Ceph."""
    asked = {
        flavor_specs.PREFIX + role: GROUP['name']
        for role in flavor_specs.ROLES
    }
    sizes = (1, 2, 16)
    client.create_flavor(
        'shared', tiny_guest.MEMORY_MB, *sizes, specs=specs(asked, *sizes)
    )


@contextlib.contextmanager
def in_glance(control):
    """Have Glance keep new images in Nova's pool, and say where."""
    path = '/etc/glance/glance-api.conf'
    before = control.path(path).read_text()
    more = {
        'DEFAULT': {
            'enabled_backends': 'files:file,ceph:rbd',
            'show_image_direct_url': True,
        },
        'glance_store': {'default_backend': 'ceph'},
        'ceph': {
            'rbd_store_pool': POOL,
            'rbd_store_user': 'admin',
            'rbd_store_ceph_conf': _CONF,
            'rbd_thin_provisioning': True,
        },
    }

    def restart(text):
        control.stop('glance')
        control.write(path, text)
        control.start('glance', *control.program('glance'))
        control.wait_until_ready('glance', None)

    try:
        restart(before + settings.render(more))
        yield
    finally:
        restart(before)


def images(cloud, server_id):
    """Return the disks of a server that are in Nova's own pool."""
    prefix = f'{POOL}/{server_id}_'
    listed = cloud.ceph.images(POOL)
    return {n.removeprefix(prefix) for n in listed if n.startswith(prefix)}
