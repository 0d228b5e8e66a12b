"""A group of many drives and volumes, made faster than by its commands."""

import contextlib
import functools
import os
from unittest import mock

from benchmarks.harness import places
from nova_serials.groups.policies.lvm import lvmtags
from tests.rigs.drives import loop_devices
from tests.rigs.drives.loop_devices import run


def _populate_lvm(host, disks, counts, new_name):
    """Make the volumes in one write: lvcreate would take minutes."""
    backup = host.directory / 'metadata'
    options = ('--devices', ','.join(disks), '--file', backup, 'g')
    run('vgcfgbackup', *options)
    volumes = ''.join(
        f'v{pv}-{at} {{ id = "{pv:016}{at:016}" segment_count = 1\n'
        'status = ["READ", "WRITE", "VISIBLE"] flags = []\n'
        f'tags = ["{lvmtags.NAME}{name}"]\n'
        'segment1 { start_extent = 0 extent_count = 1 type = "striped"\n'
        f'stripe_count = 1 stripes = ["pv{pv}", {at}] }} }}\n'
        for pv, count in enumerate(counts)
        for at in range(count)
        for name in [new_name() if new_name else f'v{pv}-{at}']
    )
    head = backup.read_text().rpartition('}')[0]
    backup.write_text(f'{head}logical_volumes {{\n{volumes}}}\n}}\n')
    run('vgcfgrestore', *options)


def _fill(host, policy, disk_count, volume_count, new_name):
    (host.directory / 'lvm.conf').write_text('global { activation = 0 }')
    disks = [host.add_disk() for _ in range(disk_count)]
    counts = [
        len(range(n, volume_count, disk_count)) for n in range(disk_count)
    ]
    host.write_groups(g=(policy, disks))
    if policy == 'LVM':
        run('vgcreate', '--devices', ','.join(disks), '-s1m', 'g', *disks)
    assert not host.groups.apply().failures
    if policy == 'LVM':
        _populate_lvm(host, disks, counts, new_name)
    else:
        for disk, count in zip(disks, counts, strict=True):
            loop_devices.populate(disk, count, new_name)


@contextlib.contextmanager
def host(policy, drives, volumes, new_name=None):
    """Yield a host with the group "g". ``new_name(host)`` names a volume."""
    with (
        places.loop_host() as made,
        mock.patch.dict(os.environ, LVM_SYSTEM_DIR=str(made.directory)),
    ):
        namer = new_name and functools.partial(new_name, made)
        _fill(made, policy.upper(), drives, volumes, namer)
        yield made
