"""``doctor``'s checks of the disk groups. None of them changes anything."""

from collections.abc import Iterator
from collections.abc import Sequence
import os
import shlex
import shutil

from oslo_config import cfg
import psutil

from nova_serials import exceptions
from nova_serials.flavors import flavor_specs
from nova_serials.groups import model
from nova_serials.groups.pools import space
from nova_serials.health import host_checks
from nova_serials.health import host_files
from nova_serials.health import key_checks
from nova_serials.health import results
from nova_serials.health import share_checks
from nova_serials.health import shared_checks
from nova_serials.health.results import Result
from nova_serials.host import mounts
from nova_serials.host import nova_options
from nova_serials.host import threads
from nova_serials.host.devices import smart
from nova_serials.replicas.rules import model as replicas
from nova_serials.servers import admission
from nova_serials.servers import lost_disks
from nova_serials.servers import orphans
from nova_serials.volumes import api
from nova_serials.volumes import overview as overviews

_WATCH_UNIT = os.path.basename(host_files.WATCH_UNIT)


def examine(config: cfg.ConfigOpts) -> Iterator[Result]:
    try:
        volumes = api.Volumes(config)
        wanted = volumes.groups.settings(strict=True).groups
        yield _names(wanted)
        yield from _nova_settings(config)
        yield _links(config.grouped_disks.links_path)
        yield _receiver(config.grouped_disks.receive_command)
        yield from _records(volumes.groups.state_path)
        # A container has a file system of its own, and udev is the host's.
        if not mounts.is_in_container('/etc'):
            yield host_checks.installed_files()
        if os.geteuid() != 0:
            yield host_checks.udev(overviews.Overview())
            yield 'drives', 'warning', 'Run doctor as root to check them.'
            return
        yield from _as_root(config, volumes)
    except (exceptions.Error, cfg.Error) as error:
        yield 'disk groups', 'failed', str(error)


def _as_root(config: cfg.ConfigOpts, volumes: api.Volumes) -> Iterator[Result]:
    """Whatever runs a program, or asks a server, begins at once."""
    initramfs = results.begin(lambda: [host_checks.initramfs()])
    overview = volumes.overview()
    lvm_filter = results.begin(lambda: [host_checks.lvm_filter(overview)])
    shared = results.begin(
        lambda: shared_checks.examine(config, volumes, overview)
    )
    drives = results.begin(lambda: _drives(overview))
    keys = results.begin(
        lambda: key_checks.examine(volumes.groups.state_path, overview)
    )
    group_keys = results.begin(
        lambda: key_checks.of_groups(volumes.groups.settings())
    )
    waiting = threads.later(volumes.groups.waiting)
    yield host_checks.udev(overview)
    yield from initramfs
    yield from lvm_filter
    yield from shared
    for group in (group for group in overview.groups if not group.shared):
        yield _group(group)
        for remark in group.remarks:
            yield f'group {group.name}', 'warning', f'{remark}.'
    yield from drives
    yield from _volumes(overview)
    yield from _mirrors(overview.mirrors)
    yield from _shared_drives(overview)
    yield from share_checks.examine(overview)
    yield from keys
    yield from group_keys
    # It asks who has a volume open, so our own tools must have ended.
    instances_path = nova_options.instances_path(config)
    yield _orphans(orphans.find(volumes, overview, instances_path))
    for notice in waiting.result():
        yield 'drives', 'warning', notice


def _names(groups: Sequence[model.GroupSpec]) -> Result:
    for names in flavor_specs.collisions(group.name for group in groups):
        return (
            'groups file',
            'failed',
            f'{flavor_specs.describe_collision(names)}.',
        )
    if not groups:
        return (
            'groups file',
            'warning',
            'It has no group for this host. Check each nodeLabel.',
        )
    return 'groups file', 'ok', f'It has {", ".join(g.name for g in groups)}.'


def _nova_settings(config: cfg.ConfigOpts) -> Iterator[Result]:
    if nova_options.encrypts(config):
        yield 'encryption', 'failed', f'{admission.EncryptionWanted()}.'
    if nova_options.images_type(config) == 'lvm':
        yield (
            'moves',
            'warning',
            'With images_type = lvm, cold migration and resize will be '
            'refused for a server with a local grouped disk.',
        )


def _links(path: str) -> Result:
    path = os.path.realpath(path)
    if mounts.file_system_of(path) in ('tmpfs', 'devtmpfs'):
        return 'links', 'ok', f'A reboot empties {path}.'
    return (
        'links',
        'warning',
        f'Links in {path} would outlive a reboot. Set [grouped_disks] '
        'links_path to a directory on a tmpfs.',
    )


def _records(path: str) -> Iterator[Result]:
    if mounts.is_in_container(path):
        yield (
            'records',
            'warning',
            f'{path} would be lost with this container. Mount a directory of '
            'the host there.',
        )


def _receiver(command: str) -> Result:
    try:
        program = shlex.split(command)[0]
    except (IndexError, ValueError):
        program = ''
    if found := shutil.which(program):
        return 'receiver', 'ok', f'Cold moves to this host run {found}.'
    return (
        'receiver',
        'warning',
        f'Cold moves need "{command}" on the PATH of Nova\'s SSH user. Give '
        'its full path in [grouped_disks] receive_command.',
    )


def _drives(overview: overviews.Overview) -> Iterator[Result]:
    if hung := ', '.join(overview.unresponsive):
        yield 'drives', 'failed', f'No answer from {hung}.'
    for path, reason in overview.untrusted:
        yield 'drives', 'warning', f'{path} {reason}.'
    paths = {
        drive.hardware.disk
        for group in overview.groups
        for drive in group.devices
        if drive.disk
    }
    for path, verdict in sorted(smart.verdicts(paths).items()):
        if verdict == smart.FAILED:
            yield (
                'drives',
                'warning',
                f'SMART says that {path} is failing. Empty it with '
                f'"nova-serials group drain {path}", and replace it.',
            )


def _volumes(overview: overviews.Overview) -> Iterator[Result]:
    for _, why in overview.doubts:
        yield 'volumes', 'failed', f'{why}.'
    for group in overview.groups:
        for drive in group.drives:
            if left := space.unerasable(group, drive):
                yield 'unerased data', 'warning', f'{left}.'
    moving = {move.name for move in overview.moves}
    for name in sorted(moving):
        yield (
            'moves',
            'warning',
            f'Volume {name} is being moved. If no command is doing that, run '
            '"nova-serials group apply".',
        )
    for volume in overview.volumes:
        if volume.state == model.LOST:
            yield (
                'lost volume',
                'failed',
                lost_disks.describe(volume.name, overview),
            )
        elif volume.state == model.STALE and volume.name not in moving:
            yield (
                'stale volume',
                'warning',
                'An old copy of a volume is not used any more. Erase '
                f'it with "nova-serials volume delete {volume.name} --drive '
                f'{volume.disks[0]}".',
            )


def _group(group: model.Group) -> Result:
    check = f'group {group.name}'
    if group.problem:
        advice = f'See "{group.words.page}" in the manual.'
        return (
            check,
            'failed',
            f'It is {group.state}: {group.problem}. {advice}',
        )
    if not group.configured:
        return (
            check,
            'warning',
            f'The groups file has no {group.policy} group of this name, but '
            f'{", ".join(str(d.disk) for d in group.drives)} still belong to '
            'it. If you renamed it, change the name back. Or move its servers '
            f'away, then release its {group.words.members}.',
        )
    if not group.drives:
        return (
            check,
            'warning',
            f'It has no {group.words.members}; "nova-serials group plan" says '
            'why.',
        )
    capacity = group.capacity
    return (
        check,
        'ok',
        f'{capacity.free >> 30} of {capacity.total >> 30} GiB are free, as '
        f'{flavor_specs.resource_class(group.name)}.',
    )


def _mirrors(mirrors: Sequence[replicas.ReplicaSet]) -> Iterator[Result]:
    if not mirrors:
        return
    # One that is stopped is offline until its server starts.
    ailing = [
        m.name
        for m in mirrors
        if m.differs or m.cannot_read or (m.device and not _is_healthy(m))
    ]
    if ailing:
        yield (
            'mirrors',
            'failed',
            f'Not healthy: {", ".join(ailing)}. See "nova-serials replica '
            'show".',
        )
    elif not _is_watched():
        yield (
            'mirrors',
            'warning',
            f'Nothing would report a failed replica. Enable {_WATCH_UNIT}.',
        )
    else:
        yield 'mirrors', 'ok', 'Every running mirror is healthy.'


def _shared_drives(overview: overviews.Overview) -> Iterator[Result]:
    for mirror in overview.mirrors:
        drives = {
            replica.drive
            for replica in mirror.status.replicas
            if replica.drive and replica.state != replicas.REMOVED
        }
        if any(
            len(drives & group.sharing([drive])) > 1
            for group in overview.groups
            for drive in drives
        ):
            yield (
                'mirrors',
                'warning',
                f'Two replicas of {mirror.name} are on one physical drive. '
                f'Move one with "nova-serials volume move {mirror.name} '
                '--from DISK".',
            )


def _is_watched() -> bool:
    if not mounts.is_in_container('/etc'):
        return host_files.is_enabled(host_files.WATCH_UNIT)
    # The unit is the host's, and starts the watcher in this container.
    return any(
        'replica watch' in ' '.join(process.info['cmdline'] or ())
        for process in psutil.process_iter(['cmdline'])
    )


def _is_healthy(mirror: replicas.ReplicaSet) -> bool:
    return all(
        replica.state in ('Healthy', 'Rebuilding', 'Pending', 'Removed')
        for replica in mirror.status.replicas
    )


def _orphans(strays: Iterator[orphans.Stray]) -> Result:
    if count := sum(stray.state == orphans.ORPHAN for stray in strays):
        return (
            'orphans',
            'warning',
            f'Volumes that no server has: {count}. See "nova-serials volume '
            'orphans".',
        )
    return 'orphans', 'ok', 'No server has left a volume behind.'
