"""nova-compute's watch for moves whose command was killed.

Such a move may have left its guest paused, so this cannot wait for the
periodic task.
"""

import contextlib
import logging
import threading
import time

from nova_serials import exceptions
from nova_serials.moves.drives import recovery
from nova_serials.volumes import api

LOG = logging.getLogger(__name__)

WATCH_SECONDS = 2.0
_LONGEST_PAUSE = 60


class Sweeper:
    def __init__(self, volumes: api.Volumes) -> None:
        self._volumes = volumes
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        # Of each move that cannot be ended: since when, and the next try.
        self._stuck: dict[str, tuple[float, float]] = {}

    def start(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._watch, daemon=True)
            self._thread.start()

    def stop(self) -> None:
        self._stopping.set()

    def _watch(self) -> None:
        while not self._stopping.wait(WATCH_SECONDS):
            # The periodic task reports a record that cannot be read.
            with contextlib.suppress(exceptions.Error):
                self._sweep()

    def _sweep(self) -> None:
        now = time.monotonic()
        stuck = {n: at for n, at in self._stuck.items() if at[1] > now}
        for name, why in recovery.recover_interrupted(
            self._volumes, list(stuck)
        ):
            if name not in self._stuck:
                LOG.error('Cannot end the move of volume %s: %s', name, why)
            since, _ = self._stuck.get(name, (now, now))
            stuck[name] = since, now + min((now - since) / 2, _LONGEST_PAUSE)
        self._stuck = stuck
