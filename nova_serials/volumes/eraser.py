"""nova-compute's eraser: a thread for each drive or shared group with work.

All that it knows is on the drives, so after a restart it continues where it
last recorded its progress.
"""

from collections.abc import Callable
import contextlib
import functools
import logging
import threading

from nova_serials import exceptions
from nova_serials.groups import model
from nova_serials.groups.pools import drive_eraser
from nova_serials.host import threads
from nova_serials.volumes import api
from nova_serials.volumes import overview as overviews
from nova_serials.volumes import shared

LOG = logging.getLogger(__name__)

_STOP_SECONDS = 20
_WATCH_SECONDS = 3


class Eraser:
    """:param changed: called when an erase has changed a group's room."""

    def __init__(
        self, volumes: api.Volumes, changed: Callable[[], None]
    ) -> None:
        self._volumes = volumes
        self._changed = changed
        self._jobs = threads.Jobs()
        # They record no progress, so a stop does not wait for them.
        self._removals = threads.Jobs()
        self._stopping = threading.Event()
        self._watcher: threading.Thread | None = None
        self._last_retired = 0

    def notice(self, overview: overviews.Overview) -> None:
        """Start on the drives that have something to erase."""
        self._last_retired = max(self._last_retired, overview.last_retired)
        if self._watcher is None:
            self._watcher = threading.Thread(target=self._watch, daemon=True)
            self._watcher.start()
        drives = {backlog.drive for backlog in overview.backlogs}
        # A kill may come between a volume's last step and its removal.
        drives.update(
            volume.drives[0]
            for group in overview.groups
            for volume in group.volumes
            if volume.state == model.ERASING and volume.drives
        )
        for drive in () if self._stopping.is_set() else drives:
            job = functools.partial(self._erase, drive)
            self._jobs.request(f'erase drive {drive}', job)
        for group in () if self._stopping.is_set() else overview.groups:
            if group.stock.to_remove:
                job = functools.partial(self._reclaim, group.name)
                self._removals.request(f'reclaim group {group.name}', job)

    def stop(self) -> None:
        """Record how far each erase has come, and end it."""
        self._stopping.set()
        if self._watcher:
            # The helper may have got the same signal as the service.
            with contextlib.suppress(exceptions.Error):
                self._volumes.stop_erasing()
        if not self._jobs.wait(_STOP_SECONDS):
            LOG.warning('An erase does not stop; look for a hung drive.')

    def _watch(self) -> None:
        """Notice what others have retired, and drives that begin to fail."""
        while not self._stopping.wait(_WATCH_SECONDS):
            # The periodic task reports the failure, and finds the volumes.
            with contextlib.suppress(exceptions.Error):
                self._volumes.test_logged_drives()
                if (last := self._volumes.last_retired()) > self._last_retired:
                    self._last_retired = last
                    self._changed()

    def _reclaim(self, group: str) -> None:
        reclaim = self._volumes.shared.reclaim
        shared.until_closed(
            lambda: self._stopping.is_set() or not reclaim(group)
        )

    def _erase(self, drive: str) -> None:
        unreported = False

        def take_turn(seconds: float) -> drive_eraser.Outcome:
            nonlocal unreported
            outcome = self._volumes.erase_for(drive, seconds)
            if outcome is drive_eraser.Outcome.ADVANCED:
                unreported = True
            elif outcome is drive_eraser.Outcome.FREED or unreported:
                unreported = False
                self._changed()
            return outcome

        drive_eraser.take_turns(take_turn, self._stopping)
