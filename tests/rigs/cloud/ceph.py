"""A Ceph on the control node, which keeps its data in memory."""

import contextlib
import glob
import json
import os
import uuid

from tests.rigs.cloud import node
from tests.rigs.cloud import settings

POOL = 'vms'
_CONF = '/etc/ceph/ceph.conf'
_DEBIAN_MODULES = '/usr/lib/python3/dist-packages'


def _settings(fsid):
    off = ('auth_cluster', 'auth_service', 'auth_client')
    return {
        'global': {
            'fsid': fsid,
            'mon_host': settings.CONTROL,
            **{f'{name}_required': 'none' for name in off},
            'osd_objectstore': 'memstore',
            'memstore_device_bytes': 8 << 30,
            'osd_pool_default_size': 1,
            'osd_crush_chooseleaf_type': 0,
            'mon_allow_pool_size_one': True,
            'mgr_initial_modules': '',
            'log_file': '',
            'admin_socket': '',
        },
    }


def start(cloud):
    control, fsid = cloud.control, str(uuid.uuid4())
    for machine in cloud.nodes.values():
        machine.write(_CONF, settings.render(_settings(fsid)))
    homes = ('mon/ceph-a', 'osd/ceph-0', 'mgr/ceph-a')
    control.run('mkdir', '-p', *(f'/var/lib/ceph/{home}' for home in homes))
    control.run('ceph-mon', '--mkfs', '-i', 'a')
    control.start('ceph-mon', 'ceph-mon', '-f', '-i', 'a')
    control.wait_for_port('ceph-mon', 6789)
    control.run('ceph', 'osd', 'create')
    control.run('ceph-osd', '--mkfs', '-i', '0')
    control.start('ceph-osd', 'ceph-osd', '-f', '-i', '0')
    # Nova asks for the pool's size, which only the manager knows.
    control.start('ceph-mgr', 'ceph-mgr', '-f', '-i', 'a')
    control.run('ceph', 'osd', 'pool', 'create', POOL, '8')
    control.run('rbd', 'pool', 'init', POOL)

    def has_a_size():
        pools = json.loads(control.run('ceph', 'df', '-fjson').stdout)['pools']
        return any(
            p['name'] == POOL and p['stats']['max_avail'] for p in pools
        )

    control.wait_for('ceph-mgr', has_a_size)


def _give_modules(host):
    modules = host.directory / 'ceph-modules'
    modules.mkdir()
    for name in ('rados', 'rbd'):
        found = glob.glob(f'{_DEBIAN_MODULES}/{name}.*.so')
        if not found:
            raise node.CloudError(f'Ceph needs the package python3-{name}')
        (modules / os.path.basename(found[0])).symlink_to(found[0])
    host.variables = {'PYTHONPATH': str(modules)}


def use(host):
    """Let the next nova-compute keep its default disks on Ceph."""
    _give_modules(host)
    host.configure(
        {
            'libvirt': {
                'images_type': 'rbd',
                'images_rbd_pool': POOL,
                'images_rbd_ceph_conf': _CONF,
                'rbd_destroy_volume_retries': 2,
            }
        }
    )


@contextlib.contextmanager
def in_glance(control):
    """Have Glance keep new images in the pool, and say where."""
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
        # With -I, Python would not find Ceph's modules.
        argv = ['-P' if a == '-I' else a for a in control.program('glance')]
        control.start('glance', *argv)
        control.wait_until_ready('glance', None)

    _give_modules(control)
    try:
        restart(before + settings.render(more))
        yield
    finally:
        restart(before)


def images(cloud, server_id):
    """Return the disks of a server that are in the pool."""
    listed = cloud.control.run('rbd', 'ls', POOL).stdout.split()
    prefix = f'{server_id}_'
    return {n.removeprefix(prefix) for n in listed if n.startswith(prefix)}
