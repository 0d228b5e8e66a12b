"""The host's note that a set was stopped with all its replicas current.

A replica cannot tell that by itself: one that was pulled from an idle array
looks just as clean. The note is removed before the set runs again.
"""

import contextlib
import json

from nova_serials.host import documents
from nova_serials.replicas.record import copies
from nova_serials.replicas.rules import assembly
from nova_serials.replicas.rules import model

_VERSION = 1


def _files(state_path: str) -> copies.HostFiles:
    return copies.HostFiles(state_path, '.stopped')


def note(
    state_path: str, record: model.ReplicaSet, current: assembly.Found
) -> None:
    document = {
        **_identity(record),
        'events': {i: block.events for i, block in current.items()},
    }
    _files(state_path).write(record.name, json.dumps(document).encode())


def events(state_path: str, record: model.ReplicaSet) -> dict[str, int]:
    """Return md's count on each replica at the stop, if there was one."""
    # Without a sound note, the set starts as it would after a crash.
    with contextlib.suppress(*documents.DAMAGE):
        document = {**json.loads(_files(state_path).read(record.name))}
        counts = documents.shaped(document.pop('events'), dict[str, int])
        if document == _identity(record):
            return counts
    return {}


def forget(state_path: str, name: str) -> None:
    _files(state_path).remove(name)


def _identity(record: model.ReplicaSet) -> dict[str, object]:
    return {'version': _VERSION, 'uid': record.uid, 'epoch': record.epoch}
