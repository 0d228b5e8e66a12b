"""``nova-serials volume orphans``."""

import argparse
import os

from oslo_config import cfg

from nova_serials import exceptions
from nova_serials.cmd import base
from nova_serials.cmd import tables
from nova_serials.host import nova_options
from nova_serials.servers import orphans
from nova_serials.volumes import api

_COLUMNS = ('name', 'group', 'size', 'instance', 'disk', 'state', 'reason')


def open_configured(config: cfg.ConfigOpts) -> api.Volumes:
    """Return the volumes as nova-compute sees them."""
    volumes = api.Volumes(config)
    if not volumes.groups.enabled:
        raise exceptions.Error(
            'This host has no disk groups; pass the --config-file that '
            'sets [disk_groups] groups_file'
        )
    if os.geteuid() != 0:
        raise exceptions.Error('Reading the drives needs root; use sudo')
    return volumes


class Orphans(base.Lister):
    """List the volumes that servers have left on this host.

    Only a volume in the state "orphan" can be erased; "reason" says why
    another is "kept" or "unsure". Nothing changes without --erase. Needs root.
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            '--erase',
            nargs='+',
            default=[],
            metavar='NAME',
            help='first erase these, which must be in the state "orphan"',
        )

    def take_action(self, args: argparse.Namespace) -> tables.Table:
        config = base.load_config(args)
        volumes = open_configured(config)
        instances_path = nova_options.instances_path(config)
        if args.erase:
            orphans.erase(volumes, instances_path, args.erase)
        return _COLUMNS, [
            (
                stray.volume.name,
                stray.volume.group,
                tables.size_cell(args, stray.volume.size),
                stray.owner.instance,
                stray.owner.disk,
                stray.state,
                stray.reason,
            )
            for stray in orphans.find(
                volumes, volumes.overview(), instances_path
            )
        ]
