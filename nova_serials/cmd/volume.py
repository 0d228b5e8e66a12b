"""The ``volume`` commands."""

import argparse
from collections.abc import Sequence
import contextlib
import fractions
import logging
import math
import re
from typing import Any

from nova_serials.cmd import base
from nova_serials.cmd import group
from nova_serials.groups import document
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.replicas import api as replicas_api
from nova_serials.replicas import model as replicas_model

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
)
_SIZE = re.compile(r'([0-9]{1,20}(?:\.[0-9]{1,20})?) *(?:([KMGTP])I?)?(B?)')
_SIZE_HELP = (
    "the volume's whole size, such as 100M, 10G or 10GiB; all units are "
    'binary, and it is rounded up to a MiB'
)

_Volume = model.Volume | replicas_model.ReplicaSet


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


def _row(args: argparse.Namespace, volume: _Volume) -> Sequence[Any]:
    if isinstance(volume, model.Volume):
        state, replicas = volume.state, None
    else:
        state, replicas = _state(volume), volume.spec.replication_factor
    return (
        volume.name,
        volume.group,
        volume.device,
        ','.join(volume.disks) or None,
        group.size_cell(args, volume.size),
        volume.exclusive,
        state,
        replicas,
    )


def _state(mirrored: replicas_model.ReplicaSet) -> str:
    if not mirrored.device:
        return mirrored.status.phase.lower()
    whole = mirrored.healthy == len(mirrored.spec.known)
    return model.READY if whole else 'degraded'


def _replica_names(*mirrored: replicas_model.ReplicaSet) -> set[str]:
    return {r.volume for found in mirrored for r in found.status.replicas}


def _refuse_replica(sets: replicas_api.ReplicaSets, name: str) -> None:
    owner = replicas_model.owner_of(name)
    found = sets.find(owner) if owner else None
    if found and name in _replica_names(found):
        raise errors.InvalidRequest(
            f'{name} is a replica; name the volume {owner}, or use '
            '"nova-serials replica remove" and "replica delete"'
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
    that was never used is zeroed first, which can take long on a hard disk.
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
        sets = group.open_sets(parsed_args)
        name, exclusive = parsed_args.name, parsed_args.exclusive
        wish = (name, parsed_args.group, parse_size(parsed_args.size))
        volume: _Volume
        if parsed_args.replicas is not None:
            volume = sets.create(
                *wish, parsed_args.replicas, exclusive=exclusive
            )
        elif replicas_model.owner_of(name) or sets.find(name):
            raise errors.Conflict(
                f'The name {name} belongs to a mirrored volume; pass '
                '--replicas, or choose another'
            )
        else:
            volume = sets.groups.create(*wish, exclusive=exclusive)
        return _COLUMNS, _row(parsed_args, volume)


class Extend(_Sizing):
    """Grow a volume to a new size, even while it is in use.

    A volume cannot shrink, and a RAW volume grows only into the free space
    right after it. To grow a server's disk, resize the server. Needs root.
    """

    def take_action(
        self, parsed_args: argparse.Namespace
    ) -> tuple[Sequence[str], Sequence[Any]]:
        sets, name = group.open_sets(parsed_args), parsed_args.name
        size = parse_size(parsed_args.size)
        _refuse_replica(sets, name)
        volume = (sets if sets.find(name) else sets.groups).extend(name, size)
        return _COLUMNS, _row(parsed_args, volume)


class List(group.Lister):
    """List the volumes. "replica list" has the replicas of mirrored ones.

    Sizes are rounded in a table, and are bytes in the other formats. Needs
    root.
    """

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument('--group', help='only the volumes of this group')
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> group.Table:
        sets, wanted = group.open_sets(parsed_args), parsed_args.group
        groups = group.select(sets.groups, wanted)
        mirrored = sets.sets()
        replicas = _replica_names(*mirrored)
        volumes: list[_Volume] = [
            volume
            for each in groups
            for volume in each.volumes
            if volume.name not in replicas
        ]
        volumes += (
            found
            for found in mirrored
            if not wanted or found.group.lower() == wanted.lower()
        )
        return _COLUMNS, [_row(parsed_args, volume) for volume in volumes]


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
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> None:
        sets, name = group.open_sets(parsed_args), parsed_args.name
        _refuse_replica(sets, name)
        if parsed_args.drive is None:
            with contextlib.suppress(errors.VolumeNotFound):
                sets.delete(name)
                return
        sets.groups.delete(name, drive=parsed_args.drive)
