"""The records in the first MiB of a RAW drive.

They lie between the partition table and the first partition, out of any
guest's reach, and past the places where other formats keep their signatures.
Each is a header and JSON, and is bound to the GUID of what it describes.
"""

import json
from typing import Any
from typing import NamedTuple

from nova_serials.groups import errors
from nova_serials.groups import frames
from nova_serials.host.devices import blockio

_MAGIC = b'nova-serials'
_KIB = 1024


class Place(NamedTuple):
    offset: int
    size: int


#: The free ranges that still have a deleted volume's data.
OWED = Place(432 * _KIB, 4 * _KIB)
#: Whether the drive is closed to new volumes.
CORDON = Place(436 * _KIB, 4 * _KIB)
#: The ids of all the group's drives, to notice one that is missing.
ROSTER = Place(440 * _KIB, 64 * _KIB)
#: The free ranges that read as zeros.
CLEAN = Place(504 * _KIB, 4 * _KIB)
#: The drive's group. Written once, so that no power cut can tear it.
LABEL = Place(508 * _KIB, 4 * _KIB)


def volume(number: int) -> Place:
    """Return the place for the name of the volume in this partition."""
    return Place(LABEL.offset + number * 4 * _KIB, 4 * _KIB)


def read_area(descriptor: int, last_volume: int) -> bytes:
    """Fetch the records in one request, since a busy disk is slow to seek."""
    end = sum(volume(last_volume))
    return blockio.read(descriptor, OWED.offset, end - OWED.offset)


def read(area: bytes, place: Place, guid: str) -> dict[str, Any]:
    """Return a record, or nothing if it is torn or about something else."""
    start = place.offset - OWED.offset
    data = area[start : start + place.size]
    try:
        record = json.loads(frames.unpack(_MAGIC, data, 'has records') or '')
    except ValueError:
        return {}
    bound = isinstance(record, dict) and record.get('guid') == guid
    return record if bound and record else {}


def write(descriptor: int, place: Place, guid: str, **fields: Any) -> None:
    body = json.dumps({'guid': guid, **fields}, separators=(',', ':')).encode()
    data = frames.pack(_MAGIC, body)
    if len(data) > place.size:
        raise errors.NoSpace(
            'The group has more drives than it can record; use a second group'
        )
    blockio.write(descriptor, place.offset, data.ljust(place.size, b'\0'))
