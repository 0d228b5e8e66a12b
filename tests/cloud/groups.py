"""Disk groups for the cloud's hosts, and the scheduler that they need."""

import contextlib

from tests.rigs import manual_settings
from tests.rigs.cloud import node
from tests.rigs.cloud import nova_node
from tests.rigs.drives import loop_devices

SCHEDULER = {
    'filter_scheduler': manual_settings.read('install', 'filter_scheduler')
}


@contextlib.contextmanager
def with_groups(host):
    """The same as ``configured``, with the restarts of nova-compute."""
    try:
        with configured(host) as drives:
            host.restart('nova-compute')
            yield drives
    finally:
        host.restart('nova-compute')


@contextlib.contextmanager
def configured(host, files=False, extra=None):
    """Give a host the groups "fast", "roomy" and "wide", for many servers.

    They are for the next nova-compute, which is stopped when the block ends.

    :param files: add the group "files", in the directory ``files``.
    :param extra: more settings for nova-compute.
    """
    with loop_devices.Host(host.directory / 'drives') as drives:
        on_drives = {
            'fast': ('RAW', [drives.add_disk(1100) for _ in range(3)]),
            'roomy': ('RAW', [drives.add_disk(2100, slow=True)]),
            'wide': ('RAW', [drives.add_disk(32 << 10)]),
        }
        drives.spare = drives.add_disk(2100)
        drives.files = drives.directory / 'files'
        in_files = {'files': ('HOST', [str(drives.files)])} if files else {}
        conf = host.path(nova_node.NOVA_CONF).read_text()
        options = drives.options
        # The locks and the records are where the manual has them.
        del options['lock_path']
        options['devices'] = ','.join(options['devices'])
        host.configure({'disk_groups': options, **(extra or {})})
        try:
            if files:
                # nova-compute claims drives, but marks no directory.
                drives.files.mkdir()
                drives.write_groups(**in_files)
                host.run('nova-serials', 'group', 'apply')
            drives.write_groups(**on_drives, **in_files)
            yield drives
        finally:
            host.write(nova_node.NOVA_CONF, conf)
            host.stop('nova-compute')


def wait_for_volumes(cloud, expected):
    """Wait until each host's volumes are in these groups, sorted."""

    def groups_on(name):
        listed = cloud.hosts[name].run(
            'nova-serials', 'volume', 'list', '-f', 'value', '-c', 'group'
        )
        return sorted(listed.stdout.split())

    node.wait_until(
        lambda: all(groups_on(h) == g for h, g in expected.items()),
        f'the volumes to be {expected}',
    )
