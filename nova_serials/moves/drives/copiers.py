"""The three ways to fill the copy of a volume that moves, and to switch."""

import abc
from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import dataclasses
import os
import time
from typing import Protocol

from nova_serials.groups import errors
from nova_serials.host import process
from nova_serials.host import retry
from nova_serials.host import sysfs
from nova_serials.host import throttle
from nova_serials.host.devices import usage
from nova_serials.host.locking import liveness
from nova_serials.host.qemu import block_jobs
from nova_serials.host.qemu.access import Access
from nova_serials.moves import move
from nova_serials.moves import transfer
from nova_serials.moves.drives import guest_domain
from nova_serials.moves.drives import server_lock
from nova_serials.servers import links
from nova_serials.servers.access import device_access
from nova_serials.servers.access import disk_xml
from nova_serials.servers.access import endpoints
from nova_serials.servers.access import throttled
from nova_serials.volumes import api
from nova_serials.volumes import relocation
from nova_serials.volumes import throttles

Check = Callable[[], None]
#: Gets what is being done, and how many bytes are done of how many.
Show = Callable[[str, int, int], None]

_POLL_SECONDS = 0.05
_SWITCH_ATTEMPTS = 5
_HUNG_SECONDS = 5.0
# After these, QEMU has not pivoted and never will.
_ON_THE_SOURCE = (
    block_jobs.Late,
    block_jobs.Failed,
    transfer.CopyFailed,
    move.Cancelled,
)


class Copier(move.Copier, Protocol):
    def switch(self, check: Check) -> None:
        """Make the copy the volume for good."""


@dataclasses.dataclass(frozen=True)
class Job:
    volumes: api.Volumes
    name: str
    size: int
    #: In bytes a second.
    rate: int | None
    show: Show
    #: The devices that stay open until the switch is over.
    held: contextlib.ExitStack = dataclasses.field(
        default_factory=contextlib.ExitStack
    )


@dataclasses.dataclass
class Idle:
    """For a volume that nothing uses, though it may be a server's."""

    _job: Job
    _plain: relocation.Plain
    _domain: guest_domain.Domain | None

    def copy(self, check: Check) -> None:
        job = self._job
        _, self._descriptor = job.held.enter_context(
            device_access.opened(job.volumes, job.name, os.O_RDONLY)
        )
        self._writes = self._count_writes()
        blank = transfer.Blank(
            job.volumes,
            {job.name: self._plain.copy},
            self._pace('Verifying', check),
            transfer.crc,
        )
        source = endpoints.direct(self._descriptor, job.size)
        job.held.enter_context(blank)
        with throttles.of(job.volumes, idle=[job.name]) as allowed:
            sources = {job.name: throttled.endpoint(source, allowed)}
            self._stream = transfer.Stream(sources, blank, transfer.crc)
            self._stream.copy(self._pace('Copying', check))

    def verify(self, check: Check) -> None:
        self._stream.verify(check)

    def switch(self, check: Check) -> None:
        with self._plain.switching() as switch:
            process.settle()
            # Only a mount is kept out by the exclusive open.
            if (
                usage.is_open_elsewhere(self._descriptor)
                or (self._domain and self._domain.attached())
                or self._count_writes() != self._writes
            ):
                raise errors.Busy(
                    f'Volume {self._job.name} was used during its move, and '
                    'stays where it is; stop using it, and move it again'
                )
            switch()

    def _count_writes(self) -> tuple[str, ...]:
        # A source that has died since it was read must not stop the switch.
        with contextlib.suppress(OSError):
            os.fsync(self._descriptor)
        return sysfs.written(sysfs.name_of(os.fstat(self._descriptor).st_rdev))

    def _pace(self, doing: str, check: Check) -> Check:
        """Return what is called after each chunk."""
        job, done, due = self._job, 0, 0.0

        def after_chunk() -> None:
            nonlocal done, due
            done = min(done + transfer.CHUNK, job.size)
            job.show(doing, done, job.size)
            check()
            if job.rate:
                # Time that a slow stretch has lost is not made up for.
                due = max(due + transfer.CHUNK / job.rate, time.monotonic())
                while (early := due - time.monotonic()) > 0:
                    time.sleep(min(early, _POLL_SECONDS))
                    check()

        return after_chunk


@dataclasses.dataclass
class BlockCopy(abc.ABC):
    """For the disk of a running server. QEMU mirrors the guest's writes."""

    _job: Job
    _work: relocation.Switched
    _domain: guest_domain.Domain
    _disk: guest_domain.Disk

    @abc.abstractmethod
    def _open(self) -> Access:
        """Return the blank copy, which QEMU can reach from now on."""

    @abc.abstractmethod
    def _answers(
        self, seconds: float = 2.0, check: Callable[[], object] = lambda: None
    ) -> bool:
        """Tell within this time whether the switch could be made now."""

    @abc.abstractmethod
    def _failure(self, what: str) -> transfer.CopyFailed: ...

    def _confirm(self) -> None:  # noqa: B027
        """Raise, if the guest must not run on the copy that QEMU now has."""

    def copy(self, check: Check) -> None:
        job, copy = self._job, self._open()
        size = self._domain.capacity(self._disk)
        self._domain.give_secret(job.volumes, job.name)
        target = job.volumes.prepare_copy(job.name, copy, size)
        xml = disk_xml.target(target, self._work.move.link, size)
        disk, in_step = self._disk.target, False

        def watch() -> None:
            if not in_step:
                job.show('Copying', self._copy.copied(disk, size), size)
            check()

        allowed = throttle.NONE
        if not copy.shared:
            allowed = job.held.enter_context(
                throttles.of(job.volumes, [job.name], idle=[copy.name])
            )
        # QEMU stops the guest while it opens the target.
        self._require_answer(check)
        self._copy = job.held.enter_context(
            self._domain.copy(watch, self._work.copy_answers)
        )
        with self._explained():
            self._copy.start(disk, xml, job.rate, allowed)
            self._copy.wait()
        in_step = True
        job.show('Copying', size, size)

    def verify(self, check: Check) -> None:
        """QEMU has had no error, is in step, and the target still answers."""
        with self._explained():
            self._require_answer(self._copy.follow)
            self._copy.wait()

    def switch(self, check: Check) -> None:
        def attempt() -> None:
            try:
                with self._explained():
                    self._switch(check)
            except block_jobs.Late:
                self.verify(check)
                raise

        retry.call(attempt, block_jobs.Late, attempts=_SWITCH_ATTEMPTS)

    def _switch(self, check: Check) -> None:
        """The guest is paused from before the pivot until it is recorded.

        So the copies are equal for as long as a kill could hide which of
        them QEMU uses.
        """
        volumes, domain = self._job.volumes, self._domain
        with server_lock.pausing(volumes, domain.uuid, check):
            pause = domain.is_running
            with self._work.switching(pause, check) as switch:
                if pause:
                    self._copy.pause(self._answers)
                try:
                    self._copy.pivot(answers=self._answers)
                except _ON_THE_SOURCE:
                    # Recovery would first wait for a drive that hangs.
                    if pause:
                        domain.resume()
                    raise
                self._confirm()
                switch()
                domain.restore_filter()
                if pause:
                    domain.resume()

    def _require_answer(self, check: Callable[[], object]) -> None:
        if not self._answers(liveness.ANSWER_SECONDS, check):
            raise self._failure('does not answer')

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (block_jobs.Failed, guest_domain.LibvirtFailed) as error:
            if self._domain.attached():
                raise
            raise transfer.CopyFailed(
                f'Server {self._domain.uuid} stopped during the copy; run '
                'the command again'
            ) from error


class ToDrive(BlockCopy):
    _work: relocation.Plain

    def _open(self) -> Access:
        job, work = self._job, self._work
        (copy,) = job.held.enter_context(
            job.volumes.held_open([work.copy.name])
        )
        self._place = copy.place
        job.held.push(self._note_hang)
        links.point(work.move.link, copy.place)
        return copy

    def _confirm(self) -> None:
        try:
            # If it only hangs, the guest has no other disk by now.
            self._answers()
        except transfer.CopyFailed:
            self._work.abandon()
            raise

    def _answers(
        self, seconds: float = 2.0, check: Callable[[], object] = lambda: None
    ) -> bool:
        if status := liveness.flush(self._place, seconds, check):
            raise self._failure('fails')
        return status == 0

    def _note_hang(self, failure: object, *_: object) -> None:
        with contextlib.suppress(transfer.CopyFailed):
            self._work.hangs = bool(failure) and not self._answers(
                _HUNG_SECONDS
            )

    def _failure(self, what: str) -> transfer.CopyFailed:
        return transfer.CopyFailed(
            f'Cannot write the copy of {self._job.name}: the new drive '
            f'{what}; see the kernel log'
        )


@dataclasses.dataclass
class Rebuild:
    """For a mirror, in use or not. It gains a replica before it loses one."""

    _job: Job
    _mirror: relocation.Mirror

    def copy(self, check: Check) -> None:
        job = self._job

        def on_percent(percent: int) -> None:
            job.show('Copying', job.size * percent // 100, job.size)
            check()

        self._mirror.rebuild(job.rate, on_percent)

    def verify(self, check: Check) -> None:
        self._mirror.verify()

    def switch(self, check: Check) -> None:
        self._mirror.drop_source()
