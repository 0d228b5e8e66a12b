"""A Ceph group's entry in the groups file."""

from collections.abc import Mapping
import dataclasses
import re

from nova_serials.flavors import flavor_specs
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import spec as specs
from nova_serials.groups.config import document
from nova_serials.groups.config import sizes

# Such a name is safe in a place, in libvirt's XML, and in a shell.
_POOL = re.compile(r'[A-Za-z0-9_][-A-Za-z0-9_.]{0,127}')


def read(
    entry: Mapping[str, document.Value], spec: model.GroupSpec
) -> model.GroupSpec:
    for key in 'rotational', 'iops', 'bandwidth', 'placement':
        if key in entry:
            raise entry[key].error(
                f'group {spec.name} has no drives, so {key} means nothing; '
                'remove it'
            )
    return dataclasses.replace(
        spec,
        pools=_pools(entry, spec.name),
        capacity=_capacity(entry, spec.name),
    )


def _pools(entry: Mapping[str, document.Value], group: str) -> tuple[str, ...]:
    what, value = f're of group {group}', entry.get('re')
    items = [value] if value else []
    if value and (value.is_list or value.is_null):
        items = value.items(what, flavor_specs.MAX_REPLICAS)
    if not items:
        raise (value or entry['policy']).error(
            f'group {group} names no pool; list one Ceph pool for each '
            'number of copies, as in "re: [disks3, disks2]"'
        )
    names: list[str] = []
    for item in items:
        name = item.text(f'a pool in {what}')
        if not _POOL.fullmatch(name):
            raise item.error(
                f'{errors.quote(name)} in {what} is no name of a pool; write '
                'each whole name in a list, with letters, digits, "-", "_" '
                'and "."'
            )
        if name in names:
            raise item.error(f'pool {name} is twice in {what}; remove one')
        names.append(name)
    return tuple(names)


def _capacity(entry: Mapping[str, document.Value], group: str) -> int:
    value = entry.get('capacity')
    if value is None or not (text := value.text('capacity')):
        raise (value or entry['policy']).error(
            f'group {group} has no capacity; give the room that all copies '
            'of its disks may take together, as in "capacity: 30T"'
        )
    try:
        size = int(sizes.parse(text)) // model.MIB * model.MIB
    except errors.InvalidRequest as error:
        raise value.error(f'capacity of group {group}: {error}') from None
    if not 0 < size <= specs.MAX_SIZE:
        raise value.error(
            f'capacity of group {group} is {errors.quote(text)}; write a '
            'size from 1M to 1024P'
        )
    return size
