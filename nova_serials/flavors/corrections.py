"""What is wrong with a flavor's extra specs, and which ones would be right.

Each spec is tried against the rules in ``flavor_specs``, so one that is added
there is covered here too.
"""

from collections.abc import Collection
from collections.abc import Mapping
import dataclasses
import difflib

from nova_serials.flavors import flavor_specs
from nova_serials.identity import tags

_GROUP_KEYS = [flavor_specs.PREFIX + role for role in flavor_specs.ROLES]
_KEYS = [
    *_GROUP_KEYS,
    *(flavor_specs.EXCLUSIVE, flavor_specs.REPLICAS, flavor_specs.ENCRYPTED),
    flavor_specs.BACKUP,
    *(tags.SPEC_PREFIX + role for role in tags.ROLES),
]
_DISK_GB = 'resources:DISK_GB'
# Near enough for two swapped letters in a name of four.
_LIKENESS = 0.75
# Keys are alike in their prefixes, so this allows about one letter.
_KEY_LIKENESS = 0.92

#: The flavor's root and ephemeral gigabytes, and its swap megabytes.
Sizes = tuple[int, int, int]
#: The copies that each group offers, and ``LOCAL`` if it is local somewhere.
Groups = Mapping[str, Collection[int]]
_Specs = dict[str, str]


@dataclasses.dataclass(frozen=True)
class Correction:
    problems: list[str]
    to_set: dict[str, str]
    to_unset: list[str]


def groups_named(extra_specs: Mapping[str, str]) -> set[str]:
    specs = dict(extra_specs)
    _respell(specs)
    return {specs[key].lower() for key in _GROUP_KEYS if key in specs}


def correct(
    extra_specs: Mapping[str, str],
    sizes: Sizes,
    groups: Groups | None,
) -> Correction:
    """:param groups: those that hosts have, or None if that is not known."""
    specs = dict(sorted(extra_specs.items()))
    misspelt = _respell(specs)
    respelt = dict(specs)
    problems = [
        *misspelt,
        *([] if groups is None else _replace_missing(specs, groups)),
        *_drop_invalid(specs, sizes),
        *_drop_invalid_tags(specs),
        *_fit_to_groups(specs, sizes, groups or {}),
        *_pay_by_kind(specs, sizes, groups or {}),
    ]
    if _recharge(specs, sizes) and not _adds_up(respelt, sizes):
        problems.append('The disk accounting is wrong')
    return Correction(
        problems,
        {
            k: value
            for k, value in specs.items()
            if extra_specs.get(k) != value
        },
        sorted(extra_specs.keys() - specs.keys()),
    )


def most_copies(groups: Groups) -> dict[str, int]:
    """Return what ``FlavorDisks.on`` takes.

    If a name is local on some hosts and shared on others, the flavor decides.
    """
    return {
        name: max(copies)
        for name, copies in groups.items()
        if copies and bool(min(copies)) == bool(max(copies))
    }


def _respell(specs: _Specs) -> list[str]:
    problems = []
    for key in sorted(specs.keys() - _KEYS):
        near = difflib.get_close_matches(key.lower(), _KEYS, 1, _KEY_LIKENESS)
        if near and near[0] not in specs:
            specs[near[0]] = specs.pop(key)
            problems.append(f'{key!r} looks like a misspelt {near[0]}')
    return problems


def _replace_missing(specs: _Specs, groups: Collection[str]) -> list[str]:
    problems = []
    for name in sorted(groups_named(specs).difference(groups)):
        near = difflib.get_close_matches(name, groups, 1, _LIKENESS)
        for key in _GROUP_KEYS:
            if key in specs and specs[key].lower() == name:
                del specs[key]
                if near:
                    specs[key] = near[0]
        instead = f'the group {near[0]}' if near else 'the default storage'
        problems.append(
            f'No host has the group {name!r}; add it to one, or let the fix '
            f'use {instead}'
        )
    return problems


def _drop_invalid(specs: _Specs, sizes: Sizes) -> list[str]:
    problems = []
    kept: _Specs = {}
    ours = [key for key in specs if key.startswith(flavor_specs.PREFIX)]
    # The groups come first, since the other specs need one.
    for key in sorted(ours, key=lambda key: key not in _GROUP_KEYS):
        try:
            _disks(kept | {key: specs[key]}, sizes)
        except flavor_specs.InvalidFlavor as error:
            problems.append(str(error))
            del specs[key]
        else:
            kept[key] = specs[key]
    return list(dict.fromkeys(problems))


def _drop_invalid_tags(specs: _Specs) -> list[str]:
    problems = []
    # One at a time, since the other of two tags that clash can stay.
    while found := tags.problems(specs):
        key = max(found)
        problems.append(found[key])
        del specs[key]
    return problems


def _fit_to_groups(specs: _Specs, sizes: Sizes, groups: Groups) -> list[str]:
    """Ask of shared groups only what they have."""
    if not (asked := flavor_specs.parse(specs, *sizes)):
        return []
    problems = []
    right = asked.on(most_copies(groups))
    try:
        # All else that it refuses has been dropped.
        right.accounting()
    except flavor_specs.InvalidFlavor as error:
        problems.append(str(error))
        del specs[flavor_specs.EXCLUSIVE]
    return problems + _replace_copies(specs, right, groups)


def _replace_copies(
    specs: _Specs, asked: flavor_specs.FlavorDisks, groups: Groups
) -> list[str]:
    known = [set(groups.get(name, ())) for name in asked.shared]
    pools = [each - {flavor_specs.LOCAL} for each in known if any(each)]
    if not (wanted := asked.replicas) or all(wanted in each for each in pools):
        return []
    del specs[flavor_specs.REPLICAS]
    if offered := set.intersection(*pools):
        more = [copies for copies in offered if copies > wanted]
        specs[flavor_specs.REPLICAS] = str(min(more, default=max(offered)))
    return [
        f'No host offers {wanted} copies in {" and ".join(asked.shared)}; add '
        'or repair such a pool, or let the fix change the copies'
    ]


def _pay_by_kind(specs: _Specs, sizes: Sizes, groups: Groups) -> list[str]:
    if not (asked := _disks(specs, sizes)):
        return []
    problems = []
    right = asked.on(most_copies(groups))
    for name in sorted(asked.shared.keys() | right.shared.keys()):
        if asked.shared.get(name) != right.shared.get(name):
            copies = right.shared.get(name)
            kind = f'shared, with {copies} copies' if copies else 'local'
            problems.append(f'The group {name} is {kind}')
            key = flavor_specs.charge(name, shared=True)
            specs.pop(key, None)
            if copies:
                specs[key] = right.accounting()[key]
    return problems


def _recharge(specs: _Specs, sizes: Sizes) -> bool:
    """Make valid specs add up, and tell whether that changed them."""
    if _adds_up(specs, sizes):
        return False
    disks = _disks(specs, sizes)
    right = disks.specs() if disks else {}
    for key in specs.keys() - right.keys():
        # What was left beside the groups' gigabytes is now too little.
        if key == _DISK_GB or not _passes(disks, right | {key: specs[key]}):
            del specs[key]
    for key, value in right.items():
        # The operator's own spelling of these, such as "Fast", is as good.
        if not (key.startswith(flavor_specs.PREFIX) and key in specs):
            specs[key] = value
    return True


def _adds_up(specs: Mapping[str, str], sizes: Sizes) -> bool:
    """A flavor with an invalid spec has no sum that could be wrong."""
    try:
        disks = _disks(specs, sizes)
    except flavor_specs.InvalidFlavor:
        return True
    return _passes(disks, specs)


def _passes(
    disks: flavor_specs.FlavorDisks | None, specs: Mapping[str, str]
) -> bool:
    if disks is None:
        # The driver ignores such a flavor, but placement would charge it.
        return not any(map(flavor_specs.CHARGE.match, specs))
    try:
        disks.check(specs)
    except flavor_specs.InvalidFlavor:
        return False
    return True


def _disks(
    specs: Mapping[str, str], sizes: Sizes
) -> flavor_specs.FlavorDisks | None:
    """Raise ``InvalidFlavor`` if no accounting could make the specs right."""
    disks = flavor_specs.parse(specs, *sizes)
    if disks:
        disks.accounting()
    return disks
