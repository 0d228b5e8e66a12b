"""The ``[serials]`` section."""

from oslo_config import cfg

GROUP = cfg.OptGroup('serials', title='Local disk serial numbers')

OPTS: list[cfg.Opt] = [
    cfg.StrOpt(
        'existing_instances',
        default='safe',
        choices=[
            (
                'safe',
                'Virtio disks, which had no identity, gain a serial. Other '
                'disks wait for "nova-serials disk adopt" or a rebuild.',
            ),
            ('all', 'Every disk gains a serial.'),
            (
                'none',
                'Every disk waits for "nova-serials disk adopt" or a rebuild.',
            ),
        ],
        help="""
Which local disks of an instance that is older than the driver gain a serial
at its next hard reboot.

On SCSI, SATA, IDE and USB a new serial replaces an identity that QEMU made up
and that the guest may rely on, for example in a /dev/disk/by-id path in fstab.

The choice is recorded for each disk when the driver first presents it. A later
change of this option does not affect that disk.
""",
    ),
]
