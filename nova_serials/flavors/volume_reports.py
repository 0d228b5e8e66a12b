"""What a host tells operators of its volumes, through the node's ``stats``.

It names only what is wrong, because schedulers load every host's ``stats`` for
each request, and MySQL stores 64 KiB of them at most. Each of the two items is
a JSON list of the format's number, the time, the number of entries, and the
entries that fit::

    disk_group_faults = [1,1767225600,0,""]

The entries are JSON too, compressed with zlib, in base64. A later release may
append fields, or add kinds of entries, and keep the number.
"""

import base64
import bisect
from collections.abc import Mapping
from collections.abc import Sequence
import json
import typing
import zlib

#: The volumes that are lost, degraded or failing. That is each entry's kind.
FAULTS = 'disk_group_faults'
#: Where the host's volumes and its servers do not match. It has these kinds.
AUDIT = 'disk_group_audit'

#: A volume that is no disk of a server on this host.
STRAY = 'stray'
#: A server's disk that the host has no record of.
MISSING = 'missing'
#: A server with no volume and no directory.
BARE = 'bare'
#: A server whose move is under way, or is being recovered.
MOVING = 'moving'
#: A server whose move cannot end.
STUCK = 'stuck'

#: The most characters of each item's entries.
LIMITS = {FAULTS: 12 << 10, AUDIT: 4 << 10}

_FORMAT = 1


class Entry(typing.NamedTuple):
    kind: str
    #: A volume's name, or a server's uuid.
    name: str
    group: str = ''
    size: int = 0
    reason: str = ''


_TYPES = tuple(typing.get_type_hints(Entry).values())


class Report(typing.NamedTuple):
    #: When the host began to read its drives, in seconds since 1970.
    time: int
    entries: Sequence[Entry] = ()
    #: How many more there were no room for.
    left_out: int = 0


def item(key: str, time: int, entries: Sequence[Entry]) -> dict[str, str]:
    """:param entries: the most urgent first."""
    text = _pack(entries)
    if len(text) > LIMITS[key]:
        too_many = bisect.bisect(
            range(len(entries)),
            LIMITS[key],
            key=lambda count: len(_pack(entries[:count])),
        )
        text = _pack(entries[: too_many - 1])
    return {key: _dumps([_FORMAT, time, len(entries), text])}


def find(stats: Mapping[str, object], key: str) -> Report | None:
    """Return None for a host of an older release.

    Raise ValueError for an item that cannot be read.
    """
    if key not in stats:
        return None
    try:
        version, time, count, text, *_ = json.loads(str(stats[key]))
        if version != _FORMAT:
            raise ValueError(f'format {version!r} is unknown')
        entries = list(map(_entry, _unpack(text))) if count else []
        return Report(int(time), entries, count - len(entries))
    except (TypeError, OverflowError, zlib.error) as error:
        raise ValueError(error) from None


def _entry(fields: list[typing.Any]) -> Entry:
    if not all(map(isinstance, fields, _TYPES)):
        raise ValueError('an entry is damaged')
    return Entry(*fields[: len(_TYPES)])


def _dumps(value: object) -> str:
    return json.dumps(value, separators=(',', ':'))


def _pack(entries: Sequence[Entry]) -> str:
    if not entries:
        return ''
    return base64.b64encode(zlib.compress(_dumps(entries).encode())).decode()


def _unpack(text: str) -> typing.Any:
    return json.loads(zlib.decompress(base64.b64decode(text))) if text else []
