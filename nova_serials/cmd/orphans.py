"""``nova-serials volume orphans``."""

import argparse
import logging
import os

from oslo_config import cfg

from nova_serials import exceptions
from nova_serials.cmd import base
from nova_serials.cmd import tables
from nova_serials.host import nova_options
from nova_serials.servers import orphans
from nova_serials.volumes import api

LOG = logging.getLogger(__name__)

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

    On a shared group it lists those of the whole cloud whose server is gone.
    For that, the configuration must name Nova's API database. Exits with 1 if
    a cell or a shared group does not answer.
    """

    views = (
        tables.View(
            'name size state reason',
            wrapped='reason',
            empty='Found no volumes that servers have left',
        ),
    )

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
        if args.erase:
            orphans.erase(volumes, self._find(config, volumes), args.erase)
            base.tell(args, f'Erased {", ".join(args.erase)}')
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
            for stray in self._find(config, volumes)
        ]

    def _find(
        self, config: cfg.ConfigOpts, volumes: api.Volumes
    ) -> list[orphans.Stray]:
        instances_path = nova_options.instances_path(config)
        found = list(orphans.find(volumes, volumes.overview(), instances_path))
        if volumes.shared.groups:
            # A host with no shared group need not load the database's code.
            from nova_serials.cmd import cells
            from nova_serials.servers import shared_orphans

            try:
                every = cells.every(config)
                found += shared_orphans.find(volumes, every) if every else []
            except exceptions.Error as error:
                LOG.error('Cannot look in the shared groups: %s', error)
                self.exit_code = 1
        return found
