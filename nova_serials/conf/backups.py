"""The ``[backups]`` section."""

from oslo_config import cfg

GROUP = cfg.OptGroup('backups', title='Backups of grouped disks')

OPTS: list[cfg.Opt] = [
    cfg.StrOpt(
        'repository',
        secret=True,
        help="""
Where restic keeps the backups. Without it, this host takes none.

Give a directory, such as /mnt/backups, or a place as restic writes it, such as
s3:https://s3.example.com/bucket, swift:container:/nova or
sftp:user@host:/srv/backups. Each server gets a repository of its own below it.
It must be the same on all hosts.
""",
    ),
    cfg.StrOpt(
        'password_file',
        help="""
The file with the password that encrypts the backups.

It must be the same on all hosts, and nova-compute's user must be able to read
it. Keep a copy elsewhere: without it, no backup can be read.
""",
    ),
    cfg.StrOpt(
        'environment_file',
        help="""
A file of NAME=VALUE lines, which restic gets as environment variables.

Use it for the credentials of S3 or Swift, such as AWS_ACCESS_KEY_ID and
AWS_SECRET_ACCESS_KEY.
""",
    ),
    cfg.IntOpt(
        'keep',
        default=7,
        min=1,
        help="""
How many backups of each server to keep.
""",
    ),
    cfg.IntOpt(
        'rate_mb',
        default=0,
        min=0,
        help="""
How many MiB a backup may send in a second. 0 sets no limit.

It does not limit reading the disk, or a restore. Those keep to the host's
share of the drive.
""",
    ),
    cfg.IntOpt(
        'at_once',
        default=2,
        min=1,
        help="""
How many scheduled backups this host takes at the same time.
""",
    ),
    cfg.IntOpt(
        'scratch_gb',
        default=32,
        min=1,
        help="""
How many GiB one backup may use in [libvirt] snapshots_directory.

That room holds the old contents of what the guest overwrites meanwhile. If it
needs more, the backup fails and the guest is not harmed.
""",
    ),
    cfg.FloatOpt(
        'keep_deleted_days',
        default=7,
        min=0,
        max=36500,
        help="""
How many days the backups of a deleted server stay.
""",
    ),
    cfg.IntOpt(
        'timeout',
        default=300,
        min=1,
        help="""
After how many seconds with no progress a backup or a restore fails.
""",
    ),
]
