"""Whose label is trusted. A tenant can write one on any volume it has."""

from collections.abc import Collection
from collections.abc import Sequence
import contextlib
import dataclasses

from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups.ownership import drive_record
from nova_serials.groups.ownership import planner
from nova_serials.host import sysfs


@dataclasses.dataclass(frozen=True)
class Trust:
    """A policy also trusts the drives that a trusted one lists."""

    specs: Sequence[model.GroupSpec] = ()
    disks: Sequence[sysfs.Disk] = ()
    #: None until this host first changes a drive with this release.
    record: drive_record.Record | None = None
    #: Ids that an earlier scan trusted, and paths that are being adopted.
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

    def kept_out(self, path: str, drive: str = '') -> set[str]:
        """Return the ids under which this disk, or this id, is kept out."""
        disks = [disk for disk in self.disks if path in disk.nodes]
        return {
            out.id
            for out in (self.record.kept_out if self.record else ())
            if out.id == drive or any(map(out.is_on, disks))
        }

    def knows(self, drive: str, path: str, group: str) -> bool:
        """Tell a drive that is this host's by more than its patterns."""
        return (
            self.group_of(drive) == group
            or drive in self.granted
            or path in self.granted
        )

    def confirms(
        self, drive: str, path: str, group: str, cordoned: bool = False
    ) -> bool:
        """:param cordoned: as the label says.

        A host cannot read that when it releases a drive that is missing.
        """
        return self.knows(drive, path, group) or (
            self._is_local(path)
            and not (cordoned and self.record)
            and not self.kept_out(path, drive)
            and self._matches(path, group)
        )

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


def released(path: str) -> str:
    return (
        'was cordoned or failing when it was released; to use it again, run '
        f'"nova-serials group adopt {path}"'
    )


def complaint(trust: Trust, path: str, group: str) -> str:
    if trust.kept_out(path):
        return released(path)
    return (
        f'is labelled for group {group}, but is not a known drive of this '
        f'host; if it is your own, run "nova-serials group adopt {path}"'
    )
