"""``replica check``: running a comparison, and keeping its result."""

from collections.abc import Callable
from collections.abc import Iterable
from collections.abc import Iterator
import contextlib
import dataclasses
import functools
import time

from nova_serials.groups import errors as groups_errors
from nova_serials.groups.pools import host_work
from nova_serials.host import sysfs
from nova_serials.host import throttle
from nova_serials.host.devices import mdadm
from nova_serials.host.locking import locks
from nova_serials.replicas.operations import bad_blocks
from nova_serials.replicas.operations import comparing
from nova_serials.replicas.record import checks
from nova_serials.replicas.record import records
from nova_serials.replicas.rules import errors
from nova_serials.replicas.rules import model

_SAVE_SECONDS = 30
# Bounds the memory for replicas that differ everywhere.
_MOST_SUSPECTS = 50_000
_DAY = 24 * 60 * 60


def is_due(stored: records.StoredSet, now: float) -> bool:
    """Tell whether the watcher should check a set, or continue a check."""
    interval = stored.settings.check_interval_days * _DAY
    if not interval or _hindrance(stored):
        return False
    last = checks.load(stored.settings.state_path, stored.record)
    # The epoch is the time of the set's creation, or of a forced start.
    since = last.finished if last else stored.record.epoch
    return since is None or now - since >= interval


def drives_of(record: model.ReplicaSet) -> set[str]:
    return {
        replica.drive
        for replica in record.status.replicas
        if replica.drive and replica.state != model.FAILED
    }


@contextlib.contextmanager
def occupying(
    lock_path: str, drives: Iterable[str], alone: bool
) -> Iterator[None]:
    """Keep scheduled checks off these drives, or raise ``Timeout``."""
    with contextlib.ExitStack() as stack:
        for lock in map(locks.CHECKING.of, drives):
            if alone and locks.is_held(lock_path, lock):
                raise locks.timed_out(lock_path, lock, 0)
            stack.enter_context(locks.held(lock_path, lock, shared=True))
        yield


def run(
    stored: records.StoredSet,
    is_swap: bool,
    on_step: Callable[[int], object] = int,
    resume: bool = False,
) -> model.Check:
    """Compare the replicas. ``on_step`` gets the bytes done so far."""
    name, lock_path = stored.record.name, stored.settings.groups.lock_path
    busy = groups_errors.Busy(
        f'Volume {name} is being checked already; "nova-serials replica show '
        f'{name}" has the progress'
    )
    with locks.held(lock_path, locks.CHECK.of(name), timeout=0, refusal=busy):
        stored.refresh()
        if why := _hindrance(stored):
            raise errors.Refused(f'Volume {name} cannot be checked: {why}')
        first = _first(stored, is_swap, resume)
        with host_work.throttled(stored.settings.groups, name) as allowed:
            check = _compare(stored, first, on_step, allowed)
    kind = model.WARNING if check.is_harmful else model.NORMAL
    reason = 'ReplicasDiffer' if check.is_harmful else 'Checked'
    stored.note_event(kind, reason, checks.told(check))
    return check


def _hindrance(stored: records.StoredSet) -> str | None:
    if stored.array is None:
        return 'it is not running; run "nova-serials replica start"'
    if len(_members(stored)) < 2:
        return 'it has only one replica that is up to date'
    if mdadm.is_repairing(stored.array.name):
        return 'md is rebuilding or resyncing it; try again afterwards'
    return None


def _members(stored: records.StoredSet) -> dict[str, str]:
    legs = stored.kernel.legs if stored.kernel else ()
    return {leg.id: leg.member for leg in legs if leg.id and leg.in_sync}


def _first(
    stored: records.StoredSet, is_swap: bool, resume: bool
) -> model.Check:
    ids = tuple(sorted(_members(stored)))
    last = checks.load(stored.settings.state_path, stored.record)
    if resume and last and not last.finished and last.replicas == set(ids):
        return last
    return model.Check(time.time(), (ids,), is_swap)


def _compare(
    stored: records.StoredSet,
    check: model.Check,
    on_step: Callable[[int], object],
    allowed: throttle.Throttle,
) -> model.Check:
    assert stored.array
    members, size = _members(stored), stored.array.size
    bad = {i: bad_blocks.listed(stored.array, m) for i, m in members.items()}
    comparison = comparing.Comparison(
        {i: sysfs.node(member) for i, member in members.items()},
        size,
        functools.partial(sysfs.is_writing, members.values()),
        lambda i, at: any(
            part.start < at + comparing.BLOCK and at < part.stop
            for part in bad[i]
        ),
        allowed,
    )
    state_path = stored.settings.state_path
    while not check.finished:
        suspects, done = {}, check.done
        save_at = time.monotonic() + _SAVE_SECONDS
        while done < size and time.monotonic() < save_at:
            found = comparison.suspects(done)
            suspects.update(found)
            done = min(done + comparing.CHUNK, size)
            on_step(done)
            if len(suspects) > _MOST_SUSPECTS or not _is_same(stored, members):
                break
        check = comparing.counted(check, comparison.confirmed(suspects))
        # What was read of a replica that has left says nothing.
        stored.refresh()
        if _hindrance(stored) or _members(stored) != members:
            raise errors.Refused(
                f'The replicas of {stored.record.name} have changed during '
                'the check; run it again'
            )
        finished = time.time() if done >= size else None
        check = dataclasses.replace(check, done=done, finished=finished)
        checks.save(state_path, stored.record, check)
    return check


def _is_same(stored: records.StoredSet, members: dict[str, str]) -> bool:
    """Another volume may get the device of a replica that was deleted."""
    return all(
        stored.record.array in sysfs.holders(m) for m in members.values()
    )
