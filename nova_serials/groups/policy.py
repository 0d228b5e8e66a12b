"""What every policy does, loaded from ``nova_serials.group_backends``."""

import abc
from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Mapping
from collections.abc import Sequence
import contextlib
import functools
from typing import Any

from stevedore import extension

from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups.ownership import trust
from nova_serials.host import sysfs


class Policy(abc.ABC):
    """One policy's view of its storage at one moment.

    An instance is made under the host's lock and makes one change at most;
    then the storage is read again. A kill leaves each change either made or
    not made. The group's pool decides which changes to make.

    A group is made of drives, which patterns choose, or else of places, which
    the groups file names. The class methods are for a policy with places.
    """

    #: A volume may lie on several drives.
    pooled: bool
    #: A drive's volumes can be read and changed without the other drives.
    drives_stand_alone = False
    #: The problem of a place that answers, and holds no group.
    absent = model.MISSING

    def __init__(self) -> None:
        #: Disks that bear our mark and are in no group: path to reason.
        self.refused: dict[str, str] = {}
        #: Disks that a killed claim or release left with our mark alone.
        self.leftovers: set[str] = set()
        #: Disks whose label is not trusted: path to group.
        self.untrusted: dict[str, str] = {}
        #: This, and the places that answer, are set before the scan.
        self.trust = trust.Trust()
        self.places: Sequence[str] = ()

    @classmethod
    def places_in(
        cls, entry: Mapping[str, Any], group: str, warn: Callable[[str], None]
    ) -> tuple[str, ...]:
        """Return the places that an entry of the groups file names."""
        return ()

    @classmethod
    def questions(
        cls, named: Sequence[str], recorded: Sequence[str]
    ) -> dict[str, list[str]]:
        """Return each place to read, with a command that hangs if it does."""
        return {}

    @classmethod
    def described(cls, group: model.Group) -> model.Group:
        """Complete a group, which only the file or the record may know."""
        return group

    @abc.abstractmethod
    def scan(
        self, disks: Sequence[sysfs.Disk], names: Sequence[str]
    ) -> list[model.Group]:
        """Return the groups on these disks, with names in lower case.

        ``names`` are the configured groups of this policy.
        """

    def obstacle(
        self, group: str, disk: sysfs.Disk, joining: Sequence[sysfs.Disk]
    ) -> str | None:
        """Say why a claim would fail, once those of ``joining`` are made."""
        return None

    def adopt(self, group: model.Group, drives: Collection[str]) -> None:  # noqa: B027
        """Forget what these drives call clean, and whom else they list."""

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
    def cordon(
        self, group: model.Group, drive: model.Drive, cordoned: bool
    ) -> None:
        """Store what ``scan`` reports in ``Drive.cordoned``."""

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
        """Free a volume's room. If erased, its extents become clean."""


@functools.cache
def installed() -> Mapping[str, type[Policy]]:
    """Return the policies by name, those that do not pool first.

    A pool may lie on a partition, so it is looked for only on the disks that
    are left, where no guest can have written it.
    """
    found = plugins('nova_serials.group_backends')
    return dict(sorted(found.items(), key=lambda item: item[1].pooled))


def shared() -> Mapping[str, Any]:
    """Return each ``SharedPool`` by the name of its policy."""
    return plugins('nova_serials.shared_pools')


@functools.cache
def plugins(namespace: str) -> Mapping[str, Any]:
    """Return the classes of an entry point group, by policy."""
    manager: extension.ExtensionManager[Any] = extension.ExtensionManager(
        namespace
    )
    found = {each.name.upper(): each.entry_point.load() for each in manager}
    for name, factory in found.items():
        if lacking := ', '.join(sorted(factory.__abstractmethods__)):
            raise errors.Unavailable(
                f'The policy {name} lacks {lacking}; upgrade its package, or '
                'uninstall it'
            )
    return found
