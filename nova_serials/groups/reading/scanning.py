"""Asking each policy what is on some disks."""

from collections.abc import Mapping
from collections.abc import Sequence
import dataclasses

from nova_serials import exceptions
from nova_serials.groups import backend
from nova_serials.groups import model
from nova_serials.groups.ownership import trust as trusts
from nova_serials.host import hardware
from nova_serials.host import sysfs


@dataclasses.dataclass
class Scan:
    groups: list[model.Group] = dataclasses.field(default_factory=list)
    #: By policy.
    backends: dict[str, backend.Backend] = dataclasses.field(
        default_factory=dict
    )
    #: Why a policy could not be read at all.
    failures: dict[str, str] = dataclasses.field(default_factory=dict)
    #: Why a disk that has a label, or may have one, is in no group.
    refused: dict[str, str] = dataclasses.field(default_factory=dict)
    #: The paths among those whose label nothing vouches for.
    strangers: set[str] = dataclasses.field(default_factory=set)


def scan(
    disks: Sequence[sysfs.Disk],
    trust: trusts.Trust,
    directories: Mapping[str, str],
) -> Scan:
    """:param directories: each path to read, and its policy."""
    result = Scan()
    for policy, factory in backend.installed().items():
        names = [s.name.lower() for s in trust.specs if s.policy == policy]
        driver = result.backends[policy] = factory()
        try:
            strangers: dict[str, str] = {}
            if isinstance(driver, backend.InDirectory):
                paths = [p for p in directories if directories[p] == policy]
                recorded = trust.record.drives if trust.record else ()
                groups = driver.read(paths, [drive.id for drive in recorded])
            elif isinstance(driver, backend.Vetting):
                driver.trust = trust
                groups, strangers = driver.scan(disks, names), driver.strangers
            else:
                groups = driver.scan(disks, names)
                if strangers := _strangers(groups, trust):
                    driver = result.backends[policy] = factory()
                    groups = driver.scan(_without(disks, strangers), names)
        except (exceptions.Error, OSError) as error:
            result.failures[policy] = str(error)
            groups, strangers = [], {}
        result.groups += (_identified(group, disks) for group in groups)
        result.strangers.update(strangers)
        result.refused |= {
            path: trusts.complaint(trust, path, group)
            for path, group in strangers.items()
        } | driver.refused
        # The next policy must not look at what a guest wrote on these.
        taken = {drive.disk for group in groups for drive in group.drives}
        taken.update(result.refused)
        disks = [disk for disk in disks if disk.path not in taken]
    return result


def _strangers(
    groups: Sequence[model.Group], trust: trusts.Trust
) -> dict[str, str]:
    """A third party's policy does not say which drive lists which."""
    return {
        drive.disk: group.name
        for group in groups
        for drive in group.drives
        if drive.disk and not trust.vouches(drive.id, drive.disk, group.name)
    }


def _without(
    disks: Sequence[sysfs.Disk], paths: dict[str, str]
) -> list[sysfs.Disk]:
    return [disk for disk in disks if paths.keys().isdisjoint(disk.nodes)]


def _identified(
    group: model.Group, disks: Sequence[sysfs.Disk]
) -> model.Group:
    def identified(drive: model.Drive) -> model.Drive:
        # A whole disk is the rule, and the quickest to find.
        holding = [disk for disk in disks if disk.path == drive.disk] or [
            disk for disk in disks if drive.disk in disk.nodes
        ]
        if not holding:
            return drive
        return dataclasses.replace(drive, hardware=hardware.of(holding[0]))

    drives = tuple(map(identified, group.drives))
    return dataclasses.replace(group, drives=drives)
