"""Giving room to volumes: ``reserve`` is quick, ``prepare`` may be slow."""

from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Iterator
from collections.abc import Sequence
from concurrent import futures
import contextlib
import logging
import threading
from typing import TypeVar

from nova_serials import exceptions
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import spec as specs
from nova_serials.groups.pools import keys
from nova_serials.groups.pools import kinds
from nova_serials.groups.pools import lookup
from nova_serials.groups.pools import pool as pools
from nova_serials.groups.pools import write_faults
from nova_serials.groups.reading import survey
from nova_serials.host import retry
from nova_serials.host.locking import locks

LOG = logging.getLogger(__name__)

_T = TypeVar('_T')
# An eraser lets go after one step. After this time, look for other room.
_LET_GO_SECONDS = 10


def undisturbed(
    view: survey.Survey, action: Callable[[], _T], *near: str
) -> _T:
    """Act under the host's lock, once the erasers in the way have let go."""
    with contextlib.ExitStack() as flags:
        while True:
            try:
                with view.locked(*near):
                    return action()
            except pools.InTheWay as error:
                wanted = error.args
            # Earlier flags stay, or those erasers would be back by now.
            flags.enter_context(view.names.flagging(locks.WANTED, wanted))
            retry.until(
                lambda: not any(map(view.names.is_locked, wanted)),  # noqa: B023
                _LET_GO_SECONDS,
            )


@contextlib.contextmanager
def reserving(view: survey.Survey, volumes: Collection[str]) -> Iterator[None]:
    """Keep the names to ourselves, from ``reserve`` to after ``prepare``."""
    with (
        view.names.holding(volumes),
        view.names.flagging(locks.RESERVED, volumes),
    ):
        yield


def reserve(
    view: survey.Survey,
    orders: Sequence[specs.Order],
    check: Callable[[], None] = lambda: None,
    approve: Callable[[], None] = lambda: None,
    replaced: Collection[str] = (),
) -> list[pools.Claim]:
    """Take room for all the orders that have no volume yet, or for none.

    :param check: called under the lock, once the drives are read.
    :param approve: called if there is room, before the first change.
    :param replaced: retired volumes whose places the new ones may need.
    """

    def attempt() -> list[pools.Claim]:
        check()
        wanted = [order for order in orders if not _exists(view, order)]
        claims: list[pools.Claim] = []
        for name in dict.fromkeys(o.spec.group.lower() for o in wanted):
            group = view.group(name)
            view.driver_of(group)
            there = [o for o in wanted if o.spec.group.lower() == name]
            if group.pooled and any(order.spec.exclusive for order in there):
                raise errors.not_whole_drives(group.name, group.policy)
            claims += kinds.pool(view, group).reserve(there, replaced)
        for group, volume in keys.destroyed(view, replaced):
            pools.require_unlocked(view, [volume])
            if not volume.unerasable:
                kinds.pool(view, group).remove(volume, erased=False)
        return _take(view, claims, approve)

    return undisturbed(view, attempt)


def _exists(view: survey.Survey, order: specs.Order) -> bool:
    spec = order.spec
    found = lookup.find(view, spec.name)
    if found is None:
        return False
    volume = found[1]
    lookup.refuse_foreign(volume)
    if (
        (volume.group, volume.size) != (view.group(spec.group).name, spec.size)
        or volume.exclusive != spec.exclusive
        or (order.mirror and not volume.single_drive)
        or set(volume.drives) & set(order.avoid)
    ):
        kind = 'an exclusive' if volume.exclusive else 'a shared'
        raise errors.Conflict(
            f'{volume.name} already exists, as {kind} volume of '
            f'{model.format_size(volume.size)} on {", ".join(volume.disks)} '
            f'in group {volume.group}; choose another name'
        )
    return True


def _take(
    view: survey.Survey,
    claims: list[pools.Claim],
    approve: Callable[[], None] = lambda: None,
) -> list[pools.Claim]:
    pools.require_unlocked(view, [v for c in claims for v in c.in_the_way()])
    approve()
    try:
        for claim in claims:
            claim.take()
            _log_if_ready(claim)
    except BaseException:
        _give_back(claims)
        raise
    return claims


def _log_if_ready(claim: pools.Claim) -> None:
    if (volume := claim.volume) and not claim.waits:
        LOG.info('Volume %s has %d bytes', volume.name, volume.size)


def prepare(
    view: survey.Survey,
    claims: Sequence[pools.Claim],
    wanted: Collection[str] = (),
    check: Callable[[], None] = lambda: None,
) -> None:
    """Zero what is not zeros yet, before any other erase on those drives.

    It stops if one of the ``wanted`` volumes is deleted meanwhile, or if
    ``check`` raises an error.
    """
    waiting = [claim for claim in claims if claim.waits]
    if not waiting:
        return
    drives = {d for c in waiting if c.volume for d in c.volume.drives}
    near = [claim.volume.name for claim in claims if claim.volume]
    try:
        with view.names.flagging(locks.URGENT, drives):
            _zero(view, waiting, wanted, check)
        with view.locked(*near):
            for claim in waiting:
                claim.hand_over()
                _log_if_ready(claim)
    except BaseException:
        give_back(view, claims)
        raise


def give_back(view: survey.Survey, claims: Sequence[pools.Claim]) -> None:
    """What cannot be undone now is left to the eraser."""
    with (
        contextlib.suppress(exceptions.Error, OSError),
        view.locked(*(claim.volume.name for claim in claims if claim.volume)),
    ):
        _give_back(claims)


def _zero(
    view: survey.Survey,
    claims: Sequence[pools.Claim],
    wanted: Collection[str],
    check: Callable[[], None],
) -> None:
    failed = threading.Event()

    def must_stop(drive: str) -> bool:
        check()
        for name in wanted:
            if view.names.is_flagged(locks.CANCELLED, name):
                raise errors.Conflict(
                    f'Volume {name} was deleted while it waited for zeros'
                )
        return failed.is_set()

    def on_one_drive(drive: str) -> None:
        own = survey.Survey(view.settings, view.known)
        for claim in claims:
            if claim.volume and claim.volume.drives[0] == drive:
                LOG.info('Volume %s waits for zeros', claim.volume.name)
                claim.prepare(own, must_stop)

    first, *others = {c.volume.drives[0] for c in claims if c.volume}
    with futures.ThreadPoolExecutor(len(claims)) as executor:
        try:
            beside = [executor.submit(on_one_drive, d) for d in others]
            on_one_drive(first)
            for future in beside:
                future.result()
        finally:
            failed.set()


def _give_back(claims: Sequence[pools.Claim]) -> None:
    """Undo claims that no guest has had, without hiding why."""
    for claim in claims:
        try:
            claim.give_back()
        except write_faults.WriteFailed:
            continue
        except (exceptions.Error, OSError) as error:
            name = claim.volume and claim.volume.name
            LOG.error('Volume %s stays behind: %s', name, error)


def create(
    view: survey.Survey, orders: Sequence[specs.Order]
) -> list[model.Volume]:
    """Return volumes of zeros, or the same ones if they exist already."""
    wanted = [order.spec.name for order in orders]
    with reserving(view, wanted):
        prepare(view, reserve(view, orders))
        return lookup.activate(view, wanted)


def extend(view: survey.Survey, name: str, size: int) -> model.Volume:
    """Grow a volume, in use or not, to this size."""

    def attempt() -> list[pools.Claim]:
        group, volume = lookup.usable(view, name)
        specs.refuse_shrinking(name, volume.size, size)
        if size == volume.size:
            return []
        pool = kinds.pool(view, group)
        return _take(view, [pool.grow(volume, size - volume.size)])

    with reserving(view, [name]):
        prepare(view, undisturbed(view, attempt, name))
        return lookup.activate(view, [name])[0]
