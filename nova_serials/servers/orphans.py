"""Volumes that are named after an instance and are not its present disks."""

from collections.abc import Callable
from collections.abc import Iterable
from collections.abc import Iterator
from collections.abc import Sequence
import dataclasses
import os

from nova_serials import exceptions
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.host.devices import usage
from nova_serials.servers import disk_lists
from nova_serials.servers import links
from nova_serials.servers import open_moves
from nova_serials.servers import preserved
from nova_serials.volumes import api
from nova_serials.volumes import overview as overviews

ORPHAN = 'orphan'
KEPT = 'kept'
UNSURE = 'unsure'

_MOVING = 'a move has not ended; see "nova-serials disk recover {}"'

# Of a live migration, a cold move, and an evacuation.
_FINISHED = ('completed', 'confirmed', 'done')


@dataclasses.dataclass(frozen=True)
class Stray:
    volume: overviews.VolumeInfo
    owner: naming.Owner
    state: str
    reason: str


def find(
    volumes: api.Volumes, overview: overviews.Overview, instances_path: str
) -> Iterator[Stray]:
    return _strays(overview, instances_path, volumes.in_use)


def observe(
    overview: overviews.Overview, instances_path: str
) -> list[overviews.VolumeInfo]:
    """Return the orphans, without taking a lock or opening a device.

    This can miss a user of a volume, so it is no ground for erasing one.
    """
    strays = _strays(overview, instances_path, lambda name: None)
    found = [stray.volume for stray in strays if stray.state == ORPHAN]
    paths = [volume.device for volume in found if volume.device]
    used = usage.users_of(paths, claim=False) | usage.users_of_files(paths)
    return [volume for volume in found if volume.device not in used]


def _strays(
    overview: overviews.Overview,
    instances_path: str,
    in_use: Callable[[str], str | None],
) -> Iterator[Stray]:
    if not os.path.isdir(instances_path):
        # Every disk on the host would pass for an orphan.
        raise exceptions.Error(
            f'There is no directory {instances_path}; mount it, or pass the '
            '--config-file that sets instances_path'
        )
    # A build or a move has its first volumes while the next is being zeroed.
    changing = {
        (owner.instance, owner.generation)
        for volume in overview.volumes
        if volume.state == model.ERASING
        and not volume.unerasable
        and (
            owner := naming.owner_of(
                naming.mirror_of(volume.name) or volume.name
            )
        )
    }
    moving = open_moves.servers(instances_path)
    for owner, volume in disk_lists.with_copies(overview):
        directory = os.path.join(instances_path, owner.instance)
        try:
            verdict = _judge(in_use, volume.name, owner, directory)
        except exceptions.Error as error:
            verdict = UNSURE, str(error)
        if verdict and verdict[0] != KEPT:
            # Again, since a move that began just now may hide its lists.
            moving |= open_moves.servers(instances_path)
            if owner.instance in moving:
                verdict = UNSURE, _MOVING.format(owner.instance)
        generation = (owner.instance, owner.generation)
        if verdict and verdict[0] == ORPHAN and generation in changing:
            verdict = UNSURE, "the server's disks are being made or erased"
        if verdict:
            yield Stray(volume, owner, *verdict)


@dataclasses.dataclass(frozen=True)
class Migration:
    source: str | None
    destination: str | None
    status: str


def has_moved_away(
    this_host: str, its_host: str | None, migrations: Sequence[Migration]
) -> bool:
    """Tell whether a server's last stay here has ended in a finished move.

    ``migrations`` are the server's, the oldest first. Nova completes an
    evacuation when its source returns, even one that is still queued.
    """
    ours = [m for m in migrations if this_host in (m.source, m.destination)]
    return (
        its_host != this_host
        and bool(ours)
        and ours[-1].destination not in (this_host, None)
        and ours[-1].status in _FINISHED
    )


def erase(
    volumes: api.Volumes, found: Iterable[Stray], names: list[str]
) -> None:
    """Erase these orphans, or nothing if one of them is not."""
    strays = {s.volume.name: s for s in found}
    for name in names:
        if name not in strays:
            raise errors.InvalidRequest(
                f'{name} is not an orphan, and nothing was erased; '
                '"nova-serials volume orphans" lists them'
            )
        if strays[name].state != ORPHAN:
            raise errors.Busy(
                f'{name} may still be needed, and nothing was erased: '
                f'{strays[name].reason}'
            )
    for name in names:
        stray = strays[name]
        if stray.volume.entry:
            volumes.shared.take_over([stray.volume.entry])
        else:
            links.forget(volumes.links_path, stray.owner, stray.volume.device)
        volumes.delete(name)


def _judge(
    in_use: Callable[[str], str | None],
    name: str,
    owner: naming.Owner,
    directory: str,
) -> tuple[str, str] | None:
    # A move's copy is wanted for as long as its disk is.
    disk = owner.volume
    current = disk_lists.load(directory)
    if disk in disk_lists.volumes(current):
        return None
    set_aside = directory + disk_lists.SET_ASIDE
    if disk in disk_lists.volumes(disk_lists.load(set_aside)):
        return KEPT, f'the move that left {set_aside} was not confirmed'
    if disk in disk_lists.volumes(preserved.load(directory)):
        return KEPT, 'a rebuild of its server preserves it, and has not ended'
    if user := in_use(name):
        return UNSURE, f'it is {user}'
    if not current and os.path.isdir(directory):
        return UNSURE, (
            f'{directory} has no {disk_lists.FILE_NAME}, so the server may be '
            'arriving, or may have lost that file; if it is not on this host, '
            f'run "nova-serials disk recover {owner.instance}"'
        )
    return ORPHAN, 'no server on this host has it'
