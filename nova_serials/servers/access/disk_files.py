"""A server's disks that are files of Nova's, as the two ends of a copy."""

from collections.abc import Callable
from collections.abc import Iterator
from collections.abc import Mapping
import contextlib
import dataclasses
import json
import os
import re
import shutil
from typing import Any
from typing import Protocol

from nova_serials import exceptions
from nova_serials.groups import spec as specs
from nova_serials.host import files
from nova_serials.host import process
from nova_serials.host.qemu import nbd
from nova_serials.host.qemu import qemu_images
from nova_serials.identity import names
from nova_serials.identity import serial
from nova_serials.servers import disk_lists
from nova_serials.servers.access import endpoints

# Nova takes a file's format from here, and would otherwise probe the file.
_FORMATS_FILE = 'disk.info'


class NoFiles(exceptions.Error):
    """This host cannot take a disk as a file."""


def options(
    path: str, image_format: str, backing: Any = None
) -> dict[str, Any]:
    """Return QEMU's options for a file, which name all that it may open."""
    image = {
        'driver': image_format,
        'file': {'driver': 'file', 'filename': path},
    }
    return image | {'backing': backing} if image_format == 'qcow2' else image


def flattened(
    checked: Callable[[], Mapping[str, Any]], size: int
) -> endpoints.Endpoint:
    """Return a file with its backing file, and zeros up to ``size``.

    :param checked: checks the file, and returns its ``options``.
    """

    @contextlib.contextmanager
    def opened() -> Iterator[endpoints.Read]:
        with nbd.opened(qemu_images.Image(checked()), '--read-only') as client:
            if client.size > size:
                raise OSError('it has grown meanwhile')
            yield endpoints.padded(client.read, client.size)

    return endpoints.Endpoint(size, opened)


@dataclasses.dataclass(frozen=True)
class Incoming:
    """The disks that leave their groups in one resize."""

    instance: str
    generation: str
    sizes: Mapping[str, int]

    def __post_init__(self) -> None:
        if not (
            re.fullmatch(serial.PATTERN, self.instance)
            and re.fullmatch('[0-9a-f]{8}', self.generation)
            and all(map(names.takes_serial, self.sizes))
            and all(type(size) is int for size in self.sizes.values())
        ):
            raise ValueError('the list of files is not valid')
        for size in self.sizes.values():
            specs.check_size(size)

    @classmethod
    def from_document(cls, document: Any) -> 'Incoming':
        try:
            return cls(**document)
        except (AttributeError, TypeError, ValueError) as error:
            raise disk_lists.InvalidDiskList(
                f'The list of disks that become files is damaged ({error})'
            ) from None


class Storage(Protocol):
    """This host's default storage."""

    def made(
        self, incoming: Incoming
    ) -> contextlib.AbstractContextManager[dict[str, endpoints.Endpoint]]:
        """Make blank disks under names of their own, and keep them open."""

    def discard(self, incoming: Incoming) -> None: ...

    def take_up(self, incoming: Incoming) -> None:
        """Put them where Nova expects them. It can be repeated."""


@dataclasses.dataclass(frozen=True)
class Files:
    """Files wait inside their server's directory, and are deleted with it."""

    instances_path: str
    image_format: str

    def _places(self, incoming: Incoming) -> list[str]:
        """On shared storage, Nova sets the directory aside after the copy."""
        home = os.path.join(self.instances_path, incoming.instance)
        name = f'incoming-{incoming.generation}'
        return [f'{home}/{name}', f'{home}{disk_lists.SET_ASIDE}/{name}']

    @contextlib.contextmanager
    def made(
        self, incoming: Incoming
    ) -> Iterator[dict[str, endpoints.Endpoint]]:
        directory = self._places(incoming)[0]
        with contextlib.ExitStack() as stack:
            new: dict[str, endpoints.Endpoint] = {}
            with process.as_host_error():
                if not os.path.isdir(self.instances_path):
                    raise NoFiles(
                        f'There is no directory {self.instances_path}; set '
                        'instances_path'
                    )
                os.makedirs(directory)
                for disk, size in incoming.sizes.items():
                    path = os.path.join(
                        directory, f'{disk}.{self.image_format}'
                    )
                    create = ('qemu-img', 'create', '-f', self.image_format)
                    process.run([*create, path, str(size)])
                    image = qemu_images.Image(options(path, self.image_format))
                    sparse = ('--discard=unmap', '--detect-zeroes=unmap')
                    client = stack.enter_context(nbd.opened(image, *sparse))
                    file = stack.enter_context(open(path, 'rb'))
                    new[disk] = endpoints.served(client, file.fileno(), size)
                for each in (
                    directory,
                    os.path.dirname(directory),
                    self.instances_path,
                ):
                    files.sync_directory(each)
            yield new

    def discard(self, incoming: Incoming) -> None:
        for place in self._places(incoming):
            shutil.rmtree(place, ignore_errors=True)
        # Left there, it would make Nova refuse a later live migration.
        with contextlib.suppress(OSError):
            os.rmdir(os.path.join(self.instances_path, incoming.instance))

    @process.as_host_error()
    def take_up(self, incoming: Incoming) -> None:
        home = os.path.join(self.instances_path, incoming.instance)
        waiting = {
            os.path.join(home, disk): path
            for disk in incoming.sizes
            for place in self._places(incoming)
            if os.path.exists(path := f'{place}/{disk}.{self.image_format}')
        }
        paths = {os.path.join(home, disk) for disk in incoming.sizes}
        if not all(map(os.path.exists, paths - waiting.keys())):
            raise NoFiles(
                f'The copied disks are not in {home}; was images_type '
                'changed during the resize?'
            )
        formats_path, formats = os.path.join(home, _FORMATS_FILE), {}
        with (
            contextlib.suppress(FileNotFoundError),
            open(formats_path) as file,
        ):
            formats = json.loads(file.read().strip() or '{}')
        formats |= dict.fromkeys(waiting, self.image_format)
        files.replace(formats_path, f'{json.dumps(formats)}\n'.encode())
        for path, copy in waiting.items():
            os.rename(copy, path)
        files.sync_directory(home)
        self.discard(incoming)
