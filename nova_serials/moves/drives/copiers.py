"""The three ways to fill the copy of a volume that moves, and to switch.

Each is a ``move.Copier``, whose ``switch`` makes the copy the volume for good.
"""

from collections.abc import Callable
import contextlib
import dataclasses
import os
import time

from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.host import process
from nova_serials.host import sysfs
from nova_serials.host.devices import usage
from nova_serials.moves import transfer
from nova_serials.moves.drives import guest_domain
from nova_serials.moves.drives import server_lock
from nova_serials.servers import links
from nova_serials.servers.access import device_access
from nova_serials.servers.access import endpoints
from nova_serials.volumes import api
from nova_serials.volumes import relocation

Check = Callable[[], None]
#: Gets what is being done, and how many bytes are done of how many.
Show = Callable[[str, int, int], None]

_POLL_SECONDS = 0.05


@dataclasses.dataclass(frozen=True)
class Job:
    volumes: api.Volumes
    name: str
    size: int
    copy: model.Volume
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
            {job.name: job.copy},
            self._pace('Verifying', check),
            transfer.crc,
        )
        source = endpoints.direct(self._descriptor, job.size)
        self._stream = transfer.Stream(
            {job.name: source}, job.held.enter_context(blank), transfer.crc
        )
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
class BlockCopy:
    """For the disk of a running server. QEMU mirrors the guest's writes."""

    _job: Job
    _plain: relocation.Plain
    _domain: guest_domain.Domain
    _disk: guest_domain.Disk

    def copy(self, check: Check) -> None:
        job, link = self._job, self._plain.move.link
        (copy,) = job.held.enter_context(
            job.volumes.held_open([job.copy.name])
        )
        self._descriptor = os.open(copy.place, os.O_RDONLY)
        job.held.callback(os.close, self._descriptor)
        links.point(link, copy.place)
        size = self._domain.capacity(self._disk)
        self._domain.give_secret(job.volumes, job.name)
        target = job.volumes.prepare_copy(job.name, copy, size)
        xml = guest_domain.target_xml(target, link, size)
        mirror = self._domain.job(self._disk)

        def watch() -> None:
            job.show('Copying', mirror.copied(size), size)
            check()

        # Or a guest that writes fast would keep the copy from ending.
        mirror.start(xml, job.rate, in_path=True)
        mirror.wait(watch)
        self._require_in_step()
        job.show('Copying', size, size)

    def verify(self, check: Check) -> None:
        """QEMU has had no error, is in step, and the target still answers."""
        self._require_in_step()
        self._flush()

    def switch(self, check: Check) -> None:
        """The guest is paused from before the pivot until it is recorded.

        So the copies are equal for as long as a kill could hide which of
        them QEMU uses.
        """
        volumes, domain = self._job.volumes, self._domain
        with server_lock.pausing(volumes, domain.uuid, check):
            pause = domain.is_running
            with self._plain.switching(paused=pause) as switch:
                if pause:
                    domain.pause()
                self._flush()
                domain.job(self._disk).pivot()
                disk = domain.disk()
                if not disk or disk.source != self._plain.move.link:
                    raise self._failure(disk)
                try:
                    self._flush()
                except transfer.CopyFailed:
                    self._plain.abandon()
                    raise
                switch()
                domain.restore_filter()
                if pause:
                    domain.resume()

    def _flush(self) -> None:
        with transfer.as_copy_failure(f'write the copy of {self._job.name}'):
            os.fsync(self._descriptor)

    def _require_in_step(self) -> None:
        disk = self._domain.disk()
        if not (disk and disk.ready and disk.copy == self._plain.move.link):
            raise self._failure(disk)

    def _failure(self, disk: guest_domain.Disk | None) -> transfer.CopyFailed:
        if not (disk and disk.active):
            return transfer.CopyFailed(
                f'Server {self._domain.uuid} stopped during the copy; move '
                'the volume again'
            )
        return transfer.CopyFailed(
            f'QEMU could not copy {self._job.name}: it cannot read the '
            'volume, or cannot write the new drive; see the kernel log'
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


Copier = Idle | BlockCopy | Rebuild
