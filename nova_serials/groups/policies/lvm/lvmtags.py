"""What we write in LVM's metadata, and reading a group from it. Pure."""

from collections.abc import Collection
from collections.abc import Iterable
from collections.abc import Mapping
import hashlib
import re
import secrets

from nova_serials.groups import extents
from nova_serials.groups import model
from nova_serials.host.devices import lvm

MIB = model.MIB
GROUP = 'nova-serials.1.group='
CLEAN = 'nova-serials.1.clean='
CORDON = 'nova-serials.1.cordon='
OWED = 'nova-serials.1.owed='
NAME = 'nova-serials.1.name='
RIVAL = 'nova-serials.1.rival='
ERASING = 'nova-serials.1.erasing'
SINGLE_DRIVE = 'nova-serials.1.single-drive'
#: The host that made the volume group keeps a record of its drives.
RECORDED = 'nova-serials.1.recorded'
#: How the uuids of our physical volumes begin. One that a kill left outside
#: any volume group has nowhere to keep a tag.
PV_PREFIX = 'NovaSe-rial-s1'

_CARINA_VGS = {'hdd': 'carina-vg-hdd', 'ssd': 'carina-vg-ssd'}
_NEWER = re.compile(r'nova-serials\.(?!1\.)\d+\.')
_CLEAN_RANGE = re.compile(re.escape(CLEAN) + r'(\d+):([^:]+):(\d+):(\d+)')
_OWED_RANGE = re.compile(re.escape(OWED) + r'([^:]+):(\d+):(\d+)')
_MAX_CLEAN_RANGES = 128
_LONGEST_MAPPER_NAME = 120
# Metadata that deletes need: the clean ranges, some placeholders, and one tag
# for each volume.
_SPARE_METADATA = 32 << 10
_SPARE_PER_VOLUME = 32


def value(tags: Iterable[str], prefix: str) -> str | None:
    return next((t[len(prefix) :] for t in tags if t.startswith(prefix)), None)


def vg_name(group: str) -> str:
    return _CARINA_VGS.get(group.lower(), group.lower())


def group_name(
    vg: str, tags: Iterable[str], names: Collection[str]
) -> str | None:
    """Return the group that a volume group is, or is to be adopted as."""
    by_name = (name for name in names if vg in (name, vg_name(name)))
    return value(tags, GROUP) or next(by_name, None)


def metadata_size(drive_size: int) -> int:
    """A drive of 16 GiB or more has room to record 15,000 volumes."""
    return min(max(drive_size >> 30, 1), 16) * MIB


def is_full(vg: lvm.VolumeGroup) -> bool:
    spare = _SPARE_METADATA + _SPARE_PER_VOLUME * len(vg.lvs)
    return vg.metadata_room < spare


def has_grown(vg: lvm.VolumeGroup, pv: lvm.PhysicalVolume) -> bool:
    # A second metadata area at the end may take a MiB or two.
    return pv.device_size - _end(vg, pv) > vg.extent_size + 2 * MIB


def _end(vg: lvm.VolumeGroup, pv: lvm.PhysicalVolume) -> int:
    return pv.start + pv.extent_count * vg.extent_size


def _problem(vg: lvm.VolumeGroup, pv: lvm.PhysicalVolume) -> str | None:
    if not pv.path:
        return model.MISSING
    if pv.device_size < _end(vg, pv):
        return 'is smaller than its physical volume'
    if pv.returned:
        return 'is back, and waits for "nova-serials group apply"'
    return None


def pv_uuid() -> str:
    return PV_PREFIX.replace('-', '') + secrets.token_hex(10)


def lv_name(vg: lvm.VolumeGroup, name: str) -> str:
    """Return a readable name if LVM is sure to take it. The tag counts."""
    readable = f'nsv.{name}'
    mapped = f'{vg.name}-{readable}'.replace('-', '--')
    taken = any(lv.name == readable for lv in vg.lvs)
    # LVM reserves a long list of infixes, which all begin with "_".
    if '_' in name or taken or len(mapped) > _LONGEST_MAPPER_NAME:
        seed = f'{name}/{vg.seqno}'.encode()
        return f'nsv+{hashlib.sha256(seed).hexdigest()[:16]}'
    return readable


def _range(part: extents.Extent) -> str:
    return f'{part.start // MIB}:{part.size // MIB}'


def clean_tags(clean: Iterable[extents.Extent], seqno: int) -> list[str]:
    largest = extents.largest(clean, _MAX_CLEAN_RANGES)
    return [f'{CLEAN}{seqno}:{part.drive}:{_range(part)}' for part in largest]


def owed_ranges(owed: Iterable[extents.Extent]) -> list[str]:
    return list(map(_range, extents.merge(owed)))


def _owed_extents(vg: lvm.VolumeGroup) -> list[extents.Extent]:
    return [
        extents.Extent(match[1], int(match[2]) * MIB, int(match[3]) * MIB)
        for match in filter(None, map(_OWED_RANGE.fullmatch, vg.tags))
    ]


def clean_extents(vg: lvm.VolumeGroup) -> list[extents.Extent]:
    """Trust the tags only if nobody has changed the metadata since.

    Anybody's lvremove frees extents without erasing them.
    """
    found = filter(None, map(_CLEAN_RANGE.fullmatch, vg.tags))
    return [
        extents.Extent(match[2], int(match[3]) * MIB, int(match[4]) * MIB)
        for match in found
        if int(match[1]) == vg.seqno
    ]


def _extents(
    vg: lvm.VolumeGroup, segments: Iterable[lvm.Segment]
) -> tuple[extents.Extent, ...]:
    unit = vg.extent_size
    return tuple(
        extents.Extent(s.pv_uuid, s.start * unit, s.count * unit)
        for s in segments
    )


def as_group(
    name: str, vg: lvm.VolumeGroup, devices: Mapping[str, str]
) -> model.Group:
    """``devices`` has the path of each active volume, by its uuid."""
    broken = None
    if any(map(_NEWER.match, vg.tags)):
        broken = f'{vg.name} has tags in a newer format; upgrade nova-serials'
    elif not vg.local:
        broken = f'volume group {vg.name} is exported, shared or read-only'
    elif MIB % vg.extent_size and vg.extent_size % MIB:
        broken = f'the extent size of {vg.name} does not divide into MiB'
    paths = {pv.uuid: pv.path for pv in vg.pvs}
    return model.Group(
        name,
        'LVM',
        pooled=True,
        drives=tuple(_drive(vg, pv) for pv in vg.pvs),
        volumes=tuple(_volume(name, vg, lv, paths, devices) for lv in vg.lvs),
        adopted=bool(value(vg.tags, GROUP)) and vg.extent_size <= MIB,
        broken=broken,
    )


def _drive(vg: lvm.VolumeGroup, pv: lvm.PhysicalVolume) -> model.Drive:
    # A guest could write a signature there, such as md's, that the host would
    # take for the whole drive's.
    last_mib = extents.Extent(
        pv.uuid, max(pv.extent_count * vg.extent_size - MIB, 0), MIB
    )
    free = extents.subtract(
        _extents(vg, (s for s in vg.free if s.pv_uuid == pv.uuid)), [last_mib]
    )
    unknown = extents.subtract(free, clean_extents(vg))
    return model.Drive(
        pv.uuid,
        pv.path,
        last_mib.start,
        free=free,
        clean=extents.subtract(free, unknown),
        slots=None if pv.allocatable and not is_full(vg) else 0,
        problem=_problem(vg, pv),
        start=pv.start,
        cordoned=CORDON + pv.uuid in vg.tags,
        owed=extents.within(unknown, _owed_extents(vg)),
        behind=pv.behind,
    )


def _volume(
    group: str,
    vg: lvm.VolumeGroup,
    lv: lvm.LogicalVolume,
    paths: Mapping[str, str | None],
    devices: Mapping[str, str],
) -> model.Volume:
    disks = dict.fromkeys(paths[segment.pv_uuid] for segment in lv.segments)
    name = value(lv.tags, NAME)
    if name is None:
        state = model.FOREIGN
    elif ERASING in lv.tags:
        state = model.ERASING
    else:
        state = model.LOST if None in disks else model.READY
    parts = _extents(vg, lv.segments)
    clean = clean_extents(vg) if state == model.ERASING else ()
    return model.Volume(
        name or lv.name,
        group,
        lv.size,
        devices.get(lv.uuid),
        tuple(filter(None, disks)),
        parts,
        state,
        single_drive=SINGLE_DRIVE in lv.tags,
        id=lv.uuid,
        erased=extents.within(parts, clean),
        rival=value(lv.tags, RIVAL) or '',
    )
