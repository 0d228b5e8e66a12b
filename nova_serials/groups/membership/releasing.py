"""Taking a drive out of its group."""

import contextlib
import logging

from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups.ownership import drive_record
from nova_serials.groups.ownership import planner
from nova_serials.groups.pools import allocation
from nova_serials.groups.pools import kinds
from nova_serials.groups.pools import pool as pools
from nova_serials.groups.pools import space
from nova_serials.groups.pools import write_faults
from nova_serials.groups.reading import survey
from nova_serials.host import hardware

LOG = logging.getLogger(__name__)


def release(view: survey.Survey, name: str, force: bool) -> None:
    # The release may be what finds out that a drive fails writes.
    write_faults.elsewhere(
        lambda: allocation.undisturbed(
            view, lambda: _release_named(view, name, force)
        )
    )


def _release_named(view: survey.Survey, name: str, force: bool) -> None:
    path = view.path_of(name)
    try:
        group, drive = view.drive(name)
    except errors.NotFound:
        for driver in view.drivers.values():
            if path in driver.leftovers:
                driver.wipe_leftover(path)
                return
        raise
    group = space.now(group)
    (drive,) = (each for each in group.drives if each.id == drive.id)
    drives = [each.id for each in group.drives]
    with write_faults.watching(view, drives, locked=True):
        if drive.failing:
            _leave_as_it_is(view, group, drive)
        elif drive.disk:
            _make_blank(view, group, drive)
        else:
            forget_missing(view, group, drive, force)


def _leave_as_it_is(
    view: survey.Survey, group: model.Group, drive: model.Drive
) -> None:
    """Release a failing drive with no write to it, and say what it keeps."""
    pool = kinds.pool(view, group)
    recordable = any(d.disk and not d.failing for d in group.drives)
    # A pool that can record no change can only go as a whole.
    leaving = [
        other
        for other in group.drives
        if other == drive or (group.pooled and other.disk and not recordable)
    ]
    there = pool.group.volumes_on(leaving)
    _refuse_live(group, drive, there, force=False)
    for other in leaving:
        _keep_out(view, group, other)
    if recordable:
        for volume in there if group.pooled else ():
            pool.dissolve(volume)
        pool.driver().release(pool.group, drive)
    view.amend(lambda record: record.without(*(d.id for d in leaving)))
    view.read()
    for other in leaving:
        LOG.warning(
            '%s leaves disk group %s, with no write to it. %s',
            *(other.disk, group.name),
            space.unerasable(group, other) or 'Remove it from the machine',
        )


def forget_missing(
    view: survey.Survey, group: model.Group, drive: model.Drive, force: bool
) -> None:
    """Forget a missing drive. The record still lists its lost volumes."""
    pool = kinds.pool(view, group)
    # A pool can forget only all its missing drives at once.
    leaving = [
        other
        for other in pool.group.drives
        if other.id == drive.id or (group.pooled and not other.disk)
    ]
    listed = pool.group.volumes_on(leaving)
    _refuse_live(group, drive, listed, force)
    _require_adopted(group)
    for other in leaving:
        _keep_out(view, group, other)
    for volume in listed:
        if volume.state == model.LOST:
            pool.forget(volume)
        else:
            pool.dissolve(volume)
    if any(other.disk for other in group.drives):
        pool.driver().release(pool.group, drive)
    view.read()
    view.amend(lambda record: record.without(*(d.id for d in leaving)))
    LOG.warning(
        '%s leaves disk group %s. It was not erased',
        drive.where or drive.id,
        group.name,
    )


def _keep_out(
    view: survey.Survey, group: model.Group, drive: model.Drive
) -> bool:
    """Record whether a drive that is about to leave must then stay out.

    That has no effect for as long as the record lists it as a member.
    """
    if not kinds.pool(view, group).must_stay_out(drive):
        if any(out.id == drive.id for out in view.record.kept_out):
            view.amend(lambda record: record.letting_in([drive.id]))
        return False
    disks = (disk for disk in view.disks if drive.where in disk.nodes)
    place = next(map(hardware.place, disks), '')
    out = drive_record.KeptOut(drive.id, drive.hardware, place)
    view.amend(lambda record: record.keeping_out(out))
    return True


def _refuse_live(
    group: model.Group,
    drive: model.Drive,
    volumes: list[model.Volume],
    force: bool,
) -> None:
    what = drive.where or drive.id
    live = [volume for volume in volumes if volume.state != model.ERASING]
    if force and not drive.disk:
        live = [volume for volume in live if volume.state != model.LOST]
    if not live:
        return
    or_force = (
        ', or discard their data for good with --force'
        if not drive.disk and all(v.state == model.LOST for v in live)
        else ''
    )
    or_drain = group.words.or_drain if drive.disk else ''
    raise errors.Busy(
        f'{what} holds {len(live)} volume(s), such as {live[0].name}; '
        f'{or_drain}delete them first{or_force}'
    )


def _require_adopted(group: model.Group) -> None:
    if not group.adopted:
        raise errors.Unavailable(
            f'Group {group.name} is not ours yet; run "nova-serials group '
            'apply"'
        )


def _make_blank(
    view: survey.Survey, group: model.Group, drive: model.Drive
) -> None:
    there = group.volumes_on([drive])
    _refuse_live(group, drive, there, force=False)
    if there or drive.owed:
        raise errors.Busy(
            f'{drive.disk} has deleted volumes that are not erased yet; wait '
            'for nova-compute, or run "nova-serials group apply"'
        )
    _require_adopted(group)
    if not drive.empty:
        raise errors.Busy(
            f'{drive.disk} holds data that is not ours; move it first'
        )
    others = [d for d in group.drives if d.disk and d.id != drive.id]
    if group.pooled and others and all(other.failing for other in others):
        raise errors.Busy(
            f'Only {drive.disk} has the current list of the volumes of group '
            f'{group.name}; release {others[0].disk} first, or add a drive'
        )
    pool = kinds.pool(view, group)
    # The eraser may be zeroing the drive's free space.
    placeholders = pool.group.volumes_on([drive])
    pools.require_unlocked(view, placeholders)
    for volume in placeholders:
        pool.dissolve(volume)
    kept_out = _keep_out(view, group, drive)
    view.amend(lambda record: record.leaving(drive.id))
    pool.driver().release(pool.group, drive)
    view.read()
    LOG.info('Released %s from disk group %s', drive.disk, group.name)
    specs = view.settings.groups
    # The drive is released, and a slow pattern must not say otherwise.
    with contextlib.suppress(errors.SlowPattern):
        if not kept_out and any(
            disk.path == drive.disk and planner.matching(specs, disk)
            for disk in view.disks
        ):
            LOG.warning(
                '%s is released, but still matches a group, so the next '
                'rescan will claim it; change the groups file',
                drive.disk,
            )
