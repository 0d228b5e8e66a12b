"""A set as the document that ``replica show`` prints and ``apply`` reads."""

import datetime
import re
from typing import Any

from nova_serials.groups import errors as groups_errors
from nova_serials.groups.config import document
from nova_serials.replicas.rules import errors
from nova_serials.replicas.rules import model

_API_VERSION = 'nova-serials/v1'
_KIND = 'ReplicaSet'
_FACTORS = (
    'desiredReplicationFactor',
    'replicationFactor',
    'consistencyFactor',
)
_NUMBER = re.compile(r'\+?([0-9]{1,18})(\.0*)?')
_SOURCE = 'start from the output of "nova-serials replica show NAME -f yaml"'

_Fields = dict[str, document.Value]


def dump(described: model.ReplicaSet) -> dict[str, Any]:
    spec, status = described.spec, described.status
    return {
        'apiVersion': _API_VERSION,
        'kind': _KIND,
        'metadata': {
            'name': described.name,
            'uid': described.uid,
            'resourceVersion': str(described.revision),
        },
        'spec': {
            'consistencyFactor': spec.consistency_factor,
            'desiredReplicationFactor': spec.desired,
            'replicaDetails': {'knownReplicas': dict(spec.known)},
            'replicationFactor': spec.replication_factor,
        },
        'status': {
            'phase': status.phase,
            'writesPaused': status.paused,
            'group': described.group,
            'capacity': described.size,
            'device': described.device,
            'replicaDetails': {'knownReplicas': dict(status.known)},
            'replicaStatuses': [
                {
                    'replicaId': replica.id or None,
                    'state': replica.state,
                    'disk': replica.disk,
                    'drive': replica.drive,
                    'rebuildProgress': replica.progress,
                }
                for replica in status.replicas
            ],
            'replicasDiffer': described.differs,
            'lastCheck': _check(described),
        },
    }


def timestamp(seconds: float) -> str:
    moment = datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc)
    return moment.isoformat(timespec='milliseconds').replace('+00:00', 'Z')


def _check(described: model.ReplicaSet) -> dict[str, Any] | None:
    check = described.check
    if check is None:
        return None
    return {
        'result': check.result,
        'started': timestamp(check.started),
        'finished': timestamp(check.finished) if check.finished else None,
        'progress': 100
        if check.finished
        else 100 * check.done // described.size,
        'differingBytes': check.differing,
        'firstDifference': check.first,
        'suspects': list(check.suspects),
    }


def load(path: str) -> tuple[str, model.Edit]:
    """Return the name of the set that a file is about, and the edit."""
    try:
        documents = document.read(path, 'replica set file')
        if len(documents) != 1:
            raise errors.InvalidEdit(
                f'{path} holds {len(documents)} documents, and must hold '
                f'one; {_SOURCE}'
            )
        return _edit(documents[0])
    except groups_errors.InvalidGroupsFile as error:
        raise errors.InvalidEdit(str(error)) from None


def _fields(
    value: document.Value, what: str, *required: str, optional: str = ''
) -> _Fields:
    found = value.fields(what, [*required, *optional.split()])
    for key in required:
        if key.lower() not in found:
            raise value.error(f'{what} has no {key}; {_SOURCE}')
    return {key: found[key.lower()] for key in required}


def _edit(root: document.Value) -> tuple[str, model.Edit]:
    # Like kubectl, it takes no notice of the status.
    keys = ('apiVersion', 'kind', 'metadata', 'spec')
    top = _fields(root, 'the file', *keys, optional='status')
    for key, expected in (('apiVersion', _API_VERSION), ('kind', _KIND)):
        written = top[key].text(key)
        if written.lower() != expected.lower():
            raise top[key].error(
                f'{key} is {groups_errors.quote(written)}, and this release '
                f'reads {expected}; {_SOURCE}'
            )
    meta = _fields(
        top['metadata'], 'metadata', 'name', 'uid', 'resourceVersion'
    )
    return meta['name'].text('name'), model.Edit(
        meta['uid'].text('uid').lower(),
        _number(meta, 'resourceVersion'),
        _spec(top['spec']),
    )


def _spec(value: document.Value) -> model.Spec:
    spec = _fields(value, 'spec', *_FACTORS, 'replicaDetails')
    details = _fields(
        spec['replicaDetails'], 'replicaDetails', 'knownReplicas'
    )
    listed = details['knownReplicas']
    guids = {} if listed.is_null else listed.fields('knownReplicas')
    known = sorted((i.upper(), v.text('a guid')) for i, v in guids.items())
    desired, replication, consistency = (_number(spec, f) for f in _FACTORS)
    return model.Spec(desired, replication, consistency, tuple(known))


def _number(fields: _Fields, key: str) -> int:
    written = fields[key].text(key)
    match = _NUMBER.fullmatch(written)
    if not match:
        raise fields[key].error(
            f'{key} is {groups_errors.quote(written)}; write a whole number'
        )
    return int(match[1])
