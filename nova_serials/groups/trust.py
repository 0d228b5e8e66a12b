"""Whose label is believed. A tenant can write one on any volume it has."""

from collections.abc import Collection
from collections.abc import Sequence
import contextlib
import dataclasses

from nova_serials.groups import drive_record
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import planner
from nova_serials.host import sysfs


@dataclasses.dataclass(frozen=True)
class Trust:
    """A policy also believes the drives that a believed one lists."""

    specs: Sequence[model.GroupSpec] = ()
    disks: Sequence[sysfs.Disk] = ()
    #: None until this host first changes a drive with this release.
    record: drive_record.Record | None = None
    #: Ids that an earlier scan believed, and paths that are being adopted.
    granted: Collection[str] = ()

    def group_of(self, drive: str) -> str | None:
        drives = self.record.drives if self.record else ()
        return next((d.group for d in drives if d.id == drive), None)

    def members(self, group: str, policy: str) -> set[str]:
        return {
            drive.id
            for drive in (self.record.drives if self.record else ())
            if (drive.group, drive.policy) == (group, policy)
            and not drive.leaving
        }

    def vouches(self, drive: str, path: str, group: str, old: bool) -> bool:
        """:param old: the label is of a release that kept no record."""
        return (
            self.group_of(drive) == group
            or drive in self.granted
            or path in self.granted
            or (old and self._may_predate_record(path, group))
            or (self._is_local(path) and self._matches(path, group))
        )

    def _may_predate_record(self, path: str, group: str) -> bool:
        if self.record and group not in self.record.awaited:
            return False
        # The first release also claimed drives on unknown transports.
        return self._is_local(path) or self._matches(path, group)

    def _is_local(self, path: str) -> bool:
        return any(d.local or d.slaves for d in self.disks if path in d.nodes)

    def _matches(self, path: str, group: str) -> bool:
        specs = [spec for spec in self.specs if spec.name.lower() == group]
        # A slow pattern must not cut the other drives off.
        with contextlib.suppress(errors.SlowPattern):
            return any(
                planner.matching(specs, disk)
                for disk in self.disks
                if path in disk.nodes
            )
        return False


def complaint(path: str, group: str) -> str:
    return (
        f'has a label of group {group} that nothing on this host vouches '
        f'for; if it is your own drive, run "nova-serials group adopt {path}"'
    )
