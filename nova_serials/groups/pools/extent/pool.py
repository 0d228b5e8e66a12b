"""The extent pool: it serves every policy that is a ``Backend``.

A plain volume is only ever given bytes that read as zeros. Bytes that may not
be zeros are first held by a placeholder: a volume of the same name, in the
state ``ERASING``. So whatever a kill leaves is a volume for the eraser.

A deleted volume's bytes never become plain free space before they are erased.
Where its volume must go first, the drive records those bytes as owed.
"""

from collections.abc import Collection
from collections.abc import Sequence
import contextlib
import dataclasses
import functools

from nova_serials.groups import backend
from nova_serials.groups import errors
from nova_serials.groups import extents
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups import spec as specs
from nova_serials.groups.pools import audit
from nova_serials.groups.pools import pool as pools
from nova_serials.groups.pools import space
from nova_serials.groups.pools import write_faults
from nova_serials.groups.pools.extent import placement
from nova_serials.groups.pools.extent import zeroing
from nova_serials.groups.reading import survey
from nova_serials.host.devices import samples

Parts = Sequence[extents.Extent]
# So much free space is held by a placeholder at a time.
_PIECE = 64 << 30


class ExtentPool(pools.Pool[backend.Backend]):
    @classmethod
    def check(cls, group: model.Group, orders: Sequence[specs.Order]) -> None:
        placement.place(group, orders)

    @classmethod
    def check_growth(
        cls, group: model.Group, volume: model.Volume, more: int
    ) -> None:
        placement.for_growth(group, volume, more)

    def join(self, step: model.Step, unattended: bool) -> None:
        wanted = (step.disk, step.size)
        disks = [d for d in self.view.disks if (d.path, d.size) == wanted]
        if not disks or (unattended and samples.not_blank(disks, spread=16)):
            raise errors.changed_since_plan()
        self.driver().claim(self.group, disks[0])

    def reserve(
        self, orders: Sequence[specs.Order], replaced: Collection[str]
    ) -> Sequence[pools.Claim]:
        placed = placement.place(self.group, orders, replaced)
        scratch = {order.spec.name for order in orders if order.scratch}
        return [
            _Scratch(self, self.group, dataclasses.replace(each, scratch=True))
            if each.name in scratch
            else _Claim(self, self.group, each)
            for each in placed
        ]

    def grow(self, volume: model.Volume, more: int) -> pools.Claim:
        parts = placement.for_growth(self.group, volume, more)
        blueprint = model.Blueprint(volume.name, parts)
        return _Claim(self, self.group, blueprint, volume)

    def reclaim(self, volume: model.Volume, turn: pools.Turn) -> bool:
        return zeroing.Erase(self, volume, turn=turn).take_turn()

    def takes_writes(self, drive: model.Drive) -> bool:
        return write_faults.takes_writes(drive)

    def must_stay_out(self, drive: model.Drive) -> bool:
        record = self.view.record
        return drive.cordoned or drive.id in record.cordoned + record.failing

    def in_the_way(self, parts: Parts) -> list[model.Volume]:
        """Return the retired volumes that have some of these bytes."""
        retired = space.retired(self.group)
        return [v for v in retired if extents.within(v.parts, parts)]

    def clear(self, parts: Parts) -> None:
        """Take these bytes from retired volumes, which keep the rest.

        The bytes stay owed until ``trim_owed`` finds a volume on them.
        """
        for volume in self.in_the_way(parts):
            self.dissolve(volume)
            rest = extents.subtract(volume.parts, parts)
            pieces = [rest] if self.group.pooled else [(p,) for p in rest]
            for piece in () if space.is_free_space(volume) else pieces:
                if extents.subtract(piece, volume.erased):
                    # In a full table, the piece stays owed.
                    with contextlib.suppress(errors.NoSpace):
                        self.add_placeholder(
                            model.Blueprint(volume.name, piece)
                        )
            # Its other drives are none of the caller's business.
            drives = _drives(parts)
            self.trim_owed([p for p in rest if p.drive not in drives])

    def dissolve(self, volume: model.Volume) -> None:
        """Remove a volume that is not erased, and still owe its bytes."""
        dirty = extents.subtract(space.unerased(volume), self.group.clean)
        if not space.is_free_space(volume):
            self._record_owed(dirty, [*self.group.owed, *dirty])
        super().dissolve(volume)

    def trim_owed(self, where: Parts) -> None:
        """Drop from these drives' lists what volumes hold by now."""
        self._record_owed(where, self.group.owed)

    def _record_owed(self, where: Parts, owed: Parts) -> None:
        def record(drive: str, driver: backend.Backend) -> None:
            parts = [part for part in owed if part.drive == drive]
            driver.record_owed(self.group, drive, parts)

        for drive in sorted(_drives(where)):
            self.change([drive], functools.partial(record, drive))

    def hold_owed(self, drive: str) -> None:
        group = self.group
        usable = (d.id for d in group.drives if d.disk and not d.problem)
        if drive not in usable or (group.pooled and not group.is_whole):
            return
        for volume in group.volumes:
            # Its other part is on a failing drive.
            if volume.unerasable and drive in volume.drives:
                self.dissolve(volume)
        name = naming.placeholder(naming.DELETED, drive)
        owed = [part for part in self.group.owed if part.drive == drive]
        with contextlib.suppress(errors.NoSpace):
            for part in owed:
                self.add_placeholder(model.Blueprint(name, (part,)))
        self.trim_owed(owed)

    def hold_free(
        self, drive: str, name: str, futile: Sequence[model.Volume]
    ) -> model.Volume | None:
        for part in space.unzeroed(self.group, drive, futile):
            piece = extents.Extent(drive, part.start, min(part.size, _PIECE))
            return self.add_placeholder(model.Blueprint(name, (piece,)))
        return None

    def add(self, blueprint: model.Blueprint) -> model.Volume:
        place = extents.merge(blueprint.parts)
        write_faults.refuse(self.group, _drives(place))
        self.change(_drives(place), lambda d: d.add(self.group, blueprint))
        return self.find(blueprint.name, blueprint.state, place)

    def add_placeholder(self, blueprint: model.Blueprint) -> model.Volume:
        return self.add(dataclasses.replace(blueprint, state=model.ERASING))

    def append(self, volume: model.Volume, parts: Parts) -> model.Volume:
        whole = extents.merge([*volume.parts, *parts])
        write_faults.refuse(self.group, _drives(whole))
        self.change(
            _drives(whole), lambda d: d.grow(self.current(volume), parts)
        )
        return self.find(volume.name, volume.state, whole)

    def rename(self, volume: model.Volume, name: str) -> None:
        self.change(volume.drives, lambda driver: driver.rename(volume, name))

    def mark_rival(self, volume: model.Volume, rival: str) -> None:
        # Its state and its mark may have changed since it was looked up.
        for now in self.volumes:
            if now.id == volume.id and now.rival != rival:
                self.change(now.drives, lambda d: d.mark_rival(now, rival))  # noqa: B023


def _drives(parts: Parts) -> set[str]:
    return {part.drive for part in parts}


@dataclasses.dataclass
class _Claim(pools.Claim):
    pool: ExtentPool
    group: model.Group
    blueprint: model.Blueprint
    growing: model.Volume | None = None
    clean: tuple[extents.Extent, ...] = ()
    #: The retired volumes that had some of its bytes.
    inherited: Sequence[model.Volume] = ()

    @property
    def needs_no_zeros(self) -> bool:
        """An encrypted volume shows its guest nothing of what was there.

        It must still not cover up a retired volume, which would never be
        erased. Replicas need zeros, since they must be equal.
        """
        return naming.is_encrypted(self.blueprint.name) and not self.inherited

    def hand_over(self) -> None:
        for old in self.inherited:
            parts = extents.within(old.parts, self.blueprint.parts)
            audit.note(
                *(self.pool.view.settings, self.pool.group, old),
                *(audit.Method.ZEROS, _drives(parts), extents.total(parts)),
            )
        if self.volume:
            self.pool.remove(self.volume, erased=True)
            self.volume = None
        if self.growing:
            volume = self.pool.append(self.growing, self.blueprint.parts)
        else:
            volume = self.volume = self.pool.add(self.blueprint)
        self.volume = self.pool.activate(volume)

    def in_the_way(self) -> list[model.Volume]:
        parts = self.blueprint.parts
        retired = self.pool.in_the_way(parts)
        self.inherited = [v for v in retired if not space.is_free_space(v)]
        if owed := extents.within(parts, self.pool.group.owed):
            # The drives no longer know whose these were.
            size, group = extents.total(owed), self.group.name
            name = naming.placeholder(naming.DELETED, owed[0].drive)
            self.inherited += [model.Volume(name, group, size, None, (), owed)]
        return retired

    def take(self) -> None:
        parts = self.blueprint.parts
        self.pool.clear(parts)
        self.clean = extents.within(parts, self.pool.group.clean)
        if extents.subtract(parts, self.clean) and not self.needs_no_zeros:
            self.volume = self.pool.add_placeholder(self.blueprint)
        else:
            self.hand_over()
        self.pool.trim_owed(parts if self.inherited else ())

    def prepare(self, view: survey.Survey, stop: pools.Stop) -> None:
        assert self.volume
        pool = ExtentPool(view, self.group)
        zeroing.Erase(pool, self.volume, self.clean).complete(stop)

    def give_back(self) -> None:
        # What was a tenant's stays marked, for the eraser.
        if self.volume and not (
            self.inherited if self.waits else self.growing
        ):
            zeros = not (self.waits or self.needs_no_zeros)
            self.pool.remove(self.volume, erased=zeros)


class _Scratch(_Claim):
    """A placeholder on free space, which no longer counts as zeros."""

    def take(self) -> None:
        pool, parts = self.pool, self.blueprint.parts
        if self.inherited:
            raise errors.NoSpace('Its free room is not erased yet; wait')
        pool.clear(parts)
        self.volume = pool.add_placeholder(self.blueprint)
        if extents.within(parts, pool.group.clean):
            raise errors.Unavailable(
                f'The policy {pool.group.policy} cannot make a temporary '
                'volume; upgrade it'
            )
