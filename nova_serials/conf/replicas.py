"""The ``[replicas]`` section."""

from oslo_config import cfg

GROUP = cfg.OptGroup('replicas', title='Mirrored volumes')

STATE_PATH = '/var/lib/nova-serials'

OPTS: list[cfg.Opt] = [
    cfg.StrOpt(
        'on_quorum_loss',
        default='continue',
        choices=[
            ('continue', 'Record a warning, and continue with what is left.'),
            (
                'pause',
                'Also hold every write until enough replicas are healthy.',
            ),
        ],
        help="""
What to do when a volume has fewer healthy replicas than its consistency
factor.

Linux md has no quorum of its own, so "nova-serials replica watch" must run,
and writes are still acknowledged until it has noticed. With "pause", one dead
drive stops a two-way mirror.
""",
    ),
    cfg.StrOpt(
        'state_path',
        default=STATE_PATH,
        help="""
The directory of this host's records: of its drives, and of each mirrored
volume.

Every host with disk groups uses it. The records name what was lost with a
drive, and are made again from the drives that are present. The directory must
not be shared between hosts or compute services, and only root may be able to
write to it.

It also holds the secret of the encrypted volumes, which cannot be made again.
Back that file up.

If the default directory would be lost with its container, and /var/lib/libvirt
would not, the records go to /var/lib/libvirt/nova-serials.
""",
    ),
    cfg.StrOpt(
        'on_missing_replica',
        default='wait',
        choices=[
            ('wait', 'Wait for the drive, or for "replica start --force".'),
            ('start', 'Start from the others. The last writes may be lost.'),
        ],
        help="""
What to do when a volume is started after a crash, and a replica is missing
that may hold newer data.

A volume that was stopped cleanly starts in either case.
""",
    ),
    cfg.IntOpt(
        'check_interval_days',
        default=30,
        min=0,
        help="""
How often "nova-serials replica watch" compares the replicas of each volume.

It reads one volume at a time on each drive, at idle priority. 0 turns the
checks off.
""",
    ),
]
