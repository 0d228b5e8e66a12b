"""``nova-serials flavor check``."""

import argparse
from collections.abc import Iterable
import contextlib
import logging
import shlex

from oslo_config import cfg

from nova_serials import exceptions
from nova_serials.cmd import base
from nova_serials.cmd import cells as cell_arguments
from nova_serials.cmd import tables
from nova_serials.db import cells
from nova_serials.db import flavors
from nova_serials.flavors import corrections
from nova_serials.flavors import flavor_specs
from nova_serials.health import flavor_fit
from nova_serials.health import fleet

LOG = logging.getLogger(__name__)

_FOUND = 1
_CANNOT_CHECK = 2


class Check(base.Lister):
    """Name each flavor whose disk specs are wrong, and print its fix.

    It finds disk_group: and disk_tag: specs that are not valid or do not add
    up, and groups or copies that no host has. It also names a flavor whose
    grouped disks fit on no host now, which has no fix. It reads Nova's API and
    cell databases, and changes nothing. Read a fix before you run it: it
    unsets what it cannot correct.

    Exits with 1 if it names a flavor, or else with 2 if it could not check
    everything.
    """

    views = (
        tables.View(
            'name problem fix',
            wrapped='name problem fix',
            empty='Found no flavor with wrong disk specs',
        ),
    )

    def take_action(self, args: argparse.Namespace) -> tables.Table:
        try:
            config = cell_arguments.load_config(args)
            api = cells.api_database(config)
            with contextlib.closing(api), api.reader() as connection:
                every = flavors.with_extra_specs(connection)
            hosts, groups = _hosts(config, every)
        except exceptions.Error as error:
            error.exit_code = _CANNOT_CHECK
            raise
        rows, unsure = [], []
        for flavor in every:
            sizes = (flavor.root_gb, flavor.ephemeral_gb, flavor.swap_mb)
            found = corrections.correct(flavor.extra_specs, sizes, groups)
            if found.problems:
                problem = '. '.join(found.problems)
                fix = _fix(flavor.id, found)
                rows.append((flavor.name, flavor.id, problem, fix))
            elif why := flavor_fit.obstacle(
                hosts, flavor_specs.parse(flavor.extra_specs, *sizes)
            ):
                if hosts.gaps:
                    unsure.append(flavor.name)
                else:
                    rows.append((flavor.name, flavor.id, why, ''))
        if unsure and groups is not None:
            LOG.warning(
                'Cannot tell whether these flavors fit on any host: %s',
                ', '.join(unsure),
            )
        if rows or unsure or groups is None:
            self.exit_code = _FOUND if rows else _CANNOT_CHECK
        return ('name', 'id', 'problem', 'fix'), rows


def _hosts(
    config: cfg.ConfigOpts, every: Iterable[flavors.Flavor]
) -> tuple[fleet.Fleet, dict[str, set[int]] | None]:
    """Return them with their groups, or None if a named one may be hidden."""
    named = {g for f in every for g in corrections.groups_named(f.extra_specs)}
    hosts = fleet.read(cells.from_config(config) if named else (), config)
    for gap in hosts.gaps:
        LOG.warning('%s', gap)
    groups = hosts.copies()
    if hosts.gaps and named - groups.keys():
        LOG.warning(
            'Cannot tell whether any host has these groups: %s',
            ', '.join(sorted(named - groups.keys())),
        )
        return hosts, None
    return hosts, groups


def _fix(flavor_id: str, correction: corrections.Correction) -> str:
    changes = {
        'unset': correction.to_unset,
        'set': [f'{key}={value}' for key, value in correction.to_set.items()],
    }
    target = ['--', flavor_id] if flavor_id.startswith('-') else [flavor_id]
    return ' && '.join(
        shlex.join(
            [
                *('openstack', 'flavor', verb),
                *(word for each in specs for word in ('--property', each)),
                *target,
            ]
        )
        for verb, specs in changes.items()
        if specs
    )
