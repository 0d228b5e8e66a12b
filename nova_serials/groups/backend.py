"""The interface of a policy that keeps volumes in extents of drives."""

import abc
from collections.abc import Collection
from collections.abc import Sequence

from nova_serials.groups import extents
from nova_serials.groups import model
from nova_serials.groups import policy
from nova_serials.host import sysfs


class Backend(policy.Policy):
    """What the extent pool asks of a policy, beyond what every policy does.

    The pool places volumes, erases them and recovers from a crash. The backend
    promises that ``scan`` reports only drives that it ``trusts``, that a
    drive's ``clean`` never covers a byte that may not be zero, and that no
    volume has a drive's first 4 KiB.
    """

    pooled: bool

    def trusts(
        self, drive: str, path: str, group: str, cordoned: bool = False
    ) -> bool:
        """Tell whether a label may be acted on. A tenant can write one."""
        trusted = self.trust.confirms(drive, path, group, cordoned)
        if not trusted:
            self.untrusted[path] = group
        return trusted

    @abc.abstractmethod
    def claim(self, group: model.Group, disk: sysfs.Disk) -> None:
        """Add a blank disk to a group, which may have no drives yet."""

    @abc.abstractmethod
    def adopt(self, group: model.Group, drives: Collection[str]) -> None: ...

    @abc.abstractmethod
    def add(self, group: model.Group, blueprint: model.Blueprint) -> None:
        """Make a volume of exactly these extents."""

    @abc.abstractmethod
    def grow(
        self, volume: model.Volume, parts: Sequence[extents.Extent]
    ) -> None:
        """Append clean extents to a volume."""

    @abc.abstractmethod
    def rename(self, volume: model.Volume, name: str) -> None:
        """Change a volume's name, and neither its id nor its device."""

    @abc.abstractmethod
    def mark_rival(self, volume: model.Volume, rival: str) -> None:
        """Store what ``scan`` reports in ``Volume.rival``."""

    @abc.abstractmethod
    def record_erased(
        self, volume: model.Volume, parts: Sequence[extents.Extent]
    ) -> None:
        """Note that these parts of an ``ERASING`` volume read as zeros.

        ``scan`` reports them in ``Volume.erased``. They stay clean when the
        volume is removed, or another ``ERASING`` one is added there.
        """

    @abc.abstractmethod
    def record_owed(
        self, group: model.Group, drive: str, parts: Sequence[extents.Extent]
    ) -> None:
        """Replace a drive's list of free space that is still to be erased.

        ``scan`` reports in ``Drive.owed`` what is free of it, and not clean.
        """
