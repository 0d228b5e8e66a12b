"""A device in memory, for a tool that insists on writing to a bad drive."""

from collections.abc import Iterator
import contextlib
import os

from nova_serials.host.devices import blockio


@contextlib.contextmanager
def of(path: str, size: int, sector: int, head: int) -> Iterator[str]:
    """Yield a device of this size, with a copy of a drive's first bytes."""
    with contextlib.ExitStack() as stack:
        memory = os.memfd_create('nova-serials')
        stack.callback(os.close, memory)
        os.ftruncate(memory, size)
        with blockio.opened(path) as descriptor:
            data = blockio.read(descriptor, 0, head)
        loop, keeper = blockio.looped(f'/dev/fd/{memory}', sector, [memory])
        stack.callback(os.close, keeper)
        # Only now, so that no second drive with this label can stay behind.
        os.pwrite(memory, data, 0)
        stack.callback(os.ftruncate, memory, 0)
        yield loop
