"""Reading the groups from the drives, under the host's lock."""

from collections.abc import Collection
from collections.abc import Iterator
from collections.abc import Sequence
import contextlib
import dataclasses
import logging
import time

from nova_serials import exceptions
from nova_serials.groups import backend
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import names
from nova_serials.groups import patterns
from nova_serials.groups import progress
from nova_serials.host import liveness
from nova_serials.host import sysfs
from nova_serials.host import turns

LOG = logging.getLogger(__name__)

# For so long, one operation does not ask a disk again whether it answers.
_TRUST_SECONDS = 10
_HUNG = 'a change to its drives does not end; look for a hung drive'


class Survey:
    """What one operation knows of the drives. It is for one thread.

    It reads every drive once, and from then on only those that it works on.
    ``known`` is what an earlier operation found, and says where to look.
    """

    def __init__(
        self, settings: model.Settings, known: Sequence[model.Group] = ()
    ) -> None:
        self.settings = settings
        self.names = names.Names(settings.lock_path)
        #: All that is on the drives, whether in the groups file or not.
        self.found = list(known)
        self.disks: list[sysfs.Disk] = []
        #: The paths of the disks that did not answer.
        self.silent: set[str] = set()
        self.backends: dict[str, backend.Backend] = {}
        # The drives that these backends have read, and have not yet changed.
        self._fresh: set[str] = set()
        # When each disk last answered.
        self._answered: dict[str, float] = {}
        self._failures: dict[str, str] = {}
        self._turn: turns.Turn | None = None
        self._groups: list[model.Group] | None = None

    @property
    def groups(self) -> list[model.Group]:
        """The groups as last read. The first use reads them."""
        if self._groups is None:
            with self.locked(shared=True):
                pass
        return self._groups or []

    def outdate(self) -> None:
        self._groups = None

    def group(self, name: str) -> model.Group:
        return select(self.groups, name)

    def named(self, name: str) -> list[tuple[model.Group, model.Volume]]:
        """Return the volumes of a name, those being erased included."""
        return [
            (group, volume)
            for group in self.groups
            for volume in group.volumes
            if volume.name == name
        ]

    @contextlib.contextmanager
    def locked(self, *near: str, shared: bool = False) -> Iterator[None]:
        """Hold the host's lock, with the drives read afresh.

        :param near: names of volumes and ids of drives. If each is still
            where it was last seen, no other drive is read.
        """
        with (
            turns.taken(self.settings.lock_path, shared) as self._turn,
            patterns.budget(),
        ):
            self.silent = set()
            if places := self._places(near):
                self.disks = sysfs.disks(self._wanted)
            if not (
                places
                and all(self._read_part(*place) for place in places)
                and self._places(near) == places
            ):
                self.read()
            yield

    def read(self) -> None:
        """Read every drive."""
        self.disks = sysfs.disks(self._wanted)
        self.found, self._failures = self._scan(self.disks)
        self._arrange()

    def backend_of(
        self, group: model.Group, drives: Collection[str] = ()
    ) -> backend.Backend:
        """Return a backend that is fit to change these drives, or all."""
        if group.broken:
            raise errors.Unavailable(
                f'Group {group.name} is broken: {group.broken}'
            )
        assert self._turn
        self._turn.change(group.name.lower())
        needed = (d for d in group.drives if not drives or d.id in drives)
        if not self._fresh.issuperset(d.id for d in needed if d.disk):
            self.read_again(group, drives)
        return self.backends[group.policy]

    def read_again(self, group: model.Group, drives: Collection[str]) -> None:
        if not self._read_part(group.name.lower(), group.policy, drives):
            self.read()

    def _wanted(self, aliases: Sequence[str]) -> bool:
        devices = self.settings.devices
        return not devices or patterns.matches(devices, aliases)

    def _places(self, near: Sequence[str]) -> list[tuple[str, str, set[str]]]:
        """Return the drives in question by group, if all are known."""
        places, unknown = [], set(near)
        for group in self.found:
            there = [v for v in group.volumes if v.name in near]
            drives = {drive.id for drive in group.drives if drive.id in near}
            unknown -= drives | {volume.name for volume in there}
            if drives := drives.union(*(volume.drives for volume in there)):
                places.append((group.name, group.policy, drives))
        return [] if unknown else places

    def _read_part(
        self, name: str, policy: str, drives: Collection[str]
    ) -> bool:
        """Read some of a group's drives. False means that all must be read."""
        old = _one(self.found, name, policy)
        if old is None or old.broken:
            return False
        factory = backend.installed()[policy]
        alone = drives and getattr(factory, 'drives_stand_alone', False)
        wanted = {d.id: d for d in old.drives if not alone or d.id in drives}
        paths = {drive.disk for drive in wanted.values()}
        found, _ = self._scan(
            [
                disk
                for disk in self.disks
                if paths & {disk.path, *map(sysfs.node, disk.partitions)}
            ]
        )
        new = _one(found, name, policy)
        if new is None or not self._fresh.issuperset(wanted):
            return False
        if alone:
            read = {d.id: d for d in new.drives if d.id in wanted}
            others = (
                v for v in old.volumes if wanted.keys().isdisjoint(v.drives)
            )
            new = dataclasses.replace(
                old,
                drives=tuple(read.get(d.id, d) for d in old.drives),
                volumes=(*others, *new.volumes),
            )
        elif new.problem:
            return False
        self.found[self.found.index(old)] = new
        self._arrange()
        return True

    def _scan(
        self, disks: Sequence[sysfs.Disk]
    ) -> tuple[list[model.Group], dict[str, str]]:
        """Return the groups on these disks, and why any policy failed."""
        # A tenant can write anything on a Cinder volume, our label included.
        disks = [d for d in disks if not (d.remote or d.virtual)]
        disks = self._answering(disks)
        found: list[model.Group] = []
        failures = {}
        for policy, factory in backend.installed().items():
            driver = self.backends[policy] = factory()
            listed = [
                spec.name.lower()
                for spec in self.settings.groups
                if spec.policy == policy
            ]
            try:
                found += driver.scan(disks, listed)
            except (exceptions.Error, OSError) as error:
                failures[policy] = str(error)
            taken = {drive.disk for g in found for drive in g.drives}
            taken.update(driver.refused)
            disks = [disk for disk in disks if disk.path not in taken]
        self._fresh = {d.id for g in found for d in g.drives if d.disk}
        return found, failures

    def _answering(self, disks: Sequence[sysfs.Disk]) -> list[sysfs.Disk]:
        lately = time.monotonic() - _TRUST_SECONDS
        unsure = {
            disk.path
            for disk in disks
            # What is built on disks answers if they do.
            if not (disk.slaves or disk.path in self.silent)
            and self._answered.get(disk.path, lately) <= lately
        }
        # A drive that is being zeroed answers, but only after each step.
        unsure -= {
            drive.disk
            for group in self.found
            for drive in group.drives
            if drive.disk in unsure
            and progress.read(self.settings.lock_path, drive.id, seconds=3)
        }
        for path in sorted(liveness.silent(self.settings.lock_path, unsure)):
            LOG.warning('%s does not answer, and counts as missing', path)
            self.silent.add(path)
        self._answered |= dict.fromkeys(unsure - self.silent, time.monotonic())
        return _without(disks, self.silent)

    def _arrange(self) -> None:
        groups = [self._configured(spec) for spec in self.settings.groups]
        if self.settings.unlisted:
            listed = {(g.name.lower(), g.policy) for g in groups}
            groups += [
                dataclasses.replace(group, configured=False)
                for group in self.found
                if (group.name, group.policy) not in listed
            ]
        self._groups = list(map(self._with_locks, groups))

    def _configured(self, spec: model.GroupSpec) -> model.Group:
        same = [g for g in self.found if g.name == spec.name.lower()]
        if not same:
            return model.Group(
                spec.name,
                spec.policy,
                self.backends[spec.policy].pooled,
                broken=self._failures.get(spec.policy),
            )
        group = next((g for g in same if g.policy == spec.policy), same[0])
        if group.policy != spec.policy:
            # Its volumes go on working, and it takes no more.
            group = dataclasses.replace(group, configured=False)
        if group.name == spec.name:
            return group
        volumes = tuple(
            dataclasses.replace(volume, group=spec.name)
            for volume in group.volumes
        )
        return dataclasses.replace(group, name=spec.name, volumes=volumes)

    def _with_locks(self, group: model.Group) -> model.Group:
        """Add what other operations say of a group through their locks."""
        hung = self._turn and self._turn.is_hung(group.name.lower())
        volumes = tuple(
            dataclasses.replace(volume, reserved=True)
            if volume.state == model.ERASING
            and self.names.is_flagged(names.RESERVED, volume.name)
            else volume
            for volume in group.volumes
        )
        return dataclasses.replace(
            group, volumes=volumes, broken=_HUNG if hung else group.broken
        )


def _one(
    groups: Sequence[model.Group], name: str, policy: str
) -> model.Group | None:
    same = (g for g in groups if (g.name, g.policy) == (name, policy))
    return next(same, None)


def _without(disks: Sequence[sysfs.Disk], paths: set[str]) -> list[sysfs.Disk]:
    """Leave these disks out, and all that is built on them."""
    gone = {
        name
        for disk in disks
        if disk.path in paths
        for name in (disk.name, *disk.partitions)
    }
    left = [disk for disk in disks if disk.path not in paths]
    above = {disk.path for disk in left if gone.intersection(disk.slaves)}
    return _without(left, above) if above else left


def select(groups: Sequence[model.Group], name: str) -> model.Group:
    for group in groups:
        if group.name.lower() == name.lower():
            return group
    known = ', '.join(group.name for group in groups) or 'none'
    raise errors.GroupNotFound(
        f'This host has no disk group {name} (it has: {known}); check the '
        'groups file and its nodeLabel'
    )
