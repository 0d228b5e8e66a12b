"""Erasing what is retired under one name, for a caller that waits."""

from collections.abc import Callable
import logging
import time

from nova_serials.groups import model
from nova_serials.groups.pools import kinds
from nova_serials.groups.pools import pool as pools
from nova_serials.groups.pools import write_faults
from nova_serials.groups.reading import survey

LOG = logging.getLogger(__name__)


def finish(
    view: survey.Survey,
    name: str,
    wait: bool = True,
    on_step: Callable[[int], object] = int,
) -> None:
    """Erase and free all that is retired under a name.

    Without ``wait``, it is left to whoever else is at it. What is on a failing
    drive stays.
    """
    if not wait and view.names.is_locked(name):
        LOG.info('Another process is erasing volume %s', name)
        return
    began = time.monotonic()
    while True:
        with view.names.erasing(name, wait=True):
            with view.locked(name):
                found = _next_of(view, name)
            if found is None:
                return
            pool, volume = kinds.pool(view, found[0]), found[1]
            seconds = pools.turn_length(time.monotonic() - began)
            turn = pools.Turn(seconds, on_step=on_step)
            try:
                freed = pool.reclaim(volume, turn)
            except write_faults.WriteFailed:
                pool.warn_if_unerasable(volume)
                continue
            if freed and not _erasing(view, name):
                return


def _erasing(view: survey.Survey, name: str) -> list[survey.Found]:
    return [f for f in view.named(name) if f[1].state == model.ERASING]


def _next_of(view: survey.Survey, name: str) -> survey.Found | None:
    for group, volume in _erasing(view, name):
        pool = kinds.pool(view, group)
        if not pool.has_drives_of(volume):
            pool.dissolve(volume)
        elif not volume.unerasable:
            return group, volume
    return None
