"""Records as bytes, by way of their versioned objects."""

import dataclasses
import functools
import json
from typing import Any
import zlib

from oslo_versionedobjects import exception

from nova_serials.groups import errors
from nova_serials.objects import base
from nova_serials.objects import replica_set
from nova_serials.replicas.rules import model

_OBJECTS: dict[type, Any] = {
    model.Event: replica_set.ReplicaSetEvent,
    model.Replica: replica_set.ReplicaSetMember,
    model.ReplicaSet: replica_set.ReplicaSet,
    model.Spec: replica_set.ReplicaSetSpec,
    model.Status: replica_set.ReplicaSetStatus,
}
_MODELS = {stored: plain for plain, stored in _OBJECTS.items()}


def _to_object(value: Any, field: str = '') -> Any:
    if dataclasses.is_dataclass(value):
        cls = _OBJECTS[type(value)]
        made = cls(**{f: _to_object(getattr(value, f), f) for f in cls.fields})
        made.obj_reset_changes()
        return made
    if field == 'known':
        return dict(value)
    return list(map(_to_object, value)) if isinstance(value, tuple) else value


def _to_model(value: Any) -> Any:
    if isinstance(value, base.SerialsObject):
        values = {f: _to_model(getattr(value, f)) for f in value.fields}
        return _MODELS[type(value)](**values)
    if isinstance(value, dict):
        return tuple(sorted(value.items()))
    return tuple(map(_to_model, value)) if isinstance(value, list) else value


@functools.lru_cache(maxsize=16)
def dumps(record: model.ReplicaSet) -> bytes:
    primitive = _to_object(record).obj_to_primitive()
    return zlib.compress(json.dumps(primitive, sort_keys=True).encode())


@functools.lru_cache(maxsize=256)
def loads(data: bytes) -> model.ReplicaSet:
    primitive = json.loads(zlib.decompress(data))
    try:
        stored = replica_set.ReplicaSet.obj_from_primitive(primitive)
    except (
        exception.IncompatibleObjectVersion,
        exception.UnsupportedObjectError,
    ) as error:
        raise errors.Unavailable(
            f"A replica set's record is of a newer release ({error}); "
            'upgrade nova-serials'
        ) from None
    record: model.ReplicaSet = _to_model(stored)
    return record
