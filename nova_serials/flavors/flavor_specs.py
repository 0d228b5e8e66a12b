"""What a flavor asks of disk groups, and what placement must charge for it."""

import collections
from collections.abc import Iterable
from collections.abc import Mapping
import dataclasses
import re

from oslo_utils import strutils

from nova_serials import exceptions
from nova_serials.flavors import allocator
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
MAX_REPLICAS = 5
GROUP_NAME = r'(?:[A-Za-z0-9][-A-Za-z0-9_.]{0,61})?[A-Za-z0-9]'
CLASS_PREFIX = 'CUSTOM_DISK_GROUP_'

_ROLE_KEYS = {PREFIX + role: role for role in ROLES}
_RESOURCES = 'resources:'
_DISK_GB = f'{_RESOURCES}DISK_GB'
_TRAIT = f'trait:{encryption.TRAIT}'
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
        amounts: dict[str, int] = collections.Counter()
        remainder = 0
        for role in self.sizes:
            gib = -(-self.stored_size(role) // _GIB)
            if role not in self.groups:
                remainder += gib
            elif gib:
                key = _RESOURCES + resource_class(self.groups[role])
                amounts[key] += gib * (self.replicas or 1)
        if not amounts:
            return {}
        amounts[_DISK_GB] = remainder
        specs = {key: str(amount) for key, amount in amounts.items()}
        if self.encrypted:
            largest = max(self.sizes[role] for role in self.groups)
            if largest * allocator.MIB > encryption.MAX_SIZE:
                raise InvalidFlavor(
                    f'An encrypted disk has {encryption.MAX_SIZE >> 40} TiB '
                    'at most; make it smaller'
                )
            specs[_TRAIT] = 'required'
        return specs

    def check(self, extra_specs: Mapping[str, str]) -> None:
        """Refuse a flavor that placement would charge wrongly."""
        right = self.accounting()
        stale = [
            key
            for key in extra_specs
            if key.startswith(_RESOURCES + CLASS_PREFIX) and key not in right
        ]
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
    for key, name in ours.items():
        if key not in _ROLE_KEYS:
            raise InvalidFlavor(
                f'Unknown extra spec {key!r}; after {PREFIX} comes root, '
                'ephemeral, swap, exclusive, replicas or encrypted'
            )
        if not re.fullmatch(GROUP_NAME, name):
            raise InvalidFlavor(
                f'Invalid group name {name!r} in {key}; use up to 63 letters, '
                'digits, "-", "_" and ".", with a letter or digit at each end'
            )
    if not ours:
        if exclusive or replicas or encrypted:
            raise InvalidFlavor(
                'Exclusive drives, replicas and encryption need a group; name '
                'one for root, ephemeral or swap'
            )
        return None
    groups = {r: ours[k].lower() for k, r in _ROLE_KEYS.items() if k in ours}
    sizes = {
        ROOT: root_gb * _MIB_PER_GIB,
        EPHEMERAL: (ephemeral_gb or 0) * _MIB_PER_GIB,
        SWAP: swap_mb or 0,
    }
    return FlavorDisks(groups, sizes, exclusive, replicas, encrypted)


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
