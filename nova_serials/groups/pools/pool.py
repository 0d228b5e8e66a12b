"""The pool protocol: one group's room, asked for by size.

A volume's room is *reserved*, quickly and under the host's lock, and then
*prepared*, which may be slow. It may *grow* by the same two steps. At its end
it is *retired*, quickly, and its room is *reclaimed* in the background. A kill
at any point leaves a whole volume, or a retired one.

A policy names its pool in ``nova_serials.group_pools``. See ``kinds``.
"""

import abc
from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Sequence
import dataclasses
import functools
import logging
from typing import Generic
from typing import TypeVar
from typing import cast

from nova_serials import exceptions
from nova_serials.flavors import allocator
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import policy as policies
from nova_serials.groups import spec as specs
from nova_serials.groups.ownership import rivals
from nova_serials.groups.pools import audit
from nova_serials.groups.pools import keys
from nova_serials.groups.pools import write_faults
from nova_serials.groups.reading import progress
from nova_serials.groups.reading import survey
from nova_serials.host import process
from nova_serials.host.devices import usage

LOG = logging.getLogger(__name__)

_P = TypeVar('_P', bound=policies.Policy)
#: Gets a drive's id, and tells whether to leave that drive now.
Stop = Callable[[str], bool]


class Changed(errors.Unavailable):
    """A volume is no longer where it was."""


class InTheWay(Exception):
    """Others are erasing the volumes that are its arguments."""


class Claim(abc.ABC):
    """The room of one new volume, or more room for one."""

    #: What it has in the pool now: nothing, a placeholder, or the volume.
    volume: model.Volume | None = None

    @property
    def waits(self) -> bool:
        return self.volume is not None and self.volume.state == model.ERASING

    @abc.abstractmethod
    def in_the_way(self) -> list[model.Volume]:
        """Return the retired volumes that must go. It precedes ``take``."""

    @abc.abstractmethod
    def take(self) -> None:
        """Make the volume, or a placeholder if its room must be prepared."""

    def prepare(self, view: survey.Survey, stop: Stop) -> None:  # noqa: B027
        """Zero the placeholder, with a thread's own survey and no lock."""

    def hand_over(self) -> None:  # noqa: B027
        """Put the volume in the place of its prepared placeholder."""

    @abc.abstractmethod
    def give_back(self) -> None:
        """Undo a claim that no guest has had."""


@dataclasses.dataclass(frozen=True)
class Turn:
    """One spell of reclaiming."""

    seconds: float
    stop: Stop = lambda drive: False
    #: The one drive to work on.
    only: str | None = None
    #: Lets all other users of the drive go first.
    idle: bool = False
    #: Gets the size of each step.
    on_step: Callable[[int], object] = int


def turn_length(worked: float) -> float:
    """A kill loses one turn: a tenth of the work, or two minutes at most."""
    return min(max(worked / 10, 3), 120)


class Pool(abc.ABC, Generic[_P]):
    """The caller holds the host's lock, except for ``reclaim``.

    The class methods only decide, and so also work on an overview's groups.
    """

    def __init__(self, view: survey.Survey, group: model.Group) -> None:
        self.view = view
        self._key = (group.name, group.policy)

    @property
    def group(self) -> model.Group:
        for group in self.view.groups:
            if (group.name, group.policy) == self._key:
                return group
        raise self._changed_meanwhile()

    @property
    def room(self) -> allocator.Capacity:
        return self.group.capacity

    @property
    def volumes(self) -> Sequence[model.Volume]:
        return self.group.volumes

    @property
    def shared(self) -> bool:
        return self.group.shared

    @classmethod
    @abc.abstractmethod
    def check(cls, group: model.Group, orders: Sequence[specs.Order]) -> None:
        """Raise what ``reserve`` would."""

    @classmethod
    @abc.abstractmethod
    def check_growth(
        cls, group: model.Group, volume: model.Volume, more: int
    ) -> None:
        """Raise what ``grow`` would."""

    @classmethod
    def check_replicas(cls, group: str) -> None:
        """Refuse, if no mirror can lie on this kind of pool."""

    @classmethod
    def check_move(cls, group: str, leaving: Collection[str]) -> None:
        """Refuse, if no volume can leave these members for another."""

    @classmethod
    def steps(
        cls, view: survey.Survey, spec: model.GroupSpec, unattended: bool
    ) -> list[model.Step]:
        """Say what an apply does with each of a group's places."""
        return []

    @abc.abstractmethod
    def join(self, step: model.Step, unattended: bool) -> None:
        """Claim the disk or the place of a plan's step."""

    @abc.abstractmethod
    def reserve(
        self, orders: Sequence[specs.Order], replaced: Collection[str]
    ) -> Sequence[Claim]:
        """Find room for all, or raise ``NoSpace``. The claims then take it.

        :param replaced: retired volumes whose room the new ones may need.
        """

    @abc.abstractmethod
    def grow(self, volume: model.Volume, more: int) -> Claim:
        """Do the same for so many more bytes."""

    @abc.abstractmethod
    def reclaim(self, volume: model.Volume, turn: Turn) -> bool:
        """Erase a retired volume for a while, and tell whether it is gone.

        The caller holds the lock of its name.
        """

    def activate(self, volume: model.Volume) -> model.Volume:
        device = self.driver(volume.drives).activate(volume)
        if device != volume.device:
            self.view.read_again(self.group, volume.drives)
        return dataclasses.replace(volume, device=device)

    def user_of(self, volume: model.Volume) -> str | None:
        """Say how a volume is in use, as in "held by md0", if it is."""
        return volume.device and usage.user_of(volume.device)

    def retire(self, volume: model.Volume) -> None:
        if volume.state == model.LOST:
            self.forget(volume)
            self._discard(volume)
            return
        try:
            self.change(volume.drives, lambda driver: driver.retire(volume))
        except (errors.NoSpace, write_faults.WriteFailed):
            # Only on a drive may the host's record replace the mark.
            if not self.group.devices:
                raise
            if user := self.user_of(volume):
                raise errors.in_use(volume.name, user) from None
            self._discard(volume)
        finally:
            progress.note_retired(self.view.settings.lock_path)
        if not (self.group.devices or self._at(volume.place)):
            # A full directory could not store the mark.
            self.log(volume, audit.Method.FILE)
        for retired in self._at(volume.place):
            free = functools.partial(self.remove, retired, erased=False)
            keys.at_retire(self.view, self.group, retired, free)
        self.warn_if_unerasable(volume)

    def log(self, volume: model.Volume, method: audit.Method) -> None:
        audit.note(self.view.settings, self.group, volume, method)

    def _discard(self, volume: model.Volume) -> None:
        self.view.amend(lambda record: record.discarding(volume, kept=False))

    def warn_if_unerasable(self, deleted: model.Volume) -> None:
        if self._at(deleted.place):
            for drive in self.group.failing_among(deleted.drives):
                LOG.warning(
                    'Volume %s is deleted, but it is NOT erased: %s has '
                    'failed a write. Destroy that drive when you take it out',
                    *(deleted.name, drive.disk),
                )

    def forget(self, volume: model.Volume) -> None:
        """Take a lost volume out of its policy's own records."""
        if not volume.remembered:
            # The host's record must have it first.
            self.view.amend(lambda record: record)
            self.dissolve(volume)
            keys.destroy_lost(self.view, self.group, volume)

    def dissolve(self, volume: model.Volume) -> None:
        """Remove a volume that is not erased. No other may see its bytes."""
        self.remove(volume, erased=False)

    def remove(self, volume: model.Volume, erased: bool) -> None:
        self.change(
            volume.drives, lambda d: d.remove(self.current(volume), erased)
        )

    def cordon(self, drive: model.Drive, cordoned: bool) -> None:
        self.change(
            [drive.id], lambda d: d.cordon(self.group, drive, cordoned)
        )
        # So that nova-compute reports the group's room at once.
        progress.note_retired(self.view.settings.lock_path)

    def takes_writes(self, drive: model.Drive) -> bool:
        raise errors.Unavailable(
            f'{drive.disk} {drive.problem or "is no drive"}, so it cannot be '
            'tested; see "nova-serials group show"'
        )

    def must_stay_out(self, drive: model.Drive) -> bool:
        """Tell whether a rescan must not claim a member once it has left."""
        return False

    def hold_owed(self, drive: str) -> None:
        """Give the eraser placeholders for what is owed on a drive."""

    def hold_free(
        self, drive: str, name: str, futile: Sequence[model.Volume]
    ) -> model.Volume | None:
        """Give it one for the next piece of ``space.unzeroed``, if any."""
        return None

    def rename(self, volume: model.Volume, name: str) -> None:
        raise errors.InvalidRequest(f'Volume {volume.name} cannot be renamed')

    def mark_rival(self, volume: model.Volume, rival: str) -> None:
        raise errors.InvalidRequest(f'Volume {volume.name} cannot be marked')

    def try_to_mark(self, volume: model.Volume, rival: str) -> bool:
        """Mark a volume unless its drive is away or failing, and tell."""
        if volume.remembered:
            return False
        try:
            self.mark_rival(volume, rival)
        except (exceptions.Error, OSError) as error:
            LOG.info('Cannot mark volume %s: %s', volume.name, error)
            return False
        return True

    def confirm(self, volume: model.Volume) -> bool:
        """Note on the drives that a copy is current, and tell if that worked.

        The host's record must prove it.
        """
        for other in self.group.volumes if volume.rival else ():
            if other.id == volume.rival:
                self.try_to_mark(other, rivals.SUPERSEDED)
        return not volume.rival or self.try_to_mark(volume, '')

    def has_drives_of(self, volume: model.Volume) -> bool:
        present = {drive.id for drive in self.group.drives if drive.disk}
        return present.issuperset(volume.drives)

    def find(self, name: str, state: str, place: object) -> model.Volume:
        for volume in self._at(place):
            if (volume.name, volume.state) == (name, state):
                return volume
        raise self._changed_meanwhile()

    def current(self, volume: model.Volume) -> model.Volume:
        return self.find(volume.name, volume.state, volume.place)

    def _at(self, place: object) -> list[model.Volume]:
        return [volume for volume in self.volumes if volume.place == place]

    def driver(self, drives: Collection[str] = ()) -> _P:
        return cast(_P, self.view.driver_of(self.group, drives))

    def change(
        self, drives: Collection[str], change: Callable[[_P], None]
    ) -> None:
        """Make one change, and read its drives again.

        A pooled policy writes each change to all its drives, and needs one.
        """
        group = self.group
        written = [d for d in group.drives if group.pooled or d.id in drives]
        if all(drive.failing or not drive.disk for drive in written):
            write_faults.refuse(group, [drive.id for drive in written])
        driver = self.driver(drives)
        try:
            try:
                change(driver)
            finally:
                self.view.read_again(group, drives)
        except (OSError, process.HostError) as error:
            suspects = [drive.id for drive in written]
            if not write_faults.find_out(self.view, suspects, error):
                raise
            write_faults.refuse(self.group, drives)
            self.change(drives, change)
        else:
            # LVM lets some changes succeed though a drive has refused them.
            behind = [drive.id for drive in self.group.drives if drive.behind]
            write_faults.find_out(self.view, behind)

    def _changed_meanwhile(self) -> Changed:
        return Changed(
            f'A member of group {self._key[0]} changed or went missing '
            'meanwhile; see "nova-serials group list"'
        )


def require_unlocked(
    view: survey.Survey, volumes: Sequence[model.Volume]
) -> None:
    """Have ``allocation.undisturbed`` begin again if one is being erased."""
    if locked := [v.name for v in volumes if view.names.is_locked(v.name)]:
        raise InTheWay(*locked)
