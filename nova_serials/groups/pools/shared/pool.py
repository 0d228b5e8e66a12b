"""The protocol of a pool that every host reaches.

It has no drive on this host. So the host's survey never reads it, its calls
are made outside the host's lock, and its record is kept in the pool itself.
Each call has a time limit, and raises ``Unavailable`` when that has passed.

A policy names its pool in ``nova_serials.shared_pools``. ``lifecycle`` says
in which order these calls are made.
"""

import abc
from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Mapping
from collections.abc import Sequence
import contextlib
from typing import Any

from nova_serials.groups import model
from nova_serials.groups.pools.shared import record as records
from nova_serials.host.qemu.access import Cluster


class SharedPool(abc.ABC):
    """One group, for one operation in one thread. Close it afterwards.

    :param hurried: give up soon, as a listing must.
    """

    def __init__(
        self, settings: model.Settings, spec: model.GroupSpec, hurried: bool
    ) -> None:
        self.settings = settings
        self.spec = spec

    @classmethod
    @abc.abstractmethod
    def spec_in(
        cls, entry: Mapping[str, Any], spec: model.GroupSpec
    ) -> model.GroupSpec:
        """Complete a spec from its entry in the groups file."""

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def places(self) -> tuple[model.Place, ...]:
        """Return the group's pools, those with most copies first."""

    @abc.abstractmethod
    def cluster(self) -> Cluster:
        """Return what a guest needs to reach the images."""

    @abc.abstractmethod
    def address(self) -> str:
        """Return that by which this very connection can be fenced."""

    @abc.abstractmethod
    def unclean(self, pool: str) -> str | None:
        """Say in what way a pool lacks some of its copies, if it does."""

    @abc.abstractmethod
    def stalled(self, pool: str) -> str | None:
        """Say why some of a pool's requests wait until it is repaired."""

    @abc.abstractmethod
    def fewest_copies(self, pool: str) -> int:
        """Return how many copies the worst part of a pool has now."""

    @abc.abstractmethod
    def read(self, owner: str) -> records.Record:
        """Return a record, which is empty if there is none."""

    @abc.abstractmethod
    def swap(self, old: records.Record, new: records.Record) -> bool:
        """Store a record, unless it has changed since ``old`` was read.

        The totals change in the same step. ``NoSpace`` is raised if they
        would grow beyond the group's capacity.
        """

    @abc.abstractmethod
    def note(self, key: str, value: str | None = None) -> str | None:
        """Return the first value that any host has given for a key."""

    @abc.abstractmethod
    def totals(self) -> records.Totals: ...

    @abc.abstractmethod
    def of_host(self, host: str | None) -> Sequence[records.Record]:
        """Return the records that name a host, or else all."""

    @abc.abstractmethod
    def with_retired(self) -> Sequence[records.Record]: ...

    @abc.abstractmethod
    def secure_records(self) -> None:
        """Move the records to the group's pool with most copies."""

    @abc.abstractmethod
    def make(self, image: records.Image, size: int) -> None:
        """Make an image of zeros, unless it is there."""

    @abc.abstractmethod
    def size_of(self, image: records.Image) -> int | None:
        """Return None if there is no such image."""

    @abc.abstractmethod
    def grow(self, image: records.Image, size: int) -> None: ...

    @abc.abstractmethod
    def write(self, image: records.Image, data: bytes) -> None:
        """Store the first bytes of a blank image."""

    @abc.abstractmethod
    def exclusive(
        self, image: records.Image
    ) -> contextlib.AbstractContextManager[None]:
        """Be one of an image's users, and let no other write it."""

    @abc.abstractmethod
    def copy(
        self,
        source: records.Image,
        target: records.Image,
        on_step: Callable[[int], object],
    ) -> None:
        """Fill a blank image with all but the zeros, and prove the copy.

        :param on_step: gets the bytes done so far, and may raise to cancel.
        """

    @abc.abstractmethod
    def sparsify(
        self, image: records.Image, on_step: Callable[[int], object]
    ) -> None:
        """Free the room of an image's zeros. It may be in use."""

    @abc.abstractmethod
    def zero(self, image: records.Image, size: int) -> bool:
        """Destroy the first bytes of an image, and all its snapshots.

        Tell whether it began with anything but zeros.
        """

    @abc.abstractmethod
    def remove(self, image: records.Image) -> None:
        """Remove what is left of an image. If it is open, raise ``Busy``."""

    @abc.abstractmethod
    def users(self, image: records.Image) -> set[str]:
        """Return the address of each client that has an image open."""

    @abc.abstractmethod
    def clients(self, image: records.Image) -> set[str]:
        """Return those, and any that had it open and may only be frozen."""

    @abc.abstractmethod
    def fence(
        self, images: Collection[records.Image], addresses: Collection[str]
    ) -> None:
        """Never let these clients write again, and free their locks here."""

    @abc.abstractmethod
    def keep_snapshot(self, image: records.Image, tag: str) -> None:
        """Leave an image with the snapshot of this tag alone, or with none."""

    @abc.abstractmethod
    def drop_snapshot(self, image: records.Image, tag: str) -> None: ...

    @abc.abstractmethod
    def roll_back(self, image: records.Image, tag: str) -> bool:
        """Restore the bytes and the size, and tell if there is a snapshot."""


#: Returns what is to be stored. It may be called again, with a newer value.
Edit = Callable[[records.Record], records.Record]
