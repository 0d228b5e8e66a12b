"""The host's note that a set was stopped with all its replicas current.

A replica cannot tell that by itself: one that was pulled from an idle array
looks just as clean. The note is removed before the set runs again.
"""

import json

from nova_serials.replicas import assembly
from nova_serials.replicas import copies
from nova_serials.replicas import model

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
    document = json.loads(_files(state_path).read(record.name) or '{}')
    counts: dict[str, int] = document.pop('events', {})
    return counts if document == _identity(record) else {}


def forget(state_path: str, name: str) -> None:
    _files(state_path).remove(name)


def _identity(record: model.ReplicaSet) -> dict[str, object]:
    return {'version': _VERSION, 'uid': record.uid, 'epoch': record.epoch}
