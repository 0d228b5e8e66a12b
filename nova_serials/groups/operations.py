"""The operations that need root, and their way through privsep.

Each one crosses as a whole. So the locks are root's, and the unprivileged
side has no call that writes to a device of its own choosing.
"""

from collections.abc import Callable
from collections.abc import Mapping
import dataclasses
from typing import Any

from nova_serials.groups import extents
from nova_serials.groups import membership
from nova_serials.groups import model
from nova_serials.groups import survey
from nova_serials.groups import volumes
from nova_serials.host import process

_FUNCTIONS: tuple[Callable[..., Any], ...] = (
    membership.apply,
    membership.plan,
    membership.release,
    survey.scan,
    volumes.activate,
    volumes.create,
    volumes.delete,
    volumes.erase_free_space,
    volumes.extend,
    volumes.get,
    volumes.in_use,
)
_OPERATIONS = {function.__name__: function for function in _FUNCTIONS}
CLASSES: dict[str, type] = {
    cls.__name__: cls
    for cls in (
        extents.Extent,
        model.Drive,
        model.Group,
        model.GroupSpec,
        model.Plan,
        model.Settings,
        model.Step,
        model.Volume,
    )
}


def run(name: str, *args: Any) -> Any:
    return call(_OPERATIONS[name], *args)


def call(operation: Callable[..., Any], *args: Any) -> Any:
    try:
        return operation(*args)
    except OSError as error:
        raise process.HostError(
            f'Cannot use {error.filename or "a drive"}: '
            f'{error.strerror or error}; check it, and the kernel log'
        ) from error


def encode(value: Any) -> Any:
    """Turn records into what privsep can carry."""
    if dataclasses.is_dataclass(value):
        fields = [getattr(value, f.name) for f in dataclasses.fields(value)]
        return {'class': type(value).__name__, 'fields': encode(fields)}
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    return value


def decode(value: Any, classes: Mapping[str, type] = CLASSES) -> Any:
    if isinstance(value, dict):
        return classes[value['class']](*decode(value['fields'], classes))
    if isinstance(value, list | tuple):
        return tuple(decode(item, classes) for item in value)
    return value
