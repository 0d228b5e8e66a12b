"""One drive of a RAW group: what is on it, and changing that safely."""

from collections.abc import Iterable
from collections.abc import Iterator
import contextlib
import dataclasses
import os
from typing import Any

from nova_serials.groups import errors
from nova_serials.groups import extents
from nova_serials.groups import model
from nova_serials.groups.policies.raw import marks
from nova_serials.host import process
from nova_serials.host import retry
from nova_serials.host import sysfs
from nova_serials.host.devices import blockio
from nova_serials.host.devices import gpt
from nova_serials.host.devices import usage

MIB = model.MIB
#: A partition's type is its volume's state.
TYPES = {
    model.READY: '6e6f7661-5e71-4a15-9d01-766f6c756d65',
    model.ERASING: '6e6f7661-5e71-4a15-9d01-657261736521',
}
_STATES = {guid: state for state, guid in TYPES.items()}
_MAX_CLEAN_RANGES = 160
_MAX_OWED_RANGES = 160
_NODE_ATTEMPTS = 6


@dataclasses.dataclass(frozen=True)
class RawDrive:
    disk: sysfs.Disk
    table: gpt.Table
    group: str
    #: The record of each partition that is ours, by number.
    volume_records: dict[int, dict[str, Any]]
    nodes: dict[int, sysfs.Partition]
    clean: tuple[extents.Extent, ...] = ()
    roster: frozenset[str] = frozenset()
    generation: int = 0
    cordoned: bool = False
    owed: tuple[extents.Extent, ...] = ()
    failing: bool = False

    @property
    def id(self) -> str:
        return self.table.guid

    @property
    def usable(self) -> extents.Extent:
        # The last MiB stays unused as well: there a guest's md or ZFS label
        # would pass for a signature of the whole disk.
        size = self.disk.size // MIB * MIB - 2 * MIB
        return extents.Extent(self.id, MIB, size)

    def extent(self, entry: gpt.Entry) -> extents.Extent:
        return extents.Extent(self.id, entry.start, entry.size)

    def entry(self, volume: model.Volume) -> gpt.Entry:
        return next(e for e in self.table.entries if e.uuid == volume.id)

    @property
    def problem(self) -> str | None:
        if self.disk.holders:
            return f'is held by {", ".join(self.disk.holders)}'
        if self.disk.read_only:
            return 'is read-only'
        for entry in self.table.entries:
            if entry.number not in self.volume_records:
                return f'has a partition {entry.number} that is not ours'
            if extents.subtract([self.extent(entry)], [self.usable]):
                return f'is too small for its partition {entry.number}'
        return model.FAILING if self.failing else None

    def as_drive(self) -> model.Drive:
        taken = [self.extent(entry) for entry in self.table.entries]
        exclusive = any(r['exclusive'] for r in self.volume_records.values())
        return model.Drive(
            self.id,
            self.disk.path,
            self.usable.size,
            free=extents.subtract([self.usable], taken),
            clean=extents.subtract(self.clean, taken),
            slots=0 if exclusive else gpt.ENTRIES - len(taken),
            problem=self.problem,
            start=0,
            cordoned=self.cordoned,
            owed=extents.subtract(
                extents.within(self.owed, [self.usable]), [*taken, *self.clean]
            ),
        )

    def volumes(self) -> Iterator[model.Volume]:
        for entry in self.table.entries:
            record = self.volume_records.get(entry.number)
            if record:
                erasing = _STATES[entry.type] == model.ERASING
                clean = self.clean if erasing else ()
                yield model.Volume(
                    record['name'],
                    self.group,
                    entry.size,
                    _device(entry, self.nodes),
                    (self.disk.path,),
                    (self.extent(entry),),
                    _STATES[entry.type],
                    exclusive=record['exclusive'],
                    single_drive=True,
                    id=entry.uuid,
                    erased=extents.within([self.extent(entry)], clean),
                    rival=str(record.get('rival', '')),
                )

    @contextlib.contextmanager
    def opened(
        self, flags: int = os.O_RDWR, leaving: gpt.Entry | None = None
    ) -> Iterator[int]:
        """Open the drive, once it is proved to be as the scan found it."""
        if flags != os.O_RDONLY and self.problem:
            raise errors.Unavailable(
                f'Drive {self.disk.path} {self.problem}; fix that first'
            )
        with contextlib.ExitStack() as stack:
            if flags != os.O_RDONLY:
                self._keep_nodes(stack, leaving)
            descriptor = stack.enter_context(
                blockio.opened(self.disk.path, flags)
            )
            if gpt.read(descriptor, self.disk) != self.table:
                raise errors.changed_by_another(self.disk.path)
            yield descriptor

    def _keep_nodes(
        self, stack: contextlib.ExitStack, leaving: gpt.Entry | None
    ) -> None:
        """Keep a partition open until udev has seen that we wrote the drive.

        If none is open, udev has the kernel read the table again, and every
        volume's node is gone for a moment.
        """
        for entry in self.table.entries:
            if entry != leaving and (device := _device(entry, self.nodes)):
                with contextlib.suppress(OSError):
                    stack.enter_context(blockio.opened(device))
                    break
        stack.callback(process.settle)

    def write_table(
        self, descriptor: int, entries: Iterable[gpt.Entry]
    ) -> None:
        ordered = tuple(sorted(entries, key=lambda entry: entry.number))
        table = gpt.Table(self.id, ordered)
        gpt.write(self.disk, table, self.usable.start)
        # sfdisk shrinks what does not fit, and calls that a success.
        if gpt.read(descriptor, self.disk) != table:
            raise process.HostError(
                f'sfdisk did not write the table of {self.disk.path} as '
                'asked; check the drive'
            )

    def write_clean(
        self, descriptor: int, clean: Iterable[extents.Extent]
    ) -> None:
        largest = extents.largest(clean, _MAX_CLEAN_RANGES)
        marks.write(descriptor, marks.CLEAN, self.id, mib=_in_mib(largest))

    def write_owed(
        self, descriptor: int, owed: Iterable[extents.Extent]
    ) -> None:
        merged = extents.merge(owed)
        # To erase too much of the free space does no harm.
        ranges = merged if len(merged) <= _MAX_OWED_RANGES else [self.usable]
        marks.write(descriptor, marks.OWED, self.id, mib=_in_mib(ranges))

    def add_node(self, entry: gpt.Entry) -> str:
        """Give the kernel a partition just as the table has it."""

        def attempt() -> str:
            device = self._node(entry)
            if device is None:
                self.drop_stale_nodes(entry)
                self._announce(entry)
                process.settle()
            if device := device or self._node(entry):
                return device
            raise process.HostError(
                f'The kernel made no device for partition {entry.number} of '
                f'{self.disk.path}; check partx, and that /dev is a devtmpfs'
            )

        return retry.call(attempt, process.HostError, attempts=_NODE_ATTEMPTS)

    def _node(self, entry: gpt.Entry) -> str | None:
        device = _device(entry, sysfs.partitions(self.disk.name))
        return device if device and os.path.exists(device) else None

    def _announce(self, entry: gpt.Entry) -> None:
        node = sysfs.partitions(self.disk.name).get(entry.number)
        if node is None:
            gpt.tell_kernel(self.disk, 'add', entry.number)
            return
        # While it is open, partx resizes the node in place of remaking it
        # with another owner.
        with contextlib.suppress(FileNotFoundError), blockio.opened(node.path):
            gpt.tell_kernel(self.disk, 'update', entry.number)

    def drop_stale_nodes(self, *coming: gpt.Entry) -> None:
        """Remove the kernel's partitions that the table does not have."""
        entries = {e.number: e for e in (*self.table.entries, *coming)}
        for number, node in sysfs.partitions(self.disk.name).items():
            entry = entries.get(number)
            if (
                not entry
                or node.start != entry.start
                or node.size > entry.size
            ):
                self.drop_node(number, f'Leftover partition {node.path}')

    def drop_node(self, number: int, what: str) -> None:
        """Remove a partition from the kernel, which refuses an open one."""

        def attempt() -> None:
            if number in sysfs.partitions(self.disk.name):
                gpt.tell_kernel(self.disk, 'delete', number)
            if number in sysfs.partitions(self.disk.name):
                raise errors.Busy()

        # udev and other scanners open a partition for a moment.
        with contextlib.suppress(errors.Busy):
            retry.call(attempt, errors.Busy, attempts=_NODE_ATTEMPTS)
        if node := sysfs.partitions(self.disk.name).get(number):
            user = usage.user_of(node.path) or 'in use'
            raise errors.Busy(f'{what} is {user}; stop using it first')


def _in_mib(parts: Iterable[extents.Extent]) -> list[tuple[int, int]]:
    return [(part.start // MIB, part.size // MIB) for part in parts]


def _device(entry: gpt.Entry, nodes: dict[int, sysfs.Partition]) -> str | None:
    node = nodes.get(entry.number)
    if node and (node.start, node.size) == (entry.start, entry.size):
        return node.path
    return None


def read(disk: sysfs.Disk) -> RawDrive | None:
    """Return the drive, if the disk is one of ours."""
    with blockio.opened(disk.path) as descriptor:
        table = gpt.read(descriptor, disk)
        if table is None:
            return None
        ours = [entry for entry in table.entries if entry.type in _STATES]
        last = max((entry.number for entry in ours), default=0)
        area = marks.read_area(descriptor, last)
    label = marks.read(area, marks.LABEL, table.guid)
    if not label:
        if ours:
            raise errors.Unavailable('has our volumes, and lost its label')
        return None

    def ranges(place: marks.Place) -> tuple[extents.Extent, ...]:
        return tuple(
            extents.Extent(table.guid, start * MIB, size * MIB)
            for start, size in marks.read(area, place, table.guid).get(
                'mib', ()
            )
        )

    roster = marks.read(area, marks.ROSTER, table.guid)
    volumes = {
        entry.number: marks.read(area, marks.volume(entry.number), entry.uuid)
        for entry in ours
        if not (entry.start % MIB or entry.size % MIB)
    }
    return RawDrive(
        disk,
        table,
        str(label['group']),
        {number: record for number, record in volumes.items() if record},
        sysfs.partitions(disk.name),
        ranges(marks.CLEAN),
        frozenset(roster.get('drives', ())),
        roster.get('generation', 0),
        bool(marks.read(area, marks.CORDON, table.guid).get('cordoned')),
        ranges(marks.OWED),
    )
