"""The one runner of QEMU's block jobs, for moves and for snapshots."""

from collections.abc import Callable
import dataclasses
import time
from typing import Any
from xml.etree import ElementTree

_POLL_SECONDS = 0.05


@dataclasses.dataclass(frozen=True)
class BlockJob:
    """A copy of a running guest's disk, which follows the guest's writes.

    Start it, wait until it is in step, and then pivot it or end it.
    """

    libvirt: Any
    domain: Any
    #: The disk's name in its domain, such as ``vda``.
    disk: str
    #: Makes each call to libvirt. Nova's own handles need no help.
    call: Callable[..., Any] = lambda function, *args: function(*args)

    def start(
        self, target_xml: str, rate: int | None = None, in_path: bool = False
    ) -> None:
        """:param in_path: each write of the guest waits for the target."""
        libvirt = self.libvirt
        self.call(
            self.domain.blockCopy,
            self.disk,
            target_xml,
            {libvirt.VIR_DOMAIN_BLOCK_COPY_BANDWIDTH: rate or 0},
            libvirt.VIR_DOMAIN_BLOCK_COPY_REUSE_EXT
            | libvirt.VIR_DOMAIN_BLOCK_COPY_TRANSIENT_JOB
            | libvirt.VIR_DOMAIN_BLOCK_COPY_SYNCHRONOUS_WRITES * in_path,
        )

    def wait(self, check: Callable[[], object]) -> None:
        """Return when the job is in step, or has failed and is gone."""
        while self.is_copying():
            check()
            time.sleep(_POLL_SECONDS)

    def is_copying(self) -> bool:
        root = ElementTree.fromstring(self.call(self.domain.XMLDesc, 0))
        job = root.find(f'devices/disk/target[@dev="{self.disk}"]/../mirror')
        return job is not None and job.get('ready') != 'yes'

    def exists(self) -> bool:
        return bool(self.call(self.domain.blockJobInfo, self.disk, 0))

    def copied(self, size: int) -> int:
        """Return how many of the disk's bytes are on the target."""
        job = self.call(self.domain.blockJobInfo, self.disk, 0)
        # libvirt says "0 of 1" until QEMU has sized the job up.
        left = job['end'] - job['cur'] if job and job['end'] > 1 else size
        return max(size - left, 0)

    def pivot(self) -> None:
        """Switch the guest to the target."""
        self._abort(self.libvirt.VIR_DOMAIN_BLOCK_JOB_ABORT_PIVOT)

    def end(self) -> None:
        """Keep the guest on its disk. A job in step copies its last writes."""
        self._abort(0)

    def cancel(self) -> None:
        """Ask the job to end, and do not wait for that."""
        self._abort(self.libvirt.VIR_DOMAIN_BLOCK_JOB_ABORT_ASYNC)

    def _abort(self, flags: int) -> None:
        self.call(self.domain.blockJobAbort, self.disk, flags)
