"""Both ends of the privsep channel behind ``gate.privileged``."""

from collections.abc import Callable
from collections.abc import Sequence
import functools
import inspect
import os
import pkgutil
import threading
from typing import Any

from oslo_privsep import daemon

from nova_serials import conf
from nova_serials.groups import errors
from nova_serials.host import nova_options
from nova_serials.host import privsep
from nova_serials.host import process
from nova_serials.volumes import wire

_PACKAGES = (
    'nova_serials.moves.',
    'nova_serials.servers.',
    'nova_serials.volumes.',
)
_opening = threading.Lock()


def send(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    try:
        answer = serve(_name_of(function), wire.encode(args))
    except (daemon.FailedToDropPrivileges, OSError) as error:
        raise process.HostError(
            f'Cannot reach the privsep helper ({error}); run as root, allow '
            'nova-rootwrap in sudo, or set [nova_serials_privsep] '
            'helper_command'
        ) from error
    return wire.decode(answer, wire.hints_of(function)['return'])


@privsep.CONTEXT.entrypoint  # type: ignore[untyped-decorator,unused-ignore]
def serve(name: str, args: Any) -> Any:
    function = name.startswith(_PACKAGES) and pkgutil.resolve_name(name)
    if not (callable(function) and hasattr(function, 'is_privileged')):
        raise errors.InvalidRequest(f'{name!r} is not a privileged function')
    hints = wire.hints_of(function)
    first, *parameters = inspect.signature(function).parameters
    checked = wire.decode_each(args, [hints[each] for each in parameters])
    # A method's first argument is of its class.
    kind = hints.get(first) or pkgutil.resolve_name(
        _name_of(function).rpartition('.')[0]
    )
    with process.as_host_error():
        with _opening:
            volumes = _opened(kind)
        return wire.encode(inspect.unwrap(function)(volumes, *checked))


def _name_of(function: Callable[..., Any]) -> str:
    return f'{function.__module__}:{function.__qualname__}'


@functools.cache
def _opened(kind: Callable[[nova_options.Config], object]) -> object:
    # oslo.privsep clears the umask, so anybody could change our records.
    os.umask(0o022)
    # The helper's own configuration lacks Nova's $variables.
    config = nova_options.Config()
    conf.register_opts(config)
    config(
        privsep.config_arguments(),
        default_config_files=[],
        default_config_dirs=[],
    )
    return kind(config)
