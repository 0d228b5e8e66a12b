"""Measuring a drive through a device or file that may be overwritten.

``qemu-img bench`` makes the load. It reports no latency, so the synchronous
writes are ours. Nothing is read that was not written first.
"""

from collections.abc import Callable
import dataclasses
import math
import mmap
import os
import re
import stat
import time

from nova_serials.host import process

#: What ``measure`` does, in order.
STEPS = (
    *('large writes', 'large reads', 'small writes', 'small reads'),
    'synchronous writes',
)
_SMALL, _SMALL_DEPTH = 4 << 10, 32
_LARGE, _LARGE_DEPTH = 1 << 20, 4
_SYNCHRONOUS = 8 << 10
_MOST_SAMPLES = 100_000
# Steps of this part of a span never come near each other soon.
_GOLDEN = 0.382
_MOST_REQUESTS = 1 << 30


@dataclasses.dataclass(frozen=True)
class Figures:
    """In a second, but for the last two."""

    read_iops: int
    write_iops: int
    read_bandwidth: int
    write_bandwidth: int
    #: Of a synchronous write of 8 KiB, in seconds.
    p99: float
    #: The bytes over which the small requests were scattered.
    span: int


@dataclasses.dataclass(frozen=True)
class _Load:
    descriptor: int
    span: int
    seconds: float

    def run(self, write: bool, size: int) -> tuple[float, int]:
        """Return the requests a second, and how many the last run made.

        The tool takes a count and no time, so the count grows until it fits.
        """
        count = _SMALL_DEPTH if size == _SMALL else _LARGE_DEPTH
        while True:
            took = max(self._once(write, size, count), 1e-3)
            if took > self.seconds / 2 or count == _MOST_REQUESTS:
                return count / took, count
            more = int(count * min(self.seconds / took, 16))
            count = min(more, _MOST_REQUESTS)

    def _once(self, write: bool, size: int, count: int) -> float:
        is_file = stat.S_ISREG(os.fstat(self.descriptor).st_mode)
        driver = 'file' if is_file else 'host_device'
        image = (
            f'driver=raw,size={self.span},file.driver={driver},'
            f'file.filename=/dev/fd/{self.descriptor}'
        )
        depth, step = _LARGE_DEPTH, size
        if size == _SMALL:
            depth, step = _SMALL_DEPTH, _stride(self.span // size) * size
        argv = [
            *('qemu-img', 'bench', '-t', 'none', '-i', 'native'),
            *('-c', str(count), '-d', str(depth)),
            *('-s', str(size), '-S', str(step)),
            *('-w', '--pattern=165') * write,
            *('--image-opts', image),
        ]
        said = process.run(argv, descriptors=[self.descriptor])
        if not (found := re.search(r'completed in ([0-9.]+) seconds', said)):
            raise process.HostError('qemu-img bench has reported no time')
        # What is only in the drive's cache is not written yet.
        began = time.monotonic()
        os.fdatasync(self.descriptor)
        return float(found[1]) + time.monotonic() - began


def _stride(blocks: int) -> int:
    """Return a step that comes to every block before it repeats one."""
    step = int(blocks * _GOLDEN)
    while math.gcd(step, blocks) != 1:
        step += 1
    return step


def _p99(descriptor: int, span: int, seconds: float) -> float:
    """Append to a log as etcd does, with ``fdatasync`` after each write."""
    times: list[float] = []
    end = time.monotonic() + seconds
    with mmap.mmap(-1, _SYNCHRONOUS) as data:
        data.write(os.urandom(_SYNCHRONOUS))
        while len(times) < _MOST_SAMPLES:
            began = time.monotonic()
            os.pwrite(descriptor, data, len(times) * _SYNCHRONOUS % span)
            os.fdatasync(descriptor)
            times.append(time.monotonic() - began)
            if began > end:
                break
    return sorted(times)[math.ceil(len(times) * 0.99) - 1]


def measure(
    descriptor: int, size: int, seconds: float, show: Callable[[str], None]
) -> Figures:
    """Load a drive in each way in turn.

    :param size: in whole MiB, and at most 4 GiB.
    :param seconds: about how long each load lasts.
    :param show: gets each of ``STEPS`` as it begins.
    """
    steps = iter(STEPS)
    load = _Load(descriptor, size, seconds)

    def run(write: bool, request: int) -> tuple[float, int]:
        show(next(steps))
        return load.run(write, request)

    large_writes, written = run(True, _LARGE)
    # A drive answers at once for what was never written.
    load = dataclasses.replace(load, span=min(size, written * _LARGE))
    large_reads, _ = run(False, _LARGE)
    small_writes, _ = run(True, _SMALL)
    small_reads, _ = run(False, _SMALL)
    show(next(steps))
    return Figures(
        *(int(small_reads), int(small_writes)),
        *(int(large_reads * _LARGE), int(large_writes * _LARGE)),
        _p99(descriptor, load.span, seconds),
        load.span,
    )
