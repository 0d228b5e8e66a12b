"""``nova-serials backup create`` and ``backup restore``."""

import abc
import argparse
from collections.abc import Callable

from nova_serials.backups import manifest
from nova_serials.backups import requests
from nova_serials.backups import restoring
from nova_serials.cmd import base
from nova_serials.cmd import sizes
from nova_serials.cmd import tables
from nova_serials.cmd import terminal
from nova_serials.host import nova_options

_Progress = Callable[[int, int], None]


class _Request(base.ShowOne):
    #: What the progress bar says.
    doing: str
    #: What is said at the end, with the fields that are shown.
    done: str

    @abc.abstractmethod
    def ask(
        self, args: argparse.Namespace, path: str, host: str, show: _Progress
    ) -> manifest.Backup:
        """Have nova-compute do the work."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument('server', metavar='SERVER', help=base.SERVER_HELP)

    def take_action(self, args: argparse.Namespace) -> tables.Item:
        config = base.load_config(args)
        with sizes.progress_bar(self.doing) as bar:

            def show(done: int, total: int) -> None:
                bar.total = total or None
                bar.update(done - bar.n)

            backup = self.ask(
                args,
                nova_options.instances_path(config),
                nova_options.host(config),
                show,
            )
        size = sum(disk.size for disk in backup.disks)
        shown = {
            'id': backup.id,
            'server': backup.server,
            'time': restoring.when(backup),
            'frozen': backup.frozen,
            'disks': ', '.join(disk.name for disk in backup.disks),
            'size': tables.size_cell(args, size),
        }
        base.tell(args, self.done.format_map(shown))
        return list(shown), list(shown.values())


class Create(_Request):
    """Back up a server's grouped root and ephemeral disks now.

    The server may be running or stopped, and needs no backups in its flavor.
    Run it on the server's host, as root, while nova-compute runs. Ctrl-C
    cancels the backup, and so does any operation on the server.
    """

    doing = 'Backing up'
    done = 'Backed up server {server}'

    def ask(
        self, args: argparse.Namespace, path: str, host: str, show: _Progress
    ) -> manifest.Backup:
        return requests.ask(path, host, args.server, show)


class Restore(_Request):
    """Replace a stopped server's grouped disks with those of a backup.

    What the server has written since that backup is lost. The old disks stay
    until the new ones are whole, so their groups need room for both. Run it on
    the server's host, as root, while nova-compute runs. Ctrl-C cancels the
    restore, and so does any operation on the server.
    """

    doing = 'Restoring'
    done = 'Restored server {server} from backup {id}'

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            'id',
            nargs='?',
            help='as "backup list" shows it (default: the newest)',
        )
        parser.add_argument('--yes', action='store_true', help='do not ask')

    def take_action(self, args: argparse.Namespace) -> tables.Item:
        if not args.yes:
            loss = f'what server {args.server!r} has written since the backup'
            terminal.require_consent(
                f'This erases {loss}.', f'This would erase {loss}; add --yes'
            )
        return super().take_action(args)

    def ask(
        self, args: argparse.Namespace, path: str, host: str, show: _Progress
    ) -> manifest.Backup:
        return requests.ask_restore(path, host, args.server, args.id, show)
