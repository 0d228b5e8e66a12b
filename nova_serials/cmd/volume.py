"""The ``volume`` commands."""

import argparse
from collections.abc import Sequence
import fractions
import logging
import math
import re
from typing import Any

from cliff import show

from nova_serials.cmd import group
from nova_serials.groups import document
from nova_serials.groups import errors
from nova_serials.groups import model

LOG = logging.getLogger(__name__)

_COLUMNS = ('name', 'group', 'device', 'disk', 'size', 'exclusive', 'state')
_SIZE = re.compile(r'([0-9]{1,20}(?:\.[0-9]{1,20})?) *(?:([KMGTP])I?)?(B?)')
_SIZE_HELP = 'such as 100M, 10G or 10GiB; all units are binary'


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


def _row(args: argparse.Namespace, volume: model.Volume) -> Sequence[Any]:
    return (
        volume.name,
        volume.group,
        volume.device,
        ','.join(volume.disks) or None,
        group.size_cell(args, volume.size),
        volume.exclusive,
        volume.state,
    )


class _Sizing(show.ShowOne):
    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        group.add_arguments(parser)
        parser.add_argument('name', help="the volume's name")
        parser.add_argument('--size', required=True, help=_SIZE_HELP)
        return parser


class Create(_Sizing):
    """Create a volume of zeros, unless the same one exists already."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument('--group', required=True, help='the disk group')
        parser.add_argument(
            '--exclusive',
            action='store_true',
            help='take an empty drive of a RAW group, and share it with '
            'nothing',
        )
        return parser

    def take_action(
        self, parsed_args: argparse.Namespace
    ) -> tuple[Sequence[str], Sequence[Any]]:
        volume = group.open_groups(parsed_args).create(
            parsed_args.name,
            parsed_args.group,
            parse_size(parsed_args.size),
            exclusive=parsed_args.exclusive,
        )
        return _COLUMNS, _row(parsed_args, volume)


class Extend(_Sizing):
    """Grow a volume to a new size, even while it is in use."""

    def take_action(
        self, parsed_args: argparse.Namespace
    ) -> tuple[Sequence[str], Sequence[Any]]:
        volume = group.open_groups(parsed_args).extend(
            parsed_args.name, parse_size(parsed_args.size)
        )
        return _COLUMNS, _row(parsed_args, volume)


class List(group.Lister):
    """List the volumes."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument('--group', help='only those of this group')
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> group.Table:
        groups = group.open_groups(parsed_args)
        rows = [
            _row(parsed_args, volume)
            for each in group.select(groups, parsed_args.group)
            for volume in each.volumes
        ]
        return _COLUMNS, rows


class Delete(group.Command):
    """Erase a volume that is not in use, and free its space."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument('name', help="the volume's name")
        parser.add_argument(
            '--drive',
            help='the disk or drive id, if two volumes have this name',
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> None:
        group.open_groups(parsed_args).delete(
            parsed_args.name, drive=parsed_args.drive
        )
