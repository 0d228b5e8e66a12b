"""The LVM policy: a volume group for each group, an LV for each volume."""

import collections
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
from nova_serials.groups import lvmtags
from nova_serials.groups import model
from nova_serials.host import blockio
from nova_serials.host import lvm
from nova_serials.host import process
from nova_serials.host import sysfs
from nova_serials.host import usage

LOG = logging.getLogger(__name__)

# With LVM's 4 MiB, most sizes would be rounded up.
_EXTENT_SIZE = '--physicalextentsize=1m'


class LvmBackend(backend.Resumable):
    pooled = True

    def __init__(self) -> None:
        super().__init__()
        self._vgs: dict[str, lvm.VolumeGroup] = {}

    def scan(
        self, disks: Sequence[sysfs.Disk], names: Sequence[str]
    ) -> list[model.Group]:
        labelled = list(filter(lvm.has_label, _possible_pvs(disks)))
        if not labelled:
            return []
        vgs, orphans = lvm.report(labelled)
        self.leftovers.update(
            pv.path
            for pv in orphans
            if pv.path
            and pv.uuid.startswith(lvmtags.PV_PREFIX)
            and not pv.in_use
        )
        rivals = collections.defaultdict(list)
        for vg in vgs:
            rivals[lvmtags.group_name(vg, names)].append(vg)
        mapped = sysfs.mapped_devices()
        return [
            self._group(name, same, mapped)
            for name, same in rivals.items()
            if name
        ]

    def _group(
        self, name: str, rivals: list[lvm.VolumeGroup], mapped: dict[str, str]
    ) -> model.Group:
        # A stranger's drive must not take down a group that is ours already.
        ours = [vg for vg in rivals if lvmtags.value(vg.tags, lvmtags.GROUP)]
        vg, *others = ours or rivals
        self._vgs[name] = vg
        devices = {lv.uuid: _device(vg, lv, mapped) for lv in vg.lvs}
        group = lvmtags.as_group(
            name, vg, {uuid: path for uuid, path in devices.items() if path}
        )
        if not others:
            return group
        disks = ' and '.join(', '.join(v.devices) for v in (vg, *others))
        broken = f'{disks} hold different volume groups for it; remove one'
        return dataclasses.replace(group, broken=broken)

    def claim(self, group: model.Group, disk: sysfs.Disk) -> None:
        # Never --force or --yes: LVM then refuses any signature by itself.
        if disk.path not in self.leftovers:
            lvm.run(
                'pvcreate',
                [disk.path],
                '--norestorefile',
                f'--uuid={lvmtags.pv_uuid()}',
                disk.path,
            )
        name = group.name.lower()
        vg = self._vgs.get(name)
        if vg:
            devices = [*vg.devices, disk.path]
            lvm.run('vgextend', devices, vg.name, disk.path)
            _record_clean(vg, devices=devices)
        else:
            lvm.run(
                'vgcreate',
                [disk.path],
                _EXTENT_SIZE,
                f'--addtag={lvmtags.GROUP}{name}',
                lvmtags.vg_name(name),
                disk.path,
            )

    def repair(self, group: model.Group) -> None:
        if group.adopted:
            return
        name = group.name.lower()
        vg = self._vgs[name]
        if vg.extent_size > model.MIB:
            lvm.run('vgchange', vg.devices, _EXTENT_SIZE, vg.name)
        tag = f'--addtag={lvmtags.GROUP}{name}'
        lvm.run('vgchange', vg.devices, tag, vg.name)

    def release(self, group: model.Group, drive: model.Drive) -> None:
        vg = self._vgs[group.name.lower()]
        if drive.disk is None:
            # Without --force, LVM keeps any that a volume still needs.
            lvm.run('vgreduce', vg.devices, '--removemissing', vg.name)
        elif len(vg.pvs) == 1:
            lvm.run('vgremove', vg.devices, vg.name)
        else:
            lvm.run('vgreduce', vg.devices, vg.name, drive.disk)
            _record_clean(vg)
        if drive.disk:
            self.wipe_leftover(drive.disk)

    def wipe_leftover(self, path: str) -> None:
        lvm.run('pvremove', [path], path)

    def add(self, group: model.Group, blueprint: model.Blueprint) -> None:
        vg = self._vgs[group.name.lower()]
        tags = [lvmtags.NAME + blueprint.name]
        if blueprint.state == model.ERASING:
            tags.append(lvmtags.ERASING)
        if blueprint.single_drive:
            tags.append(lvmtags.SINGLE_DRIVE)
        lvm.run(
            'lvcreate',
            vg.devices,
            '--type=linear',
            '--activate=y',
            '--zero=n',
            '--wipesignatures=n',
            f'--name={lvmtags.lv_name(vg, blueprint.name)}',
            f'--extents={blueprint.size // vg.extent_size}',
            *(f'--addtag={tag}' for tag in tags),
            vg.name,
            *_ranges(vg, blueprint.parts),
        )
        erasing = lvmtags.ERASING in tags
        _record_clean(vg, taken=() if erasing else blueprint.parts)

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
        lvm.run(
            'lvextend',
            vg.devices,
            f'--extents={size // vg.extent_size}',
            f'{vg.name}/{lv.name}',
            *_ranges(vg, parts),
        )
        _record_clean(vg, taken=parts)

    def activate(self, volume: model.Volume) -> str:
        vg, lv = self._holding(volume)
        path = f'{vg.name}/{lv.name}'
        device = _device(vg, lv, sysfs.mapped_devices())
        if device is None:
            lvm.run('lvchange', vg.devices, '--activate=y', path)
        elif not sysfs.is_live(device, lv.size):
            # A kill in the middle of lvextend leaves it so.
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
        lvm.run('lvchange', vg.devices, tag, f'{vg.name}/{lv.name}')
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
                raise errors.Unavailable(
                    f'Something else has changed {device}; try again'
                )
            yield descriptor

    def record_erased(
        self, volume: model.Volume, parts: Sequence[extents.Extent]
    ) -> None:
        _record_clean(self._holding(volume)[0], erased=parts, changes=0)

    def remove(self, volume: model.Volume, erased: bool) -> None:
        vg, lv = self._plain(volume)
        lvm.run('lvremove', vg.devices, '--yes', f'{vg.name}/{lv.name}')
        _record_clean(vg, erased=volume.parts if erased else ())


def _possible_pvs(disks: Sequence[sysfs.Disk]) -> Iterator[str]:
    """Yield the devices whose first sectors no guest can have written."""
    plain = {name for d in disks for name in (d.name, *d.partitions)}
    slaves = {disk.name: disk.slaves for disk in disks}

    def is_hosts_own(name: str) -> bool:
        return (
            name in plain
            and not sysfs.mapper_uuid(name).startswith('LVM-')
            and all(map(is_hosts_own, slaves.get(name, ())))
        )

    for disk in disks:
        if is_hosts_own(disk.name):
            yield disk.path
            yield from map(sysfs.node, disk.partitions)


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
            raise errors.Busy(
                f'Volume {volume.name} is {user}; stop using it first'
            )


def _ranges(vg: lvm.VolumeGroup, parts: Iterable[extents.Extent]) -> list[str]:
    paths = {pv.uuid: pv.path for pv in vg.pvs}
    unit = vg.extent_size
    return [
        f'{paths[part.drive]}:{part.start // unit}-{part.end // unit - 1}'
        for part in parts
    ]


def _record_clean(
    vg: lvm.VolumeGroup,
    taken: Iterable[extents.Extent] = (),
    erased: Iterable[extents.Extent] = (),
    devices: Sequence[str] = (),
    changes: int = 1,
) -> None:
    """Carry the clean ranges over our changes since ``vg`` was read.

    If anybody else made a change too, the tags are void from the start.
    """
    clean = extents.subtract([*lvmtags.clean_extents(vg), *erased], taken)
    stale = [tag for tag in vg.tags if tag.startswith(lvmtags.CLEAN)]
    seqno = vg.seqno + changes + 1
    options = [
        *(f'--deltag={tag}' for tag in stale),
        *(f'--addtag={t}' for t in lvmtags.clean_tags(clean, seqno)),
    ]
    if clean and all(pv.path for pv in vg.pvs):
        try:
            lvm.run('vgchange', devices or vg.devices, *options, vg.name)
        except process.HostError as error:
            LOG.warning('Free space will be erased once more: %s', error)
