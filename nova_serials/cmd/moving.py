"""The commands that cordon drives, and move volumes off them."""

import argparse
from collections.abc import Iterator
import contextlib
import logging
import signal
from typing import Any

from nova_serials.cmd import base
from nova_serials.cmd import group
from nova_serials.cmd import sizes
from nova_serials.cmd import tables
from nova_serials.groups import errors
from nova_serials.groups import naming
from nova_serials.host import nova_options
from nova_serials.moves.drives import drain
from nova_serials.moves.drives import mover as movers

LOG = logging.getLogger(__name__)

_SIGNALS: dict[int, Any] = {
    signal.SIGTERM: signal.default_int_handler,
    signal.SIGHUP: signal.default_int_handler,
    # A stopped move would keep its server locked, and perhaps paused.
    signal.SIGTSTP: signal.SIG_IGN,
}


def add_rate_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--rate',
        metavar='SIZE',
        help='copy at most this much a second, from 1M up, such as 100M',
    )


@contextlib.contextmanager
def open_mover(args: argparse.Namespace) -> Iterator[movers.Mover]:
    """Yield a mover that shows its progress, and that a signal cancels."""
    rate = None
    if getattr(args, 'rate', None) is not None:
        rate = sizes.parse(args.rate.removesuffix('/s'))
        if not 0 < rate < 1 << 50:
            raise errors.InvalidRequest('The rate must be from 1M to 1023T')
    volumes, config = group.open_volumes(args), base.load_config(args)
    with contextlib.ExitStack() as stack:
        for number, handler in _SIGNALS.items():
            # nohup has asked to continue without the terminal.
            if signal.getsignal(number) != signal.SIG_IGN:
                before = signal.signal(number, handler)
                stack.callback(signal.signal, number, before)
        bar = stack.enter_context(sizes.progress_bar())

        def show(doing: str, done: int, total: int) -> None:
            if not bar.disable and bar.desc != doing:
                bar.set_description_str(doing, refresh=False)
                bar.reset(total)
            bar.update(done - bar.n)

        try:
            yield movers.Mover(
                volumes,
                nova_options.instances_path(config),
                nova_options.libvirt_uri(config),
                rate,
                show,
            )
        except KeyboardInterrupt:
            bar.close()
            LOG.warning(
                'Cancelled, with no data lost; run it again to continue'
            )
            raise


class _OnDrive(group.Command):
    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument('disk', help=group.DRIVE_HELP)


class Cordon(_OnDrive):
    """Keep new volumes and replicas off a drive. It keeps those that it has.

    The mark is on the drive, or in the host's record if the drive fails
    writes. "group show" shows it. The scheduler no longer counts the drive's
    free space. Needs root.
    """

    def take_action(self, args: argparse.Namespace) -> None:
        group.open_volumes(args).groups.cordon(args.disk)
        base.tell(args, f'Cordoned {args.disk}')


class Uncordon(_OnDrive):
    """Let a cordoned drive take new volumes again. Needs root."""

    def take_action(self, args: argparse.Namespace) -> None:
        groups = group.open_volumes(args).groups
        groups.cordon(args.disk, cordoned=False)
        base.tell(args, f'Uncordoned {args.disk}')


class Retest(_OnDrive):
    """Use a "failing" drive again, if it takes a write now.

    Run this after you have repaired the cause, such as a cable. What was
    deleted on the drive can then be erased. A cordon stays. Needs root.
    """

    def take_action(self, args: argparse.Namespace) -> None:
        group.open_volumes(args).groups.retest(args.disk)
        base.tell(args, f'Tested {args.disk}; it takes writes')


class Drain(_OnDrive, base.Lister):
    """Cordon a drive, and move every volume and replica off it.

    Servers keep running. It first names what will not fit, and it skips a
    volume that it cannot move. Ctrl-C cancels the present move; run it again
    to continue. The result is "moved", "stays", "gone" (deleted meanwhile) or,
    in a dry run, "planned". Needs root, and exits with 1 if anything stays.
    """

    views = (
        tables.View(
            'name result to reason',
            wrapped='to reason',
            empty='Found no volumes to move',
        ),
    )

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            '--dry-run',
            action='store_true',
            help='only show where each volume would go',
        )
        add_rate_argument(parser)

    def take_action(self, args: argparse.Namespace) -> tables.Table:
        action = drain.plan if args.dry_run else drain.run
        with open_mover(args) as mover:
            outcomes = list(action(mover, args.disk))
            unerasable = drain.unerasable(mover, args.disk)
        self.exit_code = int(any(o.result == drain.STAYS for o in outcomes))
        if not args.dry_run:
            moved = sum(o.result == drain.MOVED for o in outcomes)
            base.tell(
                args,
                f'Cordoned {args.disk}, and moved {moved} of its '
                f'{len(outcomes)} volumes',
            )
        if unerasable:
            LOG.warning('%s', unerasable)
        elif not (self.exit_code or args.dry_run):
            LOG.warning(
                '%s has no volumes now. To take it out, see "nova-serials '
                'group release --help"',
                args.disk,
            )
        rows = []
        for outcome in outcomes:
            owner = naming.owner_of(outcome.name)
            rows.append(
                (
                    outcome.name,
                    owner.instance if owner else None,
                    tables.size_cell(args, outcome.size),
                    outcome.result,
                    ','.join(outcome.disks) or None,
                    outcome.reason,
                )
            )
        return ('name', 'server', 'size', 'result', 'to', 'reason'), rows
