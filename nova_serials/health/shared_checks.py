"""``doctor``'s checks of the shared groups. Each has a time limit."""

from collections.abc import Callable
from collections.abc import Iterator
import importlib

from oslo_config import cfg

from nova_serials.flavors import flavor_specs
from nova_serials.groups import model
from nova_serials.groups.policies.rbd import patience
from nova_serials.health.results import Result
from nova_serials.host import nova_options
from nova_serials.host import threads
from nova_serials.host.qemu import ceph_secret
from nova_serials.host.qemu import libvirt_login
from nova_serials.host.qemu.access import Cluster
from nova_serials.volumes import api
from nova_serials.volumes import overview as overviews

_SEE = 'See "Disk groups on Ceph" in the manual.'
_SECRET = 'ceph secret'
_LIMITS = 'ceph time limits'
_SECONDS = 15


def examine(
    config: cfg.ConfigOpts, volumes: api.Volumes, overview: overviews.Overview
) -> Iterator[Result]:
    groups = [group for group in overview.groups if group.shared]
    if not groups:
        return
    for group in groups:
        yield from _group(group)
        for place in () if group.broken else group.offered:
            if cause := volumes.shared.stall_of(group.name, place.name):
                yield f'group {group.name}', 'failed', f'Guests wait: {cause}.'
    cluster = volumes.groups.settings().cluster
    uri = nova_options.libvirt_uri(config)
    yield _in_time(_SECRET, 'libvirt', lambda: _secret(uri, cluster))
    if not all(group.broken for group in groups):
        yield _in_time(_LIMITS, 'Ceph', lambda: _patience(cluster))
    for volume in overview.shared:
        if volume.entry and volume.entry.old:
            yield (
                'old images',
                'warning',
                f'{volume.name} keeps an image from before a change of its '
                'copies. Free its room with "nova-serials replica delete '
                f'{volume.name}".',
            )


def _group(group: model.Group) -> Iterator[Result]:
    check = f'group {group.name}'
    if group.broken:
        yield check, 'failed', f'It is {group.state}: {group.broken}. {_SEE}'
        return
    for place in group.places:
        if place.problem:
            yield check, 'failed', f'Pool {place.name} {place.problem}.'
    if copies := sorted(place.copies for place in group.offered):
        yield (
            check,
            'ok',
            f'{group.stock.free >> 30} of {group.stock.total >> 30} GiB are '
            'free in the whole cloud, as '
            f'{flavor_specs.resource_class(group.name)}. Copies: '
            f'{", ".join(map(str, copies))}.',
        )


def _patience(cluster: Cluster) -> Result:
    if place := patience.limited_by(cluster):
        return (
            _LIMITS,
            'failed',
            'Guests would get I/O errors while Ceph is sick. Remove '
            f'{patience.OPTION} from {place}, and hard reboot them.',
        )
    return _LIMITS, 'ok', 'Guests wait while Ceph is sick.'


def _secret(uri: str, cluster: Cluster) -> Result:
    libvirt = importlib.import_module('libvirt')
    connection = libvirt_login.connect(libvirt, uri)
    if obstacle := ceph_secret.obstacle(libvirt, connection, cluster):
        return _SECRET, 'failed', f'No guest can log in: {obstacle}.'
    return _SECRET, 'ok', 'libvirt has what guests need to log in.'


def _in_time(check: str, whom: str, ask: Callable[[], Result]) -> Result:
    """Give up on a library's call that has no time limit of its own."""
    try:
        return threads.later(ask).result(_SECONDS)
    except Exception as error:
        cause = str(error) or 'no answer'
        return check, 'warning', f'Cannot ask {whom} ({cause}). Is it running?'
