"""Turning this package's errors into faults that Nova shows."""

from collections.abc import Iterator
import contextlib

from nova import exception

from nova_serials import exceptions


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
