"""The copier of a cold move whose guest still runs.

QEMU copies each disk into a socket of ours, and follows the guest's writes.
When little is left, the guest is shut down, and paused in place of its
power-off. Each job then pivots, which QEMU does only after it has handed over
every write without an error. QEMU is ended, and the destination stores all.

The guest never runs on a copy here, so the source keeps every write.
"""

from collections.abc import Callable
from collections.abc import Mapping
import contextlib
import dataclasses
import functools
import glob
import logging
import os
import secrets
import time
from typing import Any
from xml.etree import ElementTree

from nova_serials import exceptions
from nova_serials.host import retry
from nova_serials.host.qemu import block_jobs
from nova_serials.host.qemu import nbd_sink
from nova_serials.host.qemu import shutdown
from nova_serials.moves import transfer
from nova_serials.moves.hosts import feed as feeds
from nova_serials.moves.hosts import precopy_note

LOG = logging.getLogger(__name__)

_SOCKET = 'copy-{}.sock'
_POLL_SECONDS = 0.1
# No limit slows a guest's discards, which the copy must follow like writes.
_MOST_PASSES = 4
_SHUTDOWNS = 3
# A second shutdown has to wait for the boot before it.
_BOOT_SECONDS = 300
# It is the feed that gives up on a destination.
_PIVOT_SECONDS = 3600


class Unusable(exceptions.Error):
    """The guest is untouched, and a stream can still fill the destination."""


@dataclasses.dataclass(frozen=True)
class Guest:
    libvirt: Any
    domain: Any
    #: The server's directory, which QEMU can reach.
    directory: str


@dataclasses.dataclass
class PreCopy:
    """Its ``copy`` ends with the guest off. After a failure, ``restore``."""

    guest: Guest
    #: It has every disk, and copies the read-only ones.
    stream: transfer.Stream
    #: By Nova's name for each writable disk: its name in the domain.
    targets: Mapping[str, str]
    #: Makes QEMU's user the owner of a path.
    give: Callable[[str], None]
    #: Nova's seconds for a clean shutdown, and between presses of the button.
    timeout: int
    interval: int

    def copy(self, check: Callable[[], None]) -> None:
        guest = self.guest
        try:
            with feeds.Feed(self.stream.destination, check) as feed:
                self._copy(feed)
            restore(guest)
        except guest.libvirt.libvirtError as error:
            raise transfer.CopyFailed(
                f'libvirt failed during the copy: {error}'
            ) from error

    def verify(self, check: Callable[[], None]) -> None:
        """The destination has answered some writes before it stored them."""
        with feeds.Feed(self.stream.destination, check) as feed:
            feed.stopped = True
            self._flush(feed)
            feed.call(feed.destination.keep)

    def _copy(self, feed: feeds.Feed) -> None:
        libvirt, domain = self.guest.libvirt, self.guest.domain
        with contextlib.ExitStack() as stack:
            jobs = stack.enter_context(
                block_jobs.Copy(libvirt, domain, check=feed.polled)
            )
            # First, so that no job that is cancelled waits for its target.
            sinks = stack.enter_context(contextlib.ExitStack())
            self._start(feed, jobs, sinks)
            try:
                self._send_read_only(feed, jobs)
                self._catch_up(jobs)
                # What the destination has cached would count as downtime.
                self._flush(feed, jobs.follow)
                in_step = self._catch_up(jobs)
                # A guest that cannot be caught gets its clean shutdown too.
                self._stop(feed, jobs)
                if not in_step:
                    jobs.wait()
                self._record('pivoting', pivoting=True)
                jobs.pivot(_PIVOT_SECONDS)
            except block_jobs.Failed:
                # The feed may know why.
                feed.check()
                raise
            domain.destroy()

    def _start(
        self,
        feed: feeds.Feed,
        jobs: block_jobs.Copy,
        sinks: contextlib.ExitStack,
    ) -> None:
        libvirt, domain = self.guest.libvirt, self.guest.domain
        saved = libvirt.VIR_DOMAIN_XML_INACTIVE | libvirt.VIR_DOMAIN_XML_SECURE
        self._note = precopy_note.Note(domain.XMLDesc(saved))
        disks: list[feeds.Disk] = []
        try:
            self._record('starting its block jobs')
            for name, target in self.targets.items():
                source = self.stream.sources[name]
                size = domain.blockInfo(target)[0]
                if size > source.size:
                    raise transfer.CopyFailed(f'{name} has changed its size')
                disks.append(feeds.Disk(feed, name, size))
                sink = nbd_sink.Sink(disks[-1], feed.fail)
                sinks.callback(sink.hang_up)
                path = os.path.join(
                    self.guest.directory, _SOCKET.format(secrets.token_hex(4))
                )
                give = functools.partial(self.give, path)
                allowed = sinks.enter_context(source.in_use())
                with sink.listening(path, give) as xml:
                    jobs.start(target, xml, allowed=allowed)
                feed.polled()
        except (libvirt.libvirtError, OSError, exceptions.Error) as error:
            feed.check()
            # No write gets through after this.
            feed.fail(error)
            failure: type[exceptions.Error] = Unusable
            if not all(disk.is_blank for disk in disks):
                failure = transfer.CopyFailed
            raise failure(f'QEMU cannot copy the disks: {error}') from error

    def _send_read_only(self, feed: feeds.Feed, jobs: block_jobs.Copy) -> None:
        """libvirt copies no such disk, but nothing changes it either."""
        send = functools.partial(
            feed.call, feed.destination.write, meanwhile=jobs.follow
        )

        def check() -> None:
            jobs.follow()

        for name in self.stream.sources.keys() - self.targets.keys():
            self.stream.send(name, check, send)

    def _flush(
        self, feed: feeds.Feed, meanwhile: Callable[[], object] = lambda: None
    ) -> None:
        for name in self.stream.sources:
            feed.call(feed.destination.flush, name, meanwhile=meanwhile)

    def _stop(self, feed: feeds.Feed, jobs: block_jobs.Copy) -> None:
        """Leave the guest paused, after a clean shutdown if it obeys."""
        libvirt, domain = self.guest.libvirt, self.guest.domain
        # A power-off freezes QEMU until its open requests are answered, which
        # a slow target must be given the time for.
        feed.stopped = True
        if _is_paused(self.guest):
            return

        def poll() -> None:
            self._copied()
            feed.polled()

        self._record(
            'shutting the guest down', resume=True, timeout=self.timeout
        )
        with shutdown.Shutdown(libvirt, domain) as button:
            # A guest that is slowed might not finish in time.
            jobs.lift()
            if not button.ask(self.timeout, self.interval, poll):
                LOG.info('Server %s has not shut down.', domain.UUIDString())
                self._pause(jobs)
            for _ in range(_SHUTDOWNS):
                if not button.has_booted_again():
                    return
                self._record('shutting the guest down again')
                button.resume()
                seconds = self.timeout + _BOOT_SECONDS
                if not button.ask(seconds, self.interval, poll):
                    break
        raise transfer.CopyFailed(
            'The guest booted again before it could be paused; try again when '
            'the host is less busy, or stop the server first'
        )

    def _catch_up(self, jobs: block_jobs.Copy) -> bool:
        """Tell whether little is left. If not, the guest cannot be caught."""
        size = sum(self.stream.sources[name].size for name in self.targets)
        while not jobs.follow():
            if self._copied() > _MOST_PASSES * size:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def _copied(self) -> int:
        libvirt, domain = self.guest.libvirt, self.guest.domain
        return sum(
            block_jobs.BlockJob(libvirt, domain, target).progress()[0]
            for target in self.targets.values()
        )

    def _pause(self, jobs: block_jobs.Copy) -> None:
        while self._catch_up(jobs):
            with contextlib.suppress(block_jobs.Late):
                jobs.pause()
                return
        self.guest.domain.suspend()

    def _record(self, step: str, **changes: Any) -> None:
        self._note = dataclasses.replace(self._note, **changes)
        precopy_note.save(self.guest.directory, self._note)
        uuid = self.guest.domain.UUIDString()
        LOG.info('The copy of server %s is %s.', uuid, step)


def restore(guest: Guest, cancelled: Callable[[], bool] = bool) -> None:
    """Undo what a copy has done to a domain. It can be repeated.

    The guest then runs on as before the move, or it is off and can be started.

    :param cancelled: tells whether the server is being deleted.
    """
    libvirt, domain = guest.libvirt, guest.domain
    note = precopy_note.load(guest.directory)
    if note is None:
        return
    if note.pivoting:
        # A libvirtd that was killed may have missed the pivot. A running
        # guest, or a definition with no sink, may be newer than the note.
        if _is_paused(guest) or (
            domain.isActive() and _has_copies(domain.XMLDesc(0))
        ):
            domain.destroy()
        if _has_copies(domain.XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE)):
            domain.connect().defineXML(note.xml)
    if domain.isActive():
        disks = ElementTree.fromstring(domain.XMLDesc(0))
        for target in disks.iterfind('devices/disk[@device="disk"]/target'):
            job = block_jobs.BlockJob(libvirt, domain, target.attrib['dev'])
            if not job.cancel():
                raise transfer.CopyFailed(
                    f'The block job of {job.disk} has not ended yet'
                )
        if shutdown.restarts(domain):
            if not _is_paused(guest):
                # A guest that is on its way down must come up again.
                retry.until(cancelled, note.timeout, _POLL_SECONDS)
            shutdown.set_restart(libvirt, domain, False)
        if note.resume and _is_paused(guest):
            domain.resume()
    sockets = os.path.join(glob.escape(guest.directory), _SOCKET.format('*'))
    for path in glob.glob(sockets):
        os.unlink(path)
    precopy_note.remove(guest.directory)


def _is_paused(guest: Guest) -> bool:
    return bool(guest.domain.state()[0] == guest.libvirt.VIR_DOMAIN_PAUSED)


def _has_copies(xml: str) -> bool:
    """Tell whether a disk has a sink as its source, or is copied to one."""
    sources = f'devices/disk//source[@name="{nbd_sink.EXPORT}"]'
    return ElementTree.fromstring(xml).find(sources) is not None
