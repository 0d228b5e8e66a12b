"""The groups file, in each of the forms that Carina's users have."""

from collections.abc import Callable
from collections.abc import Iterator
from collections.abc import Mapping
import dataclasses
import functools
import itertools
import re
from typing import Any

from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import policy as policies
from nova_serials.groups.config import document
from nova_serials.groups.config import speeds
from nova_serials.groups.ownership import patterns

MAX_GROUPS = 64
MAX_PATTERNS = 256
HOSTNAME_LABEL = 'kubernetes.io/hostname'

_NAME = re.compile(r'([A-Za-z0-9][-A-Za-z0-9_.]{0,61})?[A-Za-z0-9]')
_LABEL = re.compile(r'[\w./-]+(=[\w.-]*)?', re.ASCII)
_SELECTORS = ('diskselector', 'diskselectors')
_TOP_KEYS = (
    'diskSelector',
    'diskSelectors',
    'diskScanInterval',
    'schedulerStrategy',
    'diskGroupPolicy',
)
_GROUP_KEYS = (
    *('name', 're', 'policy', 'nodeLabel', 'rotational', 'capacity'),
    *('iops', 'bandwidth', 'placement'),
)
_DEFAULTS = model.GroupsFile()

_Fields = Mapping[str, document.Value]


def load(path: str) -> model.GroupsFile:
    """Read a groups file, or raise ``InvalidGroupsFile``."""
    settings = _settings_in(document.read(path), path)
    try:
        with patterns.budget():
            return _Reader().read(settings)
    except errors.SlowPattern as error:
        raise errors.InvalidGroupsFile(f'{path}: {error}') from None


def dump(file: model.GroupsFile) -> dict[str, Any]:
    """Return the file in today's form, ready for YAML or JSON."""
    groups = []
    for spec in file.groups:
        entry: dict[str, Any] = {
            'name': spec.name,
            're': list(spec.re),
            'policy': spec.policy,
        }
        if spec.node_label:
            entry['nodeLabel'] = spec.node_label
        if spec.rotational is not None:
            entry['rotational'] = spec.rotational
        if spec.capacity:
            entry['capacity'] = model.format_size(spec.capacity)
        if spec.speed.iops:
            entry['iops'] = spec.speed.iops
        if size := spec.speed.bandwidth:
            text = model.format_size(size)
            entry['bandwidth'] = size if size % model.MIB else text
        if spec.placement != model.PACK:
            entry['placement'] = spec.placement
        groups.append(entry)
    return {
        'diskSelector': groups,
        'diskScanInterval': str(file.scan_interval),
        'schedulerStrategy': file.strategy,
    }


def applies(spec: model.GroupSpec, labels: Mapping[str, str]) -> bool:
    """Tell whether a host with these labels has the group."""
    key, equals, value = spec.node_label.partition('=')
    return not key or (labels.get(key) == value if equals else key in labels)


def _settings_in(roots: list[document.Value], path: str) -> document.Value:
    every = (value for root in roots for value in _unwrap(root))
    # Aliases can repeat a ConfigMap many times, and each would be parsed.
    found = list(itertools.islice(every, 2))
    if len(found) > 1:
        raise found[1].error('a second set of disk groups; keep one')
    if found:
        return found[0]
    if not roots:
        raise errors.InvalidGroupsFile(
            f'{path} is empty; write "diskSelector: []" for no groups'
        )
    # Reading it as it is names the key that was misspelt.
    return roots[0]


def _unwrap(root: document.Value) -> Iterator[document.Value]:
    """Find the settings in a bare file, Helm values or a ConfigMap."""
    if not root.is_mapping:
        return
    # Aliases can make every item of a list the same large mapping.
    fields_of = functools.cache(document.Value.fields)
    fields = fields_of(root, 'the file')
    if fields.keys() & _SELECTORS:
        yield root
    elif 'config' in fields:
        yield fields['config']
    elif 'items' in fields:
        for item in fields['items'].items('items', MAX_PATTERNS):
            if item.is_mapping:
                yield from _from_config_map(
                    fields_of(item, 'an item'), fields_of
                )
    else:
        yield from _from_config_map(fields, fields_of)


def _from_config_map(
    fields: _Fields, fields_of: Callable[[document.Value, str], _Fields]
) -> Iterator[document.Value]:
    data = fields.get('data')
    # Carina's manual prints the entry without the lines above it.
    entries = fields_of(data, 'data') if data and data.is_mapping else fields
    inner = entries.get('config.json')
    if inner and inner.is_mapping:
        yield inner
    elif inner:
        yield from inner.embedded('config.json') or [inner]


class _Reader:
    def __init__(self) -> None:
        self._warnings: list[str] = []
        self._lines: dict[str, int] = {}
        self._groups_by_pool: dict[str, str] = {}

    def read(self, root: document.Value) -> model.GroupsFile:
        fields = root.fields('the settings', _TOP_KEYS, templates=True)
        selectors = [fields[key] for key in _SELECTORS if key in fields]
        if not selectors:
            raise root.error('diskSelector is missing; list the groups there')
        if len(selectors) > 1:
            raise selectors[1].error(
                'duplicate key: diskSelectors is diskSelector; keep one'
            )
        groups = self._groups(selectors[0], fields.get('diskgrouppolicy'))
        interval = _interval(fields.get('diskscaninterval'))
        strategy = self._strategy(fields.get('schedulerstrategy'))
        return model.GroupsFile(
            groups, interval, strategy, tuple(self._warnings)
        )

    def _groups(
        self, selector: document.Value, old_policy: document.Value | None
    ) -> tuple[model.GroupSpec, ...]:
        entries = selector.items('diskSelector', MAX_PATTERNS)
        if old_policy and old_policy.text('diskGroupPolicy').lower() != 'type':
            raise old_policy.error(
                'diskGroupPolicy is deprecated and was always "type"; '
                'remove it'
            )
        if entries and not any(entry.is_mapping for entry in entries):
            return self._by_rotation(selector, old_policy)
        if old_policy:
            self._warnings.append(
                old_policy.remark(
                    'diskGroupPolicy is deprecated and ignored; remove it'
                )
            )
        specs = map(self._group, selector.items('diskSelector', MAX_GROUPS))
        return tuple(spec for spec in specs if spec)

    def _by_rotation(
        self, selector: document.Value, old_policy: document.Value | None
    ) -> tuple[model.GroupSpec, ...]:
        if old_policy is None:
            raise selector.error(
                'diskSelector lists patterns, not groups; give each group a '
                'name, re and policy, or add "diskGroupPolicy: type"'
            )
        found = _patterns(selector, 'diskSelector')
        self._warnings.append(
            old_policy.remark(
                'diskGroupPolicy is deprecated; reading the groups hdd and '
                'ssd from it. "nova-serials group convert" writes the new form'
            )
        )
        return (
            model.GroupSpec('hdd', 'LVM', found, rotational=True),
            model.GroupSpec('ssd', 'LVM', found, rotational=False),
        )

    def _group(self, entry: document.Value) -> model.GroupSpec | None:
        fields = entry.fields('a group', _GROUP_KEYS)
        for key in ('name', 'policy'):
            if key not in fields:
                raise entry.error(f'the group has no {key}; add one')
        name = self._name(fields['name'])
        written = fields['policy'].text('policy')
        policy = written.upper()
        if policy in policies.shared():
            return self._shared(fields, name, policy)
        if policy not in policies.installed():
            known = sorted([*policies.installed(), *policies.shared()])
            raise fields['policy'].error(
                f'unknown policy {errors.quote(written)} in group {name}; '
                f'use {" or ".join(known)}'
            )
        if 'capacity' in fields:
            raise fields['capacity'].error(
                f'a {policy} group has the room of its drives; remove '
                f'capacity from group {name}'
            )
        bare = model.GroupSpec(
            name,
            policy,
            (),
            speed=speeds.read(fields, name),
            placement=_placement(fields.get('placement')),
        )
        factory = policies.installed()[policy]
        try:
            if places := factory.places_in(
                fields, name, self._warnings.append
            ):
                label = _label(fields.get('nodelabel'))
                return dataclasses.replace(
                    bare, node_label=label, places=places
                )
        except errors.InvalidGroupsFile as error:
            # The first release ignored such a group, whatever it said, so it
            # must not cost an upgraded host its other groups.
            self._warnings.append(f'{error}. Group {name} is left out')
            return None
        if 're' not in fields:
            raise entry.error(
                f'group {name} has no re; list its disks there, or write '
                '"re: []" to claim none'
            )
        found = _patterns(fields['re'], f're of group {name}')
        if not found:
            self._warnings.append(
                fields['re'].remark(
                    f'group {name} claims no new disk, because its re is empty'
                )
            )
        return dataclasses.replace(
            bare,
            patterns=found,
            node_label=_label(fields.get('nodelabel')),
            rotational=_rotational(fields.get('rotational')),
        )

    def _shared(
        self, fields: _Fields, name: str, policy: str
    ) -> model.GroupSpec:
        bare = model.GroupSpec(
            name, policy, (), _label(fields.get('nodelabel'))
        )
        spec: model.GroupSpec = policies.shared()[policy].spec_in(fields, bare)
        for pool in spec.pools:
            if (first := self._groups_by_pool.setdefault(pool, name)) != name:
                raise fields['re'].error(
                    f'pool {pool} is in the groups {first} and {name}; give '
                    'each group pools of its own'
                )
        return spec

    def _name(self, value: document.Value) -> str:
        name = value.text('name')
        if not _NAME.fullmatch(name):
            raise value.error(
                f'invalid group name {errors.quote(name)}; use up to 63 '
                'letters, digits, "-", "_" and ".", with a letter or a digit '
                'at each end'
            )
        if name.lower() in self._lines:
            raise value.error(
                f'duplicate group name {name}, first used on line '
                f'{self._lines[name.lower()]}; rename one'
            )
        self._lines[name.lower()] = value.line
        return name

    def _strategy(self, value: document.Value | None) -> str:
        text = value.text('schedulerStrategy') if value else ''
        if value is None or not text:
            return _DEFAULTS.strategy
        # Carina 0.9.0 shipped with this spelling.
        strategy = text.lower().replace('spradout', 'spreadout')
        if strategy not in ('spreadout', 'binpack'):
            raise value.error(
                f'unknown schedulerStrategy {errors.quote(text)}; use '
                'spreadout or binpack'
            )
        return strategy


def _patterns(value: document.Value, what: str) -> tuple[str, ...]:
    if value.is_list:
        items = value.items(what, MAX_PATTERNS)
    else:
        items = [value] if value.text(f'a pattern in {what}') else []
    found = []
    for item in items:
        pattern = item.text(f'a pattern in {what}')
        fault = patterns.fault(pattern)
        if fault:
            raise item.error(
                f'pattern {errors.quote(pattern)} in {what} {fault}'
            )
        found.append(pattern)
    return tuple(found)


def _label(value: document.Value | None) -> str:
    if value is None:
        return ''
    parts = value.text('nodeLabel').split('=')
    label = '='.join(part.strip() for part in parts)
    if label and not _LABEL.fullmatch(label):
        raise value.error(
            f'invalid nodeLabel {errors.quote(label)}; write key or key=value'
        )
    return label


def _rotational(value: document.Value | None) -> bool | None:
    if value is None or value.is_null:
        return None
    text = value.text('rotational').lower()
    if text not in ('true', 'yes', 'false', 'no'):
        raise value.error('rotational must be true or false')
    return text in ('true', 'yes')


def _placement(value: document.Value | None) -> str:
    text = value.text('placement') if value else ''
    if value and text.lower() not in ('', model.PACK, model.SPREAD):
        raise value.error(
            f'unknown placement {errors.quote(text)}; use pack or spread'
        )
    return text.lower() or model.PACK


def _interval(value: document.Value | None) -> int:
    text = value.text('diskScanInterval') if value else ''
    if value is None or not text:
        return _DEFAULTS.scan_interval
    whole = re.fullmatch(r'([0-9]{1,9})(\.0)?', text)
    if not whole:
        raise value.error(
            f'diskScanInterval is {errors.quote(text)}; write a whole '
            'number of seconds, or 0 for no rescans'
        )
    return int(whole[1])
