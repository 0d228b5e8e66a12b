"""``doctor``'s checks of the place for backups, and of their age."""

from collections.abc import Iterator
import dataclasses
import os
import time

from oslo_config import cfg

from nova_serials import exceptions
from nova_serials.backups import deleted
from nova_serials.backups import restic
from nova_serials.backups import settings as options
from nova_serials.backups import watching
from nova_serials.health.results import Result
from nova_serials.host import nova_options

_CHECK = 'backups'
_SECONDS = 20
_NAMED = 5


def examine(config: cfg.ConfigOpts) -> Iterator[Result]:
    """Say nothing on a host that has nothing to do with backups."""
    try:
        settings = options.load(config)
        if settings:
            yield _place(settings)
    except (cfg.Error, exceptions.Error) as error:
        yield _CHECK, 'failed', f'{error}.'
    if config.disk_groups.groups_file:
        yield from _ages(config)


def _place(settings: options.Settings) -> Result:
    if path := settings.environment_file:
        # Root reads it here, but nova-compute reads it by itself.
        restic.Restic(settings, '').tool('head', '--bytes=0', path)
    seconds = min(settings.timeout, _SECONDS)
    deleted.Deleted(dataclasses.replace(settings, timeout=seconds)).open()
    place = options.masked(settings.place)
    if settings.is_directory and _device(place) in (
        _device('/'),
        _device(settings.instances_path),
    ):
        return (
            _CHECK,
            'warning',
            f'{place} is on a file system of this host, and may be lost with '
            'it. Mount storage there that all hosts share.',
        )
    return _CHECK, 'ok', f'restic can write to {place}.'


def _device(path: str) -> int | None:
    return os.stat(path).st_dev if os.path.exists(path) else None


def _ages(config: cfg.ConfigOpts) -> Iterator[Result]:
    try:
        where = nova_options.instances_path(config), nova_options.host(config)
    except (cfg.Error, exceptions.Error):
        # The checks of the groups say why.
        return
    servers = watching.Folder(*where).servers()
    if late := [s.uuid for s in servers if s.is_overdue(time.time())]:
        yield (
            'age of backups',
            'warning',
            f'Servers with an overdue backup: {len(late)}, such as '
            f"{', '.join(late[:_NAMED])}. nova-compute's log says why.",
        )
