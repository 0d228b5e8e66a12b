"""Giving room to volumes: ``reserve`` is quick, ``prepare`` may be slow."""

from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Iterator
from collections.abc import Sequence
from concurrent import futures
import contextlib
import dataclasses
import logging
import threading
from typing import TypeVar

from nova_serials import exceptions
from nova_serials.groups import errors
from nova_serials.groups import extents
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups.ownership import drive_record
from nova_serials.groups.pools import erasing
from nova_serials.groups.pools import lookup
from nova_serials.groups.pools import placement
from nova_serials.groups.pools import pool as pools
from nova_serials.groups.pools import space
from nova_serials.groups.pools import write_faults
from nova_serials.groups.reading import survey
from nova_serials.host import retry
from nova_serials.host.locking import locks

LOG = logging.getLogger(__name__)

_T = TypeVar('_T')
# An eraser lets go after one step. After this time, look for other room.
_LET_GO_SECONDS = 10


@dataclasses.dataclass
class Claim:
    """The room of one new volume, or more room for ``growing``."""

    pool: pools.Pool
    blueprint: model.Blueprint
    growing: model.Volume | None = None
    #: What it has on the drives now: nothing, a stand-in, or the volume.
    volume: model.Volume | None = None
    clean: tuple[extents.Extent, ...] = ()
    #: Some of its bytes were a retired volume's.
    inherited: bool = False

    @property
    def waits(self) -> bool:
        return self.volume is not None and self.volume.state == model.ERASING

    @property
    def needs_no_zeros(self) -> bool:
        """An encrypted volume shows its guest nothing of what was there.

        It must still not cover up a retired volume, which would never be
        erased. Replicas need zeros, since they must be equal.
        """
        return naming.is_encrypted(self.blueprint.name) and not self.inherited

    def hand_over(self) -> None:
        """Give the bytes to the volume, once they are zeros if need be."""
        if self.volume:
            self.pool.remove(self.volume, erased=True)
            self.volume = None
        if self.growing:
            volume = self.pool.grow(self.growing, self.blueprint.parts)
        else:
            volume = self.volume = self.pool.add(self.blueprint)
        self.volume = self.pool.activate(volume)
        LOG.info('Volume %s has %d bytes', volume.name, volume.size)


class _InTheWay(Exception):
    """Others are erasing the volumes that are its arguments."""


class _MustBeErased(Exception):
    """The volumes that are its arguments cannot be taken apart."""


def require_unlocked(
    host: survey.Survey, volumes: Sequence[model.Volume]
) -> None:
    """Have ``undisturbed`` begin again if one of these is being erased."""
    if locked := [v.name for v in volumes if host.names.is_locked(v.name)]:
        raise _InTheWay(*locked)


def undisturbed(
    host: survey.Survey, action: Callable[[], _T], *near: str
) -> _T:
    """Act under the host's lock, once the erasers in the way have let go."""
    with contextlib.ExitStack() as flags:
        while True:
            try:
                with host.locked(*near):
                    return action()
            except _InTheWay as error:
                wanted = error.args
            except _MustBeErased as error:
                for name in error.args:
                    erasing.finish(host, name)
                continue
            # Earlier flags stay, or those erasers would be back by now.
            flags.enter_context(host.names.flagging(locks.WANTED, wanted))
            retry.until(
                lambda: not any(map(host.names.is_locked, wanted)),  # noqa: B023
                _LET_GO_SECONDS,
            )


@contextlib.contextmanager
def reserving(host: survey.Survey, volumes: Collection[str]) -> Iterator[None]:
    """Keep the names to ourselves, from ``reserve`` to after ``prepare``."""
    with (
        host.names.holding(volumes),
        host.names.flagging(locks.RESERVED, volumes),
    ):
        yield


def reserve(
    host: survey.Survey,
    orders: Sequence[placement.Order],
    check: Callable[[], None] = lambda: None,
    approve: Callable[[], None] = lambda: None,
    replaced: Collection[str] = (),
) -> list[Claim]:
    """Take room for all the orders that have no volume yet, or for none.

    :param check: called under the lock, once the drives are read.
    :param approve: called if there is room, before the first change.
    :param replaced: retired volumes whose places the new ones may need.
    """

    def attempt() -> list[Claim]:
        check()
        wanted = [order for order in orders if not _exists(host, order)]
        claims = []
        for name in dict.fromkeys(o.spec.group.lower() for o in wanted):
            group = host.group(name)
            host.backend_of(group)
            there = [o for o in wanted if o.spec.group.lower() == name]
            claims += [
                Claim(pools.Pool(host, group), blueprint)
                for blueprint in placement.place(group, there, replaced)
            ]
        _free_keyless(host, replaced)
        return _take(host, claims, approve)

    return undisturbed(host, attempt)


def _free_keyless(host: survey.Survey, replaced: Collection[str]) -> None:
    """These were kept only to hold their room, and need no erase."""
    for name in (n for n in replaced if naming.parse(n).encrypted):
        for group, volume in host.named(name):
            # A placeholder of that name may lie on a plain volume's bytes.
            if drive_record.id_of(volume) in host.keyless:
                require_unlocked(host, [volume])
                if not volume.unerasable:
                    pools.Pool(host, group).remove(volume, erased=False)


def _exists(host: survey.Survey, order: placement.Order) -> bool:
    spec = order.spec
    found = lookup.find(host, spec.name)
    if found is None:
        return False
    volume = found[1]
    lookup.refuse_foreign(volume)
    if (
        (volume.group, volume.size) != (host.group(spec.group).name, spec.size)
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
    host: survey.Survey,
    claims: list[Claim],
    approve: Callable[[], None] = lambda: None,
) -> list[Claim]:
    in_the_way = []
    for claim in claims:
        parts = claim.blueprint.parts
        retired = claim.pool.in_the_way(parts)
        deleted = [v.name for v in retired if not space.is_free_space(v)]
        if deleted and not claim.pool.can_owe:
            raise _MustBeErased(*deleted)
        owed = extents.within(parts, claim.pool.group.owed)
        claim.inherited = bool(deleted or owed)
        in_the_way += retired
    require_unlocked(host, in_the_way)
    approve()
    try:
        for claim in claims:
            parts = claim.blueprint.parts
            claim.pool.clear(parts)
            claim.clean = extents.within(parts, claim.pool.group.clean)
            dirty = extents.subtract(parts, claim.clean)
            if dirty and not claim.needs_no_zeros:
                claim.volume = claim.pool.add_stand_in(claim.blueprint)
            else:
                claim.hand_over()
            claim.pool.trim_owed(parts if claim.inherited else ())
    except BaseException:
        _give_back(claims)
        raise
    return claims


def prepare(
    host: survey.Survey,
    claims: Sequence[Claim],
    wanted: Collection[str] = (),
    check: Callable[[], None] = lambda: None,
) -> None:
    """Zero what is not zeros yet, before any other erase on those drives.

    It gives up if one of the ``wanted`` volumes is deleted meanwhile, or if
    ``check`` raises an error.
    """
    waiting = [claim for claim in claims if claim.waits]
    if not waiting:
        return
    drives = {p.drive for claim in waiting for p in claim.blueprint.parts}
    near = [claim.blueprint.name for claim in claims]
    try:
        with host.names.flagging(locks.URGENT, drives):
            _zero(host, waiting, wanted, check)
        with host.locked(*near):
            for claim in waiting:
                claim.hand_over()
    except BaseException:
        with (
            contextlib.suppress(exceptions.Error, OSError),
            host.locked(*near),
        ):
            _give_back(claims)
        raise


def _zero(
    host: survey.Survey,
    claims: Sequence[Claim],
    wanted: Collection[str],
    check: Callable[[], None],
) -> None:
    failed = threading.Event()

    def must_stop(drive: str) -> bool:
        check()
        for name in wanted:
            if host.names.is_flagged(locks.CANCELLED, name):
                raise errors.Conflict(
                    f'Volume {name} was deleted while it waited for zeros'
                )
        return failed.is_set()

    def on_one_drive(drive: str) -> None:
        own = survey.Survey(host.settings, host.known)
        for claim, group in zip(claims, groups, strict=True):
            if claim.volume and claim.volume.drives[0] == drive:
                LOG.info('Volume %s waits for zeros', claim.volume.name)
                pool = pools.Pool(own, group)
                erase = erasing.Erase(own, pool, claim.volume, claim.clean)
                erase.complete(must_stop)

    groups = [claim.pool.group for claim in claims]
    first, *others = {c.volume.drives[0] for c in claims if c.volume}
    with futures.ThreadPoolExecutor(len(claims)) as executor:
        try:
            beside = [executor.submit(on_one_drive, d) for d in others]
            on_one_drive(first)
            for future in beside:
                future.result()
        finally:
            failed.set()


def _give_back(claims: Sequence[Claim]) -> None:
    """Undo claims that no guest has had, without hiding why."""
    for claim in claims:
        # What was a tenant's stays marked, for the eraser.
        if claim.volume and not (
            claim.inherited if claim.waits else claim.growing
        ):
            try:
                zeros = not (claim.waits or claim.needs_no_zeros)
                claim.pool.remove(claim.volume, erased=zeros)
            except write_faults.WriteFailed:
                continue
            except (exceptions.Error, OSError) as error:
                name = claim.volume.name
                LOG.error('Volume %s stays behind: %s', name, error)


def create(
    host: survey.Survey, orders: Sequence[placement.Order]
) -> list[model.Volume]:
    """Return volumes of zeros, or the same ones if they exist already."""
    wanted = [order.spec.name for order in orders]
    with reserving(host, wanted):
        prepare(host, reserve(host, orders))
        return lookup.activate(host, wanted)


def extend(host: survey.Survey, name: str, size: int) -> model.Volume:
    """Grow a volume, in use or not, to this size."""

    def attempt() -> list[Claim]:
        group, volume = lookup.usable(host, name)
        if size < volume.size:
            raise errors.InvalidRequest(
                f'Volume {name} has {model.format_size(volume.size)} and '
                'cannot shrink; give the new size, not the increase'
            )
        if size == volume.size:
            return []
        parts = placement.for_growth(group, volume, size - volume.size)
        blueprint = model.Blueprint(name, parts)
        return _take(host, [Claim(pools.Pool(host, group), blueprint, volume)])

    with reserving(host, [name]):
        prepare(host, undisturbed(host, attempt, name))
        return lookup.activate(host, [name])[0]
