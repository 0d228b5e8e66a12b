"""What moves and evacuations read from Nova's database."""

from typing import Any

from nova import exception
from nova import objects
from nova import servicegroup

from nova_serials.flavors import flavor_specs


def names_groups(*flavors: Any) -> bool:
    return any(
        flavor_specs.names_groups(flavor.extra_specs)
        for flavor in flavors
        if flavor
    )


def migrations_of(context: Any, server: str) -> Any:
    return objects.MigrationList.get_by_filters(
        context, {'instance_uuid': server}
    )


def is_up(context: Any, host: str) -> bool:
    """Tell whether a host's nova-compute reports to the database."""
    try:
        service = objects.Service.get_by_compute_host(context, host)
    except exception.NotFound:
        return False
    return bool(servicegroup.API().service_is_up(service))
