"""Filling a server's volumes from one of its backups."""

from collections.abc import Collection
from collections.abc import Iterable
from collections.abc import Iterator
from collections.abc import Mapping
from collections.abc import MutableMapping
import contextlib
import dataclasses
import datetime
import time

from nova_serials.backups import manifest
from nova_serials.backups import record
from nova_serials.backups import repository as repositories
from nova_serials.backups import settings as options
from nova_serials.backups import taking
from nova_serials.flavors import flavor_specs
from nova_serials.host import documents
from nova_serials.moves import transfer
from nova_serials.servers import disk_lists
from nova_serials.volumes import api

VERSION = 1
#: In ``system_metadata``: when the root, and the ephemerals, were last erased.
ERASED_KEY = 'nova_serials_erased'
ROLES = frozenset({flavor_specs.ROOT, flavor_specs.EPHEMERAL})

_ZEROS = bytes(transfer.CHUNK)


@dataclasses.dataclass(frozen=True)
class _Erased:
    #: By role.
    times: dict[str, float]


@dataclasses.dataclass(frozen=True)
class Plan:
    backup: manifest.Backup | None = None
    #: By Nova's name.
    disks: Mapping[str, manifest.Disk] = dataclasses.field(
        default_factory=dict
    )
    #: The disks that were wanted, and of which it has nothing.
    missing: tuple[str, ...] = ()

    def fitted(self, disk_list: disk_lists.DiskList) -> disk_lists.DiskList:
        """A disk may have grown just before its host was lost."""
        return disk_list | {
            name: dataclasses.replace(disk_list[name], size=disk.size)
            for name, disk in self.disks.items()
            if disk.size > disk_list[name].size
        }

    def actions(self) -> Iterator[str]:
        """Yield what the tenant is to read in the server's event list."""
        if self.backup and self.disks:
            disks = ', '.join(sorted(self.disks))
            yield f'restore from backup of {when(self.backup)}: {disks}'
        if self.missing:
            yield f'no backup to restore: {", ".join(self.missing)}'


def when(backup: manifest.Backup) -> str:
    utc = datetime.datetime.fromtimestamp(backup.time, datetime.timezone.utc)
    return f'{utc:%Y-%m-%dT%H:%M:%SZ}'


def plan(
    backup: manifest.Backup | None,
    wanted: Collection[str],
    erased: Mapping[str, float],
) -> Plan:
    """What a rebuild has erased since the backup does not come back."""
    disks = {
        disk.name: disk
        for disk in (backup.disks if backup else ())
        if backup
        and disk.name in wanted
        and backup.time > erased.get(flavor_specs.role_of(disk.name), 0)
    }
    return Plan(backup, disks, tuple(sorted(set(wanted) - disks.keys())))


def erased(system_metadata: Mapping[str, str]) -> dict[str, float]:
    if not (text := system_metadata.get(ERASED_KEY)):
        return {}
    try:
        return documents.decode(text.encode(), _Erased, [VERSION]).times
    except (documents.Damaged, documents.UnknownVersion):
        raise options.BackupError(
            f"Cannot read {ERASED_KEY} in the server's system_metadata; "
            'upgrade nova-serials on this host'
        ) from None


def note_erased(
    system_metadata: MutableMapping[str, str], roles: Iterable[str]
) -> None:
    newest = record.stored(system_metadata)
    # The host that took the backup may have had a faster clock.
    now = max(time.time(), (newest and newest.time) or 0)
    _change(system_metadata, dict.fromkeys(roles, now))


def note_current(
    system_metadata: MutableMapping[str, str], disks: Iterable[str]
) -> None:
    """These disks are those of a backup, however old its time is."""
    roles = map(flavor_specs.role_of, disks)
    _change(system_metadata, dict.fromkeys(roles, 0))


def _change(
    system_metadata: MutableMapping[str, str], times: Mapping[str, float]
) -> None:
    with contextlib.suppress(options.BackupError):
        times = {**erased(system_metadata), **times}
    document = documents.encode(VERSION, {'times': times})
    system_metadata[ERASED_KEY] = document.decode()


def fill(
    repository: repositories.Repository,
    volumes: api.Volumes,
    chosen: Plan,
    disk_list: disk_lists.DiskList,
    progress: taking.Progress = lambda done, total: None,
    blank: bool = True,
) -> None:
    """The volumes hold the backup's disks only if this returns.

    :param blank: they are known to hold zeros, so zeros are left out.
    """
    targets = {}
    for name, disk in chosen.disks.items():
        (access,) = volumes.activate([disk_list[name].name])
        if access.size < disk.size:
            raise options.BackupError(
                f'The backup of {name} is larger than its volume; use '
                '"nova-serials backup restore"'
            )
        targets[name] = dataclasses.replace(disk_list[name], size=disk.size)
    total, done = sum(disk.size for disk in chosen.disks.values()), 0
    with transfer.Blank(volumes, targets) as destination:
        for name, disk in chosen.disks.items():
            assert chosen.backup
            chunks = repository.read(chosen.backup, disk)
            with contextlib.closing(chunks):
                for offset, data in _blocks(chunks):
                    if not (blank and _ZEROS.startswith(data)):
                        destination.write(name, offset, data)
                    done += len(data)
                    progress(done, total)
            destination.flush(name)


def _blocks(chunks: Iterable[bytes]) -> Iterator[tuple[int, memoryview]]:
    """A pipe gives pieces of any size, and a direct write needs pages."""
    block = memoryview(bytearray(transfer.CHUNK))
    offset = held = 0
    for chunk in chunks:
        rest = memoryview(chunk)
        while rest:
            piece, rest = rest[: len(block) - held], rest[len(block) - held :]
            block[held : held + len(piece)] = piece
            held += len(piece)
            if held == len(block):
                yield offset, block
                offset, held = offset + held, 0
    if held:
        yield offset, block[:held]
