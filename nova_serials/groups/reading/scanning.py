"""Asking each policy what is on some disks."""

from collections.abc import Mapping
from collections.abc import Sequence
import dataclasses

from nova_serials import exceptions
from nova_serials.groups import model
from nova_serials.groups import policy as policies
from nova_serials.groups.ownership import trust as trusts
from nova_serials.host import hardware
from nova_serials.host import sysfs


@dataclasses.dataclass
class Scan:
    groups: list[model.Group] = dataclasses.field(default_factory=list)
    #: By policy.
    drivers: dict[str, policies.Policy] = dataclasses.field(
        default_factory=dict
    )
    #: Why a policy could not be read at all.
    failures: dict[str, str] = dataclasses.field(default_factory=dict)
    #: Why a disk that has a label, or may have one, is in no group.
    refused: dict[str, str] = dataclasses.field(default_factory=dict)
    #: The paths among those whose label is not trusted.
    untrusted: set[str] = dataclasses.field(default_factory=set)


def scan(
    disks: Sequence[sysfs.Disk],
    trust: trusts.Trust,
    places: Mapping[str, str],
) -> Scan:
    """:param places: each one to read, and its policy."""
    result = Scan()
    for policy, factory in policies.installed().items():
        names = [s.name.lower() for s in trust.specs if s.policy == policy]
        driver = result.drivers[policy] = factory()
        driver.trust = trust
        driver.places = [path for path in places if places[path] == policy]
        try:
            groups, untrusted = driver.scan(disks, names), driver.untrusted
        except (exceptions.Error, OSError) as error:
            result.failures[policy] = str(error)
            groups, untrusted = [], {}
        result.groups += (_identified(group, disks) for group in groups)
        result.untrusted.update(untrusted)
        result.refused |= {
            path: trusts.complaint(trust, path, group)
            for path, group in untrusted.items()
        } | driver.refused
        # The next policy must not look at what a guest wrote on these.
        taken = {drive.disk for group in groups for drive in group.drives}
        taken.update(result.refused)
        disks = [disk for disk in disks if disk.path not in taken]
    return result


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
