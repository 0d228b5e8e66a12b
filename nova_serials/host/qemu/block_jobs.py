"""The one runner of QEMU's block jobs, for moves and for snapshots.

A copy runs in the background, so no write of the guest waits for the target.
A guest that writes faster than the target takes it is slowed in steps::

    with Copy(libvirt, domain, check=check) as copy:
        copy.start('vda', target_xml)
        copy.wait()
        copy.pause()
        copy.pivot()

A pause and a pivot both freeze QEMU until no request to the target is open.
So ``pause`` first holds the guest's writes, which can be undone at any time,
and each acts only when the jobs have nothing left to do. QEMU also freezes
while it closes a target, so no job may end while its target hangs.
"""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import dataclasses
import time
from typing import Any
from xml.etree import ElementTree

from nova_serials import exceptions
from nova_serials.host import retry
from nova_serials.host import throttle
from nova_serials.host.qemu import monitor
from nova_serials.host.qemu import pacing
from nova_serials.host.qemu import write_limits

#: How long a slow target may hold the guest. A hung one gets half of it.
HOLD_SECONDS = 4.0
_POLL_SECONDS = 0.1
_QUICK_POLL_SECONDS = 0.01
# An idle job looks for new writes every 0.1 seconds.
_IDLE_SECONDS = 0.12
_CANCEL_SECONDS = 1.0
# QEMU copies whole chunks, of this size by default.
_CHUNK = 64 << 10


class Failed(exceptions.Error):
    """A job is gone, or will never pivot. The guest is on its source."""


class Late(exceptions.Error):
    """The target was too slow. The jobs go on: wait, and try again."""

    def __init__(self) -> None:
        super().__init__(
            'The target of the copy is too slow to switch to; check its '
            'drive, and try again'
        )


def _directly(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _yes() -> bool:
    return True


class BlockJob:
    """One disk's job. After a kill, make one anew and ``cancel`` it.

    :param disk: its name in the domain, such as ``vda``.
    :param call: makes each call to libvirt. Nova's own handles need no help.
    """

    def __init__(
        self,
        libvirt: Any,
        domain: Any,
        disk: str,
        call: Callable[..., Any] = _directly,
    ) -> None:
        self._libvirt, self._domain, self._call = libvirt, domain, call
        self.disk = disk
        self.limit = write_limits.WriteLimit(libvirt, domain, disk, call)

    def start(
        self,
        target_xml: str,
        rate: int | None = None,
        limit: throttle.Limit | None = None,
    ) -> None:
        """:param limit: sizes the requests, which QEMU does otherwise."""
        libvirt = self._libvirt
        parameters = {libvirt.VIR_DOMAIN_BLOCK_COPY_BANDWIDTH: rate or 0}
        if limit:
            # QEMU counts only bytes. So no chunk is less than one request is
            # worth, or scattered ones would take many times their turns.
            chunk = max(1 << (limit.least_size - 1).bit_length(), _CHUNK)
            buffer = limit.request + -limit.request % chunk
            parameters[libvirt.VIR_DOMAIN_BLOCK_COPY_GRANULARITY] = chunk
            parameters[libvirt.VIR_DOMAIN_BLOCK_COPY_BUF_SIZE] = buffer
        self._call(
            self._domain.blockCopy,
            self.disk,
            target_xml,
            parameters,
            libvirt.VIR_DOMAIN_BLOCK_COPY_REUSE_EXT
            | libvirt.VIR_DOMAIN_BLOCK_COPY_TRANSIENT_JOB,
        )

    def exists(self) -> bool:
        return bool(self._info())

    def progress(self) -> tuple[int, int]:
        """Return how many bytes are copied, and how many are left."""
        if not (info := self._info()):
            raise self._failure()
        return info['cur'], info['end'] - info['cur']

    def sample(self) -> pacing.Sample:
        ready = self._read('mirror', 'ready') == 'yes'
        written = self._call(self._domain.blockStats, self.disk)[3]
        return pacing.Sample(
            time.monotonic(), *self.progress(), written, ready
        )

    def set_rate(self, rate: int | None) -> None:
        in_bytes = self._libvirt.VIR_DOMAIN_BLOCK_JOB_SPEED_BANDWIDTH_BYTES
        self._call(
            self._domain.blockJobSetSpeed, self.disk, rate or 0, in_bytes
        )

    def pivot(self, seconds: float) -> None:
        """Switch a paused guest to the target. This proves the copy."""
        if not (target := self._read('mirror/source', 'index')):
            raise self._failure()
        self._abort(self._libvirt.VIR_DOMAIN_BLOCK_JOB_ABORT_PIVOT)
        if not self._ends_in(seconds):
            if self._force():
                raise Failed(f'The target of disk {self.disk} does not answer')
            self._ends_in(None)
        if self._read('source', 'index') != target:
            raise self._failure()

    def end(self) -> None:
        """Copy the last writes, and keep the guest on its source.

        libvirt does not tell whether those writes have arrived.
        """
        self._abort(0)
        if not self._ends_in(HOLD_SECONDS / 2):
            raise Failed(f'The target of disk {self.disk} does not answer')

    def cancel(
        self,
        seconds: float = _CANCEL_SECONDS,
        answers: Callable[[], bool] = _yes,
    ) -> bool:
        """End any job, and put the disk's limits back. It can be repeated.

        Tell whether the job is gone within this time. If not, it waits for its
        target, and will never pivot; the guest runs on. Call this again later.

        :param answers: tells within seconds whether the target answers.
        """
        if not self._call(self._domain.isActive):
            return True
        if self.exists():
            self.limit.restore(has_job=True)
            if self._would_close_at_once() and not answers():
                return False
            # It may be ending already.
            with self.despite_errors():
                self._abort(0)
            # A job that has caught up once ends only when it does so again.
            if not self._ends_in(_CANCEL_SECONDS):
                self._force()
        is_gone = self._ends_in(seconds)
        self.limit.restore(has_job=not is_gone)
        return is_gone

    def _would_close_at_once(self) -> bool:
        """A job with work left ends only after its target has answered.

        That of a paused guest must end in any case, since it may yet pivot.
        """
        with self.despite_errors():
            self.set_rate(None)
            time.sleep(_IDLE_SECONDS)
            state, _ = self._call(self._domain.state)
            is_running = state == self._libvirt.VIR_DOMAIN_RUNNING
            return bool(is_running and not self.progress()[1])
        return False

    def _force(self) -> bool:
        """Tell whether QEMU has dropped the job before it could pivot."""
        for job in self._call(monitor.ask, self._domain, 'query-jobs', {}):
            if job['id'].startswith(f'copy-{self.disk}-'):
                with contextlib.suppress(monitor.Refused):
                    name = {'id': job['id']}
                    self._call(monitor.ask, self._domain, 'job-cancel', name)
                    return True
        return False

    def _abort(self, flags: int) -> None:
        # While libvirt waits for a job, it serves no other call to the domain.
        flags |= self._libvirt.VIR_DOMAIN_BLOCK_JOB_ABORT_ASYNC
        self._call(self._domain.blockJobAbort, self.disk, flags)

    def _ends_in(self, seconds: float | None) -> bool:
        return retry.until(
            lambda: not self.exists(), seconds, _POLL_SECONDS / 4
        )

    def _info(self) -> Any:
        return self._call(self._domain.blockJobInfo, self.disk, 0)

    def _read(self, tag: str, key: str) -> str | None:
        root = ElementTree.fromstring(self._call(self._domain.XMLDesc, 0))
        found = root.find(f'devices/disk/target[@dev="{self.disk}"]/../{tag}')
        return None if found is None else found.get(key)

    def _failure(self) -> Failed:
        return Failed(
            f'QEMU could not copy disk {self.disk}: it cannot read it, or '
            "cannot write the target; see libvirt's log and the kernel's"
        )

    def despite_errors(self) -> contextlib.suppress:
        return contextlib.suppress(
            self._libvirt.libvirtError, exceptions.Error
        )


@dataclasses.dataclass
class _Running:
    job: BlockJob
    rate: int | None
    pace: pacing.Pace
    allowed: throttle.Throttle
    #: The limit that the job has.
    applied: int | None
    #: When the pace was last decided, and the newest sample.
    then: pacing.Sample | None = None
    now: pacing.Sample | None = None

    def follow(self) -> bool:
        self.now = now = self.job.sample()
        self.then = self.then or now
        if pace := pacing.step(self.pace, self.then, now, self.rate):
            before, self.pace, self.then = self.pace, pace, now
            # Each time, since the disk's share may have changed.
            if pace.guest or before.guest:
                self.apply_limit()
        # QEMU does not limit a job that has caught up. That one asks no more,
        # so the server's other disks get its part.
        left = None if now.ready else self.allowed.rate
        # A copy that may go no faster gains on its guest by slowing that.
        most = left and left + self.pace.extra
        self.set_rate(throttle.lowest(self.pace.copy, most))
        return self.pace.is_little(now)

    def set_rate(self, rate: int | None) -> None:
        if rate != self.applied:
            self.job.set_rate(rate)
            self.applied = rate

    def apply_limit(self) -> None:
        if self.pace.guest:
            self.job.limit.lower(self.pace.guest)
        else:
            self.job.limit.restore(has_job=True)


class Copy(contextlib.AbstractContextManager['Copy']):
    """Copies of a running guest's disks, which are in step together.

    The end of its ``with`` block cancels the jobs that are left, and puts the
    guest's limits back. It never resumes the guest.

    :param check: is called at each poll, and raises to cancel.
    :param can_close: tells within seconds whether the targets answer a cancel.
    """

    def __init__(
        self,
        libvirt: Any,
        domain: Any,
        call: Callable[..., Any] = _directly,
        check: Callable[[], object] = lambda: None,
        can_close: Callable[[], bool] = _yes,
    ) -> None:
        self._libvirt, self._domain, self._call = libvirt, domain, call
        self._check, self._can_close = check, can_close
        self._disks: dict[str, _Running] = {}

    def __exit__(self, *exc_info: object) -> None:
        for each in self._disks.values():
            # libvirt may be gone. Recovery cancels again.
            with each.job.despite_errors():
                each.job.cancel(answers=self._can_close)

    def start(
        self,
        disk: str,
        target_xml: str,
        rate: int | None = None,
        allowed: throttle.Throttle = throttle.NONE,
    ) -> None:
        """The target must have exactly the size that the guest sees.

        :param rate: in bytes a second. The guest's writes come on top.
        :param allowed: bounds the whole copy, until the guest waits for it.
        """
        job = BlockJob(self._libvirt, self._domain, disk, self._call)
        limit, first = allowed.limit, throttle.lowest(rate, allowed.rate)
        pace = pacing.Pace(copy=rate)
        self._disks[disk] = _Running(job, rate, pace, allowed, first)
        job.start(target_xml, first, limit)

    def copied(self, disk: str, size: int) -> int:
        """Return how many of a disk's bytes were on the target lately."""
        now = self._disks[disk].now
        return max(size - now.left, 0) if now and now.copied else 0

    def follow(self) -> bool:
        """Poll once, and tell whether little is left to copy of any disk.

        Call it several times a second for as long as the guest runs.
        """
        self._check()
        in_step = [each.follow() for each in self._disks.values()]
        return all(in_step)

    def wait(self) -> None:
        """Return when little is left. A hung target is waited for."""
        while not self.follow():
            time.sleep(_POLL_SECONDS)

    def lift(self) -> None:
        """Give the guest its speed back, until ``follow`` slows it again."""
        for each in self._disks.values():
            each.pace = dataclasses.replace(each.pace, guest=None)
            each.apply_limit()

    def _drain(self, seconds: float, idle: float) -> None:
        """Wait until the jobs have had nothing to do for ``idle`` seconds."""
        seen = None
        since = began = time.monotonic()
        while True:
            self._check()
            progress = [each.job.progress() for each in self._disks.values()]
            now = time.monotonic()
            if progress != seen:
                seen, since = progress, now
            if not any(left for _, left in progress) and now - since >= idle:
                return
            if now - since > seconds / 2 or now - began > seconds:
                raise Late()
            time.sleep(_QUICK_POLL_SECONDS)

    def _hold(self) -> None:
        """Hold the guest's writes, and wait until the targets have all."""
        for each in self._disks.values():
            each.job.set_rate(None)
            each.applied = None
            each.job.limit.lower(write_limits.HELD)
        self._drain(HOLD_SECONDS, _IDLE_SECONDS)

    @contextlib.contextmanager
    def _holding(self) -> Iterator[None]:
        try:
            self._hold()
            yield
        finally:
            for each in self._disks.values():
                # It is in step again only when it has made progress.
                each.pace = pacing.Pace(each.pace.guest)
                each.then = None
                with each.job.despite_errors():
                    each.apply_limit()

    def pause(self, answers: Callable[[], bool] = _yes) -> None:
        """Pause the guest. After ``Late``, it has not been paused.

        :param answers: tells within seconds whether the targets answer.
        """
        with self._holding():
            if not answers():
                raise Late()
            self._call(self._domain.suspend)

    def pivot(
        self,
        seconds: float = HOLD_SECONDS,
        answers: Callable[[], bool] = _yes,
    ) -> None:
        """Switch each disk of a paused guest. This proves the copies.

        After ``Late``, none has switched. After another error, those that were
        started first may have.

        :param seconds: how long the last writes may take.
        """
        for each in self._disks.values():
            # The drain tells of a job that is gone.
            with each.job.despite_errors():
                each.set_rate(None)
        self._drain(seconds, idle=0)
        if not answers():
            raise Late()
        for each in self._disks.values():
            each.job.pivot(seconds / 2)
        for each in self._disks.values():
            with each.job.despite_errors():
                each.job.limit.restore(has_job=False)

    def end(self) -> None:
        """Leave each target as its disk is now, and the guest where it is."""
        with self._holding():
            for each in self._disks.values():
                each.job.end()
