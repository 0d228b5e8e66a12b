"""``nova-serials backup list`` and ``backup delete``."""

import argparse
from collections.abc import Callable
import contextlib
import datetime
import logging
import os
import time

from oslo_config import cfg

from nova_serials import exceptions
from nova_serials.backups import deleted
from nova_serials.backups import finding
from nova_serials.backups import record
from nova_serials.backups import repository
from nova_serials.backups import settings as options
from nova_serials.backups import watching
from nova_serials.cmd import base
from nova_serials.cmd import cells
from nova_serials.cmd import fleet
from nova_serials.cmd import orphans
from nova_serials.cmd import tables
from nova_serials.cmd import terminal
from nova_serials.db import cells as databases
from nova_serials.host import nova_options
from nova_serials.host import process
from nova_serials.identity import serial
from nova_serials.servers import backup_lock
from nova_serials.servers import disk_lists
from nova_serials.servers import display_names

LOG = logging.getLogger(__name__)

SERVER_HELP = "the server's name or id"
_COLUMNS = ('id', 'time', 'age', 'frozen', 'size', 'disks', 'host')
_FLEET_COLUMNS = ('server', 'name', 'host', 'interval', 'time', 'age')


def server_id(config: cfg.ConfigOpts, text: str) -> str:
    """Find a name in Nova's databases, or else among this host's servers."""
    if uuid := serial.canonical(text.strip()):
        return uuid
    if all_cells := _cells(config):
        uuids = {f.server.uuid for f in finding.named(all_cells, text)}
        where = 'The cloud'
    else:
        uuids = {u for u, name in _names_here(config).items() if name == text}
        where = 'This host'
    if not uuids:
        raise exceptions.Error(
            f'{where} has no server named {text[:255]!r}; give the id that '
            '"openstack server list" shows'
        )
    if len(uuids) > 1:
        raise exceptions.Error(
            'Several servers have that name; give one of these ids: '
            + ', '.join(sorted(uuids))
        )
    return uuids.pop()


class List(base.Lister):
    """List a server's backups, oldest first. Only whole ones are listed.

    With --all-hosts, list the age of every server's newest backup, from Nova's
    databases. That exits with 1 if a cell does not answer.
    """

    views = (
        tables.View(
            'id time age frozen size disks',
            wrapped='disks',
            empty='The server has no backups',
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
        which.add_argument('server', nargs='?', help=SERVER_HELP)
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
        expected = bool(noted and noted.id)
        return _COLUMNS, [
            (
                *(backup.id, *_when(args, backup.time), backup.frozen),
                tables.size_cell(args, sum(d.size for d in backup.disks)),
                *([disk.name for disk in backup.disks], backup.host),
            )
            for backup in repository.Repository(settings, uuid).backups(
                expected
            )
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
        parser.add_argument('server', help=SERVER_HELP)
        parser.add_argument(
            'ids', nargs='*', metavar='id', help='as "backup list" shows it'
        )
        parser.add_argument(
            '--all', action='store_true', help="all of the server's backups"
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
                return
            left = place.delete(doomed)
            if is_here:
                directory = os.path.join(settings.instances_path, uuid)
                with process.as_host_error():
                    record.note(directory, left[-1] if left else None)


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


def _watched(config: cfg.ConfigOpts) -> dict[str, str]:
    where = nova_options.instances_path(config), nova_options.host(config)
    return {s.uuid: s.name for s in watching.Folder(*where).load().servers}


def _names_here(config: cfg.ConfigOpts) -> dict[str, str]:
    """A domain has the name from its last start, and a new one is unlisted."""
    path, names = nova_options.instances_path(config), _watched(config)
    with contextlib.suppress(OSError):
        others = set(filter(serial.canonical, os.listdir(path))) - set(names)
        names |= display_names.read(config, others)
    return names


def _is_here(config: cfg.ConfigOpts, uuid: str) -> bool:
    if uuid in _watched(config):
        return True
    directory = os.path.join(nova_options.instances_path(config), uuid)
    return disk_lists.exists(directory) and bool(
        disk_lists.owned(orphans.open_configured(config).overview(), uuid)
    )


def _is_gone(
    config: cfg.ConfigOpts, settings: options.Settings, uuid: str
) -> bool:
    """Tell deleted from shelved, and refuse a server of another host."""
    if all_cells := _cells(config):
        found = finding.named(all_cells, uuid)
        for host, _ in found:
            if host:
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
