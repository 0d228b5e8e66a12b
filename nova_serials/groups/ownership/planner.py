"""Deciding which disk joins which group. Changes nothing."""

from collections.abc import Collection
from collections.abc import Iterator
from collections.abc import Mapping
from collections.abc import Sequence

from nova_serials.groups import model
from nova_serials.groups.ownership import patterns
from nova_serials.host import sysfs

MIN_DISK_SIZE = 8 * model.MIB
# QEMU cannot open a device with larger ones for direct I/O, nor LVM write it.
_LARGEST_SECTOR = 4096


def matching(
    specs: Sequence[model.GroupSpec], disk: sysfs.Disk
) -> list[model.GroupSpec]:
    return [
        spec
        for spec in specs
        if spec.rotational in (None, disk.rotational)
        and patterns.matches(spec.patterns, disk.aliases)
    ]


def unfit(disk: sysfs.Disk) -> str | None:
    """Say why a disk cannot be claimed, as far as sysfs shows."""
    reasons = (
        (disk.remote, 'is reached over a network, and may be a Cinder volume'),
        (disk.virtual, 'is not a drive'),
        (disk.slaves, f'is built on {", ".join(disk.slaves)}'),
        (
            not disk.local,
            f'is attached by "{disk.transport}", which is not known to be '
            'local; if it is, add it to [disk_groups] extra_local_transports',
        ),
        (disk.zoned, 'is host-managed zoned, and takes no random writes'),
        (
            disk.sector_size > _LARGEST_SECTOR,
            f'has sectors of {disk.sector_size} bytes, which QEMU cannot '
            f'use; format the drive with sectors of 512 or {_LARGEST_SECTOR}',
        ),
        (disk.read_only, 'is read-only'),
        (disk.holders, f'is held by {", ".join(disk.holders)}'),
        (disk.partitions, 'has partitions'),
        (
            disk.size < MIN_DISK_SIZE,
            f'is smaller than {model.format_size(MIN_DISK_SIZE)}',
        ),
    )
    return next((reason for applies, reason in reasons if applies), None)


def plan(
    specs: Sequence[model.GroupSpec],
    disks: Sequence[sysfs.Disk],
    found: Sequence[model.Group],
    obstacles: Mapping[str, str | None],
    untrusted: Mapping[str, str],
) -> model.Plan:
    """Give each disk a step.

    ``obstacles`` maps a path to what a closer look found in the way, or to
    None if it found nothing. A disk that had no such look is never claimed.
    ``untrusted`` has the reason for each label that is not trusted.
    """
    members = {d.where: (group, d) for group in found for d in group.drives}
    steps = []
    warnings = [
        f'Group {group.name} is {group.state}: {group.problem}'
        for group in found
        if group.problem and _spec_of(specs, group)
    ]
    for disk in disks:
        member = next((members[p] for p in disk.nodes if p in members), None)
        doubt = next((untrusted[p] for p in disk.nodes if p in untrusted), '')
        if doubt:
            step: tuple[str, str | None, str] = (model.SKIP, None, doubt)
        elif member:
            step = _member(specs, disk, *member)
        else:
            step = _outsider(specs, disk, found, obstacles)
            warnings += _looser_matches(specs, disk)
        steps.append(model.Step(disk.path, disk.size, *step))
    return model.Plan(tuple(steps), tuple(warnings))


def needing_an_operator(
    steps: Sequence[model.Step], with_data: Collection[str]
) -> dict[str, str]:
    """Return the disks that must not join unattended, each with the reason.

    All the free space of a group gets zeroed, that of an adopted one too.
    """
    adopted = {step.group for step in steps if step.action == model.ADOPT}
    reasons = {}
    for step in steps:
        if step.action == model.ADOPT:
            reasons[step.disk] = 'holds data in a volume group of that name'
        elif step.action == model.CLAIM and step.disk in with_data:
            reasons[step.disk] = 'holds data, which a claim erases'
        elif step.action == model.CLAIM and step.group in adopted:
            reasons[step.disk] = 'is for a volume group that is not adopted'
    return reasons


def _spec_of(
    specs: Sequence[model.GroupSpec], group: model.Group
) -> model.GroupSpec | None:
    return next((s for s in specs if s.name.lower() == group.name), None)


def _member(
    specs: Sequence[model.GroupSpec],
    disk: sysfs.Disk,
    group: model.Group,
    drive: model.Drive,
) -> tuple[str, str | None, str]:
    spec = _spec_of(specs, group)
    if spec is None:
        reason = f'is in group {group.name}, which is not configured here'
        return model.SKIP, None, reason
    if group.broken:
        return model.SKIP, None, f'is in {spec.name}, which is broken'
    if not group.adopted:
        return model.ADOPT, spec.name, 'is in a volume group of that name'
    reason = 'is a member'
    if drive.problem:
        reason += f', and {drive.problem}'
    elif spec.policy != group.policy:
        reason += f', with the policy {group.policy} and not {spec.policy}'
    elif spec.patterns and not matching([spec], disk):
        reason += ', and stays one although it no longer matches'
    return model.KEEP, spec.name, reason


def _outsider(
    specs: Sequence[model.GroupSpec],
    disk: sysfs.Disk,
    found: Sequence[model.Group],
    obstacles: Mapping[str, str | None],
) -> tuple[str, str | None, str]:
    matches = matching(specs, disk)
    if not matches:
        return model.SKIP, None, 'matches no group'
    if len(matches) > 1:
        names = ', '.join(spec.name for spec in matches)
        return model.SKIP, None, f'matches more than one group: {names}'
    (spec,) = matches
    obstacle = (
        obstacles.get(disk.path)
        or unfit(disk)
        or _closed(spec, found)
        or (None if disk.path in obstacles else 'was not examined')
    )
    if obstacle:
        return model.SKIP, None, f'matches {spec.name}, but {obstacle}'
    return model.CLAIM, spec.name, 'matches, and is blank'


def _closed(spec: model.GroupSpec, found: Sequence[model.Group]) -> str | None:
    for group in found:
        if group.name == spec.name.lower():
            if group.broken:
                return 'that group is broken'
            present = any(drive.disk for drive in group.drives)
            if group.pooled and group.drives and not present:
                return (
                    'all drives of that group are missing; bring one back, '
                    'or release them'
                )
            if group.drives and group.policy != spec.policy:
                return f'the drives of that group are {group.policy}'
    return None


def _looser_matches(
    specs: Sequence[model.GroupSpec], disk: sysfs.Disk
) -> Iterator[str]:
    for spec in specs:
        other_kind = spec.rotational not in (None, disk.rotational)
        if other_kind or patterns.matches(spec.patterns, disk.aliases):
            continue
        loose = patterns.carina_match(spec.patterns, disk.path)
        if loose:
            yield (
                f'Carina would match {disk.path} with "{loose}" of group '
                f'{spec.name}; here a pattern must match a whole name, so '
                'the disk is left'
            )
