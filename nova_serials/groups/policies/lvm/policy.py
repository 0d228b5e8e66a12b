"""The LVM policy: a volume group for each group, an LV for each volume."""

from collections.abc import Collection
from collections.abc import Iterable
from collections.abc import Iterator
from collections.abc import Sequence
import contextlib
import dataclasses
import logging
import os

from nova_serials.groups import backend
from nova_serials.groups import errors
from nova_serials.groups import extents
from nova_serials.groups import model
from nova_serials.groups.ownership import drive_record
from nova_serials.groups.policies.lvm import lvm_drives
from nova_serials.groups.policies.lvm import lvmtags
from nova_serials.host import process
from nova_serials.host import sysfs
from nova_serials.host.devices import blockio
from nova_serials.host.devices import lvm
from nova_serials.host.devices import usage

LOG = logging.getLogger(__name__)

# With LVM's 4 MiB, most sizes would be rounded up.
_EXTENT_SIZE = '--physicalextentsize=1m'
# We choose the extents, so the volume group's own policy must not object.
_ANY_EXTENTS = '--alloc=normal'


class LvmBackend(backend.Backend):
    pooled = True

    def __init__(self) -> None:
        super().__init__()
        self._vgs: dict[str, lvm.VolumeGroup] = {}
        self._labels: lvm_drives.Labels = {}
        # Drives that came back after their group had discarded them.
        self._outdated: dict[str, str] = {}
        self._sector_sizes: dict[str, int] = {}

    @classmethod
    def described(cls, group: model.Group) -> model.Group:
        store = lvm.store(lvmtags.vg_name(group.name))
        return dataclasses.replace(group, store=store)

    def scan(
        self, disks: Sequence[sysfs.Disk], names: Sequence[str]
    ) -> list[model.Group]:
        labels = self._labels = lvm_drives.read_labels(disks)
        if not labels:
            return []
        self._sector_sizes = {n: d.sector_size for d in disks for n in d.nodes}
        trusted, self.untrusted = lvm_drives.sort(labels, names, self.trust)
        self.leftovers.update(
            path
            for path, label in labels.items()
            if label.orphan and label.uuid.startswith(lvmtags.PV_PREFIX)
        )
        mapped = sysfs.mapped_devices()
        groups = []
        # One at a time, so that damage in one harms no other.
        for name in dict.fromkeys(trusted.values()):
            paths = [path for path in trusted if trusted[path] == name]
            ours = any(
                self.trust.knows(labels[path].uuid, path, name)
                for path in paths
            )
            try:
                vgs = lvm.report(paths, ours)
            except process.HostError as error:
                groups.append(
                    model.Group(name, 'LVM', True, broken=str(error))
                )
                continue
            same = [
                vg
                for vg in vgs
                if lvmtags.group_name(vg.name.lower(), vg.tags, names) == name
            ]
            if not (vgs or ours):
                self._note_foreign(name, paths)
            if rivals := self._known(name, same):
                groups.append(self._group(name, rivals, mapped))
                self._sort_out(
                    name, set(paths).difference(*(vg.devices for vg in vgs))
                )
        return groups

    def _note_foreign(self, name: str, paths: Sequence[str]) -> None:
        """Another host may be using drives that have its system ID."""
        for path in paths:
            if owner := self._labels[path].system_id:
                self.untrusted[path] = name
                self.refused[path] = (
                    f'has the LVM system ID {owner}, which is not that of '
                    'this host; if no other host uses the drive, run '
                    f'"nova-serials group adopt {path}"'
                )

    def _known(
        self, name: str, vgs: Sequence[lvm.VolumeGroup]
    ) -> list[lvm.VolumeGroup]:
        """Leave out all that are not on a drive which the host has recorded.

        A released drive still lists the members, in metadata that is out of
        date. If that were changed, it could come to outrank theirs.
        """
        members = self.trust.members(name, 'LVM')
        known = [
            vg
            for vg in vgs
            if not members
            or any(pv.path and pv.uuid in members for pv in vg.pvs)
        ]
        for vg in vgs:
            if vg not in known:
                reason = f'holds a second or outdated volume group for {name}'
                self.refused.update(dict.fromkeys(vg.devices, reason))
        return known

    def _sort_out(self, name: str, unused: Collection[str]) -> None:
        """Note the drives that the group's newest metadata has dropped."""
        members = {pv.uuid for pv in self._vgs[name].pvs}
        record = self.trust.record or drive_record.Record()
        for path in unused:
            label = self._labels[path]
            if label.uuid in members or members.isdisjoint(label.members):
                continue
            if any(label.uuid in volume.drives for volume in record.volumes):
                self.refused[path] = (
                    'was released with volumes that are still listed as lost; '
                    'recreate or delete them first'
                )
            else:
                self._outdated[path] = name
                self.leftovers.add(path)

    def _group(
        self, name: str, rivals: list[lvm.VolumeGroup], mapped: dict[str, str]
    ) -> model.Group:
        # An untrusted drive must not take down a group that is ours already.
        ours = [vg for vg in rivals if lvmtags.value(vg.tags, lvmtags.GROUP)]
        vg, *others = ours or rivals
        vg = self._vgs[name] = self._with_health(vg)
        devices = {lv.uuid: _device(vg, lv, mapped) for lv in vg.lvs}
        group = lvmtags.as_group(
            name, vg, {uuid: path for uuid, path in devices.items() if path}
        )
        if not others:
            return group
        disks = ' and '.join(', '.join(v.devices) for v in (vg, *others))
        broken = f'{disks} hold different volume groups for it; remove one'
        return dataclasses.replace(group, broken=broken)

    def _with_health(self, vg: lvm.VolumeGroup) -> lvm.VolumeGroup:
        failing = self.trust.record.failing if self.trust.record else ()
        seqnos = {label.uuid: label.seqno for label in self._labels.values()}
        pvs = (
            dataclasses.replace(
                pv,
                behind=0 < seqnos.get(pv.uuid, 0) < vg.seqno,
                failing=pv.uuid in failing,
                sector_size=self._sector_sizes.get(str(pv.path), 512),
            )
            for pv in vg.pvs
        )
        return dataclasses.replace(vg, pvs=tuple(pvs))

    def obstacle(
        self, group: str, disk: sysfs.Disk, joining: Sequence[sysfs.Disk]
    ) -> str | None:
        vg, name = self._vgs.get(group), lvmtags.vg_name(group)
        sizes = (
            {self._sector_sizes[path] for path in vg.devices} if vg else set()
        )
        if others := sizes.union(d.sector_size for d in joining) - {
            disk.sector_size
        }:
            return (
                f'has sectors of {disk.sector_size} bytes, and LVM cannot mix '
                f'them with those of {min(others)}'
            )
        if vg and lvmtags.is_full(vg):
            return "the group's LVM metadata is full"
        if self._outdated.get(disk.path, group) != group:
            return f'was released from group {self._outdated[disk.path]}'
        taken = [p for p, each in self._labels.items() if each.vg_name == name]
        taken += filter(os.path.lexists, [f'/dev/{name}'])
        if taken and not vg:
            return f'{taken[0]} has the name {name} too; rename the group'
        if disk.path not in self.leftovers:
            try:
                _create_pv(disk, '--test')
            except process.HostError as error:
                return f'LVM would refuse it: {error}'
        return None

    def claim(self, group: model.Group, disk: sysfs.Disk) -> None:
        if disk.path not in self.leftovers:
            _create_pv(disk)
        changes = 1 + self._clear_outdated(disk.path)
        name = group.name.lower()
        vg = self._vgs.get(name)
        if vg:
            lvm.change('vgextend', vg, vg.name, disk.path, more=[disk.path])
            _record_clean(vg, more=[disk.path], changes=changes)
        else:
            lvm.run(
                'vgcreate',
                [disk.path],
                _EXTENT_SIZE,
                f'--addtag={lvmtags.GROUP}{name}',
                f'--addtag={lvmtags.RECORDED}',
                lvmtags.vg_name(name),
                disk.path,
            )

    def _clear_outdated(self, path: str) -> bool:
        """LVM wipes a drive's metadata only if it finds that outdated."""
        if path in self._outdated:
            vg = self._vgs[self._outdated[path]]
            lvm.change('vgck', vg, '--updatemetadata', vg.name, more=[path])
        return path in self._outdated

    def repair(self, group: model.Group) -> None:
        name = group.name.lower()
        vg = self._vgs[name]
        if not group.adopted:
            if vg.extent_size > model.MIB:
                lvm.change('vgchange', vg, _EXTENT_SIZE, vg.name)
            tags = (lvmtags.GROUP + name, lvmtags.RECORDED)
            options = (f'--addtag={tag}' for tag in tags)
            lvm.change('vgchange', vg, *options, vg.name)
            return
        returned = [str(pv.path) for pv in vg.pvs if pv.returned]
        if returned:
            lvm.change('vgextend', vg, '--restoremissing', vg.name, *returned)
        whole = len(vg.devices) == len(vg.pvs)
        grown = [pv for pv in vg.pvs if whole and lvmtags.has_grown(vg, pv)]
        for pv in grown:
            lvm.change('pvresize', vg, str(pv.path))
        if returned or grown:
            _record_clean(vg, changes=bool(returned) + len(grown))
        for volume in group.volumes:
            if volume.state == model.READY and volume.device:
                self.activate(volume)

    def adopt(self, group: model.Group, drives: Collection[str]) -> None:
        _retag(self._vgs[group.name.lower()], lvmtags.CLEAN, ())

    def release(self, group: model.Group, drive: model.Drive) -> None:
        vg = self._vgs[group.name.lower()]
        owed = f'{lvmtags.OWED}{drive.id}:'
        if drive.disk is None:
            # Without --force, LVM keeps any that a volume still needs.
            lvm.change('vgreduce', vg, '--removemissing', vg.name)
            _record_clean(vg, changes=1 + _retag(vg, owed, ()))
            return
        if len(vg.pvs) == 1:
            lvm.change('vgremove', vg, vg.name)
        else:
            lvm.change('vgreduce', vg, vg.name, drive.disk)
            changes = 1 + _retag(vg, owed, ())
            _record_clean(vg, taken=drive.clean, changes=changes)
        if not drive.failing:
            self.wipe_leftover(drive.disk)

    def wipe_leftover(self, path: str) -> None:
        self._clear_outdated(path)
        lvm.run('pvremove', [path], path)

    def cordon(
        self, group: model.Group, drive: model.Drive, cordoned: bool
    ) -> None:
        vg = self._vgs[group.name.lower()]
        others = {d.id for d in group.drives if d.cordoned} - {drive.id}
        # This also drops the tags of drives that were released.
        options = _replacing(vg.tags, lvmtags.CORDON, others)
        verb = '--addtag' if cordoned else '--deltag'
        own = f'{lvmtags.CORDON}{drive.id}'
        options = [*(o for o in options if own not in o), f'{verb}={own}']
        lvm.change('vgchange', vg, *options, vg.name)
        _record_clean(vg)

    def add(self, group: model.Group, blueprint: model.Blueprint) -> None:
        vg = self._vgs[group.name.lower()]
        tags = [lvmtags.NAME + blueprint.name]
        if blueprint.state == model.ERASING:
            tags.append(lvmtags.ERASING)
        if blueprint.single_drive:
            tags.append(lvmtags.SINGLE_DRIVE)
        lvm.change(
            'lvcreate',
            vg,
            '--type=linear',
            _ANY_EXTENTS,
            '--activate=y',
            '--zero=n',
            '--wipesignatures=n',
            f'--name={lvmtags.lv_name(vg, blueprint.name)}',
            f'--extents={blueprint.size // vg.extent_size}',
            *(f'--addtag={tag}' for tag in tags),
            vg.name,
            *_ranges(vg, blueprint.parts),
        )
        _record_clean(
            vg, taken=() if blueprint.stays_clean else blueprint.parts
        )

    def _holding(
        self, volume: model.Volume
    ) -> tuple[lvm.VolumeGroup, lvm.LogicalVolume]:
        vg = self._vgs[volume.group.lower()]
        return vg, next(lv for lv in vg.lvs if lv.uuid == volume.id)

    def _plain(
        self, volume: model.Volume
    ) -> tuple[lvm.VolumeGroup, lvm.LogicalVolume]:
        vg, lv = self._holding(volume)
        if not lv.plain:
            raise errors.Busy(
                f'Volume {volume.name} has a snapshot or was converted in '
                'LVM; undo that first'
            )
        return vg, lv

    def grow(
        self, volume: model.Volume, parts: Sequence[extents.Extent]
    ) -> None:
        vg, lv = self._plain(volume)
        size = lv.size + sum(part.size for part in parts)
        lvm.change(
            'lvextend',
            vg,
            _ANY_EXTENTS,
            f'--extents={size // vg.extent_size}',
            f'{vg.name}/{lv.name}',
            *_ranges(vg, parts),
        )
        _record_clean(vg, taken=parts)

    def rename(self, volume: model.Volume, name: str) -> None:
        vg, lv = self._holding(volume)
        lvm.change(
            'lvchange',
            vg,
            f'--deltag={lvmtags.NAME}{volume.name}',
            f'--addtag={lvmtags.NAME}{name}',
            f'{vg.name}/{lv.name}',
        )
        _record_clean(vg)

    def mark_rival(self, volume: model.Volume, rival: str) -> None:
        vg, lv = self._holding(volume)
        options = _replacing(lv.tags, lvmtags.RIVAL, [rival] * bool(rival))
        lvm.change('lvchange', vg, *options, f'{vg.name}/{lv.name}')
        _record_clean(vg)

    def activate(self, volume: model.Volume) -> str:
        vg, lv = self._holding(volume)
        path = f'{vg.name}/{lv.name}'
        device = _device(vg, lv, sysfs.mapped_devices())
        if device is None:
            lvm.run('lvchange', vg.devices, '--activate=y', path)
        elif not sysfs.is_live(device, lv.size):
            # A kill in the middle of lvextend leaves it so. And a drive that
            # has been out is a new device to the kernel.
            lvm.run('lvchange', vg.devices, '--refresh', path)
        # With activation off, lvchange succeeds and does nothing.
        device = _device(vg, lv, sysfs.mapped_devices())
        if device is None:
            raise errors.Unavailable(
                f'LVM made no device for volume {volume.name}; check that '
                'the kernel has device-mapper and that lvm.conf allows '
                'activation'
            )
        return device

    def retire(self, volume: model.Volume) -> None:
        vg, lv = self._plain(volume)
        _refuse_open(vg, lv, volume)
        tag = f'--addtag={lvmtags.ERASING}'
        try:
            lvm.change('lvchange', vg, tag, f'{vg.name}/{lv.name}')
        except lvm.MetadataFull as error:
            raise errors.NoSpace(str(error)) from error
        _record_clean(vg, taken=volume.parts)

    @contextlib.contextmanager
    def open_for_erasing(self, volume: model.Volume) -> Iterator[int]:
        vg, lv = self._plain(volume)
        # A reboot activates it, and whatever a guest wrote may be started.
        _refuse_open(vg, lv, volume)
        device = self.activate(volume)
        with blockio.opened(device, os.O_RDWR | os.O_EXCL) as descriptor:
            name = sysfs.name_of(os.fstat(descriptor).st_rdev)
            if sysfs.mapper_uuid(name) != _mapper_uuid(vg, lv):
                raise errors.changed_by_another(device)
            yield descriptor

    def record_erased(
        self, volume: model.Volume, parts: Sequence[extents.Extent]
    ) -> None:
        _record_clean(self._holding(volume)[0], erased=parts, changes=0)

    def record_owed(
        self, group: model.Group, drive: str, parts: Sequence[extents.Extent]
    ) -> None:
        vg = self._vgs[group.name.lower()]
        ranges = lvmtags.owed_ranges(parts)
        if _retag(vg, f'{lvmtags.OWED}{drive}:', ranges):
            _record_clean(vg)

    def remove(self, volume: model.Volume, erased: bool) -> None:
        vg, lv = self._plain(volume)
        if volume.state == model.LOST:
            _refuse_open(vg, lv, volume)
        path = f'{vg.name}/{lv.name}'
        if volume.device and any(pv.failing for pv in vg.pvs):
            lvm.run('lvchange', vg.devices, '--activate=n', path)
        lvm.change('lvremove', vg, '--yes', path)
        _record_clean(vg, erased=volume.parts if erased else ())


def _create_pv(disk: sysfs.Disk, *options: str) -> None:
    # The first 4 KiB hold the label, and the extents begin at a whole MiB.
    kib = (lvmtags.metadata_size(disk.size) >> 10) - 4
    # Never --force or --yes: LVM then refuses any signature by itself.
    lvm.run(
        'pvcreate',
        [disk.path],
        *options,
        '--norestorefile',
        f'--uuid={lvmtags.pv_uuid()}',
        f'--metadatasize={kib}k',
        disk.path,
    )


def _mapper_uuid(vg: lvm.VolumeGroup, lv: lvm.LogicalVolume) -> str:
    return 'LVM-' + (vg.uuid + lv.uuid).replace('-', '')


def _device(
    vg: lvm.VolumeGroup, lv: lvm.LogicalVolume, mapped: dict[str, str]
) -> str | None:
    name = mapped.get(_mapper_uuid(vg, lv))
    if name is None:
        return None
    link = f'/dev/{vg.name}/{lv.name}'
    with contextlib.suppress(OSError):
        if sysfs.name_of(os.stat(link).st_rdev) == name:
            return link
    return sysfs.node(name)


def _refuse_open(
    vg: lvm.VolumeGroup, lv: lvm.LogicalVolume, volume: model.Volume
) -> None:
    if volume.device:
        process.settle()
        if lvm.is_open(vg, lv.name):
            user = usage.user_of(volume.device) or 'in use'
            raise errors.in_use(volume.name, user)


def _ranges(vg: lvm.VolumeGroup, parts: Iterable[extents.Extent]) -> list[str]:
    paths = {pv.uuid: pv.path for pv in vg.pvs}
    unit = vg.extent_size
    return [
        f'{paths[part.drive]}:{part.start // unit}-{part.end // unit - 1}'
        for part in parts
    ]


def _replacing(
    tags: Iterable[str], prefix: str, values: Iterable[str]
) -> list[str]:
    """Return the options after which just these tags have a prefix."""
    old = {tag for tag in tags if tag.startswith(prefix)}
    new = {prefix + value for value in values}
    return [
        *(f'--deltag={tag}' for tag in sorted(old - new)),
        *(f'--addtag={tag}' for tag in sorted(new - old)),
    ]


def _retag(vg: lvm.VolumeGroup, prefix: str, values: Iterable[str]) -> bool:
    """Leave just these tags with a prefix, and tell if that was a change."""
    if options := _replacing(vg.tags, prefix, values):
        lvm.change('vgchange', vg, *options, vg.name)
    return bool(options)


def _record_clean(
    vg: lvm.VolumeGroup,
    taken: Iterable[extents.Extent] = (),
    erased: Iterable[extents.Extent] = (),
    more: Sequence[str] = (),
    changes: int = 1,
) -> None:
    """Carry the clean ranges over our changes since ``vg`` was read.

    If anybody else made a change too, the tags are void from the start.
    """
    clean = extents.subtract([*lvmtags.clean_extents(vg), *erased], taken)
    present = {pv.uuid for pv in vg.pvs if pv.path}
    clean = tuple(part for part in clean if part.drive in present)
    seqno = vg.seqno + changes + 1
    options = [
        *_replacing(vg.tags, lvmtags.CLEAN, ()),
        *(f'--addtag={t}' for t in lvmtags.clean_tags(clean, seqno)),
    ]
    if clean:
        try:
            lvm.change('vgchange', vg, *options, vg.name, more=more)
        except process.HostError as error:
            LOG.warning('Free space will be erased once more: %s', error)
