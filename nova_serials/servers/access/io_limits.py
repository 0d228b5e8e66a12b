"""QEMU's limits for a disk that has a share. Pure.

The disk's own limits, which are its flavor's ``quota:disk_*``, are kept in the
name of its throttle group. That name changes in one step with the limits, and
goes wherever the domain goes. So a share can be replaced or taken off at any
time, and a disk with no such name has nothing of ours.
"""

from collections.abc import Mapping
import re
from typing import Any

from lxml import etree

from nova_serials.groups.shares import Share
from nova_serials.host.qemu import write_limits
from nova_serials.identity import names

#: By libvirt's names. A limit of 0 is left out.
Limits = dict[str, Any]
#: By Nova's name for the disk. None takes a share off.
Shares = Mapping[str, Share | None]

_WAYS = ('total', 'read', 'write')
_BYTES, _IOPS = (
    tuple(f'{way}_{unit}_sec' for way in _WAYS) for unit in ('bytes', 'iops')
)
_RATES = (*_BYTES, *_IOPS)
_SIZE, _GROUP = 'size_iops_sec', 'group_name'
_NAME = re.compile(rf'{write_limits.SHARE}[a-z]+((?:-[0-9]+){{6}})')


def merged(own: Limits, share: Share) -> Limits:
    """Return limits that allow no more than the flavor, nor than the share."""
    limits = {
        key: write_limits.unmarked(rate)
        for key, rate in _within(own, _BYTES, share.bandwidth).items()
    }
    limits |= (iops := _within(own, _IOPS, share.iops))
    if share.iops:
        # The flavor counts a request of any size as one. With fewer requests
        # than the share, each may be so much larger.
        limits[_SIZE] = share.request_size * share.iops // sum(iops.values())
    return limits


def _within(own: Limits, keys: tuple[str, ...], share: int) -> Limits:
    """QEMU takes a limit for reads and writes together, or one for each."""
    if not share:
        return {key: own[key] for key in keys if key in own}
    total, *each = (min(own.get(key, share), share) for key in keys)
    if min(each) >= total:
        return {keys[0]: total}
    (low, low_key), (high, high_key) = sorted(zip(each, keys[1:], strict=True))
    high = min(high, total - min(low, total // 2))
    return {low_key: min(low, total - high), high_key: high}


def disks_of(domain: Any) -> dict[str, Any]:
    """Return the elements of a domain's local disks, by Nova's names."""
    found = {}
    for disk in domain.iterfind('devices/disk'):
        place = disk.xpath('string(source/@file | source/@dev)')
        if name := names.from_source(domain.findtext('uuid') or '', place):
            found[name] = disk
    return found


def target_of(disk: Any) -> str:
    return str(disk.find('target').get('dev'))


def present(disk: Any) -> Limits:
    found = {each.tag: each.text for each in disk.iterfind('iotune/*')}
    name = found.pop(_GROUP, None) or ''
    limits: Limits = {key: int(n) for key, n in found.items() if int(n)}
    return limits | {_GROUP: name} if _NAME.fullmatch(name) else limits


def is_ours(limits: Limits) -> bool:
    return _GROUP in limits


def wanted(disk: Any, share: Share | None) -> Limits:
    limits = present(disk)
    if is_ours(limits):
        rates = map(int, limits[_GROUP].split('-')[-len(_RATES) :])
        limits = {k: n for k, n in zip(_RATES, rates, strict=True) if n}
    elif not share:
        return limits
    own = '-'.join(str(limits.get(key, 0)) for key in _RATES)
    name = {_GROUP: f'{write_limits.SHARE}{target_of(disk)}-{own}'}
    # libvirt drops a name only together with the last limit.
    limits = merged(limits, share) if share else limits
    return limits and limits | name


def with_shares(xml: str, shares: Shares) -> str:
    """Return a domain's XML, which is the same text if nothing has changed."""
    domain: Any = etree.fromstring(xml)
    changed = False
    for name, disk in disks_of(domain).items():
        if name not in shares:
            continue
        if (limits := wanted(disk, shares[name])) != present(disk):
            changed = True
            etree.strip_elements(disk, 'iotune')
            if limits:
                iotune = etree.SubElement(disk, 'iotune')
                for key, value in limits.items():
                    etree.SubElement(iotune, key).text = str(value)
    return str(etree.tostring(domain, encoding='unicode')) if changed else xml


def lowers(old: Limits, new: Limits) -> bool:
    return any(
        key in new and not 0 < old.get(key, 0) <= new[key]
        for key in (*_RATES, _SIZE)
    )


def parameters(limits: Limits) -> Limits:
    """libvirt keeps each kind of limit that a call does not name."""
    bursts = (f'{key}_max' for key in _RATES)
    return dict.fromkeys((*_RATES, *bursts, _SIZE), 0) | limits


def for_running(disk: Any, limits: Limits) -> Limits:
    """Return the parameters that a running disk can take now.

    What a block job holds back is set when the job lets go.
    """
    now, asked = present(disk), parameters(limits)
    leaves_group = now and now.get(_GROUP) != limits.get(_GROUP)
    if leaves_group and disk.find('mirror') is not None:
        # QEMU would stop the whole guest until the job is idle.
        return {}
    if write_limits.is_lowered(now):
        rate = now.get('total_bytes_sec') or now['write_bytes_sec']
        if write_limits.lowered(limits, rate) != limits:
            # Written back, that rate could outlive the job.
            return {k: v for k, v in asked.items() if '_bytes_' not in k}
    return asked
