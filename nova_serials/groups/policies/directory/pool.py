"""A directory's room. A new file reads as zeros, so nothing is prepared."""

from collections.abc import Collection
from collections.abc import Sequence
import contextlib
import dataclasses
import os
import secrets
import shutil

from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import spec as specs
from nova_serials.groups.policies.directory import policy
from nova_serials.groups.pools import audit
from nova_serials.groups.pools import keys
from nova_serials.groups.pools import pool as pools
from nova_serials.groups.pools import space
from nova_serials.groups.reading import survey
from nova_serials.host import mounts
from nova_serials.host import threads
from nova_serials.host.devices import usage


class DirectoryPool(pools.Pool[policy.DirectoryPolicy]):
    @classmethod
    def check(cls, group: model.Group, orders: Sequence[specs.Order]) -> None:
        _to_remove(group, sum(o.spec.size for o in orders), len(orders))

    @classmethod
    def check_growth(
        cls, group: model.Group, volume: model.Volume, more: int
    ) -> None:
        _to_remove(group, more)

    @classmethod
    def check_replicas(cls, group: str) -> None:
        raise errors.InvalidRequest(
            f'Group {group} is one directory, and each replica needs a drive '
            'of its own; do without replicas, or use another group'
        )

    @classmethod
    def check_move(cls, group: str, leaving: Collection[str]) -> None:
        if leaving:
            raise errors.InvalidRequest(
                f'Group {group} is one directory, so there is no other place '
                'to move to; resize or migrate its servers'
            )

    @classmethod
    def steps(
        cls, view: survey.Survey, spec: model.GroupSpec, unattended: bool
    ) -> list[model.Step]:
        (path,) = spec.places
        obstacle = (
            survey.UNRESPONSIVE
            if path in view.unresponsive
            else view.whole.refused.get(path)
        ) or view.whole.failures.get(spec.policy)
        action, group, reason = _action(
            spec, view.settings.groups, view.expected, obstacle
        )
        size = view.group(spec.name).capacity.total if group else 0
        if action == model.CLAIM:
            # The operator should notice a mount point with nothing mounted.
            mount = mounts.mount_of(path)
            reason += f', and is on the {mount.kind} mounted at {mount.target}'
            size = shutil.disk_usage(path).free
            # Only a person can know that the right file system is mounted.
            if unattended:
                action, group, reason = (
                    model.SKIP,
                    None,
                    'waits for "group apply"',
                )
        return [model.Step(path, size, action, group, reason)]

    def join(self, step: model.Step, unattended: bool) -> None:
        self.driver().mark(self.group, step.disk)

    def reserve(
        self, orders: Sequence[specs.Order], replaced: Collection[str]
    ) -> Sequence[pools.Claim]:
        if any(order.mirror for order in orders):
            self.check_replicas(self.group.name)
        size = sum(order.spec.size for order in orders)
        old = _to_remove(self.group, size, len(orders), replaced)
        return [
            _Claim(self, o.spec.name, o.spec.size, old, scratch=o.scratch)
            for o in orders
        ]

    def grow(self, volume: model.Volume, more: int) -> pools.Claim:
        old = _to_remove(self.group, more)
        return _Claim(self, volume.name, more, old, volume)

    def reclaim(self, volume: model.Volume, turn: pools.Turn) -> bool:
        with contextlib.ExitStack() as stack:
            with self.view.locked(volume.name):
                file = self.driver().open_for_erasing(self.current(volume))
                descriptor = stack.enter_context(file)
            # Freeing a large file's blocks is too slow for the host's lock.
            threads.offload(os.ftruncate, descriptor, 0)
        with self.view.locked(volume.name):
            self.remove(volume, erased=True)
        turn.on_step(volume.size)
        return True

    def remove(self, volume: model.Volume, erased: bool) -> None:
        super().remove(volume, erased)
        if volume.state == model.ERASING:
            self.log(volume, audit.Method.FILE)

    def user_of(self, volume: model.Volume) -> str | None:
        return volume.device and usage.user_of_file(volume.device)


@dataclasses.dataclass
class _Claim(pools.Claim):
    pool: DirectoryPool
    name: str
    size: int
    #: The retired volumes whose room it and its fellows need.
    old: Sequence[model.Volume]
    growing: model.Volume | None = None
    scratch: bool = False

    def in_the_way(self) -> list[model.Volume]:
        ids = {volume.id for volume in self.old}
        return [volume for volume in self.pool.volumes if volume.id in ids]

    def take(self) -> None:
        pool, growing = self.pool, self.growing
        for volume in self.in_the_way():
            keys.after_a_kill(pool.view, pool.group, volume)
            pool.remove(volume, erased=False)
        if growing:
            pool.change((), lambda driver: driver.grow(growing, self.size))
            self.volume = pool.current(growing)
        else:
            new = (pool.group.name, self.name, self.size, secrets.token_hex(8))
            state = model.ERASING if self.scratch else model.READY
            pool.change((), lambda driver: driver.add(*new, state))
            self.volume = pool.find(self.name, state, new[-1])

    def give_back(self) -> None:
        if self.volume and not self.growing:
            self.pool.remove(self.volume, erased=True)


def _to_remove(
    group: model.Group,
    size: int,
    count: int = 0,
    replaced: Collection[str] = (),
) -> list[model.Volume]:
    """Return the retired volumes that must make way for so many new ones."""
    closed = f'Group {group.name} takes no new volumes'
    if not group.configured:
        raise errors.NoSpace(model.not_configured(group))
    if not group.drives:
        raise errors.NoSpace(
            f'{closed}: its directory is not marked yet; see "nova-serials '
            'group plan", then run "nova-serials group apply"'
        )
    if group.problem:
        raise errors.NoSpace(f'{closed}: {group.problem}')
    (drive,) = group.drives
    if drive.cordoned:
        raise errors.NoSpace(
            f'{closed}: it is cordoned; run "nova-serials group uncordon '
            f'{drive.disk}"'
        )
    room, slots, chosen = drive.room, drive.slots or 0, []
    for volume in sorted(
        space.retired(group), key=lambda v: (v.name not in replaced, -v.size)
    ):
        if room < size or slots < count:
            chosen.append(volume)
            room, slots = room + volume.size, slots + 1
    if slots < count:
        raise errors.NoSpace(
            f'{closed}: it has as many as it can list; delete a volume'
        )
    if drive.remarks and not room:
        raise errors.NoSpace(f'{closed}: {drive.remarks[0]}')
    if room < size:
        raise errors.NoSpace(
            f'Group {group.name} has only {model.format_size(room)} free, and '
            f'{model.format_size(size)} is needed; delete a volume, or remove '
            f'other data from the file system of {drive.disk}'
        )
    return chosen


def _action(
    spec: model.GroupSpec,
    specs: Sequence[model.GroupSpec],
    found: Sequence[model.Group],
    obstacle: str | None,
) -> tuple[str, str | None, str]:
    """Say what happens to the directory that a group names."""
    (path,) = spec.places
    for group in found:
        if any(drive.disk == path for drive in group.drives):
            if group.name == spec.name.lower():
                return model.KEEP, spec.name, 'has the mark of the group'
            return model.SKIP, None, f'has the mark of group {group.name}'
    rivals = [s.name for s in specs if s.places == spec.places]
    if len(rivals) > 1:
        names = ', '.join(rivals)
        return model.SKIP, None, f'is named by more than one group: {names}'
    for group in found:
        # Marking it again, under any name, would write under a mount point.
        had_it = any(drive.where == path for drive in group.drives)
        if had_it or (group.name == spec.name.lower() and group.drives):
            drive = group.drives[0]
            obstacle = obstacle or (
                f'group {group.name} has {drive.where or drive.id}'
                + (f', which {drive.problem}' if drive.problem else '')
                + '; to begin again here, run "nova-serials group release '
                f'{drive.where or drive.id}"'
            )
    if obstacle:
        return model.SKIP, None, f'is for {spec.name}, but {obstacle}'
    return model.CLAIM, spec.name, 'has no mark yet'
