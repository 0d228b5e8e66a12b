"""The interface of a policy, loaded from ``nova_serials.group_backends``."""

import abc
from collections.abc import Collection
from collections.abc import Mapping
from collections.abc import Sequence
import contextlib
import functools

from stevedore import extension

from nova_serials.groups import errors
from nova_serials.groups import extents
from nova_serials.groups import model
from nova_serials.groups.ownership import trust
from nova_serials.host import sysfs


class Backend(abc.ABC):
    """One policy's view of the drives at one moment.

    An instance is made under the host's lock and makes one change at most;
    then the drives are read again. Placing volumes, erasing them and
    recovering from a crash are the caller's business. The backend promises
    that a kill leaves each change either made or not made, and that a drive's
    ``clean`` never covers a byte that may not be zero.
    """

    #: A volume may be made of several extents, on several drives.
    pooled: bool

    def __init__(self) -> None:
        #: Disks that bear our mark and are in no group: path to reason.
        self.refused: dict[str, str] = {}
        #: Disks that a killed claim or release left with our mark alone.
        self.leftovers: set[str] = set()

    @abc.abstractmethod
    def scan(
        self, disks: Sequence[sysfs.Disk], names: Sequence[str]
    ) -> list[model.Group]:
        """Return the groups on these disks, with names in lower case.

        ``names`` are the configured groups of this policy.
        """

    @abc.abstractmethod
    def claim(self, group: model.Group, disk: sysfs.Disk) -> None:
        """Add a blank disk to a group, which may have no drives yet."""

    @abc.abstractmethod
    def repair(self, group: model.Group) -> None:
        """Adopt the group, and finish what a kill left. Often does nothing."""

    @abc.abstractmethod
    def release(self, group: model.Group, drive: model.Drive) -> None:
        """Make an empty drive blank, or forget a missing one."""

    def wipe_leftover(self, path: str) -> None:
        """Make one of ``leftovers`` blank."""
        raise NotImplementedError

    @abc.abstractmethod
    def add(self, group: model.Group, blueprint: model.Blueprint) -> None:
        """Make a volume of exactly these extents."""

    @abc.abstractmethod
    def grow(
        self, volume: model.Volume, parts: Sequence[extents.Extent]
    ) -> None:
        """Append clean extents to a volume."""

    @abc.abstractmethod
    def activate(self, volume: model.Volume) -> str:
        """Return the volume's device, which is made if need be.

        This does not count as the instance's one change.
        """

    @abc.abstractmethod
    def retire(self, volume: model.Volume) -> None:
        """Put a volume in the state ``ERASING``, or raise ``Busy``."""

    @abc.abstractmethod
    def open_for_erasing(
        self, volume: model.Volume
    ) -> contextlib.AbstractContextManager[int]:
        """Open a device that is proved to be this volume and no more."""

    @abc.abstractmethod
    def remove(self, volume: model.Volume, erased: bool) -> None:
        """Free a volume's extents. If erased, they become clean."""


class Resumable(Backend):
    """A policy that records how far an erase has come.

    ``scan`` reports that in ``Volume.erased``, and it stays true of the space
    when the volume is removed, or another ``ERASING`` one is added there.
    """

    #: A drive's volumes can be read and changed without the other drives.
    drives_stand_alone = False

    @abc.abstractmethod
    def record_erased(
        self, volume: model.Volume, parts: Sequence[extents.Extent]
    ) -> None:
        """Note that these parts of an ``ERASING`` volume read as zeros."""


class Owing(Backend):
    """A policy that records which free space is still to be erased.

    A retired volume can then be taken apart, in several changes. With any
    other policy, it is erased whole before a part of it is used again.
    """

    @abc.abstractmethod
    def record_owed(
        self, group: model.Group, drive: str, parts: Sequence[extents.Extent]
    ) -> None:
        """Replace a drive's list.

        ``scan`` reports in ``Drive.owed`` what is free of it, and not clean.
        """


class Movable(Backend):
    """A policy whose volumes can be moved from one drive to another."""

    @abc.abstractmethod
    def cordon(
        self, group: model.Group, drive: model.Drive, cordoned: bool
    ) -> None:
        """Store what ``scan`` reports in ``Drive.cordoned``."""

    @abc.abstractmethod
    def rename(self, volume: model.Volume, name: str) -> None:
        """Change a volume's name, and neither its id nor its device."""

    def mark_rival(self, volume: model.Volume, rival: str) -> None:
        """Store what ``scan`` reports in ``Volume.rival``."""
        raise errors.InvalidRequest(f'Volume {volume.name} cannot be marked')


class Vetting(Backend):
    """A policy that checks each label before it acts on what that says."""

    def __init__(self) -> None:
        super().__init__()
        #: It is set before the scan.
        self.trust = trust.Trust()
        #: Disks whose label nothing vouches for: path to group.
        self.strangers: dict[str, str] = {}

    @abc.abstractmethod
    def adopt(self, group: model.Group, drives: Collection[str]) -> None:
        """Forget what these drives call clean, and whom else they list."""

    @abc.abstractmethod
    def obstacle(
        self, group: str, disk: sysfs.Disk, joining: Sequence[sysfs.Disk]
    ) -> str | None:
        """Say why a claim would fail, once those of ``joining`` are made."""


class InDirectory(Backend):
    """A policy whose group has one directory in place of drives.

    The group's ``re`` names the directory, and its volumes are files.
    """

    #: For a group whose ``re`` is empty.
    default_directory: str
    #: The file that makes a directory ours.
    mark_name: str

    @abc.abstractmethod
    def read(
        self, paths: Sequence[str], recorded: Sequence[str]
    ) -> list[model.Group]:
        """Do for directories what ``scan`` does for disks.

        Of two with the mark of one group, that with a ``recorded`` id counts,
        or else the first. One that is in no group and not in ``refused`` is
        ready to be marked.
        """

    @abc.abstractmethod
    def mark(self, group: model.Group, path: str) -> None:
        """Make a directory the drive of a group that has none."""

    def scan(
        self, disks: Sequence[sysfs.Disk], names: Sequence[str]
    ) -> list[model.Group]:
        return []

    def claim(self, group: model.Group, disk: sysfs.Disk) -> None:
        raise errors.InvalidRequest(model.one_directory(group.name))


def in_directory(policy: str) -> type[InDirectory] | None:
    """Return a policy's backend, if it is of that kind."""
    factory = installed().get(policy)
    return factory if factory and issubclass(factory, InDirectory) else None


@functools.cache
def installed() -> Mapping[str, type[Backend]]:
    """Return the backends by policy, those that do not pool first.

    A pool may lie on a partition, so it is looked for only on the disks that
    are left, where no guest can have written it.
    """
    manager: extension.ExtensionManager[Backend] = extension.ExtensionManager(
        'nova_serials.group_backends'
    )
    found = {each.name.upper(): each.entry_point.load() for each in manager}
    return dict(sorted(found.items(), key=lambda item: item[1].pooled))
