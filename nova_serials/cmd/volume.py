"""The ``volume`` commands."""

import argparse
from collections.abc import Sequence
import fractions
import logging
import math
import re
from typing import Any

import tqdm

from nova_serials.cmd import base
from nova_serials.cmd import group
from nova_serials.groups import document
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import spec as specs
from nova_serials.servers import disk_lists
from nova_serials.servers import lost_disks
from nova_serials.volumes import snapshot

LOG = logging.getLogger(__name__)

_COLUMNS = (
    'name',
    'group',
    'device',
    'disk',
    'size',
    'exclusive',
    'state',
    'replicas',
    'server',
    'server_disk',
)
_SIZE = re.compile(r'([0-9]{1,20}(?:\.[0-9]{1,20})?) *(?:([KMGTP])I?)?(B?)')
_SIZE_HELP = (
    "the volume's whole size, such as 100M, 10G or 10GiB; all units are "
    'binary, and it is rounded up to a MiB'
)


def parse_size(text: str) -> int:
    """Return a size in bytes, rounded up to a whole MiB."""
    match = _SIZE.fullmatch(text.strip().upper())
    if not match:
        raise errors.InvalidRequest(
            f'Invalid size {document.quote(text)}; write it as 100M, 10G or '
            '10GiB'
        )
    number, unit, in_bytes = match.groups()
    power = 'KMGTP'.index(unit) + 1 if unit else 0
    exact = fractions.Fraction(number) * 1024**power
    if not (unit or in_bytes) and 0 < exact < model.MIB:
        raise errors.InvalidRequest(
            f'The size {number} has no unit; write {number}M or {number}G'
        )
    size: int = math.ceil(exact / model.MIB) * model.MIB
    if size != exact:
        LOG.warning('Rounding %s up to %d MiB', text, size // model.MIB)
    return size


def _row(args: argparse.Namespace, volume: snapshot.Volume) -> Sequence[Any]:
    owner = disk_lists.owner_of(volume.name)
    return (
        volume.name,
        volume.group,
        volume.device,
        ','.join(volume.disks) or None,
        group.size_cell(args, volume.size),
        volume.exclusive,
        volume.state,
        volume.replicas,
        owner.instance if owner else None,
        owner.disk if owner else None,
    )


class _Sizing(base.ShowOne):
    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        group.add_arguments(parser)
        parser.add_argument(
            'name',
            help="the volume's name: letters, digits, '-', '_' and '.'",
        )
        parser.add_argument('--size', required=True, help=_SIZE_HELP)
        return parser


class Create(_Sizing):
    """Create a volume of zeros, unless the same one exists already.

    This is for your own use: Nova makes the volumes of servers itself. Space
    that is not zeroed yet is zeroed first, which can take long on a hard disk.
    Needs root.
    """

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            '--group', required=True, help='a group from "group list"'
        )
        parser.add_argument(
            '--exclusive',
            action='store_true',
            help='take an empty drive of a RAW group, and share it with '
            'nothing',
        )
        parser.add_argument(
            '--replicas',
            type=int,
            metavar='N',
            help='mirror it on 1 to 5 drives; with 1, more can be added later',
        )
        return parser

    def take_action(
        self, parsed_args: argparse.Namespace
    ) -> tuple[Sequence[str], Sequence[Any]]:
        volumes = group.open_volumes(parsed_args)
        volume = volumes.ensure(
            specs.VolumeSpec(
                parsed_args.name,
                parsed_args.group,
                parse_size(parsed_args.size),
                parsed_args.exclusive,
                parsed_args.replicas,
            )
        )
        return _COLUMNS, _row(parsed_args, volume)


class Extend(_Sizing):
    """Grow a volume to a new size, even while it is in use.

    A volume cannot shrink, and a RAW volume grows only into the free space
    right after it. To grow a server's disk, resize the server. Needs root.
    """

    def take_action(
        self, parsed_args: argparse.Namespace
    ) -> tuple[Sequence[str], Sequence[Any]]:
        volumes = group.open_volumes(parsed_args)
        volume = volumes.extend(parsed_args.name, parse_size(parsed_args.size))
        return _COLUMNS, _row(parsed_args, volume)


class Recreate(base.ShowOne):
    """Replace a lost volume with a blank one of the same size and kind.

    The old data is never used again, even if its drive comes back. An LVM
    group also releases its missing drives, if they hold nothing else. A
    server's disk keeps its serial, and nova-compute formats it at the next
    start or hard reboot. A lost root disk needs a rebuild instead. Needs root.
    """

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        group.add_arguments(parser)
        parser.add_argument('name', help='a volume that is listed as lost')
        return parser

    def take_action(
        self, parsed_args: argparse.Namespace
    ) -> tuple[Sequence[str], Sequence[Any]]:
        volumes = group.open_volumes(parsed_args)
        volume = lost_disks.recreate(volumes, parsed_args.name)
        if owner := disk_lists.owner_of(volume.name):
            LOG.warning(
                'Now start or hard reboot server %s, to give it the disk',
                owner.instance,
            )
        return _COLUMNS, _row(parsed_args, volume)


class List(group.Lister):
    """List the volumes. "replica list" has the replicas of mirrored ones.

    A "lost" volume is on a drive that is missing or has failed. A "stale" one
    came back with its drive after it was recreated. Sizes are rounded in a
    table, and are bytes in the other formats. Needs root.
    """

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument('--group', help='only the volumes of this group')
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> group.Table:
        found = group.open_volumes(parsed_args).snapshot()
        wanted = (parsed_args.group or '').lower()
        group.select(found, parsed_args.group)
        return _COLUMNS, [
            _row(parsed_args, volume)
            for volume in found.volumes
            if wanted in ('', volume.group.lower())
        ]


class Delete(group.Command):
    """Erase a volume that is not in use, and free its space.

    This does not ask, and cannot be undone. It waits until the volume is
    zeroed, which can take long on a hard disk. A mirrored volume loses all its
    replicas. Needs root.
    """

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument('name', help="the volume's name")
        parser.add_argument(
            '--drive',
            help='the disk or drive id, if two volumes have this name',
        )
        parser.add_argument(
            '--no-wait',
            action='store_true',
            help='only retire it, that is, mark it for erasing; nova-compute '
            'or "group apply" erases it later',
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> None:
        volumes = group.open_volumes(parsed_args)
        with tqdm.tqdm(
            desc='Erased',
            unit='iB',
            unit_scale=True,
            unit_divisor=1024,
            delay=1,
            disable=None,
            leave=False,
        ) as bar:
            volumes.delete(
                parsed_args.name,
                parsed_args.drive,
                wait=not parsed_args.no_wait,
                on_step=bar.update,
            )
