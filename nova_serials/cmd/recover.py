"""``nova-serials disk recover``."""

import argparse
import logging

from nova_serials import exceptions
from nova_serials.cmd import base
from nova_serials.cmd import tables
from nova_serials.cmd import terminal
from nova_serials.host import nova_options
from nova_serials.moves.hosts import offers

LOG = logging.getLogger(__name__)


class Recover(base.ShowOne):
    """Finish or undo a migration or a resize that broke off.

    nova-compute does that by itself, unless it needs the other host and cannot
    ask it. Then this command shows what each host has, and what can be done
    without the other one. "loss" says what that costs. Agree only if the other
    host is beyond repair, and is switched off.

    Run it on either host of the move, as root, while nova-compute runs. It
    exits with 1 if the move has not ended, except in a dry run.
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument('server', metavar='SERVER', help=base.SERVER_HELP)
        choice = parser.add_mutually_exclusive_group()
        choice.add_argument(
            '--dry-run', action='store_true', help='only show the plan'
        )
        choice.add_argument(
            '--yes',
            action='store_true',
            help='accept the loss that the plan names, without being asked',
        )

    def run(self, parsed_args: argparse.Namespace) -> int:
        super().run(parsed_args)
        self.app.stdout.flush()
        if not parsed_args.dry_run:
            self._carry_out(parsed_args.yes)
        return 0

    def take_action(self, args: argparse.Namespace) -> tables.Item:
        config = base.load_config(args)
        self._client = offers.Client(
            nova_options.instances_path(config), nova_options.host(config)
        )
        offer = self._offer = self._client.offer(args.server)
        steps: str | list[str] = list(offer.steps)
        if args.formatter not in ('json', 'yaml'):
            steps = '; '.join(steps) or 'wait'
        shown = {
            'server': offer.server,
            'migration': offer.migration,
            'move': offer.move,
            'state': offer.state,
            'this_host_has': offer.here,
            'other_host_has': offer.there,
            'current_copy': offer.current,
            'reason': offer.reason,
            'steps': steps,
            'loss': offer.loss,
            'needs_consent': offer.needs_word,
        }
        return list(shown), list(shown.values())

    def _carry_out(self, yes: bool) -> None:
        offer = self._offer
        if not offer.digest:
            raise exceptions.Error(f'Nothing was done. {offer.reason}')
        if offer.needs_word and not yes:
            terminal.require_consent(
                offer.loss,
                'Nothing was done, since this plan needs your consent; read '
                'its "loss", and add --yes',
            )
        try:
            status = self._client.accept(offer)
        except KeyboardInterrupt:
            LOG.warning('nova-compute continues with the plan')
            raise
        if not status.ended:
            raise exceptions.Error(
                'The move has not ended yet, and nova-compute continues with '
                f'it. {status.obstacle}'.strip()
            )
        LOG.warning('The move has ended on this host')
