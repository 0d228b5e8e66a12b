"""LVM's commands. Each is told which devices it may look at."""

import collections
from collections.abc import Sequence
import contextlib
import dataclasses
import json
import re

from nova_serials.host import process
from nova_serials.host.devices import decoys
from nova_serials.host.devices import lvm_label

_CONFIG = (
    # A discard would undo the promise that erased extents read as zeros.
    'devices{issue_discards=0 scan_lvs=0} '
    # Each change archives all the metadata, for 30 days by default.
    'backup{retain_days=0 retain_min=10} '
    # The host's lvm.conf may decorate the output.
    'log{prefix="" command_names=0 verbose=0 report_command_log=0} '
    'report{compact_output=0 list_item_separator="," output_format="basic"}'
)
# The largest pv_min_size, in KiB.
_LARGEST_MINIMUM = 2**31 - 1
_REPORTS = {
    'vg': 'vg_name,vg_uuid,vg_tags,vg_seqno,vg_extent_size,vg_attr,'
    'vg_mda_free',
    'pv': 'pv_uuid,pv_name,pv_pe_count,pv_allocatable,pe_start,pv_missing,'
    'dev_size',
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
    allocatable: bool
    #: The byte at which its first extent begins.
    start: int
    #: The group was changed while it was away, and does not use it yet.
    returned: bool
    #: The bytes that its device has now.
    device_size: int
    #: Its metadata has missed a change.
    behind: bool = False
    #: Nothing may be written to it.
    failing: bool = False
    sector_size: int = 512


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
    #: By how many bytes the metadata can still grow.
    metadata_room: int

    @property
    def devices(self) -> list[str]:
        return [pv.path for pv in self.pvs if pv.path]


class MetadataFull(process.HostError):
    """The metadata area has no room for a change."""


def _as_owner(devices: Sequence[str]) -> str:
    """Return settings under which LVM accepts these devices' system IDs."""
    labels = filter(None, map(lvm_label.read, devices))
    ids = [label.system_id for label in labels if label.system_id]
    if not ids:
        return ''
    return (
        f' global{{system_id_source="lvmlocal"}} local{{system_id="{ids[0]}" '
        f'extra_system_ids={json.dumps(sorted(set(ids)))}}}'
    )


def run(
    command: str, devices: Sequence[str], *args: str, ours: bool = True
) -> str:
    """:param ours: the devices are this host's, whatever their system ID.

    That of the host changes with its name, and may differ in a container.
    """
    if not devices:
        raise ValueError('With no devices named, LVM would scan them all')
    config = _CONFIG + (_as_owner(devices) if ours else '')
    options = (f'--devices={",".join(devices)}', f'--config={config}')
    try:
        return process.run(['lvm', command, *options, *args])
    except process.HostError as error:
        if 'exceeds maximum metadata size' in str(error):
            raise MetadataFull(str(error)) from error
        if 'target(s) not detected' not in str(error):
            raise
        raise process.HostError(
            'LVM volumes need device-mapper, which this kernel lacks; load '
            'dm_mod, or use a RAW group'
        ) from error


def change(
    command: str, vg: VolumeGroup, *args: str, more: Sequence[str] = ()
) -> None:
    """Change a volume group's metadata. ``more`` are drives outside it.

    LVM writes that to every drive, and makes no volume if one refuses or is
    missing. So it is shown a decoy in the place of each failing drive. It must
    then leave the kernel's devices alone, or it would map them to the decoy.
    """
    with contextlib.ExitStack() as stack:
        shown = {
            pv.path: stack.enter_context(
                decoys.of(pv.path, pv.device_size, pv.sector_size, pv.start)
            )
            for pv in vg.pvs
            if pv.path and pv.failing
        }
        run(
            command,
            [shown.get(path, path) for path in (*vg.devices, *more)],
            *['--driverloaded=n'] * bool(shown),
            *(shown.get(arg, arg) for arg in args),
        )
    # For some changes, LVM is content if a decoy alone has taken them.
    real = [path for path in vg.devices if path not in shown]
    if shown and real:
        labels = filter(None, map(lvm_label.read, real))
        if all(label.seqno <= vg.seqno for label in labels):
            raise process.HostError(
                f'No drive of {vg.name} has taken a change; see the kernel log'
            )


def report(devices: Sequence[str], ours: bool = True) -> list[VolumeGroup]:
    args = ['--reportformat=json', '--units=b', '--nosuffix', '--binary']
    for name, fields in _REPORTS.items():
        args += ['--configreport', name, '--options', fields]
    output = run('fullreport', devices, *args, ours=ours)
    # LVM puts remarks between the lines, such as that it scans once more.
    lines = re.findall(r'^ *[][{}",].*', output, re.MULTILINE)
    try:
        return [
            _volume_group(section)
            for section in json.loads(''.join(lines))['report']
            if section.get('vg') and section['vg'][0]['vg_uuid']
        ]
    except (KeyError, ValueError) as error:
        raise process.HostError(
            f"Cannot read LVM's report ({error!r}); check the report and log "
            'sections of lvm.conf'
        ) from error


def would_read(path: str, size: int) -> bool | None:
    """Tell whether the host's own LVM commands would read a device.

    LVM is told that it is too small, which it finds out after its filters
    and before it reads. That cannot be done for 2 TiB, and gives None.
    """
    if size >= _LARGEST_MINIMUM << 10:
        return None
    # One filter is the host's, and the other hides every other device.
    for ours in ('filter', 'global_filter'):
        only = f'{ours}=["a|^{path}$|","r|.*|"]'
        config = f'--config=devices{{pv_min_size={_LARGEST_MINIMUM} {only}}}'
        try:
            process.run(['lvm', 'pvs', '--nolocking', config, path])
        except process.HostError as error:
            if 'too small' not in str(error):
                hidden = re.search('filter|devices file|is an LV', str(error))
                return False if hidden else None
    return True


def store(volume_group: str) -> str:
    """Return a text that is equal for all who take their room from it."""
    return f'volume group {volume_group.lower()}'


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
        row['pv_allocatable'] == '1',
        int(row['pe_start']),
        present and row['pv_missing'] == '1',
        int(row['dev_size'] or 0),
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
        int(vg['vg_mda_free']),
    )
