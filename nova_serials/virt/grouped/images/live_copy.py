"""Copying a running guest's disk into a qcow2 file, without its zeros.

QEMU cannot tell which parts of a block device are unused, and does not look
for zeros in a guest's disk. So the copy goes through qemu-nbd, which does.
The guest's own writes never wait for it, nor fail with it.
"""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import importlib
import json
import os
import socket
from typing import Any

from lxml import etree
from nova import exception
from nova.virt.libvirt import guest as libvirt_guest
from oslo_concurrency import processutils

from nova_serials import exceptions
from nova_serials.host import retry
from nova_serials.host import threads
from nova_serials.host import throttle
from nova_serials.host.qemu import block_jobs
from nova_serials.host.qemu import nbd
from nova_serials.host.qemu import scratch as scratches
from nova_serials.host.qemu import write_limits

# The longest path that fits in a socket's address.
_MAX_SOCKET_PATH = 107
_EVENT_SECONDS = 60
_ATTEMPTS = 5


class CopyFailed(exceptions.Error):
    def __init__(self) -> None:
        super().__init__(
            'QEMU could not copy the root disk for the snapshot. An operator '
            "can find the cause in libvirt's log and the kernel's"
        )


def copy(
    guest: Any,
    source: str,
    path: str,
    socket_path: str,
    scratch: scratches.Scratch,
    frozen: Callable[[], contextlib.AbstractContextManager[None]],
    allowed: throttle.Throttle,
) -> None:
    """Make ``path`` hold the disk as it was at a moment inside ``frozen``."""
    (target,) = (
        disk.target_dev
        for disk in guest.get_all_disks()
        if source in (disk.source_path, f'rbd:{disk.source_name}')
    )
    libvirt = libvirt_guest.libvirt
    # A copy may be left from a nova-compute that was killed.
    block_jobs.BlockJob(libvirt, guest._domain, target).cancel()
    size, _, _ = guest._domain.blockInfo(target)
    processutils.execute('qemu-img', 'create', '-f', 'qcow2', path, size)
    confined = is_confined(guest.get_xml_desc())
    with (
        _serving(path, socket_path, scratch, confined) as (
            server,
            destination,
        ),
        _outcome(guest._domain, target) as succeeded,
        block_jobs.Copy(
            libvirt, guest._domain, check=lambda: scratch.check(server)
        ) as job,
    ):

        def finish() -> None:
            job.wait()
            with frozen():
                job.end()

        try:
            job.start(target, destination, allowed=allowed)
            retry.call(finish, block_jobs.Late, attempts=_ATTEMPTS)
        except (block_jobs.Failed, block_jobs.Late) as error:
            scratch.check(server)
            raise CopyFailed() from error
        scratch.check(server)
        if not succeeded():
            raise CopyFailed()
        # It ends when QEMU has let go, and only then is the file whole.
        scratch.wait(server)


def put_limits_back(host: Any) -> None:
    """Free the guests that a killed nova-compute had slowed for a copy."""
    for guest in host.list_guests():
        with contextlib.suppress(libvirt_guest.libvirt.libvirtError):
            _put_back(guest)


def free(host: Any, instance: Any) -> bool:
    """Put a guest's limits back, and tell whether libvirt has answered."""
    try:
        _put_back(host.get_guest(instance))
    except exception.InstanceNotFound:
        pass
    except (libvirt_guest.libvirt.libvirtError, exception.NovaException):
        return False
    return True


def _put_back(guest: Any) -> None:
    for disk in write_limits.lowered_disks(guest.get_xml_desc()):
        job = block_jobs.BlockJob(libvirt_guest.libvirt, guest._domain, disk)
        job.limit.restore(has_job=job.exists())


@contextlib.contextmanager
def _outcome(domain: Any, target: str) -> Iterator[Callable[[], bool]]:
    """Yield a way to learn whether a disk's copy ended without an error.

    Ending the job copies the guest's last writes. libvirt reports the same
    whether that works or fails, so QEMU's own event is read.
    """
    libvirt_qemu = importlib.import_module('libvirt_qemu')
    connection = domain.connect()
    endings: list[dict[str, Any]] = []

    def note(*event: Any) -> None:
        # This runs in a native thread, which must take no green lock.
        *_, details, _opaque = event
        ending = json.loads(details)
        if ending['device'].startswith(f'copy-{target}-'):
            endings.append(ending)

    def succeeded() -> bool:
        retry.until(lambda: endings, _EVENT_SECONDS, scratches.POLL_SECONDS)
        return bool(endings) and not any('error' in each for each in endings)

    callback = threads.offload(
        libvirt_qemu.qemuMonitorEventRegister,
        *(connection, domain, 'BLOCK_JOB_COMPLETED', note, None),
    )
    try:
        yield succeeded
    finally:
        with contextlib.suppress(libvirt_guest.libvirt.libvirtError):
            threads.offload(
                libvirt_qemu.qemuMonitorEventDeregister, connection, callback
            )


def is_confined(domain_xml: str) -> bool:
    labels = 'seclabel[@model="apparmor" or @model="selinux"]/label'
    return bool(etree.fromstring(domain_xml).xpath(labels))


@contextlib.contextmanager
def _serving(
    path: str, socket_path: str, scratch: scratches.Scratch, confined: bool
) -> Iterator[tuple[scratches.Writer, str]]:
    """Yield the server, and the XML of a disk that it serves.

    It admits one client, once. Whoever comes before QEMU finds an empty file
    and makes the snapshot fail, and nobody is admitted after QEMU.
    """
    argv = [
        *(*nbd.ON_STDIN, '--format=qcow2'),
        *('--shared=1', '--discard=unmap', '--detect-zeroes=unmap', path),
    ]
    listener, address = _listen(socket_path, confined)
    with contextlib.ExitStack() as stack:
        # Only the server keeps it open, or QEMU could wait for a dead one.
        with listener:
            server = stack.enter_context(
                scratch.writing(argv, path, stdin=listener.fileno())
            )
        disk = etree.Element('disk', type='network')
        etree.SubElement(disk, 'driver', type='raw')
        source = etree.SubElement(disk, 'source', protocol='nbd')
        etree.SubElement(source, 'host', address)
        yield server, etree.tostring(disk, encoding='unicode')


def _listen(path: str, confined: bool) -> tuple[socket.socket, dict[str, str]]:
    # libvirt's AppArmor and SELinux rules let QEMU use TCP, and no socket file
    # of ours.
    if confined or len(os.fsencode(path)) > _MAX_SOCKET_PATH:
        listener = socket.create_server(('127.0.0.1', 0))
        name, port = listener.getsockname()
        return listener, {'name': name, 'port': str(port)}
    listener = socket.create_server(path, family=socket.AF_UNIX)
    # QEMU runs as another user.
    os.chmod(path, 0o666)
    return listener, {'transport': 'unix', 'socket': path}
