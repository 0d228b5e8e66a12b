"""Planning, claiming and adopting drives."""

from collections.abc import Iterator
from collections.abc import Mapping
from collections.abc import Sequence
import contextlib
import dataclasses
import logging
import os
import time

from nova_serials import exceptions
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups.membership import recovery
from nova_serials.groups.ownership import planner
from nova_serials.groups.ownership import rivals
from nova_serials.groups.ownership import trust
from nova_serials.groups.pools import erasing
from nova_serials.groups.pools import kinds
from nova_serials.groups.pools import space
from nova_serials.groups.pools import write_faults
from nova_serials.groups.reading import survey
from nova_serials.host import hardware
from nova_serials.host import process
from nova_serials.host import sysfs
from nova_serials.host.devices import blockio
from nova_serials.host.devices import lvm_label
from nova_serials.host.devices import samples
from nova_serials.host.devices import usage

LOG = logging.getLogger(__name__)


def plan(view: survey.Survey) -> model.Plan:
    # Not shared: two plans would each find the other using the disks.
    with view.locked():
        planned, reasons = _plan_and_reasons(view)
    steps = tuple(_explained(step, reasons) for step in planned.steps)
    return dataclasses.replace(planned, steps=steps)


def waiting(view: survey.Survey) -> list[str]:
    """Describe each disk that joins its group only by an operator's apply."""
    with view.locked():
        return _notices(*_plan_and_reasons(view))


def _plan_and_reasons(
    view: survey.Survey, unattended: bool = False
) -> tuple[model.Plan, dict[str, str]]:
    """Return also why each of some disks must not join unattended."""
    planned = _plan(view, unattended=unattended)
    claims = {s.disk for s in planned.steps if s.action == model.CLAIM}
    with_data = samples.not_blank([d for d in view.disks if d.path in claims])
    return planned, planner.needing_an_operator(planned.steps, with_data)


def _explained(step: model.Step, reasons: Mapping[str, str]) -> model.Step:
    if step.disk not in reasons:
        return step
    reason = f'{reasons[step.disk]}; only "group apply" lets it join'
    return dataclasses.replace(step, reason=reason)


def _skipped(step: model.Step, reason: str) -> model.Step:
    return model.Step(step.disk, step.size, model.SKIP, None, reason)


def _notices(planned: model.Plan, reasons: Mapping[str, str]) -> list[str]:
    return [
        f'{step.disk} waits to join group {step.group}: it '
        f'{reasons[step.disk]}. To let it join, run "nova-serials group '
        'apply". Otherwise change the groups file.'
        for step in planned.steps
        if step.disk in reasons
    ]


def _plan(
    view: survey.Survey, only: str | None = None, unattended: bool = False
) -> model.Plan:
    specs = view.settings.groups
    members = {drive.disk for group in view.found for drive in group.drives}
    disks = [disk for disk in view.disks if only in (None, disk.path)]
    candidates = [
        disk
        for disk in disks
        if disk.path not in members
        and not (disk.remote or disk.virtual)
        and len(planner.matching(specs, disk)) == 1
    ]
    planned = planner.plan(
        specs,
        disks,
        view.expected,
        _examine(view, candidates),
        {path: view.whole.refused[path] for path in view.whole.untrusted},
    )
    places = (
        step
        for spec in specs
        for step in kinds.of(spec.policy).steps(view, spec, unattended)
        if only in (None, step.disk)
    )
    remarks = (remark for group in view.groups for remark in group.remarks)
    return model.Plan(
        (*_vetted(view, planned.steps), *places),
        (*planned.warnings, *remarks),
    )


def _vetted(
    view: survey.Survey, steps: Sequence[model.Step]
) -> tuple[model.Step, ...]:
    """Leave out the claims that a policy knows it would fail to make."""
    disks = {disk.path: disk for disk in view.disks}
    policies = {spec.name: spec.policy for spec in view.settings.groups}
    vetted: list[model.Step] = []
    for step in steps:
        driver = view.drivers.get(policies.get(step.group or '', ''))
        if step.action == model.CLAIM and driver:
            name = str(step.group)
            joining = [
                disks[other.disk]
                for other in vetted
                if (other.action, other.group) == (model.CLAIM, name)
            ]
            if why := driver.obstacle(name.lower(), disks[step.disk], joining):
                step = _skipped(step, f'matches {name}, but {why}')
        vetted.append(step)
    return tuple(vetted)


def _examine(
    view: survey.Survey, disks: list[sysfs.Disk]
) -> dict[str, str | None]:
    """Return what is in the way of claiming each disk, or None."""
    if not disks:
        return {}
    found: dict[str, str | None] = dict.fromkeys(
        view.unresponsive, survey.UNRESPONSIVE
    )
    found.update(view.whole.refused)
    leftovers = {p for each in view.drivers.values() for p in each.leftovers}
    multipath = hardware.multipath_members()
    for disk in disks:
        if view.kept_out(disk.path):
            found[disk.path] = trust.released(disk.path)
        elif disk.name in multipath:
            found[disk.path] = 'is a multipath member'
        elif disk.slaves or not disk.local:
            found[disk.path] = planner.unfit(disk)
    paths = [disk.path for disk in disks if disk.path not in found]
    process.settle()
    users = usage.users_of(paths)
    if any(use.startswith('open') for use in users.values()):
        # Tools that list a host's drives open each one for a moment.
        time.sleep(0.5)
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


def apply(view: survey.Survey, sweep: bool, unattended: bool) -> model.Plan:
    failures: list[str] = []

    @contextlib.contextmanager
    def noting(what: str) -> Iterator[None]:
        try:
            yield
        except (exceptions.Error, OSError) as error:
            failures.append(f'Cannot {what}: {error}')

    with view.locked():
        suspects = write_faults.logged(view.settings.lock_path, view.groups)
        write_faults.find_out(view, suspects)
        planned, reasons = _plan_and_reasons(view, unattended)
        steps = [_explained(step, reasons) for step in planned.steps]
        for notice in _notices(planned, reasons) if unattended else ():
            LOG.warning('%s', notice)
        changed = False
        for index, step in enumerate(planned.steps):
            if unattended and step.disk in reasons:
                steps[index] = _skipped(step, steps[index].reason)
            elif step.action == model.CLAIM:
                steps[index], changed = _skipped(step, 'failed'), True
                with noting(f'claim {step.disk} for {step.group}'):
                    _claim(view, step, unattended)
                    steps[index] = _explained(step, reasons)
        if changed:
            view.read()
        for group in view.groups:
            with noting(f'refresh group {group.name}'):
                if group.adopted or not unattended:
                    _repair(view, group)
                for volume in _inactive(view, group):
                    with noting(f'activate volume {volume.name}'):
                        view.driver_of(group).activate(volume)
    with noting('retire what came back with a drive'):
        recovery.catch_up(view)
    retired = {v.name for g in view.groups for v in space.retired(g)}
    for name in sorted(retired) if sweep else ():
        with noting(f'finish erasing volume {name}'):
            erasing.finish(view, name, wait=False)
    return model.Plan(tuple(steps), planned.warnings, tuple(failures))


def _inactive(view: survey.Survey, group: model.Group) -> list[model.Volume]:
    """An operator may want to read a stale copy, so that gets a device too."""
    return [
        volume
        for volume in kinds.pool(view, group).volumes
        if volume.state in (model.READY, model.STALE) and not volume.device
    ]


def _repair(view: survey.Survey, group: model.Group) -> None:
    driver = view.driver_of(group)
    if any(drive.disk for drive in group.drives):
        drives = [drive.id for drive in group.drives]
        with write_faults.watching(view, drives, locked=True):
            driver.repair(group)
        # A pool may have been adopted, or have got a drive back.
        if group.pooled and (group.problem or not group.adopted):
            view.read_again(group, ())


def _claim(view: survey.Survey, step: model.Step, unattended: bool) -> None:
    # The plan is as old as the claims before this one.
    view.read()
    again = _plan(view, only=step.disk).steps
    # A place's size is its free space, which changes all the time.
    if [dataclasses.replace(s, size=step.size) for s in again] != [step]:
        raise errors.changed_since_plan()
    group = view.group(str(step.group))
    kinds.pool(view, group).join(step, unattended)
    LOG.info('Claimed %s for disk group %s', step.disk, group.name)


def adopt(view: survey.Survey, name: str) -> None:
    with view.locked():
        path = view.path_of(name)
        nodes = next((d.nodes for d in view.disks if d.path == path), (path,))
        members = {d.disk for group in view.found for d in group.drives}
        view.adopting = view.whole.untrusted.intersection(nodes)
        if view.adopting:
            view.read()
        known = {None, *members}
        new = [
            (group, ids)
            for group in view.groups
            if (ids := {d.id for d in group.drives if d.disk not in known})
        ]
        if not new:
            if view.adopting or members.isdisjoint(nodes):
                _let_in(view, name, nodes)
            return
        for group, ids in new:
            # Another host, or a tenant, may have called anything clean.
            view.driver_of(group).adopt(group, ids)
            view.read()
            view.driver_of(group).repair(kinds.pool(view, group).group)
            view.read()
            LOG.info('Adopted %s for disk group %s', path, group.name)
        kept_out = view.kept_out(path).union(*(ids for _, ids in new))
        view.amend(lambda record: record.letting_in(kept_out))
        LOG.warning('Run "nova-serials group apply" to activate its volumes')
        for _, why in rivals.doubts(view.groups, view.record):
            LOG.warning('%s', why)


def _let_in(view: survey.Survey, name: str, nodes: Sequence[str]) -> None:
    """Treat a drive that was kept out as any other disk, and claim it."""
    label = lvm_label.read(nodes[0])
    kept_out = view.kept_out(nodes[0], label.uuid if label else '')
    if not kept_out:
        raise _not_adoptable(view, name, nodes)
    view.amend(lambda record: record.letting_in(kept_out))
    view.read()
    for step in _plan(view, only=nodes[0]).steps:
        if step.action == model.CLAIM:
            _claim(view, step, unattended=False)
            view.read()
            _repair(view, view.group(str(step.group)))
        else:
            LOG.warning('%s is not kept out now; it %s', name, step.reason)


def _not_adoptable(
    view: survey.Survey, name: str, nodes: Sequence[str]
) -> errors.InvalidRequest:
    refused = view.whole.refused
    reason = next(
        (refused[path] for path in nodes if path in refused),
        'has no label of a disk group that this host reads'
        if os.path.exists(nodes[0])
        else 'does not exist',
    )
    return errors.InvalidRequest(
        f'{name} cannot be adopted: it {reason}; see "nova-serials group plan"'
    )
