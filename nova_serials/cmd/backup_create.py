"""``nova-serials backup create``."""

import argparse
import datetime

from nova_serials.backups import requests
from nova_serials.cmd import base
from nova_serials.cmd import sizes
from nova_serials.cmd import tables
from nova_serials.host import nova_options


class Create(base.ShowOne):
    """Back up a server's grouped root and ephemeral disks now.

    The server may be running or stopped, and needs no backups in its flavor.
    Run it on the server's host, as root, while nova-compute runs. Ctrl-C
    cancels the backup, and so does any operation on the server.
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            'server', metavar='SERVER', help='the uuid or the name of a server'
        )

    def take_action(self, args: argparse.Namespace) -> tables.Item:
        config = base.load_config(args)
        with sizes.progress_bar('Backing up') as bar:

            def show(done: int, total: int) -> None:
                bar.total = total or None
                bar.update(done - bar.n)

            backup = requests.ask(
                nova_options.instances_path(config),
                nova_options.host(config),
                *(args.server, show),
            )
        when = datetime.datetime.fromtimestamp(
            backup.time, datetime.timezone.utc
        )
        shown = {
            'id': backup.id,
            'server': backup.server,
            'time': when.isoformat(timespec='seconds'),
            'frozen': backup.frozen,
            'disks': ', '.join(disk.name for disk in backup.disks),
            'size': sum(disk.size for disk in backup.disks),
        }
        return list(shown), list(shown.values())
