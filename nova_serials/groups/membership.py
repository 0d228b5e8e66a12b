"""Planning, claiming and releasing drives."""

from collections.abc import Iterator
import contextlib
import dataclasses
import logging
import os

from nova_serials import exceptions
from nova_serials.groups import allocation
from nova_serials.groups import erasing
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import planner
from nova_serials.groups import pool as pools
from nova_serials.groups import space
from nova_serials.groups import survey
from nova_serials.host import blockio
from nova_serials.host import process
from nova_serials.host import sysfs
from nova_serials.host import usage

LOG = logging.getLogger(__name__)


def plan(settings: model.Settings) -> model.Plan:
    # Not shared: two plans would each find the other using the disks.
    host = survey.Survey(settings)
    with host.locked():
        return _plan(host)


def _plan(host: survey.Survey, only: str | None = None) -> model.Plan:
    specs = host.settings.groups
    members = {drive.disk for group in host.found for drive in group.drives}
    disks = [disk for disk in host.disks if only in (None, disk.path)]
    candidates = [
        disk
        for disk in disks
        if disk.path not in members
        and not (disk.remote or disk.virtual)
        and len(planner.matching(specs, disk)) == 1
    ]
    return planner.plan(specs, disks, host.found, _examine(host, candidates))


def _examine(
    host: survey.Survey, disks: list[sysfs.Disk]
) -> dict[str, str | None]:
    """Return what is in the way of claiming each disk, or None."""
    if not disks:
        return {}
    found: dict[str, str | None] = dict.fromkeys(
        host.silent, 'does not answer'
    )
    leftovers: set[str] = set()
    for driver in host.backends.values():
        found.update(driver.refused)
        leftovers.update(driver.leftovers)
    multipath = sysfs.multipath_members()
    for disk in disks:
        if disk.name in multipath:
            found[disk.path] = 'is a multipath member'
        elif disk.slaves:
            found[disk.path] = planner.unfit(disk)
    paths = [disk.path for disk in disks if disk.path not in found]
    process.settle()
    users = usage.users_of(paths)
    signatures = blockio.signatures(paths)
    for path in paths:
        ours = {'LVM2_member'} if path in leftovers else set()
        if path in users:
            found[path] = f'is {users[path]}'
        elif path not in signatures:
            found[path] = 'cannot be probed by wipefs'
        elif signatures[path] - ours:
            kinds = ', '.join(sorted(signatures[path]))
            found[path] = f'has a signature that is not ours: {kinds}'
        else:
            found[path] = None
    return found


def apply(settings: model.Settings, sweep: bool) -> model.Plan:
    failures: list[str] = []

    @contextlib.contextmanager
    def noting(what: str) -> Iterator[None]:
        try:
            yield
        except (exceptions.Error, OSError) as error:
            failures.append(f'Cannot {what}: {error}')

    host = survey.Survey(settings)
    with host.locked():
        planned = _plan(host)
        steps = list(planned.steps)
        for index, step in enumerate(steps):
            if step.action == model.CLAIM:
                steps[index] = dataclasses.replace(
                    step, action=model.SKIP, group=None, reason='failed'
                )
                with noting(f'claim {step.disk} for {step.group}'):
                    _claim(host, step)
                    steps[index] = step
        if any(step.action == model.CLAIM for step in planned.steps):
            host.read()
        for group in host.groups:
            with noting(f'refresh group {group.name}'):
                driver = host.backend_of(group)
                if group.drives:
                    driver.repair(group)
                for volume in group.volumes:
                    if volume.state == model.READY and not volume.device:
                        with noting(f'activate volume {volume.name}'):
                            host.backend_of(group).activate(volume)
    retired = {v.name for g in host.groups for v in space.retired(g)}
    for name in sorted(retired) if sweep else ():
        with noting(f'finish erasing volume {name}'):
            erasing.finish(host, name, wait=False)
    return model.Plan(tuple(steps), planned.warnings, tuple(failures))


def _claim(host: survey.Survey, step: model.Step) -> None:
    # The plan is as old as the claims before this one.
    host.read()
    if _plan(host, only=step.disk).steps != (step,) or step.group is None:
        raise errors.Busy('it has changed since the plan was made')
    group = host.group(step.group)
    (disk,) = (disk for disk in host.disks if disk.path == step.disk)
    host.backend_of(group).claim(group, disk)
    LOG.info('Claimed %s for disk group %s', disk.path, group.name)


def release(settings: model.Settings, name: str) -> None:
    host = survey.Survey(dataclasses.replace(settings, unlisted=True))
    allocation.undisturbed(host, lambda: _release_named(host, name))


def _release_named(host: survey.Survey, name: str) -> None:
    disk = next((d for d in host.disks if name in d.aliases), None)
    path = disk.path if disk else os.path.realpath(sysfs.node(name))
    if name.startswith('/'):
        path = os.path.realpath(name)
    for group in map(space.now, host.groups):
        for drive in group.drives:
            if name == drive.id or path == drive.disk:
                _release(host, group, drive)
                return
    for driver in host.backends.values():
        if path in driver.leftovers:
            driver.wipe_leftover(path)
            return
    raise errors.NotFound(
        f'{name} is in no disk group; "nova-serials group show" lists the '
        'drives'
    )


def _release(
    host: survey.Survey, group: model.Group, drive: model.Drive
) -> None:
    what = drive.disk or drive.id
    there = [v for v in group.volumes if drive.id in v.drives]
    if live := [v.name for v in there if v.state != model.ERASING]:
        raise errors.Busy(
            f'{what} holds {len(live)} volume(s), such as {live[0]}; delete '
            'them first'
        )
    if there:
        raise errors.Busy(
            f'{what} has deleted volumes that are not erased yet; wait for '
            'nova-compute, or run "nova-serials group apply"'
        )
    if not group.adopted:
        raise errors.Unavailable(
            f'Group {group.name} is not ours yet; run "nova-serials group '
            'apply"'
        )
    if drive.disk and not drive.empty:
        raise errors.Busy(f'{what} holds data that is not ours; move it first')
    pool = pools.Pool(host, group)
    # The eraser may be zeroing the drive's free space.
    allocation.require_unlocked(host, pool.in_the_way(drive.free))
    pool.clear(drive.free)
    host.backend_of(pool.group).release(pool.group, drive)
    LOG.info('Released %s from disk group %s', what, group.name)
    specs = host.settings.groups
    # The drive is released, and a slow pattern must not say otherwise.
    with contextlib.suppress(errors.SlowPattern):
        if any(
            d.path == what and planner.matching(specs, d) for d in host.disks
        ):
            LOG.warning(
                '%s is released, but still matches a group, so the next '
                'rescan will claim it; change the groups file',
                what,
            )
