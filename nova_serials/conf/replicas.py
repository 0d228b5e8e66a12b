"""The ``[replicas]`` section."""

from oslo_config import cfg

GROUP = cfg.OptGroup('replicas', title='Mirrored volumes')

OPTS: list[cfg.Opt] = [
    cfg.StrOpt(
        'on_quorum_loss',
        default='continue',
        choices=[
            ('continue', 'Record a warning, and go on with what is left.'),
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
        default='/var/lib/nova-serials',
        help="""
The directory of this host's copy of each mirrored volume's record.

The replicas hold the record too, and a lost copy is restored from them. The
directory must not be shared between hosts, and only root may be able to write
to it.
""",
    ),
]
