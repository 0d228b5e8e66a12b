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
from nova_serials.health import fleet

LOG = logging.getLogger(__name__)

_FOUND = 1
_CANNOT_CHECK = 2


class Check(base.Lister):
    """Name each flavor whose disk specs are wrong, and print its fix.

    It finds disk_group: and disk_tag: specs that are not valid or do not add
    up, and groups or copies that no host has. It reads Nova's API and cell
    databases, and changes nothing. Read a fix before you run it: it unsets
    what it cannot correct.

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
            groups = _groups(config, every)
        except exceptions.Error as error:
            error.exit_code = _CANNOT_CHECK
            raise
        rows = []
        for flavor in every:
            sizes = (flavor.root_gb, flavor.ephemeral_gb, flavor.swap_mb)
            found = corrections.correct(flavor.extra_specs, sizes, groups)
            if found.problems:
                problem = '. '.join(found.problems)
                fix = _fix(flavor.id, found)
                rows.append((flavor.name, flavor.id, problem, fix))
        if rows or groups is None:
            self.exit_code = _FOUND if rows else _CANNOT_CHECK
        return ('name', 'id', 'problem', 'fix'), rows


def _groups(
    config: cfg.ConfigOpts, every: Iterable[flavors.Flavor]
) -> dict[str, set[int]] | None:
    """Return those of the hosts, or None if a named one may be hidden."""
    named = {g for f in every for g in corrections.groups_named(f.extra_specs)}
    if not named:
        return {}
    hosts = fleet.read(cells.from_config(config))
    for gap in hosts.gaps:
        LOG.warning('%s', gap)
    groups = hosts.copies()
    if hosts.gaps and named - groups.keys():
        LOG.warning(
            'Cannot tell whether any host has these groups: %s',
            ', '.join(sorted(named - groups.keys())),
        )
        return None
    return groups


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
