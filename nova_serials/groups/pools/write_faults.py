"""Finding out that a drive fails writes, though it can still be read.

Such a drive is noted in the host's record as failing. From then on nothing is
written to it, until the operator has it tested again.
"""

from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Iterable
from collections.abc import Iterator
import contextlib
import errno
import logging
import os
from typing import TypeVar

from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups.reading import progress
from nova_serials.groups.reading import survey
from nova_serials.host import process
from nova_serials.host import retry
from nova_serials.host.devices import blockio
from nova_serials.host.devices import kernel_log

LOG = logging.getLogger(__name__)

_T = TypeVar('_T')
# What the kernel makes of a drive's own complaints.
_FROM_THE_DRIVE = (errno.EIO, errno.ENODATA, errno.EREMOTEIO, errno.EILSEQ)
# No volume has these bytes, and they change only under the host's lock.
_HEAD = 4096
# Each attempt that fails closes one drive.
_ATTEMPTS = 32


class WriteFailed(errors.Unavailable):
    """A drive is failing, and the change was not made."""

    @classmethod
    def of(cls, drive: model.Drive) -> 'WriteFailed':
        return cls(f'Drive {drive.disk} {model.FAILING}')


def refuse(group: model.Group, drives: Collection[str]) -> None:
    for drive in group.failing_among(drives):
        raise WriteFailed.of(drive)


def elsewhere(action: Callable[[], _T]) -> _T:
    """Repeat an action that chooses its drives, if it finds one failing."""
    return retry.call(action, WriteFailed, attempts=_ATTEMPTS)


def takes_writes(drive: model.Drive) -> bool:
    """Write a drive's first bytes back as they are, under the host's lock."""
    try:
        with blockio.opened(str(drive.disk), os.O_RDWR) as descriptor:
            blockio.write(descriptor, 0, blockio.read(descriptor, 0, _HEAD))
    except OSError as error:
        return error.errno not in (*_FROM_THE_DRIVE, errno.ENOSPC)
    finally:
        process.settle()
    return True


def find_out(
    view: survey.Survey, drives: Collection[str], error: object = None
) -> list[model.Drive]:
    """Note which of these drives fail writes, and return those.

    The caller holds the host's lock, and has read them since the ``error``.
    One that cannot be read either is no longer among the group's disks.
    """
    code = getattr(error, 'errno', None)
    certain = len(drives) == 1 and code in _FROM_THE_DRIVE
    failing = []
    for group in view.groups:
        for drive in group.devices:
            if (
                drive.id in drives
                and drive.disk
                and not drive.problem
                and (certain or not takes_writes(drive))
            ):
                LOG.warning('%s', WriteFailed.of(drive))
                view.note_failing(group, drive.id)
                failing.append(drive)
    if failing:
        # So that nova-compute reports the group's room at once.
        progress.note_retired(view.settings.lock_path)
    return failing


def logged(lock_path: str, groups: Iterable[model.Group]) -> list[str]:
    """Return the drives on which a write of QEMU's or md's has just failed."""
    names = kernel_log.failed_writes(lock_path)
    return [
        drive.id
        for group in groups
        for drive in group.drives
        if drive.disk
        and not drive.problem
        and os.path.basename(os.path.realpath(drive.disk)) in names
    ]


@contextlib.contextmanager
def watching(
    view: survey.Survey, drives: Collection[str], locked: bool = False
) -> Iterator[None]:
    """Raise ``WriteFailed`` if the block fails through one of these drives."""
    try:
        yield
    except (OSError, process.HostError) as error:
        with contextlib.nullcontext() if locked else view.locked():
            if locked:
                view.read()
            failing = find_out(view, drives, error)
        if failing:
            raise WriteFailed.of(failing[0]) from error
        raise
