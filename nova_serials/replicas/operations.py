"""The operations that need root, each of which crosses privsep as a whole."""

from collections.abc import Callable
from typing import Any

from nova_serials.groups import operations
from nova_serials.replicas import lifecycle
from nova_serials.replicas import model
from nova_serials.replicas import records
from nova_serials.replicas import scaling

_FUNCTIONS: tuple[Callable[..., Any], ...] = (
    lifecycle.activate,
    lifecycle.create,
    lifecycle.delete,
    lifecycle.extend,
    lifecycle.get,
    lifecycle.in_use,
    lifecycle.resume,
    lifecycle.sets,
    scaling.add,
    scaling.apply,
    scaling.cancel,
    scaling.delete_replica,
    scaling.remove,
    scaling.remove_failed,
)
_OPERATIONS = {function.__name__: function for function in _FUNCTIONS}
_CLASSES = operations.CLASSES | {
    cls.__name__: cls
    for cls in (
        records.SetSettings,
        model.Edit,
        model.Event,
        model.Replica,
        model.ReplicaSet,
        model.Spec,
        model.Status,
    )
}


def run(name: str, *args: Any) -> Any:
    return operations.call(_OPERATIONS[name], *args)


def decode(value: Any) -> Any:
    return operations.decode(value, _CLASSES)
