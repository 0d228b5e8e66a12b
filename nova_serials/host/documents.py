"""Reading the JSON of a small state file, which may be damaged."""

import dataclasses
import types
import typing
from typing import Any
from typing import TypeVar
from typing import cast

_T = TypeVar('_T')

#: What parsing a damaged file, indexing it, and ``shaped`` can raise.
DAMAGE = (KeyError, RecursionError, TypeError, ValueError)


def shaped(value: Any, kind: type[_T]) -> _T:
    """Return parsed JSON as a dataclass, a tuple, a dict or a plain value."""
    return cast(_T, _shaped(value, kind))


def _shaped(value: Any, kind: Any) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _shaped(value, parts[0])
    if origin is tuple and isinstance(value, list):
        kinds = parts[:1] * len(value) if ... in parts else parts
        return tuple(_shaped(*pair) for pair in zip(value, kinds, strict=True))
    if origin is dict and isinstance(value, dict):
        return {key: _shaped(item, parts[1]) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return kind(**{key: _shaped(value[key], hints[key]) for key in hints})
    if isinstance(value, (int, float) if kind is float else origin or kind):
        return value
    raise TypeError(kind)
