"""Keeping a live migration's reads to what no guest was promised.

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


@dataclasses.dataclass
class _Disk:
    allowed: throttle.Throttle
    rate: int | None = None
    pace: pacing.Pace = pacing.Pace()  # noqa: RUF009
    then: pacing.Sample | None = None
    #: What libvirt has set, from Nova's ``live_migration_bandwidth``.
    given: int | None = None

    def speed(self, job: Mapping[str, Any]) -> int:
        """Return what QEMU's job should have now. 0 is no limit."""
        done, ready = job['offset'], job['ready']
        now = pacing.Sample(
            time.monotonic(), done, job['len'] - done, 0, ready
        )
        if self.then is None:
            self.then, self.given = now, job['speed']
        if (rate := self.allowed.rate) != self.rate:
            self.rate, self.pace = rate, pacing.Pace(copy=rate)
        elif pace := pacing.step(self.pace, self.then, now, rate):
            self.pace, self.then = pace, now
        ours = None if ready else self.pace.copy
        return throttle.lowest(self.given, ours) or 0


@contextlib.contextmanager
def limited(
    disks: group_disks.GroupedDisks, instance: Any, guest: Any
) -> Iterator[None]:
    """Steer the copies of a live migration that runs in the block."""
    listed = disks.shared.local(disks.disk_list(instance))
    with contextlib.ExitStack() as stack:
        copied = {
            name: _Disk(
                stack.enter_context(throttles.of(disks.volumes, [disk.name]))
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
    while not ended.wait(_POLL_SECONDS):
        try:
            if any(d.allowed.rate or d.rate for d in disks.values()):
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
