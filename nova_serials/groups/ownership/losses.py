"""Adding to the groups what only the host's record knows. Pure."""

from collections.abc import Mapping
from collections.abc import Sequence
import dataclasses

from nova_serials.groups import model
from nova_serials.groups.ownership import drive_record
from nova_serials.host import hardware


def completed(
    found: Sequence[model.Group],
    record: drive_record.Record,
    pooled: Mapping[str, bool],
    ailing: Mapping[hardware.Hardware, str],
) -> list[model.Group]:
    """Add missing drives and lost volumes, and mark stale copies.

    :param pooled: of each policy whose scan has worked.
    :param ailing: what is wrong with each disk that cannot be used.
    """
    groups = {(group.name, group.policy): group for group in found}
    remembered = [d for d in record.drives if not d.leaving]
    keys = [(drive.group, drive.policy) for drive in remembered]
    for name, policy in keys + [(v.group, v.policy) for v in record.volumes]:
        if policy in pooled and (name, policy) not in groups:
            groups[name, policy] = model.Group(name, policy, pooled[policy])
    return [
        _with_volumes(
            _with_marks(_with_drives(group, remembered, ailing), record),
            record,
        )
        for group in groups.values()
    ]


def _with_drives(
    group: model.Group,
    remembered: Sequence[drive_record.Drive],
    ailing: Mapping[hardware.Hardware, str],
) -> model.Group:
    drives = {drive.id: drive for drive in group.drives}
    # Each drive of a pool knows all the others.
    complete = group.broken or (group.pooled and group.drives)
    for known in remembered:
        drive = drives.get(known.id)
        if (known.group, known.policy) != (group.name, group.policy) or (
            drive.disk if drive else complete
        ):
            continue
        now, problem = next(
            (
                item
                for item in ailing.items()
                if known.hardware.is_same(item[0])
            ),
            (None, model.MISSING),
        )
        drives[known.id] = dataclasses.replace(
            drive or model.Drive(known.id, None),
            size=known.size,
            problem=problem,
            hardware=now or known.hardware,
            failed=now is not None,
        )
    return dataclasses.replace(group, drives=tuple(drives.values()))


def _with_marks(
    group: model.Group, record: drive_record.Record
) -> model.Group:
    """Add what could not be written on a drive that fails writes."""
    drives = (
        dataclasses.replace(
            drive,
            problem=drive.problem
            or (model.FAILING if drive.id in record.failing else None),
            cordoned=drive.cordoned or drive.id in record.cordoned,
        )
        for drive in group.drives
    )
    return dataclasses.replace(group, drives=tuple(drives))


def _with_volumes(
    group: model.Group, record: drive_record.Record
) -> model.Group:
    present = {drive.id: drive.disk for drive in group.drives if drive.disk}
    listed = {drive_record.id_of(v) for v in group.volumes if v.drives}
    lost = tuple(
        model.Volume(
            volume.name,
            group.name,
            sum(part.size for part in volume.parts),
            None,
            tuple(present[d] for d in sorted(volume.drives) if d in present),
            volume.parts,
            model.LOST,
            volume.exclusive,
            id=volume.id,
            remembered=True,
        )
        for volume in record.volumes
        if (volume.group, volume.policy) == (group.name, group.policy)
        and volume.id not in listed
        and not volume.drives <= present.keys()
        and not group.broken
    )
    kept = {old.id: old.kept for old in record.given_up}
    volumes = (_with_fate(group, volume, kept) for volume in group.volumes)
    return dataclasses.replace(group, volumes=(*volumes, *lost))


def _with_fate(
    group: model.Group, volume: model.Volume, kept: Mapping[str, bool]
) -> model.Volume:
    """:param kept: of each id that is discarded."""
    failing = bool(group.failing_among(volume.drives))
    if volume.state == model.READY and drive_record.id_of(volume) in kept:
        unwanted = not kept[drive_record.id_of(volume)]
        full = group.pooled and all(d.slots == 0 for d in group.drives)
        # Where no mark can be written, the record's word must do.
        state = (
            model.ERASING if unwanted and (failing or full) else model.STALE
        )
        volume = dataclasses.replace(volume, state=state, unwanted=unwanted)
    if failing and volume.state == model.ERASING:
        return dataclasses.replace(volume, unerasable=True)
    return volume
