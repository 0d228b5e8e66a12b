"""``nova-serials secret``."""

import argparse
import logging

from nova_serials import exceptions
from nova_serials.cmd import group
from nova_serials.cmd import moving
from nova_serials.cmd import tables
from nova_serials.groups import naming
from nova_serials.moves import rotating
from nova_serials.volumes import keys

LOG = logging.getLogger(__name__)


class Rotate(group.Lister):
    """Give this host a new secret for its encrypted volumes.

    Servers keep running, and no data is copied. Back up the new secret
    afterwards: the old one opens nothing. If this is interrupted, or a volume
    has to wait, the host keeps both secrets; run it again to finish. The
    result is "rotated", "unchanged" or "waits". The secret of a group on Ceph
    stays. Needs root and cryptsetup, and exits with 1 if a volume waits.
    """

    views = (
        tables.View(
            'name result reason',
            wrapped='reason',
            empty='Found no encrypted volumes to change',
        ),
    )

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            '--new-secret',
            metavar='FILE',
            help='take the secret in this file, which you have backed up '
            'already (default: a random one)',
        )

    def take_action(self, args: argparse.Namespace) -> tables.Table:
        new = None if args.new_secret is None else _read(args.new_secret)
        # The secret is that of every group on the drives.
        args.unlisted = True
        with moving.open_mover(args) as mover:
            report = rotating.rotate(mover, new)
            path = keys.path_of(mover.volumes.groups.state_path)
        if report.needless:
            LOG.warning('%s, so nothing was changed', report.needless)
        elif report.finished:
            LOG.warning('Rotated the secret. Back up %s now', path)
        else:
            self.exit_code = 1
            LOG.error(
                'Some volumes still need the old secret; run this again when '
                'their reasons are gone. Until then, back up both %s and %s',
                *(path, path + keys.NEW_SUFFIX),
            )
        for copy in report.out_of_reach:
            LOG.warning(
                'The old secret may still open a discarded copy: %s. Destroy '
                'that drive',
                copy,
            )
        rows = []
        for outcome in report.outcomes:
            owner = naming.owner_of(outcome.name)
            server = owner.instance if owner else None
            rows.append((outcome.name, server, outcome.result, outcome.reason))
        return ('name', 'server', 'result', 'reason'), rows


def _read(path: str) -> keys.Secret:
    try:
        return keys.read(
            path, 'The new secret', 'create it as the manual says'
        )
    except OSError as error:
        raise exceptions.Error(
            f'Cannot read the new secret in {path}: {error.strerror}'
        ) from None
