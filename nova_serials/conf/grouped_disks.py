"""The ``[grouped_disks]`` section."""

from oslo_config import cfg

GROUP = cfg.OptGroup('grouped_disks', title="Instances' disks on disk groups")

OPTS: list[cfg.Opt] = [
    cfg.StrOpt(
        'links_path',
        default='/run/nova-serials-disks',
        help="""
The directory of the links by which domains name their grouped disks.

It must be the same on every host, libvirt must see it, and a reboot must empty
it, since the kernel may then give a device's name to another volume. Only root
may be able to write to it.
""",
    ),
    cfg.BoolOpt(
        'migration_network_is_encrypted',
        default=False,
        help="""
Whether the network of live migrations is encrypted, as by IPsec or WireGuard.

QEMU sends an encrypted disk's data in plain text, unless [libvirt]
live_migration_with_native_tls is set. With neither option, this host refuses
to migrate a server with such a disk live.
""",
    ),
    cfg.StrOpt(
        'receive_command',
        default='nova-serials volume receive',
        help="""
What a cold migration or a resize runs on its destination, over SSH.

Give the full path if the command is not on the PATH of Nova's SSH user, and
add --config-file if instances_path is set in a file in an unusual place.
""",
    ),
    cfg.IntOpt(
        'snapshot_floor_mb',
        default=2048,
        min=0,
        help="""
How many MiB must stay free in [libvirt] snapshots_directory.

A snapshot of a grouped root that would leave less is stopped and fails. The
server is not harmed.
""",
    ),
    cfg.FloatOpt(
        'weight_multiplier',
        default=1.0,
        help="""
How much DiskGroupWeigher counts beside the scheduler's other weighers.

It puts the hosts in the order of their schedulerStrategy, and each place in
that order is worth 10 times this value. 0 leaves the choice to the other
weighers, and a negative value reverses the order. The aggregate property
disk_group_weight_multiplier overrides it.
""",
    ),
]
