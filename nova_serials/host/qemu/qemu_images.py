"""Naming a disk to QEMU's tools, and making one that LUKS encrypts.

A passphrase reaches a tool in a file that is only in memory. Ceph's key
does not reach it from us: it reads the keyring that ceph.conf names.
"""

from collections.abc import Callable
from collections.abc import Container
from collections.abc import Generator
from collections.abc import Iterator
from collections.abc import Mapping
from collections.abc import Sequence
import contextlib
import dataclasses
import fcntl
import json
import os
import re
import subprocess
from typing import Any
from typing import NamedTuple

from nova_serials.host import process
from nova_serials.host import retry
from nova_serials.host.qemu.access import CEPH_LIMITS
from nova_serials.host.qemu.access import Access
from nova_serials.host.qemu.access import Kind

#: The unit in which an encrypted image gives out its room.
CLUSTER = 64 << 10
#: How long a tool waits for one answer of Ceph. A silent OSD is found and
#: replaced in less.
CEPH_SECONDS = 90

_DRIVERS = {Kind.BLOCK: 'host_device', Kind.FILE: 'file'}
_SECRET = 'key'
_TABLES = f'compat=1.1,cluster_size={CLUSTER},refcount_bits=16'
_CREATE_OPTIONS = (
    f'{_TABLES},encrypt.format=luks,'
    'encrypt.cipher-alg=aes-256,encrypt.cipher-mode=xts,'
    # Before QEMU 10, the timing of the key derivation fails if its first round
    # ends within one tick of the kernel's clock, as SHA-256 in hardware does.
    'encrypt.hash-alg=sha512,'
    # A random passphrase needs no slow derivation.
    f'encrypt.iter-time=1,encrypt.key-secret={_SECRET}'
)
# qemu-nbd gets its socket as descriptor 3.
_LOWEST_DESCRIPTOR = 10
# An exit code of "qemu-img check".
_HAS_LEAKS = 3
_END_SECONDS = 10


@dataclasses.dataclass(frozen=True)
class Image:
    """Its options name all that a tool may open, so none guesses a format."""

    options: Mapping[str, Any]
    #: What the tool must be given beside the name, and must inherit.
    arguments: Sequence[str] = ()
    descriptors: Sequence[int] = ()
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    #: What serves it joins writes, so they should come in order.
    in_order: bool = False

    @property
    def name(self) -> str:
        return f'json:{json.dumps(self.options)}'

    @property
    def format(self) -> str:
        return str(self.options['driver'])

    @property
    def is_remote(self) -> bool:
        """Tell one that is fast only with many requests at once."""
        driver = self.options['file']['driver']
        return driver in ('rbd', 'nbd') and not self.in_order

    def run(self, argv: Sequence[str], harmless: Container[int] = ()) -> str:
        return process.run(
            argv, None, self.descriptors, self.environment, harmless
        )


NO_IMAGE = Image({})


class Usage(NamedTuple):
    """How a qcow2 image lies in its volume."""

    #: The bytes that its guest sees.
    size: int
    #: The byte behind its last cluster.
    end: int
    #: The number of the guest's clusters that have no place yet.
    unplaced: int


@contextlib.contextmanager
def opened(
    access: Access, passphrase: Callable[[str], str]
) -> Iterator[Image]:
    """:param passphrase: gets the name of the secret, if there is one."""
    options: dict[str, Any] = {'driver': access.format, 'file': _file(access)}
    environment = _for_ceph() if access.shared else {}
    if not access.secret:
        yield Image(options, environment=environment)
        return
    options['backing'] = None
    options['encrypt'] = {'format': 'luks', 'key-secret': _SECRET}
    with in_memory(passphrase(access.secret).encode()) as key:
        yield Image(options, _secret_arguments(key), (key,), environment)


def _file(access: Access) -> dict[str, Any]:
    if not (cluster := access.cluster):
        return {
            'driver': _DRIVERS[access.kind],
            'filename': access.place,
            'cache': {'direct': True},
        }
    pool, _, image = access.place.partition('/')
    given = {'conf': cluster.conf, 'user': cluster.user}
    return {'driver': 'rbd', 'pool': pool, 'image': image} | {
        key: value for key, value in given.items() if value
    }


def _for_ceph() -> dict[str, str]:
    """These override ceph.conf, where a time limit would fail a guest."""
    options = {
        **dict.fromkeys(CEPH_LIMITS, CEPH_SECONDS),
        # A tool that asks for a cache gets one that only keeps many writes on
        # their way. A flush reports their errors, and no read comes from it.
        'rbd_cache_policy': 'writearound',
        'rbd_cache_writethrough_until_flush': 'false',
    }
    return {'CEPH_ARGS': ' '.join(f'--{k}={v}' for k, v in options.items())}


def new_plain(size: int) -> bytes:
    """Return a qcow2 image of zeros."""
    with in_memory(b'') as head:
        argv = ['qemu-img', 'create', '-f', 'qcow2', '-o', _TABLES]
        process.run([*argv, f'/dev/fd/{head}', str(size)], descriptors=[head])
        return os.pread(head, os.fstat(head).st_size, 0)


def new_encrypted(size: int, passphrase: str) -> bytes:
    """Return the first bytes of a disk of zeros, with a new random key.

    What follows them is never read before it is written.
    """
    with in_memory(passphrase.encode()) as key, in_memory(b'') as head:
        argv = [
            *('qemu-img', 'create', *_secret_arguments(key), '-f', 'qcow2'),
            *('-o', _CREATE_OPTIONS, f'/dev/fd/{head}', str(size)),
        ]
        # On a slow clock, that timing can still fail now and then.
        retry.call(
            lambda: process.run(argv, descriptors=(key, head)),
            process.HostError,
            when=lambda error: 'accurate CPU usage' in str(error),
            attempts=10,
        )
        return os.pread(head, os.fstat(head).st_size, 0)


def unlocks(access: Access, passphrase: Callable[[str], str]) -> bool:
    """Try a passphrase. It writes nothing, and a guest may have the disk."""
    with opened(access, passphrase) as image:
        try:
            _report(image, 'map', '--force-share', '--max-length=512')
        except process.HostError as error:
            if 'Invalid password' not in str(error):
                raise
            return False
    return True


def free_leaks(image: Image) -> Usage:
    """Take back the clusters that writes had got when their QEMU died."""
    return _usage(_report(image, 'check', '--repair=leaks'))


def usage(image: Image) -> Usage:
    """It writes nothing, and counts leaked clusters as taken."""
    return _usage(_report(image, 'check', harmless=[_HAS_LEAKS]))


def _usage(found: Any) -> Usage:
    total, placed = found['total-clusters'], found.get('allocated-clusters', 0)
    return Usage(total * CLUSTER, found['image-end-offset'], total - placed)


def grow(image: Image, size: int) -> None:
    """Let an image's guest see more. The tool refuses to make it smaller."""
    argv = [
        *('qemu-img', 'resize', *image.arguments, '-f', image.format),
        *(image.name, str(size)),
    ]
    image.run(argv)


def zero_clusters(image: Image) -> Iterator[int]:
    """Return where the guest has a cluster that holds no data."""
    spans = _report(image, 'map')
    return (
        offset
        for span in spans
        if span['zero'] and not span['data']
        for offset in range(
            span['start'], span['start'] + span['length'], CLUSTER
        )
    )


def holes(image: Image) -> Generator[range, None, None]:
    """Yield ranges of zeros as the tool finds them, so memory stays flat.

    If it fails, there are no more, and the reader learns why.
    """
    with subprocess.Popen(
        _reporting(image, 'map', '--force-share'),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        pass_fds=image.descriptors,
        env={**os.environ, **image.environment},
    ) as tool:
        try:
            for line in tool.stdout or ():
                # Each line has one span.
                if found := re.search(rb'{.*}', line):
                    span = json.loads(found[0])
                    if span['zero'] and not span['data']:
                        start = span['start']
                        yield range(start, start + span['length'])
        finally:
            # Ceph would count a killed one as a user for a while.
            if not retry.until(lambda: tool.poll() is not None, _END_SECONDS):
                tool.kill()


def holds_data(image: Image) -> bool:
    """It writes nothing, and a guest may have the disk."""
    return any(span['data'] for span in _report(image, 'map', '--force-share'))


def _report(image: Image, *command: str, harmless: Container[int] = ()) -> Any:
    return json.loads(image.run(_reporting(image, *command), harmless))


def _reporting(image: Image, *command: str) -> list[str]:
    return [
        *('qemu-img', *command, *image.arguments, '--output=json'),
        *('-f', image.format, image.name),
    ]


def fill(image: Image, source: str, source_format: str) -> None:
    """Copy a file into a disk of zeros, which keeps its size and its room."""
    # qemu-img ignores a failure of its last flush, and on Ceph a time limit
    # can cause one. So each write is stored before it counts as done.
    writes = ('directsync', '-W', '-m', '16') if image.is_remote else ('none',)
    argv = [
        *('qemu-img', 'convert', *image.arguments, '-n', '--target-is-zero'),
        *('-t', *writes, '-f', source_format, '-O', image.format),
        *(source, image.name),
    ]
    image.run(argv)


def _secret_arguments(key: int) -> tuple[str, str]:
    return '--object', f'secret,id={_SECRET},file=/dev/fd/{key}'


@contextlib.contextmanager
def in_memory(data: bytes) -> Iterator[int]:
    """Yield the descriptor of a file for a tool, which no drive holds."""
    first = os.memfd_create('nova-serials')
    try:
        os.write(first, data)
        descriptor = fcntl.fcntl(
            first, fcntl.F_DUPFD_CLOEXEC, _LOWEST_DESCRIPTOR
        )
    finally:
        os.close(first)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
