"""LVM's commands. Each is told which devices it may look at."""

import collections
from collections.abc import Sequence
import dataclasses
import json
import os

from nova_serials.host import blockio
from nova_serials.host import process

# A discard would undo the promise that erased extents read as zeros.
_CONFIG = 'devices{issue_discards=0 scan_lvs=0} report{compact_output=0}'
_REPORTS = {
    'vg': 'vg_name,vg_uuid,vg_tags,vg_seqno,vg_extent_size,vg_attr',
    'pv': 'pv_uuid,pv_name,pv_pe_count,pv_in_use,pv_allocatable,pe_start',
    'lv': 'lv_uuid,lv_name,lv_tags,lv_size,lv_layout,lv_role',
    'pvseg': 'pv_uuid,lv_uuid,pvseg_start,pvseg_size',
    'seg': 'lv_uuid,seg_start_pe,seg_pe_ranges',
}
_Row = dict[str, str]


@dataclasses.dataclass(frozen=True)
class Segment:
    """Extents of a physical volume."""

    pv_uuid: str
    start: int
    count: int


@dataclasses.dataclass(frozen=True)
class PhysicalVolume:
    uuid: str
    #: None if it is missing.
    path: str | None
    extent_count: int
    in_use: bool
    allocatable: bool
    #: The byte at which its first extent begins.
    start: int = 0


@dataclasses.dataclass(frozen=True)
class LogicalVolume:
    uuid: str
    name: str
    tags: tuple[str, ...]
    size: int
    #: Linear, and not the origin of a snapshot nor a part of anything.
    plain: bool
    #: In the order of the volume's bytes, if it is plain.
    segments: tuple[Segment, ...]


@dataclasses.dataclass(frozen=True)
class VolumeGroup:
    uuid: str
    name: str
    tags: tuple[str, ...]
    #: Counts the changes of the metadata, whoever made them.
    seqno: int
    extent_size: int
    #: Neither read-only, exported nor shared with other hosts.
    local: bool
    pvs: tuple[PhysicalVolume, ...]
    lvs: tuple[LogicalVolume, ...]
    free: tuple[Segment, ...]

    @property
    def devices(self) -> list[str]:
        return [pv.path for pv in self.pvs if pv.path]


def has_label(path: str) -> bool:
    """Tell whether LVM need be asked about a device at all."""
    try:
        with blockio.opened(path) as descriptor:
            head = os.pread(descriptor, 2048, 0)
    except OSError:
        return False
    return any(head.startswith(b'LABELONE', at) for at in range(0, 2048, 512))


def run(command: str, devices: Sequence[str], *args: str) -> str:
    if not devices:
        raise ValueError('With no devices named, LVM would scan them all')
    options = (f'--devices={",".join(devices)}', f'--config={_CONFIG}')
    try:
        return process.run(['lvm', command, *options, *args])
    except process.HostError as error:
        if 'target(s) not detected' not in str(error):
            raise
        raise process.HostError(
            'LVM volumes need device-mapper, which this kernel lacks; load '
            'dm_mod, or use a RAW group'
        ) from error


def report(
    devices: Sequence[str],
) -> tuple[list[VolumeGroup], list[PhysicalVolume]]:
    """Return the volume groups, and the physical volumes that are in none."""
    args = ['--reportformat=json', '--units=b', '--nosuffix', '--binary']
    for name, fields in _REPORTS.items():
        args += ['--configreport', name, '--options', fields]
    output = run('fullreport', devices, *args)
    groups = []
    orphans: list[PhysicalVolume] = []
    try:
        for section in json.loads(output)['report']:
            if section.get('vg') and section['vg'][0]['vg_uuid']:
                groups.append(_volume_group(section))
            else:
                orphans += map(_physical_volume, section.get('pv', ()))
    except (KeyError, ValueError) as error:
        raise process.HostError(
            f"Cannot read LVM's report ({error!r}); check the report and log "
            'sections of lvm.conf'
        ) from error
    return groups, orphans


def is_open(vg: VolumeGroup, lv_name: str) -> bool:
    """Ask device-mapper, which counts the openers of every namespace."""
    output = run(
        'lvs',
        vg.devices,
        '--noheadings',
        '--binary',
        '--options=lv_device_open',
        f'{vg.name}/{lv_name}',
    )
    return output.strip() != '0'


def _list(text: str) -> tuple[str, ...]:
    return tuple(text.replace(',', ' ').split())


def _physical_volume(row: _Row) -> PhysicalVolume:
    present = row['pv_name'].startswith('/')
    return PhysicalVolume(
        row['pv_uuid'],
        row['pv_name'] if present else None,
        int(row['pv_pe_count']),
        row['pv_in_use'] != '0',
        row['pv_allocatable'] == '1',
        int(row['pe_start']),
    )


def _volume_group(section: dict[str, list[_Row]]) -> VolumeGroup:
    pvs = tuple(map(_physical_volume, section['pv']))
    paths = {pv.uuid: pv.path or '[unknown]' for pv in pvs}
    # Only this report has the order, and only the next has the uuids.
    order = {
        (row['lv_uuid'], row['seg_pe_ranges']): int(row['seg_start_pe'])
        for row in section['seg']
    }
    owned = collections.defaultdict(list)
    for row in section['pvseg']:
        start, count = int(row['pvseg_start']), int(row['pvseg_size'])
        ranges = f'{paths[row["pv_uuid"]]}:{start}-{start + count - 1}'
        position = order.get((row['lv_uuid'], ranges), 0)
        segment = Segment(row['pv_uuid'], start, count)
        owned[row['lv_uuid']].append((position, segment))
    segments = {
        uuid: tuple(s for _, s in sorted(found, key=lambda pair: pair[0]))
        for uuid, found in owned.items()
    }
    lvs = tuple(
        LogicalVolume(
            row['lv_uuid'],
            row['lv_name'],
            _list(row['lv_tags']),
            int(row['lv_size']),
            (row['lv_layout'], row['lv_role']) == ('linear', 'public'),
            segments.get(row['lv_uuid'], ()),
        )
        for row in section['lv']
        if 'public' in _list(row['lv_role'])
    )
    (vg,) = section['vg']
    attributes = vg['vg_attr']
    return VolumeGroup(
        vg['vg_uuid'],
        vg['vg_name'],
        _list(vg['vg_tags']),
        int(vg['vg_seqno']),
        int(vg['vg_extent_size']),
        attributes[0] + attributes[2] + attributes[5] == 'w--',
        pvs,
        lvs,
        segments.get('', ()),
    )
