"""The source's part of a live migration, while its nova-compute lives.

Nova's monitor only guesses how the migration ended: to it a crashed guest has
moved, and a silent libvirt has failed. So it is left to watch, and the end is
chosen here, from the result of libvirt's call. Whatever that leaves in doubt
goes to the recoverer.
"""

from collections.abc import Callable
import contextlib
import threading
from typing import Any

from nova.virt.libvirt import guest as libvirt_guest
from oslo_log import log as logging

from nova_serials import exceptions
from nova_serials.moves.hosts.journal import Entry
from nova_serials.moves.hosts.live_plans import Guest
from nova_serials.moves.move import Cancelled
from nova_serials.moves.move import Move
from nova_serials.moves.move import Qemu
from nova_serials.moves.move import State
from nova_serials.virt.grouped.live import live_facts
from nova_serials.virt.grouped.live import live_guest
from nova_serials.virt.grouped.live import live_recovery
from nova_serials.virt.grouped.moving import following

LOG = logging.getLogger(__name__)

End = Callable[..., None]

_ABORTED = 78  # VIR_ERR_OPERATION_ABORTED


class Failed(Exception):
    """It ends Nova's monitor, which a failed post-copy would keep for ever."""


class Departure:
    """What Nova's two threads of one live migration tell each other."""

    def __init__(
        self,
        driver: Any,
        recovery: live_recovery.LiveRecovery,
        entry: Entry,
        data: Any,
    ) -> None:
        self._driver = driver
        self._journal = driver._journal
        self._recovery = recovery
        self.entry = entry
        self._data = data
        self.move = Move(
            entry.server,
            State.RESERVED,
            journal=self._journal.states(entry.migration),
        )
        #: Held while we send disks ourselves, and while libvirt is called.
        self.sending, self._working = threading.Lock(), threading.Lock()
        self._started = self._succeeded = self._unwatched = False
        self._error: Exception | None = None
        self._has_visitors = False
        #: Nova is cleaning up, but the destination has not confirmed yet.
        self.keeps_disks = False

    def work(
        self, send: Callable[[], None], migrate: Callable[[], None]
    ) -> None:
        """Nova would put the server in ERROR for anything that is raised."""
        with self._working:
            try:
                with self.sending:
                    self.check()
                    self._driver._shared_moves.invite(self.entry)
                    self.move.copy(Qemu())
                    send()
                self.check()
                self._started = True
                migrate()
                self._succeeded = True
            except Exception as error:
                if not self._started:
                    LOG.error(
                        'Cannot migrate live: %s',
                        error,
                        instance_uuid=self.entry.server,
                    )
                self._error = error
                if self._started and _lost_contact(error):
                    self._pause_if_resumed()

    def _pause_if_resumed(self) -> None:
        """Unanswered, libvirt resumes a guest that may run over there too."""
        server = self.entry.server
        if live_guest.look(self._driver, server, False).guest is Guest.RESUMED:
            host = self._driver._host
            with contextlib.suppress(libvirt_guest.libvirt.libvirtError):
                host.get_guest(live_guest.placeholder(server)).pause()
            self._journal.note(self.entry.migration, resumed=True)

    def watched(self, guest: Any) -> Any:
        """Return the guest for Nova's monitor."""
        departure = self

        class Watched:
            def __getattr__(self, name: str) -> Any:
                return getattr(guest, name)

            def get_job_info(self) -> Any:
                if departure._error:
                    raise Failed
                info = guest.get_job_info()
                # By then, the other QEMU has opened the disks.
                if info.data_processed:
                    departure._note_visitors()
                return info

        return Watched()

    def _note_visitors(self) -> None:
        if not self._has_visitors:
            self._has_visitors = True
            self._driver._shared_moves.note_visitors(self.entry)

    def end(
        self, context: Any, instance: Any, post: End, recover: End
    ) -> None:
        """Nova's monitor has returned, or has failed."""
        self._unwatched = True
        with self._working:
            seen = live_guest.look(self._driver, instance.uuid, False)
            if self._succeeded:
                with self.move:
                    self._finish(context, instance, post)
            elif self._never_left(seen.guest):
                with self.move:
                    self._undo(context, instance, recover, seen)
            else:
                self._driver._shared_moves.note_visitors(self.entry)

    def check(self) -> None:
        self.move.check()
        if self._unwatched:
            raise Cancelled('Nova has stopped watching the migration')

    def _never_left(self, guest: Guest) -> bool:
        if not self._started or guest is Guest.RUNNING:
            return True
        if self._error is None or _lost_contact(self._error):
            return False
        # Nova knows only that it has asked for post-copy.
        post_copy = self._data.migration.status == 'running (post-copy)'
        idle = guest in (Guest.PAUSED, Guest.STOPPED)
        return guest is Guest.RESUMED or (idle and not post_copy)

    def _finish(self, context: Any, instance: Any, post: End) -> None:
        entry = self.entry
        self.move.verify()
        with self.move.switch():
            pass  # QEMU has resumed the guest on the copies.
        with self.move.release():
            self.keeps_disks = True
            try:
                post(context, instance, entry.other_host, True, self._data)
            finally:
                self.keeps_disks = False
            self._recovery.erase_disks(entry)
        self._journal.remove(entry.migration)

    def _undo(
        self, context: Any, instance: Any, recover: End, seen: live_guest.Seen
    ) -> None:
        entry = self.entry
        self._journal.set(entry.migration, state=State.ABANDONED)
        if self.move.cancelled or live_facts.needs_start(
            instance.vm_state, seen
        ):
            # Nova's rollback would end the task with the guest still off.
            self._recovery.recall(context, instance, entry)
            return
        shared = self._driver._shared_moves
        # The rollback need not wait for a group that does not answer.
        with contextlib.suppress(exceptions.Error):
            shared.decide(entry, fence=False)
        compute = self._driver.virtapi._compute
        following.activate_ports(compute, context, instance)
        status = 'cancelled' if is_abort(self._error) else 'failed'
        recover(
            *(context, instance, entry.other_host, self._data),
            migration_status=status,
        )
        shared.decide(entry, fence=False)
        self._journal.remove(entry.migration)


def is_abort(error: Exception | None) -> bool:
    return isinstance(error, libvirt_guest.libvirt.libvirtError) and bool(
        error.get_error_code() == _ABORTED
    )


def _lost_contact(error: Exception) -> bool:
    """Tell whether one of the two libvirts has not said how it ended."""
    libvirt = libvirt_guest.libvirt
    return isinstance(error, libvirt.libvirtError) and (
        error.get_error_domain()
        in (libvirt.VIR_FROM_RPC, libvirt.VIR_FROM_REMOTE)
    )
