"""``nova-serials backup list`` and ``backup delete``."""

import argparse
from collections.abc import Callable
import contextlib
import datetime
import logging
import os
import re
import time

from oslo_config import cfg

from nova_serials import exceptions
from nova_serials.backups import deleted
from nova_serials.backups import finding
from nova_serials.backups import record
from nova_serials.backups import repository
from nova_serials.backups import settings as options
from nova_serials.cmd import base
from nova_serials.cmd import cells
from nova_serials.cmd import fleet
from nova_serials.cmd import orphans
from nova_serials.cmd import servers
from nova_serials.cmd import tables
from nova_serials.cmd import terminal
from nova_serials.db import cells as databases
from nova_serials.disks import directory
from nova_serials.host import nova_options
from nova_serials.host import process
from nova_serials.identity import server_names
from nova_serials.servers import backup_lock
from nova_serials.servers import disk_lists

LOG = logging.getLogger(__name__)

_COLUMNS = ('id', 'time', 'age', 'frozen', 'size', 'disks', 'host')
_FLEET_COLUMNS = ('server', 'name', 'host', 'interval', 'time', 'age')


def server_id(config: cfg.ConfigOpts, text: str) -> str:
    """Find a name in Nova's databases, or else among this host's servers."""
    # An id needs no database, not even the API's.
    if uuid := server_names.as_id(text):
        return uuid
    if all_cells := _cells(config):
        return directory.Directory(all_cells).resolve(text)
    return servers.on_this_host(config, text)


class List(base.Lister):
    """List a server's backups, oldest first. Only whole ones are listed.

    With --all-hosts, list the age of every server's newest backup, from Nova's
    databases. That exits with 1 if a cell does not answer.
    """

    views = (
        tables.View(
            'id time age frozen size disks',
            wrapped='disks',
            empty='Found no backup of the server',
        ),
        tables.View(
            'server name host age overdue',
            wrapped='name',
            empty='No server has backups, or should have',
            option='all_hosts',
        ),
    )

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        which = parser.add_mutually_exclusive_group(required=True)
        which.add_argument('server', nargs='?', help=base.SERVER_HELP)
        which.add_argument(
            '--all-hosts',
            action='store_true',
            help='list every server that has backups, or should have',
        )
        cells.add_arguments(parser)

    def take_action(self, args: argparse.Namespace) -> tables.Table:
        if args.all_hosts:
            return self._fleet(args)
        if args.connection:
            raise exceptions.Error('--connection needs --all-hosts')
        config = base.load_config(args)
        settings = options.require(config)
        uuid = server_id(config, args.server)
        noted = record.noted(os.path.join(settings.instances_path, uuid))
        place = repository.Repository(settings, uuid)
        found = place.backups(expected=bool(noted and noted.id))
        if not (found or place.has_place()):
            LOG.warning(
                '%s is not set up for backups, so this list may be wrong; '
                'mount it, or run "nova-serials doctor" if it is new',
                options.masked(settings.place),
            )
        return _COLUMNS, [
            (
                *(backup.id, *_when(args, backup.time), backup.frozen),
                tables.size_cell(args, sum(d.size for d in backup.disks)),
                *([disk.name for disk in backup.disks], backup.host),
            )
            for backup in found
        ]

    def _fleet(self, args: argparse.Namespace) -> tables.Table:
        found, gaps = finding.every(cells.find(args))
        for gap in gaps:
            LOG.error('%s', gap)
        self.exit_code = int(bool(gaps))
        return (*_FLEET_COLUMNS, 'overdue'), [
            (
                *(server.uuid, server.name, host),
                server.interval and fleet.age_cell(args, server.interval),
                *_when(args, server.newest),
                # A server with no host does not change.
                bool(host) and server.is_overdue(time.time()),
            )
            for host, server in found
        ]


class Delete(base.Command):
    """Delete backups of a server, with the data that no other one needs.

    Run it as root on the server's host. For a server that is shelved or
    deleted, run it where the configuration names Nova's database.
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument('server', help=base.SERVER_HELP)
        parser.add_argument(
            'ids', nargs='*', metavar='id', help='as "backup list" shows it'
        )
        parser.add_argument(
            '--all', action='store_true', help="all of the server's backups"
        )
        parser.add_argument(
            '--lost',
            action='store_true',
            help="on any host, if the server's host or these backups are "
            'lost: only have restores pass over them',
        )
        parser.add_argument('--yes', action='store_true', help='do not ask')

    def take_action(self, args: argparse.Namespace) -> None:
        if bool(args.ids) == args.all:
            raise exceptions.Error(
                'Give either the ids that "backup list" shows, or --all'
            )
        config = base.load_config(args)
        settings = options.require(config)
        uuid = server_id(config, args.server)
        if args.lost:
            _drop(args, settings, uuid, nova_options.host(config))
            return
        is_here = _is_here(config, uuid)
        is_gone = not is_here and _is_gone(config, settings, uuid)
        known = repository.Repository(settings, uuid).backups(expected=True)
        ids = {each.id for each in known}
        if unknown := set(args.ids) - ids:
            raise exceptions.Error(
                f'Server {uuid} has no backup {min(unknown)!r}; see '
                '"nova-serials backup list"'
            )
        doomed = set(args.ids) or ids
        if doomed == ids and not args.yes:
            terminal.require_consent(
                f'This leaves server {uuid} with no backup.',
                f'This would leave server {uuid} with no backup; add --yes',
            )
        with contextlib.ExitStack() as stack:
            check: Callable[[], object] = object
            if is_here:
                volumes = orphans.open_configured(config)
                check = stack.enter_context(backup_lock.held(volumes, uuid))
            place = repository.Repository(settings, uuid, check)
            if is_gone and args.all:
                place.destroy()
                base.tell(args, f'Deleted every backup of server {uuid}')
                return
            if not is_here and known and known[-1].id in doomed:
                # A shelved server has no host that could change its record.
                place.drop([known[-1].id], nova_options.host(config))
            left = place.delete(doomed)
            if is_here:
                home = os.path.join(settings.instances_path, uuid)
                with process.as_host_error():
                    record.note(home, left[-1] if left else None)
        if doomed:
            what = ', '.join(sorted(doomed))
            base.tell(args, f'Deleted these backups of server {uuid}: {what}')
        else:
            base.tell(args, f'Server {uuid} has no backups')


def _drop(
    args: argparse.Namespace, settings: options.Settings, uuid: str, host: str
) -> None:
    if args.all or not all(re.fullmatch('[0-9a-f]{8}', x) for x in args.ids):
        raise exceptions.Error(
            '--lost needs the id of each backup, as "backup list" or the '
            "server's fault shows it"
        )
    if not args.yes:
        loss = f'server {uuid} with older data, or with blank disks'
        terminal.require_consent(
            f'A restore then leaves {loss}.',
            f'A restore would then leave {loss}; add --yes',
        )
    repository.Repository(settings, uuid).drop(args.ids, host)
    what = ', '.join(args.ids)
    base.tell(args, f'Gave up these backups of server {uuid}: {what}')


def _when(
    args: argparse.Namespace, instant: float | None
) -> tuple[str | None, int | tables.Shown | None]:
    if instant is None:
        return None, None
    utc = datetime.datetime.fromtimestamp(instant, datetime.timezone.utc)
    age = fleet.age_cell(args, int(time.time() - instant))
    return f'{utc:%Y-%m-%dT%H:%M:%SZ}', age


def _cells(config: cfg.ConfigOpts) -> list[databases.Cell]:
    """A compute host seldom reaches a database."""
    databases.register_database_opts(config)
    try:
        databases.api_database(config)
    except exceptions.Error:
        return []
    return cells.every(config)


def _is_here(config: cfg.ConfigOpts, uuid: str) -> bool:
    if uuid in servers.watched(config):
        return True
    home = os.path.join(nova_options.instances_path(config), uuid)
    return disk_lists.exists(home) and bool(
        disk_lists.owned(orphans.open_configured(config).overview(), uuid)
    )


def _is_gone(
    config: cfg.ConfigOpts, settings: options.Settings, uuid: str
) -> bool:
    """Tell deleted from shelved, and refuse a server of another host."""
    if all_cells := _cells(config):
        found = directory.Directory(all_cells).locate([uuid])
        if found and (host := found[uuid].instance.host):
            raise exceptions.Error(
                f'Server {uuid} is on {host}; run this there'
            )
        return not found
    if uuid in (each.server for each in deleted.Deleted(settings).entries()):
        return True
    raise exceptions.Error(
        f'Server {uuid} is not on this host; run this on its host, or give a '
        '--config-file that sets connection in [api_database]'
    )
