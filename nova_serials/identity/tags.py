"""The tags that a flavor gives to local disks which the tenant left untagged.

A tag is copied from the flavor once, so that it stays when the flavor changes.
It is in the instance's ``system_metadata``, outside the prefix of the record,
under which older releases refuse all they do not know::

    nova_serials_tag:ephemeral = v=1;tag=scratch

A tag that came with a resize has ``;resize=<migration uuid>`` after its
version, so that a revert can take it away again.
"""

from collections.abc import Iterable
from collections.abc import Mapping
import re
from typing import NamedTuple

from nova_serials.identity import names
from nova_serials.identity import record
from nova_serials.identity import serial

VERSION = 1

SPEC_PREFIX = 'disk_tag:'
ROLES = ('root', 'ephemeral', 'swap')
# Keep it out of record.KEY_PREFIXES: a repair replaces all that is there.
KEY_PREFIX = 'nova_serials_tag:'

# Nova's rule for the tag of a device.
MAX_LENGTH = 60
PATTERN = f'[^,/]{{1,{MAX_LENGTH}}}'

# Each local disk that a server has, by name, with the tenant's tag or None.
OwnTags = Mapping[str, str | None]

_ROLE_OF_SPEC = {SPEC_PREFIX + role: role for role in ROLES}
_ROLE_OF_DISK = {
    names.ROOT: 'root',
    names.UNMAPPED_EPHEMERAL: 'ephemeral',
    names.SWAP: 'swap',
}
_VALUE = re.compile(
    rf'v={VERSION}(?:;resize=({serial.PATTERN}))?;tag=({PATTERN})'
)


class Stored(NamedTuple):
    tag: str
    # The uuid of the migration that brought the tag, if one did.
    resize: str | None = None


def problems(extra_specs: Mapping[str, str]) -> dict[str, str]:
    """Map each ``disk_tag:`` spec that is ignored to its cause and fix."""
    found = {}
    valid = {}
    for key, tag in sorted(extra_specs.items()):
        if not key.startswith(SPEC_PREFIX):
            continue
        if key not in _ROLE_OF_SPEC:
            found[key] = (
                f'Unknown extra spec {key!r}; after {SPEC_PREFIX} comes root, '
                'ephemeral or swap'
            )
        elif not re.fullmatch(PATTERN, tag or ''):
            found[key] = (
                f'Invalid tag {tag!r} in {key}; use 1 to {MAX_LENGTH} '
                'characters, without "," or "/"'
            )
        else:
            valid[key] = tag
    for key, tag in valid.items():
        rivals = [k for k in valid if k != key and _clash(tag, valid[k])]
        if rivals:
            found[key] = (
                f'The tag {tag!r} in {key} clashes with '
                f'{" and ".join(rivals)}; give each disk a tag of its own'
            )
    return found


def from_specs(extra_specs: Mapping[str, str]) -> dict[str, str]:
    """Return a flavor's tags by role, without those that have a problem."""
    ignored = problems(extra_specs)
    return {
        role: extra_specs[key]
        for key, role in _ROLE_OF_SPEC.items()
        if key in extra_specs and key not in ignored
    }


def load(system_metadata: Mapping[str, str]) -> dict[str, Stored]:
    """Return the stored tags by role, without those that cannot be read."""
    return {
        role: Stored(match[2], match[1])
        for role in ROLES
        if (match := _VALUE.fullmatch(_text(system_metadata, role)))
    }


def unreadable(system_metadata: Mapping[str, str]) -> list[str]:
    """Return the keys that are damaged, or from a newer release."""
    return [
        KEY_PREFIX + role
        for role in ROLES
        if KEY_PREFIX + role in system_metadata
        and not _VALUE.fullmatch(_text(system_metadata, role))
    ]


def to_store(
    own: OwnTags,
    extra_specs: Mapping[str, str],
    system_metadata: Mapping[str, str],
    resize: str | None = None,
) -> dict[str, str]:
    """Return the ``system_metadata`` items of disks that now gain a tag."""
    stored = load(system_metadata)
    takers = _takers(own)
    start = f'v={VERSION}' + (f';resize={resize}' if resize else '')
    return {
        KEY_PREFIX + role: f'{start};tag={tag}'
        for role, tag in from_specs(extra_specs).items()
        if role in takers
        and role not in stored
        and record.version_of(_text(system_metadata, role)) <= VERSION
        # The disk that had the tag first keeps it.
        and not any(_clash(tag, other.tag) for other in stored.values())
    }


def gained_in(resize: str, system_metadata: Mapping[str, str]) -> list[str]:
    """Return the keys that the revert of a migration removes."""
    return [
        KEY_PREFIX + role
        for role, stored in load(system_metadata).items()
        if stored.resize == resize
    ]


def resolve(
    own: OwnTags,
    mapping_tags: Iterable[str | None],
    system_metadata: Mapping[str, str],
) -> dict[str, str]:
    """Say which tag each local disk has. A disk with none is left out.

    :param mapping_tags: the tag of each of the server's mappings, with those
        of its volumes.
    """
    resolved = {name: tag for name, tag in own.items() if tag}
    taken = {*resolved.values(), *filter(None, mapping_tags)}
    stored = load(system_metadata)
    for role, name in _takers(own).items():
        if role not in stored:
            continue
        rivals = taken | {stored[r].tag for r in stored if r != role}
        if not any(_clash(stored[role].tag, rival) for rival in rivals):
            resolved[name] = stored[role].tag
    return resolved


def _takers(own: OwnTags) -> dict[str, str]:
    """Name the untagged disk of each role that has exactly one."""
    untagged: dict[str, list[str]] = {}
    for name, tag in own.items():
        role = (
            'ephemeral'
            if names.is_ephemeral(name)
            else _ROLE_OF_DISK.get(name)
        )
        if role and not tag:
            untagged.setdefault(role, []).append(name)
    return {role: only for role, (only, *more) in untagged.items() if not more}


def _clash(one: str, other: str) -> bool:
    # In a guest, the link of a partition is its disk's tag and "-part1".
    short, long = sorted((one, other), key=len)
    return long.startswith(short) and bool(
        re.fullmatch('(?:-part[0-9]+)?', long[len(short) :])
    )


def _text(system_metadata: Mapping[str, str], role: str) -> str:
    return system_metadata.get(KEY_PREFIX + role) or ''
