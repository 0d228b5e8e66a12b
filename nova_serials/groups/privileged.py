"""The privsep entry point. Root never imports it, which saves start-up."""

from collections.abc import Callable
from typing import Any

from oslo_privsep import daemon

from nova_serials.groups import operations
from nova_serials.host import privsep
from nova_serials.host import process


@privsep.CONTEXT.entrypoint  # type: ignore[untyped-decorator,unused-ignore]
def run_encoded(name: str, args: Any) -> Any:
    return operations.encode(operations.run(name, *operations.decode(args)))


def run(name: str, *args: Any) -> Any:
    return operations.decode(send(run_encoded, name, args))


def send(entry_point: Callable[..., Any], name: str, args: Any) -> Any:
    try:
        return entry_point(name, operations.encode(args))
    except (daemon.FailedToDropPrivileges, OSError) as error:
        raise process.HostError(
            f'Cannot reach the privsep helper ({error}); run as root, install '
            'the rootwrap filter, or set [nova_serials_privsep] helper_command'
        ) from error
