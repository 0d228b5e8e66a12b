"""``nova-serials flavor specs``."""

import argparse
import json
import logging

from oslo_config import cfg
import yaml

from nova_serials import exceptions
from nova_serials.cmd import base
from nova_serials.cmd import cells as cell_arguments
from nova_serials.db import cells
from nova_serials.flavors import corrections
from nova_serials.flavors import flavor_specs
from nova_serials.groups import api as groups_api
from nova_serials.groups.pools.shared import finding
from nova_serials.health import fleet
from nova_serials.servers import payment

LOG = logging.getLogger(__name__)

# What Nova's API takes for a size.
_size = base.whole_number(0, 2**31 - 1)


class _Unclear(exceptions.Error):
    """A group is known to be shared, and its copies are not known."""


class Specs(base.Command):
    """Print a flavor's extra specs, as options of "openstack flavor set".

    Give the flavor's sizes, and a group for at least one disk. It changes no
    flavor. For example: openstack flavor set FLAVOR $(nova-serials flavor
    specs --disk 20 --root-group fast)
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            '--disk',
            type=_size,
            required=True,
            metavar='GB',
            help="the size of the flavor's root disk",
        )
        for option, unit in (('ephemeral', 'GB'), ('swap', 'MB')):
            parser.add_argument(
                f'--{option}',
                type=_size,
                default=0,
                metavar=unit,
                help=f"the flavor's {option} space (default: 0)",
            )
        for role in flavor_specs.ROLES:
            parser.add_argument(
                f'--{role}-group',
                metavar='GROUP',
                help=f'the group for {role} (default: none, as in stock Nova)',
            )
        parser.add_argument(
            '--exclusive',
            action='store_true',
            help='give each grouped disk a whole drive of a RAW group',
        )
        parser.add_argument(
            '--replicas',
            metavar='N',
            help='keep so many copies of each grouped disk, 1 to '
            f'{flavor_specs.MAX_REPLICAS}',
        )
        parser.add_argument(
            '--shared',
            action='append',
            default=[],
            type=_shared,
            metavar='GROUP=N',
            help='this group is on Ceph, and offers N copies at most '
            "(default: ask Nova's databases or this host's groups file, if "
            'the configuration names them)',
        )
        base.add_config_arguments(parser)
        parser.add_argument(
            '--encrypted',
            action='store_true',
            help='encrypt each grouped disk',
        )
        parser.add_argument(
            '--backup',
            metavar='INTERVAL',
            help='back up the grouped root and ephemeral disks this often, '
            'such as 30m, 6h or 1d',
        )
        parser.add_argument(
            '-f',
            '--format',
            choices=('options', 'json', 'yaml'),
            default='options',
            help='the output format (default: options)',
        )

    def take_action(self, args: argparse.Namespace) -> None:
        asked = _flavor_disks(args)
        most = dict(args.shared)
        for name in most.keys() - asked.groups.values():
            raise flavor_specs.InvalidFlavor(
                f'No disk is on the group {name!r}; correct --shared'
            )
        specs = asked.on(most or _look_up(args, asked)).specs()
        if args.format == 'json':
            text = json.dumps(specs, indent=2)
        elif args.format == 'yaml':
            text = yaml.safe_dump(specs, sort_keys=False).rstrip()
        else:
            text = ' '.join(f'--property {k}={v}' for k, v in specs.items())
        print(text, file=self.app.stdout)


def _shared(text: str) -> tuple[str, int]:
    name, _, copies = text.partition('=')
    if copies not in map(str, range(1, flavor_specs.MAX_REPLICAS + 1)):
        raise argparse.ArgumentTypeError(
            f'write a group and 1 to {flavor_specs.MAX_REPLICAS} copies, as '
            'in ceph=3'
        )
    return name.lower(), int(copies)


def _look_up(
    args: argparse.Namespace, asked: flavor_specs.FlavorDisks
) -> dict[str, int]:
    """A group that cannot be looked up is taken for a local one."""
    try:
        config = cell_arguments.load_config(args)
        if config.api_database.connection or config.database.connection:
            hosts = fleet.read(cells.from_config(config))
            for gap in hosts.gaps:
                LOG.warning('%s', gap)
            return _as_reported(hosts.copies(), asked)
        groups = groups_api.DiskGroups(config, None, True)
        listed = groups.settings().shared if groups.enabled else ()
    except _Unclear:
        raise
    except (exceptions.Error, cfg.Error, ValueError) as error:
        if args.config_file:
            raise exceptions.Error(str(error)) from None
        LOG.warning('%s. If a group is on Ceph, give --shared.', error)
        return {}
    most = {}
    for spec in listed:
        if (name := spec.name.lower()) in asked.groups.values():
            try:
                most[name] = asked.replicas or payment.most_copies(
                    finding.look(groups.settings(), spec)[0]
                )
            except exceptions.Error as error:
                raise _Unclear(f'{error}. Or give --shared {name}=N') from None
    return most


def _as_reported(
    groups: corrections.Groups, asked: flavor_specs.FlavorDisks
) -> dict[str, int]:
    most = corrections.most_copies(groups)
    for name in (groups.keys() - most.keys()) & set(asked.groups.values()):
        if groups[name]:
            LOG.warning(
                'The group %s is local on some hosts, and on Ceph on others. '
                'These specs are for the local one; for Ceph, give --shared.',
                name,
            )
        elif asked.replicas:
            most[name] = asked.replicas
        else:
            raise _Unclear(
                f'The group {name} is on Ceph, but no host can read its '
                f'pools; repair that, or give --shared {name}=N'
            )
    return most


def _flavor_disks(args: argparse.Namespace) -> flavor_specs.FlavorDisks:
    given = {
        flavor_specs.PREFIX + role: vars(args)[f'{role}_group']
        for role in flavor_specs.ROLES
    }
    given[flavor_specs.EXCLUSIVE] = str(args.exclusive)
    given[flavor_specs.ENCRYPTED] = str(args.encrypted)
    given[flavor_specs.REPLICAS] = args.replicas
    given[flavor_specs.BACKUP] = args.backup
    asked = flavor_specs.parse(
        {key: value for key, value in given.items() if value is not None},
        args.disk,
        args.ephemeral,
        args.swap,
    )
    if asked is None:
        raise flavor_specs.InvalidFlavor(
            'No disk has a group; give --root-group, --ephemeral-group or '
            '--swap-group'
        )
    for role in asked.groups.keys() - {flavor_specs.ROOT}:
        if not asked.sizes[role]:
            raise flavor_specs.InvalidFlavor(
                f'The flavor has no {role} space to put on a group; give its '
                f'size with --{role}'
            )
    return asked
