"""The ``[disk_groups]`` section."""

from oslo_config import cfg

GROUP = cfg.OptGroup('disk_groups', title="Groups of the host's own drives")

OPTS: list[cfg.Opt] = [
    cfg.StrOpt(
        'groups_file',
        sample_default='/etc/nova/disk-groups.yaml',
        help="""
The YAML or JSON file that sorts this host's drives into groups.

With no file there are no groups, and no drive is touched.
""",
    ),
    cfg.ListOpt(
        'node_labels',
        default=[],
        help="""
This host's labels, each as "key" or "key=value".

A group with a nodeLabel exists only on hosts that have the label. The label
kubernetes.io/hostname is always present, with the host's name as its value.
""",
    ),
    cfg.ListOpt(
        'devices',
        default=[],
        help="""
If set, only the disks that match one of these patterns are looked at.

The patterns are written as in the groups file. A group's drive that is left
out counts as missing. Use this to hide disks whose contents a tenant controls,
or when several compute services share one kernel.
""",
    ),
    cfg.ListOpt(
        'extra_local_transports',
        default=[],
        help="""
More ways of attaching a drive that count as local.

Only drives on a transport that is known to be local are claimed. "nova-serials
group plan" names the transport of a drive that it skips for this reason. Never
add one by which this host gets its Cinder volumes.
""",
    ),
    cfg.BoolOpt(
        'erase_ahead',
        default=True,
        help="""
Whether nova-compute zeroes the free space of new drives in the background.

Space is always zeroed before a server gets it. With this off, the first server
on a new drive waits for that. Deleted disks are erased in either case.
""",
    ),
    cfg.StrOpt(
        'lock_path',
        default='/run/nova-serials',
        help="""
The directory of the locks that keep changes to the drives apart.

Every process that manages the same drives must use the same directory, in a
container too. Only root may be able to write to it.
""",
    ),
]
