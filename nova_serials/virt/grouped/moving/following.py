"""Making a server's ports and Cinder attachments follow it to this host.

Each function can be repeated, from whatever state a move has left.
"""

from collections.abc import Container
from collections.abc import Iterator
from collections.abc import Mapping
import contextlib
import itertools
import json
import re
from typing import Any

from nova import exception
from nova import objects
from nova.virt import driver as virt_driver
from nova.volume import cinder
from oslo_log import log as logging
from oslo_utils import strutils

LOG = logging.getLogger(__name__)

#: By volume: one host's ``attachment`` and ``connection``, as JSON.
Attachments = Mapping[str, Mapping[str, Any]]

_SECRET = re.compile('passw|secret|key|token|credential', re.IGNORECASE)


def activate_ports(compute: Any, context: Any, instance: Any) -> None:
    """Nova activates the destination's bindings when the guest is paused."""
    compute.network_api.migrate_instance_start(
        context, instance, _towards(instance.host)
    )


def ports_to(
    compute: Any, context: Any, instance: Any, host: str, other: str
) -> None:
    """Bind the ports to a host, and delete the other host's bindings."""
    moved = instance.obj_clone()
    moved.host = host
    network = compute.network_api
    activate_ports(compute, context, moved)
    network.migrate_instance_finish(context, moved, _towards(host), None)
    network.setup_networks_on_host(context, moved, other, teardown=True)
    network.get_instance_nw_info(context, moved)


def _towards(host: str) -> Any:
    return objects.Migration(
        dest_compute=host, migration_type='live-migration'
    )


def attachments_of(block_device_info: Any) -> dict[str, dict[str, Any]]:
    """Return what to journal: enough to disconnect, and no credentials."""
    return {
        device.volume_id: {
            'attachment': device['attachment_id'],
            'connection': _public(device['connection_info']),
        }
        for device in virt_driver.block_device_info_get_mapping(
            block_device_info
        )
    }


def _public(connection: Mapping[str, Any]) -> dict[str, Any]:
    data = {
        key: value
        for key, value in (connection.get('data') or {}).items()
        if not _SECRET.search(key)
        and not _SECRET.search(str(value) if _is_nested(value) else '')
        and strutils.mask_password(str(value)) == str(value)
    }
    return dict(json.loads(json.dumps({**connection, 'data': data})))


def _is_nested(value: Any) -> bool:
    parts = value if isinstance(value, list) else [value]
    return any(isinstance(part, dict) for part in parts)


def volumes_here(
    compute: Any, context: Any, instance: Any, own: Attachments
) -> None:
    """Point the mappings at this host's attachments."""
    mappings = _mappings(context, instance.uuid, own)
    for bdm in mappings:
        known = own[bdm.volume_id]
        connection = _public(json.loads(bdm.connection_info or '{}'))
        if known != {
            'attachment': bdm.attachment_id,
            'connection': connection,
        }:
            _attach(compute, context, instance, bdm, known)


def sweep(compute: Any, context: Any, instance: Any, own: Attachments) -> None:
    mappings = _mappings(context, instance.uuid, own)
    delete_spare_attachments(compute, context, instance, mappings)


def delete_spare_attachments(
    compute: Any, context: Any, instance: Any, mappings: list[Any]
) -> None:
    used = {b.volume_id: b.attachment_id for b in mappings if b.attachment_id}
    with _if_allowed(instance.uuid):
        for found in _listed(context, instance.uuid) if used else ():
            if used.get(found.volume_id, found.id) != found.id:
                compute.volume_api.attachment_delete(context, found.id)


def _attach(
    compute: Any,
    context: Any,
    instance: Any,
    bdm: Any,
    known: Mapping[str, Any],
) -> None:
    api, connection = compute.volume_api, dict(known['connection'])
    attachment = known['attachment']
    if attachment is None:
        connector = compute.driver.get_volume_connector(instance)
        fresh = api.initialize_connection(context, bdm.volume_id, connector)
    else:
        try:
            fresh = api.attachment_get(context, attachment)['connection_info']
        except exception.VolumeAttachmentNotFound:
            created = api.attachment_create(
                *(context, bdm.volume_id, instance.uuid),
                connector=compute.driver.get_volume_connector(instance),
                mountpoint=bdm.device_name,
            )
            attachment, fresh = created['id'], created['connection_info']
            api.attachment_complete(context, attachment)
            connection['data'] = {}
    # Cinder has the credentials, and the journal what this host has added.
    connection['data'] = fresh['data'] | connection['data']
    bdm.attachment_id, bdm.connection_info = attachment, json.dumps(connection)
    bdm.save()


def _listed(context: Any, server: str) -> list[Any]:
    """No record names an attachment whose maker was killed at once."""
    # Nova's own listing shows only the project of nova-compute's user.
    found = cinder.cinderclient(context, '3.44').attachments.list(
        search_opts={'all_tenants': 1, 'instance_id': server}
    )
    return [each for each in found if each.instance == server]


def volumes_away(
    compute: Any,
    context: Any,
    instance: Any,
    own: Attachments,
    disconnected: Container[str],
) -> None:
    """Disconnect this host, and delete its attachments that are not in use."""
    left = {v: own[v]['connection'] for v in own if v not in disconnected}
    taken = _neighbours(compute, context, instance.uuid) if left else set()
    devices = [
        {'connection_info': connection}
        for volume, connection in left.items()
        if taken.isdisjoint(_places(volume, connection))
    ]
    compute.driver.post_live_migration(
        context, instance, {'block_device_mapping': devices}, None
    )
    used = {b.attachment_id for b in _mappings(context, instance.uuid, own)}
    for attachment in {v['attachment'] for v in own.values()} - used - {None}:
        with (
            _if_allowed(instance.uuid),
            contextlib.suppress(exception.VolumeAttachmentNotFound),
        ):
            compute.volume_api.attachment_delete(context, attachment)


def _neighbours(compute: Any, context: Any, server: str) -> set[object]:
    """Another server may have the volume, or by now its LUN, on this host."""
    here = objects.InstanceList.get_uuids_by_host(context, compute.host)
    mappings = objects.BlockDeviceMappingList.get_by_instance_uuids(
        context, [uuid for uuid in here if uuid != server]
    )
    return {
        place
        for bdm in mappings
        if bdm.is_volume
        for place in _places(
            bdm.volume_id, json.loads(bdm.connection_info or '{}') or {}
        )
    }


def _places(volume: str, connection: Mapping[str, Any]) -> set[object]:
    def values(*names: str) -> list[str]:
        data = connection.get('data') or {}
        found = (data[name] for name in names if data.get(name) is not None)
        lists = (v if isinstance(v, list) else [v] for v in found)
        return [str(value) for each in lists for value in each]

    targets = values('target_iqn', 'target_iqns', 'target_wwn', 'target_wwns')
    luns = values('target_lun', 'target_luns')
    return {volume, *itertools.product(targets, luns)}


def _mappings(context: Any, server: str, own: Attachments) -> list[Any]:
    found = objects.BlockDeviceMappingList.get_by_instance_uuid(
        context, server
    )
    return [bdm for bdm in found if bdm.is_volume and bdm.volume_id in own]


@contextlib.contextmanager
def _if_allowed(server: str) -> Iterator[None]:
    """A spare attachment is no reason to keep a guest from starting."""
    try:
        yield
    except cinder.cinder_exception.Unauthorized:
        LOG.warning(
            'Cannot delete the attachments that a move has left; give '
            'nova-compute credentials in [cinder].',
            instance_uuid=server,
        )
