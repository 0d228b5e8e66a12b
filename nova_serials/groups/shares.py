"""Dividing what a drive can do between its volumes and the host. Pure.

A twentieth of a drive is always the host's, and another is kept for small
volumes. Each volume is promised the part of the rest that it has of the
drive's room. It can send all its I/O to any one of its drives, so its promise
is the lowest that it has on any of them, and each is charged the whole.

What is not promised then tops up the lowest shares, evenly: a small volume
until it is usable, and one on several drives up to its highest promise. The
host may use all that is left.
"""

import bisect
from collections.abc import Collection
from collections.abc import Iterable
from collections.abc import Mapping
from collections.abc import Sequence
import dataclasses
from fractions import Fraction
import math
from typing import NamedTuple

from nova_serials.groups import model
from nova_serials.groups import naming

HOSTS_PART = Fraction(1, 20)
SMALL_VOLUMES_PART = Fraction(1, 20)
#: A small volume is topped up to this, or to ``SMALL_VOLUMES_PART``.
USABLE = model.Speed(iops=100, bandwidth=4 * model.MIB)
#: The bytes that count as one request, where no bandwidth is given.
REQUEST_SIZE = 16 << 10
#: No request is smaller.
SECTOR = 512


@dataclasses.dataclass(frozen=True)
class Share:
    """So much in a second. 0 is no limit."""

    iops: int = 0
    bandwidth: int = 0
    #: A larger request counts as several. It is 0 if ``iops`` is.
    request_size: int = 0

    @property
    def rate(self) -> int:
        """The bytes a second that large requests get."""
        return _lowest([self.bandwidth, self.iops * self.request_size])

    @property
    def requests(self) -> Fraction:
        """The most requests a second, which may be less than one."""
        by_size = Fraction(self.bandwidth, SECTOR)
        return min(Fraction(self.iops), by_size or Fraction(self.iops))


@dataclasses.dataclass(frozen=True)
class Drive:
    """What works as one: a disk, an NVMe drive's namespaces, a file system."""

    #: The ids that it has in the groups.
    members: tuple[str, ...]
    speed: model.Speed
    room: int
    #: The bytes of ``room`` that each volume has. A mirror stands for its
    #: replica, and a volume for the copy that its move fills.
    volumes: Mapping[str, int]
    exclusive: Collection[str] = ()

    @property
    def request_size(self) -> int:
        """At this size, the drive's two figures are the same limit."""
        iops, bandwidth = self.speed.iops, self.speed.bandwidth
        return iops and (-(-bandwidth // iops) or REQUEST_SIZE)


@dataclasses.dataclass(frozen=True)
class Division:
    """It has only the drives whose speed is given, and their volumes."""

    drives: tuple[Drive, ...] = ()
    #: By the name of the volume, or of the mirror.
    volumes: Mapping[str, Share] = dataclasses.field(default_factory=dict)

    def drive(self, member: str) -> Drive | None:
        return next((d for d in self.drives if member in d.members), None)

    def left(self, drive: Drive, idle: Collection[str] = ()) -> Share:
        """Return the host's share, with those of the ``idle`` volumes."""
        taken = [self.volumes[v] for v in drive.volumes if v not in idle]
        iops, bandwidth = drive.speed.iops, drive.speed.bandwidth
        return Share(
            iops and iops - math.ceil(sum(s.requests for s in taken)),
            bandwidth and bandwidth - sum(s.bandwidth for s in taken),
            drive.request_size,
        )

    def rates_to_fill(self, idle: Collection[str]) -> dict[str, int]:
        """Return the bytes a second for volumes that are filled together.

        Each has its own share, and of the host's by its size. One that has no
        neighbours is left out.
        """
        rates: dict[str, int] = {}
        for drive in (d for d in self.drives if d.volumes.keys() - {*idle}):
            sizes = {n: size for n, size in drive.volumes.items() if n in idle}
            for name, size in sizes.items():
                hosts = self.left(drive).rate * size // sum(sizes.values())
                here = self.volumes[name].rate + hosts
                rates[name] = min(rates.get(name, here), here)
        return rates

    def neighbours(self, volumes: Collection[str]) -> set[str]:
        """Return all that are on a drive with one of these."""
        there = (d for d in self.drives if d.volumes.keys() & volumes)
        return {name for drive in there for name in drive.volumes}

    def is_crowded(self, drive: Drive) -> bool:
        """Tell whether a volume there is at one request a second, or less."""
        shares = (self.volumes[name] for name in drive.volumes)
        return any(0 < share.requests <= 1 for share in shares)


class _Claim(NamedTuple):
    promised: int
    wanted: int

    def at(self, level: int) -> int:
        return max(self.promised, min(self.wanted, level))


def drives_of(
    groups: Iterable[model.Group], moving: Mapping[str, str]
) -> list[Drive]:
    """:param moving: the volume that each move's copy is of, by its name."""
    together: dict[str, list[tuple[model.Group, model.Drive]]] = {}
    for group in groups:
        for member in (drive for drive in group.drives if drive.disk):
            together.setdefault(member.physical, []).append((group, member))
    return [
        _drive(members, moving)
        for members in together.values()
        if any(group.speed for group, _ in members)
    ]


def _drive(
    members: Sequence[tuple[model.Group, model.Drive]],
    moving: Mapping[str, str],
) -> Drive:
    sizes: dict[str, int] = {}
    exclusive = set()
    for group, member in members:
        for volume in group.volumes:
            name = moving.get(volume.name, volume.name)
            size = sum(n for on, n in volume.pieces if on == member.id)
            # Each of a move's two copies is stale for a while.
            stale = volume.state == model.STALE and name not in moving.values()
            if not size or stale or volume.state == model.ERASING:
                continue
            name = naming.mirror_of(name) or name
            if volume.exclusive:
                exclusive.add(name)
                size = member.size
            sizes[name] = sizes.get(name, 0) + size
    # Each directory of a file system counts the same free bytes.
    free = [member.room for _, member in members]
    return Drive(
        tuple(member.id for _, member in members),
        model.Speed(
            _lowest(group.speed.iops for group, _ in members),
            _lowest(group.speed.bandwidth for group, _ in members),
        ),
        sum(member.size for _, member in members) - sum(free) + max(free),
        sizes,
        exclusive,
    )


def divide(drives: Sequence[Drive]) -> Division:
    iops = _divided([(drive, drive.speed.iops) for drive in drives])
    bandwidth = _divided([(drive, drive.speed.bandwidth) for drive in drives])
    request_sizes: dict[str, int] = {}
    for drive in drives:
        for name in drive.volumes:
            known = request_sizes.get(name, 0)
            request_sizes[name] = _lowest([known, drive.request_size])
    shares = {}
    for name, request_size in request_sizes.items():
        requests = iops.get(name, Fraction(0))
        # A limit is a whole number. So a limit of bytes stands in for less
        # than one request a second.
        limits = [bandwidth.get(name, 0), requests * SECTOR * (requests < 1)]
        shares[name] = Share(
            math.ceil(requests),
            _lowest(max(int(limit), 1) for limit in limits if limit),
            request_size,
        )
    return Division(tuple(drives), shares)


def _divided(figures: Iterable[tuple[Drive, int]]) -> dict[str, Fraction]:
    """Return each volume's limit, for one of the two figures."""
    given = [(drive, figure) for drive, figure in figures if figure]
    claims: dict[str, _Claim] = {}
    for drive, figure in given:
        usable = max(int(figure * _usable_part(drive)), 1)
        room = max(drive.room, sum(drive.volumes.values()))
        for name, size in drive.volumes.items():
            kept = SMALL_VOLUMES_PART * (name not in drive.exclusive)
            here = figure * size * (1 - HOSTS_PART - kept) // room
            other = claims.get(name, _Claim(here, usable))
            claims[name] = _Claim(
                min(other.promised, here), max(other.wanted, here, usable)
            )
    limits: dict[str, Fraction] = {}
    for drive, figure in given:
        there = [claims[name] for name in drive.volumes]
        fitted = _fitted(there, int(figure * (1 - HOSTS_PART)))
        for name, limit in zip(drive.volumes, fitted, strict=True):
            limits[name] = min(limits.get(name, limit), limit)
    return limits


def _usable_part(drive: Drive) -> Fraction:
    """It is the same for both figures, since either limits large requests."""
    whole = Share(drive.speed.iops, drive.speed.bandwidth, drive.request_size)
    for_iops = Fraction(USABLE.iops, whole.iops) if whole.iops else Fraction()
    for_bytes = Fraction(USABLE.bandwidth, whole.rate)
    return min(max(for_iops, for_bytes), SMALL_VOLUMES_PART)


def _fitted(claims: Sequence[_Claim], budget: int) -> list[Fraction]:
    """Return limits above 0 that add up to no more than the budget."""
    if len(claims) >= budget:
        return [Fraction(budget, len(claims))] * len(claims)
    level = bisect.bisect_right(
        range(1, budget + 1),
        budget,
        key=lambda level: sum(claim.at(level) for claim in claims),
    )
    if level:
        return [Fraction(claim.at(level)) for claim in claims]
    # There is not even 1 for each small volume. That would stop their guests,
    # so the others give up what is missing.
    above = [claim.at(1) - 1 for claim in claims]
    spare, total = budget - len(claims), sum(above)
    return [Fraction(1 + each * spare // total) for each in above]


def _lowest(limits: Iterable[int]) -> int:
    return min(filter(None, limits), default=0)
