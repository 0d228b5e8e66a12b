"""The host's note that a set was stopped with all its replicas current.

A replica cannot tell that by itself: one that was pulled from an idle array
looks just as clean. The note is removed before the set runs again.
"""

import contextlib
import dataclasses

from nova_serials.host import documents
from nova_serials.replicas.record import copies
from nova_serials.replicas.rules import assembly
from nova_serials.replicas.rules import model

_VERSION = 1


@dataclasses.dataclass(frozen=True)
class _Note:
    uid: str
    epoch: int
    events: dict[str, int]


def _files(state_path: str) -> copies.HostFiles:
    return copies.HostFiles(state_path, '.stopped')


def note(
    state_path: str, record: model.ReplicaSet, current: assembly.Found
) -> None:
    counts = {i: block.events for i, block in current.items()}
    fields = vars(_Note(record.uid, record.epoch, counts))
    _files(state_path).write(record.name, documents.encode(_VERSION, fields))


def events(state_path: str, record: model.ReplicaSet) -> dict[str, int]:
    """Return md's count on each replica at the stop, if there was one."""
    # Without a sound note, the set starts as it would after a crash.
    with contextlib.suppress(documents.Damaged, documents.UnknownVersion):
        data = _files(state_path).read(record.name)
        noted = documents.decode(data, _Note, [_VERSION])
        if (noted.uid, noted.epoch) == (record.uid, record.epoch):
            return noted.events
    return {}


def forget(state_path: str, name: str) -> None:
    _files(state_path).remove(name)
