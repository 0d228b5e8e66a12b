"""The one gate between a caller that is not root and the drives.

A privileged function takes a ``Volumes`` first. That argument does not cross:
the helper makes its own from the configuration files, so a caller cannot name
a groups file, a device or a directory. The other arguments must be what their
annotations say, and they name volumes only by name.
"""

from collections.abc import Callable
import functools
import inspect
import os
from typing import Any
from typing import TypeVar
from typing import cast

from nova_serials.host import process

_F = TypeVar('_F', bound=Callable[..., Any])


def privileged(function: _F) -> _F:
    @functools.wraps(function)
    def through_gate(*args: Any, **kwargs: Any) -> Any:
        if os.geteuid() == 0:
            with process.as_host_error():
                return function(*args, **kwargs)
        # Root never imports oslo.privsep, which saves each command's start.
        from nova_serials.volumes import channel

        call = inspect.signature(function).bind(*args, **kwargs)
        call.apply_defaults()
        return channel.send(function, call.args[1:])

    vars(through_gate)['is_privileged'] = True
    return cast(_F, through_gate)
