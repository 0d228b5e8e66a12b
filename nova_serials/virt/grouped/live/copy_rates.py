"""Keeping a live migration to what no guest was promised, on either host.

libvirt has one limit for memory and disks, and changes no block job while it
migrates. So QEMU itself is told, and only where a drive has shares. The guest
cannot be slowed meanwhile, so its new writes are copied on top of the limit.
"""

from collections.abc import Iterator
from collections.abc import Mapping
import contextlib
import dataclasses
import threading
import time
from typing import Any
from xml.etree import ElementTree

from nova.virt.libvirt import guest as libvirt_guest
from oslo_log import log as logging

from nova_serials import exceptions
from nova_serials.host import throttle
from nova_serials.host.qemu import monitor
from nova_serials.host.qemu import pacing
from nova_serials.identity import names
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.volumes import throttles

LOG = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
# QEMU copies 16 MiB at once, and may then rest for many seconds. Less than
# several such bursts tells nothing of the copy's speed, nor of the guest's.
_MEASURED_BYTES = 64 << 20


@dataclasses.dataclass
class _Disk:
    allowed: throttle.Throttle
    #: The destination's limit.
    offered: int | None = None
    rate: int | None = None
    pace: pacing.Pace = pacing.Pace()  # noqa: RUF009
    then: pacing.Sample | None = None
    #: What libvirt has set, from Nova's ``live_migration_bandwidth``.
    given: int | None = None

    @property
    def limit(self) -> int | None:
        return throttle.lowest(self.allowed.rate, self.offered)

    def speed(self, job: Mapping[str, Any]) -> int:
        """Return what QEMU's job should have now. 0 is no limit."""
        done, ready = job['offset'], job['ready']
        now = pacing.Sample(
            time.monotonic(), done, job['len'] - done, 0, ready
        )
        if self.then is None:
            self.then, self.given = now, job['speed']
        if ready:
            # It asks no more, so the server's other disks get its part.
            return self.given or 0
        if (rate := self.limit) != self.rate:
            on_top = (self.pace.copy or 0) - (self.rate or 0)
            self.rate = rate
            self.pace = pacing.Pace(copy=rate and rate + on_top)
        elif done - self.then.copied >= _MEASURED_BYTES and (
            pace := pacing.step(self.pace, self.then, now, rate)
        ):
            self.pace, self.then = pace, now
        return throttle.lowest(self.given, self.pace.copy) or 0


@contextlib.contextmanager
def limited(
    disks: group_disks.GroupedDisks,
    instance: Any,
    guest: Any,
    offered: Mapping[str, int],
) -> Iterator[None]:
    """Steer the copies of a live migration that runs in the block.

    :param offered: the destination's limits, by disk.
    """
    listed = disks.shared.local(disks.disk_list(instance))
    with contextlib.ExitStack() as stack:
        copied = {
            name: _Disk(
                stack.enter_context(throttles.of(disks.volumes, [disk.name])),
                offered.get(name),
            )
            for name, disk in listed.items()
        }
        if copied:
            ended = threading.Event()
            stack.callback(ended.set)
            given = (guest._domain, instance.uuid, copied, ended)
            threading.Thread(target=_watch, args=given, daemon=True).start()
        yield


def _watch(
    domain: Any, uuid: str, disks: Mapping[str, _Disk], ended: threading.Event
) -> None:
    steered = False
    while not ended.wait(_POLL_SECONDS):
        try:
            if steered := steered or any(d.limit for d in disks.values()):
                _set_speeds(domain, uuid, disks)
        except (libvirt_guest.libvirt.libvirtError, exceptions.Error) as error:
            LOG.debug('Cannot limit the copy of a disk: %s', error)


def _set_speeds(domain: Any, uuid: str, disks: Mapping[str, _Disk]) -> None:
    root = ElementTree.fromstring(domain.XMLDesc(0))
    # libvirt names each job after its disk's alias.
    by_job = {
        f'drive-{alias.get("name")}': names.from_source(uuid, path)
        for disk in root.iterfind('devices/disk')
        for alias in disk.iterfind('alias')
        for source in disk.iterfind('source')
        if (path := source.get('dev') or source.get('file'))
    }
    for job in monitor.ask(domain, 'query-block-jobs', {}):
        if disk := disks.get(by_job.get(job['device']) or ''):
            speed = disk.speed(job)
            if speed != job['speed']:
                change = {'device': job['device'], 'speed': speed}
                monitor.ask(domain, 'block-job-set-speed', change)
