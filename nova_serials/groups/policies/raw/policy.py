"""The RAW policy: one GPT partition for each volume.

Writing the table is the one step that makes a change. What has to be true by
then is written before it, and what is only safe afterwards is written after.
"""

import collections
from collections.abc import Collection
from collections.abc import Iterator
from collections.abc import Sequence
import contextlib
import dataclasses
import os
import uuid

from nova_serials.groups import backend
from nova_serials.groups import errors
from nova_serials.groups import extents
from nova_serials.groups import model
from nova_serials.groups.policies.raw import marks
from nova_serials.groups.policies.raw import rawdrive
from nova_serials.host import process
from nova_serials.host import sysfs
from nova_serials.host.devices import blockio
from nova_serials.host.devices import gpt

MIB = model.MIB
_GPT_NAME_LENGTH = 36
_TOOLS = ('sfdisk', 'partx')


class RawBackend(backend.Backend):
    pooled = False
    drives_stand_alone = True

    def __init__(self) -> None:
        super().__init__()
        self._drives: dict[str, rawdrive.RawDrive] = {}

    def scan(
        self, disks: Sequence[sysfs.Disk], names: Sequence[str]
    ) -> list[model.Group]:
        copies = collections.defaultdict(list)
        failing = self.trust.record.failing if self.trust.record else ()
        labelled = (self._read(disk) for disk in disks if not disk.slaves)
        for drive in self._trusted([drive for drive in labelled if drive]):
            copies[drive.id].append(drive)
        for same in copies.values():
            paths = [drive.disk.path for drive in same]
            if len(same) == 1:
                self._drives[same[0].id] = dataclasses.replace(
                    same[0], failing=same[0].id in failing
                )
            else:
                reason = f'{" and ".join(paths)} are copies of one drive'
                self.refused.update(dict.fromkeys(paths, reason))
        found = sorted({drive.group for drive in self._drives.values()})
        return [self._group(name) for name in found]

    def _trusted(
        self, drives: Sequence[rawdrive.RawDrive]
    ) -> list[rawdrive.RawDrive]:
        trusted, doubted = [], []
        for d in drives:
            if self.trusts(d.id, d.disk.path, d.group, d.cordoned):
                trusted.append(d)
            else:
                doubted.append(d)
        # The list grows meanwhile, so that a listed drive lists others too.
        for member in trusted:
            for drive in list(doubted):
                if (
                    drive.group == member.group
                    and drive.id in member.roster
                    # A failing drive's list cannot be brought up to date.
                    and not self.trust.kept_out(drive.disk.path, drive.id)
                ):
                    doubted.remove(drive)
                    del self.untrusted[drive.disk.path]
                    trusted.append(drive)
        return [drive for drive in drives if drive not in doubted]

    def _read(self, disk: sysfs.Disk) -> rawdrive.RawDrive | None:
        try:
            drive = rawdrive.read(disk)
        except OSError as error:
            self.refused[disk.path] = f'cannot be read: {error.strerror}'
            return None
        except errors.Unavailable as error:
            self.refused[disk.path] = str(error)
            return None
        except (KeyError, TypeError, ValueError):
            # Anybody can write a label, and it is not trusted yet.
            self.refused[disk.path] = 'has a label that makes no sense'
            return None
        if drive is None or drive.table.sound:
            return drive
        # Either we were killed, or somebody has formatted the disk over us.
        # Some signatures lie so far in that a guest could have written them.
        volumes = [
            range(entry.start, entry.start + entry.size)
            for entry in drive.table.entries
            if entry.number in drive.volume_records
        ]
        probed = blockio.signatures([disk.path], ignored=volumes)
        found = probed.get(disk.path, {'unreadable'})
        foreign = ', '.join(sorted(found - {'gpt', 'PMBR'}))
        if foreign:
            self.refused[disk.path] = (
                f'was in group {drive.group}, and now has the signature '
                f'{foreign}'
            )
            return None
        return drive

    def _members(self, group: str) -> list[rawdrive.RawDrive]:
        return [d for d in self._drives.values() if d.group == group.lower()]

    def _roster(self, group: str) -> frozenset[str]:
        """Return the ids in the newest roster, and those that are here."""
        members = self._members(group)
        newest = max((drive.generation for drive in members), default=0)
        return frozenset(drive.id for drive in members).union(
            *(drive.roster for drive in members if drive.generation == newest)
        )

    def _write_roster(
        self, members: Sequence[rawdrive.RawDrive], roster: frozenset[str]
    ) -> None:
        generation = 1 + max((d.generation for d in members), default=0)
        for drive in members:
            if not drive.problem:
                with drive.opened() as descriptor:
                    marks.write(
                        descriptor,
                        marks.ROSTER,
                        drive.id,
                        generation=generation,
                        drives=sorted(roster),
                    )

    def _group(self, name: str) -> model.Group:
        members = self._members(name)
        missing = sorted(self._roster(name) - {d.id for d in members})
        drives = (
            *(drive.as_drive() for drive in members),
            *(
                model.Drive(id_, None, problem=model.MISSING)
                for id_ in missing
            ),
        )
        volumes = tuple(v for drive in members for v in drive.volumes())
        return model.Group(name, 'RAW', self.pooled, drives, volumes)

    def obstacle(
        self, group: str, disk: sysfs.Disk, joining: Sequence[sysfs.Disk]
    ) -> str | None:
        lacking = [t for t in _TOOLS if not process.is_installed(t)]
        return f'{lacking[0]} is not installed' if lacking else None

    def adopt(self, group: model.Group, drives: Collection[str]) -> None:
        members = self._members(group.name)
        for drive in members:
            if drive.id in drives and drive.clean:
                with drive.opened() as descriptor:
                    drive.write_clean(descriptor, ())
        # Or the drives that they list would be trusted whenever they came.
        present = frozenset(drive.id for drive in members)
        self._write_roster(
            members, present | self.trust.members(group.name, 'RAW')
        )

    def claim(self, group: model.Group, disk: sysfs.Disk) -> None:
        table = gpt.Table(str(uuid.uuid4()))
        drive = rawdrive.RawDrive(disk, table, group.name.lower(), {}, {})
        with blockio.opened(disk.path, os.O_RDWR | os.O_EXCL) as descriptor:
            if blockio.signatures([disk.path]).get(disk.path) != set():
                raise errors.Busy(f'{disk.path} is no longer blank')
            blockio.zero(descriptor, 0, MIB)
            marks.write(
                descriptor,
                marks.LABEL,
                drive.id,
                group=drive.group,
                # Or the previous release would trust it on any host.
                recorded=True,
            )
            drive.write_table(descriptor, ())
        process.settle()

    def repair(self, group: model.Group) -> None:
        members = [d for d in self._members(group.name) if not d.problem]
        roster = self._roster(group.name)
        if any(drive.roster != roster for drive in members):
            self._write_roster(self._members(group.name), roster)
        for drive in members:
            if not drive.table.sound:
                with drive.opened() as descriptor:
                    drive.write_table(descriptor, drive.table.entries)

    def release(self, group: model.Group, drive: model.Drive) -> None:
        members = self._members(group.name)
        roster = self._roster(group.name) - {drive.id}
        if drive.disk is None or drive.failing:
            self._write_roster(members, roster)
            return
        leaving = self._drives[drive.id]
        leaving.drop_stale_nodes()
        self._write_roster(members, roster)
        with leaving.opened(os.O_RDWR | os.O_EXCL) as descriptor:
            # The label goes last, so that a kill leaves the drive ours.
            tail = leaving.usable.end
            blockio.zero(descriptor, tail, leaving.disk.size - tail)
            blockio.zero(descriptor, 0, MIB)

    def cordon(
        self, group: model.Group, drive: model.Drive, cordoned: bool
    ) -> None:
        with self._drives[drive.id].opened() as descriptor:
            marks.write(descriptor, marks.CORDON, drive.id, cordoned=cordoned)

    def add(self, group: model.Group, blueprint: model.Blueprint) -> None:
        (part,) = blueprint.parts
        drive = self._drives[part.drive]
        taken = {entry.number for entry in drive.table.entries}
        numbers = set(range(1, gpt.ENTRIES + 1)) - taken
        if not numbers:
            raise errors.NoSpace(
                f'The partition table of {drive.disk.path} is full; delete '
                'a volume there'
            )
        entry = gpt.Entry(
            min(numbers),
            rawdrive.TYPES[blueprint.state],
            str(uuid.uuid4()),
            part.start,
            part.size,
            blueprint.name[:_GPT_NAME_LENGTH],
        )
        drive.drop_stale_nodes()
        with drive.opened() as descriptor:
            if not blueprint.stays_clean:
                clean = extents.subtract(drive.clean, [part])
                drive.write_clean(descriptor, clean)
            marks.write(
                descriptor,
                marks.volume(entry.number),
                entry.uuid,
                name=blueprint.name,
                exclusive=blueprint.exclusive,
            )
            drive.write_table(descriptor, (*drive.table.entries, entry))

    def _holding(
        self, volume: model.Volume
    ) -> tuple[rawdrive.RawDrive, gpt.Entry, list[gpt.Entry]]:
        """Return a volume's drive, its entry and the drive's other entries."""
        drive = self._drives.get(volume.parts[0].drive)
        if drive is None:
            raise errors.Unavailable(
                f'The drive of volume {volume.name} has gone; see '
                '"nova-serials group show"'
            )
        entry = drive.entry(volume)
        return drive, entry, [e for e in drive.table.entries if e != entry]

    def grow(
        self, volume: model.Volume, parts: Sequence[extents.Extent]
    ) -> None:
        drive, entry, others = self._holding(volume)
        (whole,) = extents.merge([*volume.parts, *parts])
        grown = dataclasses.replace(entry, size=whole.size)
        drive.drop_stale_nodes()
        with drive.opened() as descriptor:
            drive.write_clean(descriptor, extents.subtract(drive.clean, parts))
            drive.write_table(descriptor, (*others, grown))

    def rename(self, volume: model.Volume, name: str) -> None:
        drive, entry, others = self._holding(volume)
        renamed = dataclasses.replace(entry, name=name[:_GPT_NAME_LENGTH])
        with drive.opened() as descriptor:
            _rewrite(descriptor, drive, entry, name=name)
            if renamed != entry:
                drive.write_table(descriptor, (*others, renamed))

    def mark_rival(self, volume: model.Volume, rival: str) -> None:
        drive, entry, _ = self._holding(volume)
        with drive.opened() as descriptor:
            _rewrite(descriptor, drive, entry, rival=rival)

    def activate(self, volume: model.Volume) -> str:
        drive, entry, _ = self._holding(volume)
        if drive.disk.holders:
            raise errors.Unavailable(
                f'Drive {drive.disk.path} {drive.problem}; fix that first'
            )
        return drive.add_node(entry)

    def retire(self, volume: model.Volume) -> None:
        drive, entry, others = self._holding(volume)
        retired = dataclasses.replace(
            entry, type=rawdrive.TYPES[model.ERASING]
        )
        with drive.opened(leaving=entry) as descriptor:
            drive.drop_node(entry.number, f'Volume {volume.name}')
            drive.write_table(descriptor, (*others, retired))

    @contextlib.contextmanager
    def open_for_erasing(self, volume: model.Volume) -> Iterator[int]:
        drive, entry, _ = self._holding(volume)
        device = self.activate(volume)
        # The kernel neither moves nor removes a partition that is open.
        with blockio.opened(device, os.O_RDWR | os.O_EXCL) as descriptor:
            with drive.opened(os.O_RDONLY):
                node = sysfs.partitions(drive.disk.name).get(entry.number)
            if node != sysfs.Partition(device, entry.start, entry.size):
                raise errors.changed_by_another(device)
            yield descriptor

    def record_erased(
        self, volume: model.Volume, parts: Sequence[extents.Extent]
    ) -> None:
        drive, _, _ = self._holding(volume)
        with drive.opened() as descriptor:
            drive.write_clean(descriptor, (*drive.clean, *parts))

    def record_owed(
        self, group: model.Group, drive: str, parts: Sequence[extents.Extent]
    ) -> None:
        with self._drives[drive].opened() as descriptor:
            self._drives[drive].write_owed(descriptor, parts)

    def remove(self, volume: model.Volume, erased: bool) -> None:
        drive, entry, others = self._holding(volume)
        with drive.opened(leaving=entry) as descriptor:
            drive.drop_node(entry.number, f'Volume {volume.name}')
            drive.write_table(descriptor, others)
            if erased:
                drive.write_clean(descriptor, (*drive.clean, *volume.parts))
            blockio.zero(descriptor, *marks.volume(entry.number))


def _rewrite(
    descriptor: int, drive: rawdrive.RawDrive, entry: gpt.Entry, **changes: str
) -> None:
    """Both records fit in one sector, so a power cut tears neither."""
    fields = drive.volume_records[entry.number] | changes
    marks.write(descriptor, marks.volume(entry.number), **fields)
