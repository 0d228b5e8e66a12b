"""Reading the groups from the drives, under the host's lock."""

from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Iterator
from collections.abc import Mapping
from collections.abc import Sequence
import contextlib
import dataclasses
import logging
import os
import time

from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import policy as policies
from nova_serials.groups.ownership import drive_record
from nova_serials.groups.ownership import losses
from nova_serials.groups.ownership import patterns
from nova_serials.groups.ownership import rivals
from nova_serials.groups.ownership import trust
from nova_serials.groups.reading import names
from nova_serials.groups.reading import progress
from nova_serials.groups.reading import scanning
from nova_serials.host import hardware
from nova_serials.host import process
from nova_serials.host import sysfs
from nova_serials.host.locking import host_lock
from nova_serials.host.locking import liveness
from nova_serials.host.locking import locks

LOG = logging.getLogger(__name__)

UNRESPONSIVE = 'does not answer'
Found = tuple[model.Group, model.Volume]

# For so long, one operation does not ask a disk again whether it answers.
_TRUST_SECONDS = 10
# No group has such a name.
_RECORD = 'the record'
_HUNG = 'a change to its drives does not end; look for a hung drive'


@dataclasses.dataclass(frozen=True)
class Known:
    """What an operation has found, which tells the next where to look."""

    groups: Sequence[model.Group] = ()
    #: Of the record's file. A volume is superseded only with a write of that.
    stamp: object = None


class Survey:
    """What one operation knows of the drives. It is for one thread.

    It reads every drive once, and from then on only those that it works on.
    """

    def __init__(
        self, settings: model.Settings, known: Known | None = None
    ) -> None:
        # A shared group has no drive, and must not be read under the lock.
        local = tuple(spec for spec in settings.groups if not spec.shared)
        self.settings = dataclasses.replace(settings, groups=local)
        self._shared = settings.shared
        self.names = names.Names(settings.lock_path)
        #: All that is on the drives, whether in the groups file or not.
        self.found = list(known.groups if known else ())
        #: The same, with the drives and volumes that the record misses.
        self.expected: list[model.Group] = []
        self._stamp = known.stamp if known else None
        # The drives that this operation found failing, recorded or not.
        self._failing: set[str] = set()
        #: The ids of the volumes whose keys this operation has destroyed.
        self.keyless: set[str] = set()
        #: What the last reading of every drive found, beside the groups.
        self.whole = scanning.Scan()
        #: The paths whose labels the operator confirms.
        self.adopting: Collection[str] = ()
        self.disks: list[sysfs.Disk] = []
        #: Those that are recorded or configured, each with its policy.
        self.places: dict[str, str] = {}
        self._questions: dict[str, list[str]] = {}
        #: The paths of the disks and places that did not answer.
        self.unresponsive: set[str] = set()
        self.drivers: dict[str, policies.Policy] = {}
        # The drives that these drivers have read, and have not yet changed.
        self._fresh: set[str] = set()
        # When each disk last answered.
        self._answered: dict[str, float] = {}
        self._record: drive_record.Record | None = None
        #: The host's record, with what the drives prove beyond it.
        self.record = self._caught_up()
        # The drives that were read under this lease, and whether any changed.
        self._read_now: set[str] = set()
        self._changing = False
        self._partial = False
        self._lease: host_lock.Lease | None = None
        self._groups: list[model.Group] | None = None

    @property
    def groups(self) -> list[model.Group]:
        """The groups as last read. The first use reads them."""
        if self._groups is None:
            with self.locked(shared=True):
                pass
        return self._groups or []

    @property
    def known(self) -> Known:
        return Known(self.found, self._stamp)

    def _caught_up(self) -> drive_record.Record:
        record = self._record or drive_record.Record()
        for drive in self._failing:
            record = record.with_failing(drive)
        return rivals.caught_up(record, self.found)

    def note_failing(self, group: model.Group, drive: str) -> None:
        self._failing.add(drive)
        self.record = self._caught_up()
        self._store()
        self.read_again(group, [drive])

    def kept_out(self, path: str, drive: str = '') -> set[str]:
        return trust.Trust((), self.disks, self.record).kept_out(path, drive)

    def outdate(self) -> None:
        self._groups = None

    def group(self, name: str) -> model.Group:
        return select(self.groups, name)

    def path_of(self, name: str) -> str:
        """Return the device that an operator means by a name."""
        for spec in self._shared:
            if name in spec.pools:
                raise errors.has_no_drives(f'Pool {name}', spec.name)
        # Looking at a place might hang.
        known = {a: d.path for d in reversed(self.disks) for a in d.aliases}
        known |= {place: place for place in self.places}
        path = name if name.startswith('/') else sysfs.node(name)
        return known.get(os.path.normpath(name)) or os.path.realpath(path)

    def drive(self, name: str) -> tuple[model.Group, model.Drive]:
        """Return the member that an operator means by a disk or an id."""
        groups, path = self.groups, self.path_of(name)
        for group in groups:
            for drive in group.drives:
                if name == drive.id or path == drive.where:
                    return group, drive
        raise errors.NotFound(
            f'{name} is in no disk group; "nova-serials group show --long" '
            'lists the drives, and the id of one that is missing'
        )

    def volumes(self, test: Callable[[model.Volume], object]) -> list[Found]:
        return [(g, v) for g in self.groups for v in g.volumes if test(v)]

    def named(self, name: str) -> list[Found]:
        """Return the volumes of a name, those being erased included."""
        return self.volumes(lambda volume: volume.name == name)

    @contextlib.contextmanager
    def locked(self, *near: str, shared: bool = False) -> Iterator[None]:
        """Hold the host's lock, with the drives read afresh.

        :param near: names of volumes and ids of drives. If each is still
            where it was last seen, and nobody else has written the record,
            no other drive is read.
        """
        with (
            host_lock.taken(self.settings.lock_path, shared) as self._lease,
            patterns.budget(),
        ):
            self.unresponsive, self._read_now = set(), set()
            self._changing = False
            self._record = drive_record.load(self.settings.state_path)
            self.record = self._caught_up()
            stamp = drive_record.stamp(self.settings.state_path)
            # The first record must have every drive.
            unchanged = self._record and stamp == self._stamp
            if where := self._whereabouts(near) if unchanged else []:
                self._list_disks()
            self._partial = bool(
                where
                and all(self._read_part(*each) for each in where)
                and self._whereabouts(near) == where
            )
            if not self._partial:
                self.read()
            self._stamp = stamp
            try:
                yield
            finally:
                self._partial = False
            if self._changing:
                self._store()

    def _store(self) -> None:
        try:
            self.amend(lambda record: record)
        except process.HostError as error:
            # A full root file system must not stop the servers.
            LOG.warning('%s', error)

    def read(self) -> None:
        """Read every drive."""
        self._partial = False
        self._list_disks()
        self.whole = self._scan(self.disks, self.adopting, self.places)
        self.found = list(self.whole.groups)
        self._arrange()

    def read_the_rest(self) -> None:
        """Read every drive, if the lock was taken with a look at only some."""
        if self._partial:
            self.read()

    def amend(
        self, change: Callable[[drive_record.Record], drive_record.Record]
    ) -> None:
        """Bring the record up to date, change it, and store it."""
        assert self._lease
        record = change(
            drive_record.updated(self.record, self.found, self._read_now)
        )
        if record == self._record:
            return
        if self._record is None and self.whole.failures:
            raise process.HostError(
                'The drives cannot be recorded yet: '
                f'{"; ".join(self.whole.failures.values())}'
            )
        # This fails if the lease ran out, and others may have changed it.
        self._lease.change(_RECORD)
        drive_record.save(self.settings.state_path, record)
        self._record = record
        self._stamp = drive_record.stamp(self.settings.state_path)
        self._arrange()

    def driver_of(
        self, group: model.Group, drives: Collection[str] = ()
    ) -> policies.Policy:
        """Return a policy that is fit to change these drives, or all."""
        if group.broken:
            raise errors.Unavailable(
                f'Group {group.name} is broken: {group.broken}'
            )
        assert self._lease
        self._lease.change(group.name.lower())
        self._changing = True
        needed = (d for d in group.drives if not drives or d.id in drives)
        if not self._fresh.issuperset(d.id for d in needed if d.disk):
            self.read_again(group, drives)
        return self.drivers[group.policy]

    def read_again(self, group: model.Group, drives: Collection[str]) -> None:
        if not self._read_part(group.name.lower(), group.policy, drives):
            self.read()

    def _list_disks(self) -> None:
        self.disks = sysfs.disks(self._wanted, self.settings.also_local)
        self.places, self._questions = {}, {}
        for policy, factory in policies.installed().items():
            specs = (s for s in self.settings.groups if s.policy == policy)
            known = (d for d in self.record.drives if d.policy == policy)
            questions = factory.questions(
                [place for spec in specs for place in spec.places],
                [drive.hardware.disk for drive in known],
            )
            self._questions |= questions
            self.places |= dict.fromkeys(questions, policy)

    def _wanted(self, aliases: Sequence[str]) -> bool:
        devices = self.settings.devices
        return not devices or patterns.matches(devices, aliases)

    def _whereabouts(
        self, near: Sequence[str]
    ) -> list[tuple[str, str, set[str]]]:
        """Return the drives in question by group, if all are known."""
        where, unknown = [], set(near)
        discarded = self.record.discarded_ids
        for group in self.found:
            there = [v for v in group.volumes if v.name in near]
            if any(
                v.rival or drive_record.id_of(v) in discarded for v in there
            ):
                return []
            drives = {drive.id for drive in group.drives if drive.id in near}
            unknown -= drives | {volume.name for volume in there}
            if drives := drives.union(*(volume.drives for volume in there)):
                where.append((group.name, group.policy, drives))
        return [] if unknown else where

    def _read_part(
        self, name: str, policy: str, drives: Collection[str]
    ) -> bool:
        """Read some of a group's drives. False means that all must be read."""
        old = _one(self.found, name, policy)
        if old is None or old.broken:
            return False
        alone = drives and policies.installed()[policy].drives_stand_alone
        wanted = {d.id: d for d in old.drives if not alone or d.id in drives}
        paths = {drive.disk for drive in wanted.values()}
        disks = [disk for disk in self.disks if paths.intersection(disk.nodes)]
        trusted = [drive.id for drive in wanted.values() if drive.disk]
        # The room in one place may depend on the policy's others.
        places = {p: of for p, of in self.places.items() if of == policy}
        found = self._scan(disks, trusted, places, name).groups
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
        self,
        disks: Sequence[sysfs.Disk],
        granted: Collection[str],
        places: Mapping[str, str],
        only: str | None = None,
    ) -> scanning.Scan:
        """:param only: the one group that the caller takes over."""
        # A tenant can write anything on a Cinder volume, our label included.
        disks = [d for d in disks if not (d.remote or d.virtual)]
        self._ask(disks, places)
        disks = _without(disks, self.unresponsive)
        record = self._record and self.record
        scan = scanning.scan(
            disks,
            trust.Trust(self.settings.groups, disks, record, granted),
            {p: places[p] for p in places if p not in self.unresponsive},
        )
        self.drivers = scan.drivers
        taken = (group for group in scan.groups if only in (None, group.name))
        self._fresh = {d.id for g in taken for d in g.drives if d.disk}
        self._read_now |= self._fresh
        return scan

    def _ask(
        self, disks: Sequence[sysfs.Disk], places: Collection[str]
    ) -> None:
        """Add to ``unresponsive`` those that do not answer."""
        lately = time.monotonic() - _TRUST_SECONDS
        unsure = {
            path
            # What is built on disks answers if they do.
            for path in (*(d.path for d in disks if not d.slaves), *places)
            if path not in self.unresponsive
            and self._answered.get(path, lately) <= lately
        }
        # A drive that is being zeroed answers, but only after each step.
        unsure -= {
            drive.disk
            for group in self.found
            for drive in group.drives
            if drive.disk in unsure
            and progress.read(self.settings.lock_path, drive.id, seconds=3)
        }
        lock_path = self.settings.lock_path
        hung = liveness.unresponsive(lock_path, unsure, self._questions)
        for path in sorted(hung):
            LOG.warning('%s does not answer, and counts as missing', path)
        self.unresponsive |= hung
        self._answered |= dict.fromkeys(unsure - hung, time.monotonic())

    def _arrange(self) -> None:
        self.record = self._caught_up()
        hung = dict.fromkeys(self.unresponsive, UNRESPONSIVE)
        problems = self.whole.refused | hung
        completed = losses.completed(
            self.found,
            self.record,
            {
                policy: driver.pooled
                for policy, driver in self.drivers.items()
                if policy not in self.whole.failures
            },
            {
                hardware.of(disk): problems[disk.path]
                for disk in self.disks
                if disk.path in problems
            }
            | {
                hardware.Hardware(path): problems.get(
                    path, self.drivers[of].absent
                )
                for path, of in self.places.items()
            },
        )
        self.expected = [
            self.drivers[g.policy].described(g) for g in completed
        ]
        groups = [
            dataclasses.replace(
                self._configured(spec),
                speed=spec.speed,
                placement=spec.placement,
            )
            for spec in self.settings.groups
        ]
        if self.settings.unlisted:
            listed = {(g.name.lower(), g.policy) for g in groups}
            groups += [
                dataclasses.replace(group, configured=False)
                for group in self.expected
                if (group.name, group.policy) not in listed
            ]
        self._groups = list(map(self._with_locks, groups))

    def _configured(self, spec: model.GroupSpec) -> model.Group:
        same = [g for g in self.expected if g.name == spec.name.lower()]
        if not same:
            driver = self.drivers[spec.policy]
            broken = self.whole.failures.get(spec.policy)
            return driver.described(
                model.Group(
                    spec.name, spec.policy, driver.pooled, broken=broken
                )
            )
        group = next((g for g in same if g.policy == spec.policy), same[0])
        if group.policy != spec.policy:
            # Its volumes still work, and it takes no more.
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
        hung = self._lease and self._lease.is_hung(group.name.lower())
        volumes = tuple(
            dataclasses.replace(volume, reserved=True)
            if volume.state == model.ERASING
            and self.names.is_flagged(locks.RESERVED, volume.name)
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


def is_readable(groups: Sequence[model.Group], name: str) -> bool:
    """Tell whether a volume that this group does not list is really gone."""
    return any(g.name.lower() == name.lower() and not g.broken for g in groups)
