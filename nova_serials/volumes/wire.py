"""Values on their way through privsep. A type's annotations are its schema."""

from collections import abc
import dataclasses
import enum
import functools
import types
import typing
from typing import Any

from nova_serials.groups import errors

hints_of: abc.Callable[[Any], dict[str, Any]] = functools.cache(
    typing.get_type_hints
)


def encode(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if dataclasses.is_dataclass(value):
        value = [getattr(value, f.name) for f in dataclasses.fields(value)]
    if isinstance(value, abc.Collection) and not isinstance(value, str):
        return [encode(item) for item in value]
    return value


def decode(value: Any, kind: Any) -> Any:
    """Return a value of just this type, or refuse it."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        # The only unions that cross are "X | None".
        return None if value is None else decode(value, parts[0])
    if isinstance(value, list | tuple):
        if dataclasses.is_dataclass(kind):
            return kind(*decode_each(value, hints_of(kind).values()))  # type: ignore[operator]
        if origin is tuple and parts[-1] is not ...:
            return decode_each(value, parts)
        if origin in (tuple, abc.Sequence, abc.Collection):
            return tuple(decode(item, parts[0]) for item in value)
    elif isinstance(kind, enum.EnumMeta):
        return kind(value)
    elif type(value) is kind or (type(value), kind) == (int, float):
        return value
    raise _refusal()


def decode_each(values: Any, kinds: abc.Collection[Any]) -> tuple[Any, ...]:
    if not isinstance(values, list | tuple) or len(values) != len(kinds):
        raise _refusal()
    return tuple(map(decode, values, kinds))


def _refusal() -> errors.InvalidRequest:
    return errors.InvalidRequest(
        'A privsep message has the wrong form; if nova-serials was upgraded, '
        'restart nova-compute'
    )
