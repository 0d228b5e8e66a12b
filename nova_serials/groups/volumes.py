"""Creating, extending and deleting volumes, whatever the policy.

A volume is only ever given extents that read as zeros. Erasing is slow, so it
is done outside the host's lock, on a volume in the state ``ERASING``: either
one that is being deleted, or a stand-in that reserves space which is not known
to be clean. Whoever works on a name holds that name's lock. So an ``ERASING``
volume whose lock is free was left by a kill, and anybody may finish it.
"""

from collections.abc import Callable
from collections.abc import Sequence
import contextlib
import dataclasses
import logging

from nova_serials import exceptions
from nova_serials.flavors import allocator
from nova_serials.groups import errors
from nova_serials.groups import extents
from nova_serials.groups import model
from nova_serials.groups import placement
from nova_serials.groups import survey
from nova_serials.host import blockio
from nova_serials.host import locks
from nova_serials.host import process
from nova_serials.host import usage

LOG = logging.getLogger(__name__)

# No volume can have this name.
_SCRUBBER = '+free-space'
_SCRUB_STEP = 16 << 30

_Found = tuple[model.Group, model.Volume]
#: Returns the extents to be had, or None if there is nothing to do.
_Decide = Callable[[survey.Survey], tuple[model.Group, model.Blueprint] | None]
_Commit = Callable[[survey.Survey, model.Blueprint], None]


def _name_lock(
    settings: model.Settings, name: str, timeout: float | None = None
) -> contextlib.AbstractContextManager[None]:
    return locks.named(settings.lock_path, f'volume {name}', timeout=timeout)


def _find(
    host: survey.Survey, name: str, drive: str | None = None
) -> _Found | None:
    found = [
        (group, volume)
        for group, volume in host.named(name)
        if volume.state != model.ERASING
        and (drive is None or drive in (*volume.drives, *volume.disks))
    ]
    if len(found) > 1:
        disks = ' and '.join(', '.join(volume.disks) for _, volume in found)
        raise errors.Conflict(
            f'There are volumes named {name} on {disks}; remove the stale '
            'one with "nova-serials volume delete --drive"'
        )
    return found[0] if found else None


def _not_found(host: survey.Survey, name: str) -> errors.VolumeNotFound:
    ailing = ', '.join(g.name for g in host.groups if g.problem)
    if ailing:
        hint = f'it may be on a drive that is missing from {ailing}'
    else:
        hint = '"nova-serials volume list" shows those that there are'
    return errors.VolumeNotFound(f'There is no volume {name}; {hint}')


def _get(host: survey.Survey, name: str) -> _Found:
    found = _find(host, name)
    if found is None:
        raise _not_found(host, name)
    return found


def _refuse_foreign(volume: model.Volume) -> None:
    if volume.state == model.FOREIGN:
        raise errors.Conflict(
            f'Volume {volume.name} in group {volume.group} was not made by '
            "nova-serials, which leaves it alone; use LVM's own commands"
        )


def _usable(host: survey.Survey, name: str) -> _Found:
    group, volume = _get(host, name)
    _refuse_foreign(volume)
    if volume.state == model.LOST:
        raise errors.Unavailable(
            f'Volume {name} is on a missing drive; bring the drive back, or '
            'delete the volume'
        )
    return group, volume


def _activated(host: survey.Survey, name: str) -> model.Volume:
    group, volume = _usable(host, name)
    device = host.backend_of(group).activate(volume)
    return dataclasses.replace(volume, device=device)


def get(settings: model.Settings, name: str) -> model.Volume:
    with survey.locked(settings, shared=True):
        return _get(survey.Survey(settings), name)[1]


def activate(settings: model.Settings, name: str) -> model.Volume:
    with survey.locked(settings):
        return _activated(survey.Survey(settings), name)


def in_use(settings: model.Settings, name: str) -> str | None:
    with survey.locked(settings):
        device = _get(survey.Survey(settings), name)[1].device
        process.settle()
        return usage.user_of(device) if device else None


def create(
    settings: model.Settings,
    name: str,
    group_name: str,
    size: int,
    exclusive: bool,
    single_drive: bool,
    avoid: Sequence[str],
) -> model.Volume:
    request = allocator.Request(size, exclusive, single_drive=single_drive)

    def decide(
        host: survey.Survey,
    ) -> tuple[model.Group, model.Blueprint] | None:
        group = host.group(group_name)
        host.backend_of(group)
        found = _find(host, name)
        if found:
            _check_same(found[1], group, request, avoid)
            return None
        parts = placement.for_new(group, request, avoid)
        return group, model.Blueprint(name, parts, exclusive, single_drive)

    def commit(host: survey.Survey, blueprint: model.Blueprint) -> None:
        group = host.group(group_name)
        host.backend_of(group).add(group, blueprint)
        LOG.info('Created volume %s in disk group %s', name, group.name)

    return _allocate(settings, name, decide, commit, group_name)


def _check_same(
    volume: model.Volume,
    group: model.Group,
    request: allocator.Request,
    avoid: Sequence[str],
) -> None:
    _refuse_foreign(volume)
    if (
        (volume.group, volume.size) != (group.name, request.size)
        or volume.exclusive != request.exclusive
        or (request.single_drive and not volume.single_drive)
        or set(volume.drives) & set(avoid)
    ):
        kind = 'an exclusive' if volume.exclusive else 'a shared'
        raise errors.Conflict(
            f'{volume.name} already exists, as {kind} volume of '
            f'{model.format_size(volume.size)} on {", ".join(volume.disks)} '
            f'in group {volume.group}; choose another name'
        )


def extend(settings: model.Settings, name: str, size: int) -> model.Volume:
    def decide(
        host: survey.Survey,
    ) -> tuple[model.Group, model.Blueprint] | None:
        group, volume = _usable(host, name)
        if size < volume.size:
            raise errors.InvalidRequest(
                f'Volume {name} has {model.format_size(volume.size)} and '
                'cannot shrink; give the new size, not the increase'
            )
        if size == volume.size:
            return None
        parts = placement.for_growth(group, volume, size - volume.size)
        return group, model.Blueprint(name, parts)

    def commit(host: survey.Survey, blueprint: model.Blueprint) -> None:
        group, volume = _usable(host, name)
        host.backend_of(group).grow(volume, blueprint.parts)
        LOG.info('Extended volume %s to %d bytes', name, size)

    return _allocate(settings, name, decide, commit)


def _allocate(
    settings: model.Settings,
    name: str,
    decide: _Decide,
    commit: _Commit,
    group_name: str | None = None,
) -> model.Volume:
    with _name_lock(settings, name):
        try:
            return _try_allocate(settings, name, decide, commit)
        except errors.NoSpace:
            # Only now is it worth waiting for somebody else's erase.
            if not _reclaim(settings, name, group_name):
                raise
        return _try_allocate(settings, name, decide, commit)


def _reclaim(
    settings: model.Settings, name: str, group_name: str | None
) -> bool:
    """Finish the killed erases in a group, by default the volume's own."""
    with survey.locked(settings, shared=True):
        host = survey.Survey(settings)
    group = host.group(group_name) if group_name else _get(host, name)[0]
    reclaimed = False
    for other in being_erased([group]):
        try:
            reclaimed |= finish_abandoned(settings, other)
        except (exceptions.Error, OSError) as error:
            LOG.warning('Cannot finish erasing volume %s: %s', other, error)
    return reclaimed


def _try_allocate(
    settings: model.Settings, name: str, decide: _Decide, commit: _Commit
) -> model.Volume:
    with contextlib.ExitStack() as lock:
        lock.enter_context(survey.locked(settings))
        host = survey.Survey(settings)
        if _erasing(host, name):
            _finish(host, name, lock)
            host = survey.Survey(settings)
        decision = decide(host)
        if decision is None:
            return _activated(host, name)
        group, blueprint = decision
        if extents.subtract(blueprint.parts, group.clean):
            stand_in = dataclasses.replace(blueprint, state=model.ERASING)
            host.backend_of(group).add(group, stand_in)
            parts = _erase_stand_in(settings, name, lock, group.clean)
            blueprint = dataclasses.replace(blueprint, parts=parts)
            host = survey.Survey(settings)
        commit(host, blueprint)
        return _activated(survey.Survey(settings), name)


def _erasing(host: survey.Survey, name: str) -> list[_Found]:
    return [f for f in host.named(name) if f[1].state == model.ERASING]


def _erase_stand_in(
    settings: model.Settings,
    name: str,
    lock: contextlib.ExitStack,
    clean: Sequence[extents.Extent],
) -> tuple[extents.Extent, ...]:
    host = survey.Survey(settings)
    found = _erasing(host, name)
    if len(found) != 1:
        raise _drive_left(name)
    group, stand_in = found[0]
    try:
        host.backend_of(group).activate(stand_in)
    except exceptions.Error:
        # No guest has had it, so it can go without being erased.
        host.backend_of(group).remove(stand_in, erased=False)
        raise
    return _erase_and_free(host, found[0], lock, clean)


def _erase_and_free(
    host: survey.Survey,
    found: _Found,
    lock: contextlib.ExitStack,
    clean: Sequence[extents.Extent] = (),
) -> tuple[extents.Extent, ...]:
    """Let go of the host's lock for the erase, and return holding it."""
    group, volume = found
    present = {drive.id for drive in group.drives if drive.disk}
    if not present.issuperset(volume.drives):
        host.backend_of(group).remove(volume, erased=False)
        return ()
    with host.backend_of(group).open_for_erasing(volume) as descriptor:
        lock.close()
        for offset, size in extents.offsets_outside(volume.parts, clean):
            blockio.zero(descriptor, offset, size)
    lock.enter_context(survey.locked(host.settings))
    host = survey.Survey(host.settings)
    for group, now in _erasing(host, volume.name):
        if (now.id, now.size) == (volume.id, volume.size):
            host.backend_of(group).remove(now, erased=True)
            return now.parts
    raise _drive_left(volume.name)


def _drive_left(name: str) -> errors.Unavailable:
    return errors.Unavailable(
        f'The drive of volume {name} changed or went missing meanwhile; see '
        '"nova-serials group list"'
    )


def _finish(
    host: survey.Survey, name: str, lock: contextlib.ExitStack
) -> None:
    """Erase and free all that is ``ERASING`` under a name that we hold."""
    for remaining in reversed(range(len(_erasing(host, name)))):
        for found in _erasing(host, name)[:1]:
            _erase_and_free(host, found, lock)
        if remaining:
            host = survey.Survey(host.settings)


def being_erased(groups: Sequence[model.Group]) -> list[str]:
    every = (volume for group in groups for volume in group.volumes)
    return sorted({v.name for v in every if v.state == model.ERASING})


def finish_abandoned(settings: model.Settings, name: str) -> bool:
    """Finish an erase, unless somebody is still at it."""
    with contextlib.ExitStack() as name_lock, contextlib.ExitStack() as lock:
        try:
            name_lock.enter_context(_name_lock(settings, name, timeout=0))
        except locks.Timeout:
            return False
        lock.enter_context(survey.locked(settings))
        _finish(survey.Survey(settings), name, lock)
    return True


def erase_free_space(settings: model.Settings) -> None:
    """Make free space clean, a piece at a time so that creates go on."""
    tried: tuple[extents.Extent, ...] = ()
    with _name_lock(settings, _SCRUBBER), contextlib.ExitStack() as lock:
        while True:
            lock.enter_context(survey.locked(settings))
            _finish(survey.Survey(settings), _SCRUBBER, lock)
            host = survey.Survey(settings)
            dirty = [
                (group, part)
                for group in host.groups
                for drive in group.open_drives
                for part in extents.subtract(drive.free, drive.clean + tried)
            ]
            if not dirty:
                return
            group, part = dirty[0]
            part = dataclasses.replace(part, size=min(part.size, _SCRUB_STEP))
            tried = extents.merge([*tried, part])
            stand_in = model.Blueprint(_SCRUBBER, (part,), state=model.ERASING)
            host.backend_of(group).add(group, stand_in)
            _erase_stand_in(settings, _SCRUBBER, lock, ())
            lock.close()


def delete(
    settings: model.Settings, name: str, drive: str | None, wait: bool = True
) -> None:
    with _name_lock(settings, name), contextlib.ExitStack() as lock:
        lock.enter_context(survey.locked(settings))
        host = survey.Survey(settings)
        found = _find(host, name, drive)
        if found:
            group, volume = found
            _refuse_foreign(volume)
            host.backend_of(group).retire(volume)
            host = survey.Survey(settings)
        elif not _erasing(host, name):
            raise _not_found(host, name)
        if not wait:
            return
        _finish(host, name, lock)
    LOG.info('Deleted volume %s', name)
