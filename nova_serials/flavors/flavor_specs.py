"""What a flavor asks of disk groups, and what placement must charge for it."""

import collections
from collections.abc import Iterable
from collections.abc import Mapping
import dataclasses
import re

from oslo_utils import strutils

from nova_serials import exceptions
from nova_serials.flavors import allocator
from nova_serials.flavors import backup as backups
from nova_serials.flavors import encryption
from nova_serials.identity import names as disk_names

PREFIX = 'disk_group:'
ROOT = 'root'
EPHEMERAL = 'ephemeral'
SWAP = 'swap'
ROLES = (ROOT, EPHEMERAL, SWAP)
EXCLUSIVE = f'{PREFIX}exclusive'
REPLICAS = f'{PREFIX}replicas'
ENCRYPTED = f'{PREFIX}encrypted'
BACKUP = f'{PREFIX}backup'
MAX_REPLICAS = 5
GROUP_NAME = r'(?:[A-Za-z0-9][-A-Za-z0-9_.]{0,61})?[A-Za-z0-9]'
CLASS_PREFIX = 'CUSTOM_DISK_GROUP_'
#: Matches the keys that charge for a group.
CHARGE = re.compile(f'resources(_[A-Z0-9_]+)?:{CLASS_PREFIX}')
#: In place of a number of copies: the group is not shared.
LOCAL = 0

_ROLE_KEYS = {PREFIX + role: role for role in ROLES}
_DISK_GB = 'resources:DISK_GB'
_TRAIT = f'trait:{encryption.TRAIT}'
_BACKUP_TRAIT = f'trait:{backups.TRAIT}'
_GROUP_POLICY = 'group_policy'
_MIB_PER_GIB = 1024
_GIB = 1 << 30


class InvalidFlavor(exceptions.Error):
    """No host could give what the flavor says."""


@dataclasses.dataclass(frozen=True)
class FlavorDisks:
    """A flavor's local disks."""

    #: The group of each role that has one, in lower case.
    groups: Mapping[str, str]
    #: The size of each role, in MiB.
    sizes: Mapping[str, int]
    exclusive: bool = False
    #: None for plain volumes. A mirror of one can gain replicas later.
    replicas: int | None = None
    encrypted: bool = False
    #: The groups that the flavor pays for as shared ones, with their copies.
    shared: Mapping[str, int] = dataclasses.field(default_factory=dict)
    #: The seconds between two backups of the grouped root and ephemerals.
    backup: int | None = None

    def copies(self, group: str) -> int | None:
        """Return the ``replicas`` of the volumes on a group."""
        return self.shared.get(group, self.replicas)

    def on(self, most: Mapping[str, int]) -> 'FlavorDisks':
        """Return the same wish, paid for as these groups need it.

        :param most: for each group that is known, the most copies that it
            offers, or ``LOCAL``.
        """
        shared = {
            group: self.replicas or copies
            for group, copies in {**self.shared, **most}.items()
            if copies and self.gigabytes(group)
        }
        return dataclasses.replace(self, shared=shared)

    def gigabytes(self, group: str | None) -> int:
        """Return what one copy takes. None is the default storage."""
        return sum(
            -(-self.stored_size(role) // _GIB)
            for role in self.sizes
            if self.groups.get(role) == group
        )

    def stored_size(self, role: str) -> int:
        """Return the bytes that one copy of a role's disk takes."""
        size = self.sizes[role] * allocator.MIB
        if role not in self.groups:
            return size
        return encryption.stored_size(size, self.encrypted)

    def specs(self) -> dict[str, str]:
        """Return every extra spec that the flavor needs."""
        specs = {PREFIX + role: group for role, group in self.groups.items()}
        options = {
            EXCLUSIVE: self.exclusive,
            REPLICAS: self.replicas,
            ENCRYPTED: self.encrypted,
            BACKUP: self.backup and backups.text(self.backup),
        }
        specs |= {key: str(on).lower() for key, on in options.items() if on}
        return specs | self.accounting()

    def accounting(self) -> dict[str, str]:
        """Return the specs that charge each gigabyte once, on a fit host."""
        if ROOT in self.groups and not self.sizes[ROOT]:
            raise InvalidFlavor(
                f'A root disk of size 0 cannot be on a group; give the flavor '
                f'a root size, or unset {PREFIX}{ROOT}'
            )
        for names in collisions(self.groups.values()):
            raise InvalidFlavor(describe_collision(names))
        if self.exclusive and self.shared:
            raise InvalidFlavor(
                f'The shared group {min(self.shared)} has no drive to give to '
                f'one disk; unset {EXCLUSIVE}'
            )
        if self.backup and not any(
            self.sizes[role] for role in self.groups.keys() - {SWAP}
        ):
            raise InvalidFlavor(
                'Only a root or an ephemeral disk on a group is backed up; '
                f'put one there, or unset {BACKUP}'
            )
        amounts = {
            charge(group, group in self.shared): gib
            * (self.copies(group) or 1)
            for group in self.groups.values()
            if (gib := self.gigabytes(group))
        }
        if not amounts:
            return {}
        amounts[_DISK_GB] = self.gigabytes(None)
        specs = {key: str(amount) for key, amount in amounts.items()}
        if len(self.shared) > 1:
            specs[_GROUP_POLICY] = 'none'
        if self.encrypted:
            largest = max(self.sizes[role] for role in self.groups)
            if largest * allocator.MIB > encryption.MAX_SIZE:
                raise InvalidFlavor(
                    f'An encrypted disk has {encryption.MAX_SIZE >> 40} TiB '
                    'at most; make it smaller'
                )
            specs[_TRAIT] = 'required'
        if self.backup:
            specs[_BACKUP_TRAIT] = 'required'
        return specs

    def check(self, extra_specs: Mapping[str, str]) -> None:
        """Refuse a flavor that placement would charge wrongly."""
        right = self.accounting()
        if _GROUP_POLICY in extra_specs:
            # Either value will do, since each group has its own provider.
            right.pop(_GROUP_POLICY, None)
        stale = [k for k in extra_specs if CHARGE.match(k) and k not in right]
        wrong = any(extra_specs.get(key) != right[key] for key in right)
        if wrong or stale:
            # Nova cuts a fault's message short, so the specs come early.
            pairs = ' '.join(f'{key}={value}' for key, value in right.items())
            fixes = [f'set {pairs}'] if wrong else []
            fixes += [f'unset {" ".join(stale)}'] if stale else []
            raise InvalidFlavor(
                f"The flavor's disk accounting is wrong; {' and '.join(fixes)}"
            )


def role_of(disk: str) -> str:
    roles = {disk_names.ROOT: ROOT, disk_names.SWAP: SWAP}
    return roles.get(disk, EPHEMERAL)


def names_groups(extra_specs: Mapping[str, str]) -> bool:
    return not _ROLE_KEYS.keys().isdisjoint(extra_specs)


def parse(
    extra_specs: Mapping[str, str],
    root_gb: int,
    ephemeral_gb: int,
    swap_mb: int,
) -> FlavorDisks | None:
    """Read a flavor's wish, or None if it has nothing to do with groups."""
    ours = {k: v for k, v in extra_specs.items() if k.startswith(PREFIX)}
    if not ours:
        return None
    exclusive = _boolean(EXCLUSIVE, ours.pop(EXCLUSIVE, 'false'))
    encrypted = _boolean(ENCRYPTED, ours.pop(ENCRYPTED, 'false'))
    replicas = _count(ours.pop(REPLICAS)) if REPLICAS in ours else None
    backup = _interval(ours.pop(BACKUP)) if BACKUP in ours else None
    for key, name in ours.items():
        if key not in _ROLE_KEYS:
            raise InvalidFlavor(
                f'Unknown extra spec {key!r}; after {PREFIX} comes root, '
                'ephemeral, swap, exclusive, replicas, encrypted or backup'
            )
        if not re.fullmatch(GROUP_NAME, name):
            raise InvalidFlavor(
                f'Invalid group name {name!r} in {key}; use up to 63 letters, '
                'digits, "-", "_" and ".", with a letter or digit at each end'
            )
    if not ours:
        if exclusive or replicas or encrypted or backup:
            raise InvalidFlavor(
                'Exclusive drives, replicas, encryption and backups need a '
                'group; name one for root, ephemeral or swap'
            )
        return None
    groups = {r: ours[k].lower() for k, r in _ROLE_KEYS.items() if k in ours}
    sizes = {
        ROOT: root_gb * _MIB_PER_GIB,
        EPHEMERAL: (ephemeral_gb or 0) * _MIB_PER_GIB,
        SWAP: swap_mb or 0,
    }
    asked = FlavorDisks(
        groups, sizes, exclusive, replicas, encrypted, {}, backup
    )
    return asked.on(
        {
            group: _copies_paid(paid, asked.gigabytes(group))
            for group in groups.values()
            if (paid := extra_specs.get(charge(group, shared=True)))
        }
    )


def charge(group: str, shared: bool) -> str:
    """Return the key that pays for a group.

    A shared one needs a request group of its own. Nova binds the plain one to
    the host or the zone that a request names, and the provider is in neither.
    """
    name = resource_class(group)
    suffix = f'_{name.removeprefix(CLASS_PREFIX)}' if shared else ''
    return f'resources{suffix}:{name}'


def resource_class(group: str) -> str:
    return CLASS_PREFIX + re.sub('[^A-Z0-9]', '_', group.upper())


def collisions(groups: Iterable[str]) -> list[list[str]]:
    """Return each set of groups that placement could not tell apart."""
    by_class = collections.defaultdict(set)
    for group in groups:
        by_class[resource_class(group)].add(group.lower())
    return [sorted(names) for names in by_class.values() if len(names) > 1]


def describe_collision(names: list[str]) -> str:
    return (
        f'The groups {" and ".join(names)} would share the resource class '
        f'{resource_class(names[0])}; rename all but one'
    )


def _boolean(key: str, text: str) -> bool:
    try:
        return bool(strutils.bool_from_string(text, strict=True))
    except ValueError:
        raise InvalidFlavor(
            f'Invalid {key} {text!r}; write true or false'
        ) from None


def _interval(text: str) -> int:
    if not (seconds := backups.seconds(text)):
        raise InvalidFlavor(
            f'Invalid {BACKUP} {text!r}; write minutes, hours or days, as in '
            '30m, 6h or 1d'
        )
    return seconds


def _copies_paid(text: str, gigabytes: int) -> int:
    """An amount that is no whole number of copies fails ``check`` later."""
    try:
        return min(max(int(text) // gigabytes, 1), MAX_REPLICAS)
    except (ValueError, ZeroDivisionError):
        return 1


def _count(text: str) -> int:
    try:
        count = int(text)
    except ValueError:
        count = 0
    if not 1 <= count <= MAX_REPLICAS:
        raise InvalidFlavor(
            f'Invalid {REPLICAS} {text!r}; write 1 to {MAX_REPLICAS}'
        )
    return count
