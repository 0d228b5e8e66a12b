"""Slowing a running guest's writes to one disk, below the limits that it has.

Only the running domain changes. So after a kill, its saved definition still
has the limits to put back, and no record of ours is needed. Whoever else sets
a disk's limits should set them in both.
"""

from collections.abc import Callable
from collections.abc import Mapping
import dataclasses
from typing import Any
from xml.etree import ElementTree

Limits = Mapping[str, Any]

#: One request passes, and the next waits for as long as this limit stays.
HELD = 0
#: It slows nothing. To remove a disk's last limit, QEMU stops the whole guest
#: until the disk's block job is idle, which a hung target prevents.
LIFTED = 1 << 48
# Each of our limits is 1 more than a multiple of this, which tells it apart.
_MARK = 1 << 10
#: It begins the throttle group's name, if the disk's limits are a share.
SHARE = 'nova-serials-1-'


def _key(limits: Limits) -> str:
    # QEMU takes a limit for reads and writes together, or one for each.
    together = limits.get('total_bytes_sec')
    return 'total_bytes_sec' if together else 'write_bytes_sec'


def is_lowered(limits: Limits) -> bool:
    return bool(limits.get(_key(limits), 0) % _MARK == 1)


def unmarked(rate: int) -> int:
    """Return a limit of bytes that nobody takes for a lowered one."""
    return (rate - 1 or 2) if rate % _MARK == 1 else rate


def lowered_disks(domain_xml: str) -> list[str]:
    """Return the targets of a running domain's disks that are slowed."""
    return [
        target.attrib['dev']
        for disk in ElementTree.fromstring(domain_xml).iterfind('*/disk')
        if is_lowered(
            {
                each.tag: int(each.text or 0)
                for each in disk.iterfind('iotune/*')
                if each.tag.endswith('_bytes_sec')
            }
        )
        for target in disk.iterfind('target')
    ]


def lowered(limits: Limits, rate: int) -> Limits:
    """Return limits that allow no more than these, nor than ``rate``."""
    key, rate = _key(limits), rate - rate % _MARK + 1
    if 0 < limits.get(key, 0) <= rate:
        return limits
    new = {**limits, key: rate, f'{key}_max': 0, f'{key}_max_length': 0}
    if (reads := limits.get('total_bytes_sec', 0) - rate) > rate:
        # Reads do not hold the copy back, and keep the rest of a joint limit.
        return new | {key: 0, 'write_bytes_sec': rate, 'read_bytes_sec': reads}
    return new


@dataclasses.dataclass
class WriteLimit:
    libvirt: Any
    domain: Any
    disk: str
    call: Callable[..., Any]
    _own: Limits | None = None
    _has_share: bool = False

    def lower(self, rate: int) -> None:
        live, own = self._read()
        self._set(live, lowered(own, rate))

    def restore(self, has_job: bool) -> None:
        """Put the disk's own limits back. It can be repeated."""
        live, own = self._read()
        if is_lowered(live):
            self._set(live, lowered(own, LIFTED) if has_job else own)

    def _read(self) -> tuple[Limits, Limits]:
        """Return the limits that are in force, and the disk's own."""
        live = self._get(self.libvirt.VIR_DOMAIN_AFFECT_LIVE)
        if not is_lowered(live):
            self._own = live
        # A share may change at any time.
        elif self._own is None or self._has_share:
            self._own = self._get(self.libvirt.VIR_DOMAIN_AFFECT_CONFIG)
        return live, self._own

    def _get(self, flags: int) -> Limits:
        limits = dict(self.call(self.domain.blockIoTune, self.disk, flags))
        # QEMU reports a name and lengths that nobody has set.
        self._has_share |= limits.pop('group_name', '').startswith(SHARE)
        for key in limits:
            if not limits.get(key.removesuffix('_length')):
                limits[key] = 0
        return limits

    def _set(self, live: Limits, limits: Limits) -> None:
        if limits != live:
            flags = self.libvirt.VIR_DOMAIN_AFFECT_LIVE
            self.call(
                self.domain.setBlockIoTune, self.disk, dict(limits), flags
            )
