"""Turning this package's errors into faults that Nova shows."""

from collections.abc import Iterator
import contextlib
from typing import Any

from nova import exception
from nova.compute import utils as compute_utils

from nova_serials import exceptions
from nova_serials.virt import compat


class Refused(exception.NovaException):
    """Nova hides the message of any other kind of exception from the user."""

    msg_fmt = '%(reason)s'


@contextlib.contextmanager
def as_fault() -> Iterator[None]:
    try:
        yield
    except exceptions.Error as error:
        raise Refused(reason=str(error)) from error


@contextlib.contextmanager
def as_rollback() -> Iterator[None]:
    """Fail a move that has not begun, and leave the instance as it was."""
    try:
        yield
    except Refused as error:
        raise exception.InstanceFaultRollback(error) from error


@contextlib.contextmanager
def sparing_the_service(context: Any, instance: Any) -> Iterator[None]:
    """Nova repeats a reboot while it starts, and would exit if that failed."""
    try:
        yield
    except Refused as error:
        if not compat.service_starting()():
            raise
        compute_utils.add_instance_fault_from_exc(context, instance, error)
