"""The JSON of the host's small state files: a version, and a dataclass."""

from collections.abc import Collection
from collections.abc import Mapping
import dataclasses
import functools
import json
import os
import types
import typing
from typing import Any
from typing import TypeVar
from typing import cast

from nova_serials import exceptions

_T = TypeVar('_T')
_WRONG = 'an entry is missing or has a wrong value'
_hints = functools.cache(typing.get_type_hints)


class Damaged(ValueError):
    """Its text is the cause."""


class UnknownVersion(Exception):
    """A newer release has written it. Its text is the version."""


def encode(version: int, fields: Mapping[str, Any]) -> bytes:
    return json.dumps({'version': version, **fields}, default=vars).encode()


def decode(data: bytes, kind: type[_T], versions: Collection[int]) -> _T:
    return unpack(parse(data), kind, versions)


def parse(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (RecursionError, ValueError):
        raise Damaged('it is not complete JSON') from None


def unpack(document: Any, kind: type[_T], versions: Collection[int]) -> _T:
    """A release may add a key beside the version, for those that know it."""
    check_version(document, versions)
    known = document.keys() & _hints(cast(Any, kind))
    return shaped({key: document[key] for key in known}, kind)


def check_version(document: Any, versions: Collection[int]) -> None:
    if not isinstance(document, dict):
        raise Damaged(_WRONG)
    version = shaped(document.get('version'), int)
    if version not in versions:
        raise UnknownVersion(version) if version > 0 else Damaged(_WRONG)


def shaped(value: Any, kind: type[_T]) -> _T:
    """Return parsed JSON as a dataclass, a tuple, a dict or a plain value.

    A dataclass needs just its own keys, since a rewrite would lose any other.
    """
    try:
        return cast(_T, _shaped(value, kind))
    except (TypeError, ValueError, exceptions.Error):
        raise Damaged(_WRONG) from None


def _shaped(value: Any, kind: Any) -> Any:
    if isinstance(value, dict) and dataclasses.is_dataclass(kind):
        make: Any = kind
        hints = _hints(make)
        if value.keys() != hints.keys():
            raise TypeError(kind)
        return make(**{key: _shaped(value[key], hints[key]) for key in hints})
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _shaped(value, parts[0])
    if origin is tuple and isinstance(value, list):
        kinds = parts[:1] * len(value) if ... in parts else parts
        return tuple(_shaped(*pair) for pair in zip(value, kinds, strict=True))
    if origin is dict and isinstance(value, dict):
        return {key: _shaped(item, parts[1]) for key, item in value.items()}
    if isinstance(value, (int, float) if kind is float else origin or kind):
        return value
    raise TypeError(kind)


def stamp(path: str) -> object:
    """Return what changes whenever a file does, or None if there is none."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns
