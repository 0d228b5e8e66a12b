"""What a plan, an apply and the background do for a shared group."""

import dataclasses
import logging
import time

from nova_serials import exceptions
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups.pools.shared import finding
from nova_serials.groups.pools.shared import lifecycle
from nova_serials.groups.pools.shared import pool as pools
from nova_serials.groups.pools.shared import record as records

LOG = logging.getLogger(__name__)

#: After so long, any host removes what another has retired.
PATIENCE_SECONDS = 600


def planned(local: model.Plan, settings: model.Settings) -> model.Plan:
    """Add a step for each pool. No step changes one."""
    groups = [finding.look(settings, spec)[0] for spec in settings.shared]
    steps = (
        step
        for spec, group in zip(settings.shared, groups, strict=True)
        for step in _steps(spec, group)
    )
    warnings = (
        f'Group {group.name} is {group.state}: {group.broken}'
        for group in groups
        if group.broken
    )
    return dataclasses.replace(
        local,
        steps=(*local.steps, *steps),
        warnings=(*local.warnings, *warnings),
    )


def _steps(spec: model.GroupSpec, group: model.Group) -> list[model.Step]:
    def step(place: model.Place) -> model.Step:
        if place in group.offered:
            reason = f'is a pool with {model.format_copies(place.copies)}'
            size = spec.capacity // place.copies
            return model.Step(place.name, size, model.KEEP, spec.name, reason)
        problem = place.problem or 'that group is unavailable'
        reason = f'is for {spec.name}, but {problem}'
        return model.Step(place.name, 0, model.SKIP, None, reason)

    return list(map(step, group.places or map(model.Place, spec.pools)))


def applied(local: model.Plan, settings: model.Settings) -> model.Plan:
    """Do for an operator what nova-compute would do in time."""
    failures = list(local.failures)
    for spec in settings.shared:
        try:
            with finding.opened(settings, spec) as pool:
                pool.secure_records()
                reclaim(pool)
        except exceptions.Error as error:
            failures.append(f'Cannot refresh group {spec.name}: {error}')
    plan = planned(local, settings)
    return dataclasses.replace(plan, failures=tuple(failures))


def reclaim(pool: pools.SharedPool) -> int:
    """Remove the retired images that are due, and count those still open."""
    still_open, failed = 0, set()
    for retired in (r for each in pool.with_retired() for r in each.retired):
        due = is_due(retired, pool.settings.host, time.time())
        if not due or retired.image.pool in failed:
            continue
        try:
            lifecycle.reclaim(pool, retired)
        except errors.Busy as error:
            LOG.info('Image %s stays: %s', retired.image.place, error)
            still_open += 1
        except exceptions.Error as error:
            LOG.warning('Image %s stays: %s', retired.image.place, error)
            # Each of a sick pool's images would wait for the time limit.
            if isinstance(error, errors.NoAnswer):
                failed.add(retired.image.pool)
    return still_open


def is_due(retired: records.Retired, host: str, now: float) -> bool:
    # A clock that was wrong must not keep an image for ever.
    return retired.host == host or abs(now - retired.since) > PATIENCE_SECONDS
