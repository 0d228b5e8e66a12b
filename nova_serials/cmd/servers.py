"""The server, or the server's disk, that a command on a host is given."""

import argparse
import contextlib
import functools
import json
import os

from oslo_config import cfg

from nova_serials import exceptions
from nova_serials.backups import watching
from nova_serials.cmd import base
from nova_serials.host import nova_options
from nova_serials.identity import serial
from nova_serials.identity import server_names
from nova_serials.moves.hosts import relay
from nova_serials.servers import disk_lists
from nova_serials.servers import display_names

_ANSWER_SECONDS = 30


def on_this_host(config: cfg.ConfigOpts, text: str) -> str:
    """Return a server's id. A name is looked up with no database."""
    named = functools.partial(_named, config)
    return server_names.resolve(text, named, 'This host')


def watched(config: cfg.ConfigOpts) -> dict[str, str]:
    """Return the names of this host's servers that have backups, by id."""
    where = nova_options.instances_path(config), nova_options.host(config)
    return {s.uuid: s.name for s in watching.Folder(*where).load().servers}


def _named(config: cfg.ConfigOpts, name: str) -> list[str]:
    """Only nova-compute knows of a rename since the server's last start."""
    path, host = nova_options.instances_path(config), nova_options.host(config)
    line = relay.first_line(relay.NAMED, host=host, name=name)
    with (
        contextlib.suppress(exceptions.Error, OSError, ValueError),
        relay.connected(path, line, _ANSWER_SECONDS, host) as (_, answers),
    ):
        return list(json.loads(answers.readline()))
    names = watched(config)
    with contextlib.suppress(OSError):
        others = set(filter(serial.canonical, os.listdir(path))) - set(names)
        names |= display_names.read(config, others)
    return [uuid for uuid in names if names[uuid] == name]


def add_volume_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'name',
        help='a name from "volume list"; or, with a disk after it, '
        + base.SERVER_HELP,
    )
    parser.add_argument(
        'disk',
        nargs='?',
        help='the disk of that server: "disk" (its root), "disk.eph0", '
        '"disk.swap" or another from "disk list"',
    )


def volume(args: argparse.Namespace) -> str:
    """Name the volume that ``add_volume_arguments`` asked for."""
    if args.disk is None:
        return str(args.name)
    config = base.load_config(args)
    uuid = on_this_host(config, args.name)
    home = os.path.join(nova_options.instances_path(config), uuid)
    disks = disk_lists.load(home)
    if not disks:
        raise exceptions.Error(
            f'Server {uuid} has no grouped disk on this host; "nova-serials '
            f'disk list {uuid} --long" shows its host and its groups'
        )
    if args.disk not in disks:
        raise exceptions.Error(
            f'Server {uuid} has no grouped disk {args.disk!r}; give one of '
            f'these: {", ".join(sorted(disks))}'
        )
    return disks[args.disk].name
