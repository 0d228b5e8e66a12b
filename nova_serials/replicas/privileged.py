"""The privsep entry point. Root never imports it, which saves start-up."""

from typing import Any

from nova_serials.groups import operations as groups_operations
from nova_serials.groups import privileged
from nova_serials.host import privsep
from nova_serials.replicas import operations


@privsep.CONTEXT.entrypoint  # type: ignore[untyped-decorator,unused-ignore]
def run_encoded(name: str, args: Any) -> Any:
    result = operations.run(name, *operations.decode(args))
    return groups_operations.encode(result)


def run(name: str, *args: Any) -> Any:
    return operations.decode(privileged.send(run_encoded, name, args))
