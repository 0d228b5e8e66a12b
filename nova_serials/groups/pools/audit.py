"""The audit log: one line of JSON for each erase, and each key destroyed.

It is a file of its own, since commands erase too and keep no log. A line is
written after its work is stored. So a kill can lose or repeat one, and none is
untrue.
"""

from collections.abc import Iterable
from collections.abc import Mapping
import datetime
import enum
import json
import logging
import os

from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups.ownership import rivals

LOG = logging.getLogger(__name__)

_FILE_NAME = 'audit.log'
_VERSION = 1
_OLD_COPY = 'old-copy'


class Method(enum.Enum):
    """Each value has the event, and how that was brought about."""

    ZEROS = 'erased', 'zeros'
    FILE = 'erased', 'file-removed'
    IMAGE = 'erased', 'image-removed'
    KEY = 'key-destroyed', 'header-overwritten'
    SLOT = 'secret-rotated', 'key-slot-overwritten'


def note(
    settings: model.Settings,
    group: model.Group,
    volume: model.Volume,
    method: Method,
    drives: Iterable[str] | None = None,
    size: int | None = None,
) -> None:
    """:param drives: with ``size``, those of a part of the volume."""
    ids = set(volume.drives if drives is None else drives)
    where = [
        {'id': d.id, 'disk': d.where, 'serial': d.hardware.serial or None}
        for d in group.drives
        if d.id in ids
    ]
    size = volume.size if size is None else size
    facts = {'group': group.name, 'drives': where, 'bytes': size}
    _write(settings, method, volume.name, _is_old(group, volume), facts)


def note_image(
    settings: model.Settings,
    group: str,
    name: str,
    place: str,
    method: Method,
    is_old: bool,
) -> None:
    facts = {'group': group, 'drives': [], 'image': place}
    _write(settings, method, name, is_old, facts)


def _is_old(group: model.Group, volume: model.Volume) -> bool:
    """After a move, the live disk has the same name as what is erased."""
    superseded = volume.rival == rivals.SUPERSEDED
    return (superseded or volume.state == model.STALE) or any(
        other.name == volume.name
        and other.place != volume.place
        and other.state == model.READY
        for other in group.volumes
    )


def _write(
    settings: model.Settings,
    method: Method,
    name: str,
    is_old: bool,
    facts: Mapping[str, object],
) -> None:
    parsed = naming.parse(name)
    now = datetime.datetime.now(datetime.timezone.utc)
    role = parsed.role.name.lower().replace('_', '-')
    entry = {
        'version': _VERSION,
        'time': now.isoformat(timespec='seconds'),
        'event': method.value[0],
        'method': method.value[1],
        'volume': parsed.base,
        'role': _OLD_COPY if is_old else role,
        'server': parsed.owner and parsed.owner.instance,
    }
    line = json.dumps(entry | dict(facts))
    LOG.info('Audit: %s', line)
    path = os.path.join(settings.state_path, _FILE_NAME)
    try:
        _append(path, line)
    except OSError as error:
        # A full file system must not keep data from being erased.
        LOG.error('Cannot add to %s (%s): %s', path, error.strerror, line)


def _append(path: str, line: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
    with open(os.open(path, flags, 0o600), 'ab') as file:
        # A full file system may have cut the last line short.
        end = max(os.fstat(file.fileno()).st_size - 1, 0)
        is_cut = os.pread(file.fileno(), 1, end) not in (b'', b'\n')
        file.write(b'\n' * is_cut + line.encode() + b'\n')
        file.flush()
        os.fsync(file.fileno())
