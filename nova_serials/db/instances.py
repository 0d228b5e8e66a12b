"""What a cell knows of some instances' disks, in three queries in all.

Reading here never writes, so a read-only account will do.
"""

import collections
from collections.abc import Collection
from collections.abc import Mapping
import dataclasses
import datetime
import json
from typing import Any

from oslo_utils import timeutils
import sqlalchemy as sa

from nova_serials.db import tables

_INSTANCES = tables.INSTANCES
_MAPPINGS = tables.BLOCK_DEVICE_MAPPING
_METADATA = tables.INSTANCE_SYSTEM_METADATA
EXTRA = sa.table(
    'instance_extra', sa.column('instance_uuid'), sa.column('flavor')
)
# A cross-cell resize keeps a hidden copy of the instance in the other cell.
HIDDEN = sa.literal_column('instances.hidden', sa.Boolean)
_IMAGE_BUS = 'image_hw_disk_bus'


@dataclasses.dataclass(frozen=True)
class Instance:
    uuid: str
    host: str | None
    node: str | None
    vm_state: str | None
    task_state: str | None
    launched: bool
    root_device_name: str | None
    image_bus: str | None
    # The flavor's sizes.
    root_gb: int
    ephemeral_gb: int
    swap_mb: int
    # Rows of block_device_mapping in id order. A uuid may be missing.
    mappings: tuple[sa.Row[Any], ...]
    # Only the keys that were asked for.
    system_metadata: Mapping[str, str]
    extra_specs: Mapping[str, str]
    # A tenant's text.
    name: str | None
    project_id: str | None
    launched_at: datetime.datetime | None = None


def load(
    connection: sa.Connection, uuids: Collection[str], *key_prefixes: str
) -> dict[str, Instance]:
    """Return those of the instances that live in this cell, by uuid."""
    rows = connection.execute(
        sa.select(_INSTANCES, EXTRA.c.flavor)
        .outerjoin(EXTRA, EXTRA.c.instance_uuid == _INSTANCES.c.uuid)
        .where(_INSTANCES.c.uuid.in_(uuids), _INSTANCES.c.deleted == 0)
        .where(HIDDEN.is_not(sa.true()))
    ).all()
    if not rows:
        return {}
    found = [row.uuid for row in rows]
    mappings = collections.defaultdict(list)
    for mapping in _live_rows(connection, _MAPPINGS, found):
        mappings[mapping.instance_uuid].append(mapping)
    metadata: dict[str, dict[str, str]] = collections.defaultdict(dict)
    keys = sa.or_(
        _METADATA.c.key == _IMAGE_BUS, *map(_has_prefix, key_prefixes)
    )
    for item in _live_rows(connection, _METADATA, found, keys):
        metadata[item.instance_uuid][item.key] = item.value or ''
    return {
        row.uuid: _instance(row, mappings[row.uuid], metadata[row.uuid])
        for row in rows
    }


def with_mapping_between(
    connection: sa.Connection, first: str, last: str
) -> set[str]:
    """Find instances by a mapping's uuid or volume id, through the indexes.

    A range, since LIKE uses no ordinary index on PostgreSQL or SQLite.
    """
    searches = (
        sa.select(_MAPPINGS.c.instance_uuid, _MAPPINGS.c.deleted).where(
            column.between(first, last)
        )
        for column in (_MAPPINGS.c.uuid, _MAPPINGS.c.volume_id)
    )
    rows = connection.execute(sa.union_all(*searches))
    return {uuid for uuid, deleted in rows if uuid and not deleted}


def with_metadata_containing(
    connection: sa.Connection, key_prefix: str, text: str
) -> set[str]:
    """Find instances by a value's text. This reads the whole table."""
    query = sa.select(_METADATA.c.instance_uuid).where(
        _has_prefix(key_prefix),
        _METADATA.c.value.contains(text, autoescape=True),
        _METADATA.c.deleted == 0,
    )
    return set(connection.scalars(query))


def with_flavor_containing(connection: sa.Connection, text: str) -> set[str]:
    """Find instances by their flavors' JSON. This reads the whole table."""
    query = (
        sa.select(_INSTANCES.c.uuid)
        .join(EXTRA, EXTRA.c.instance_uuid == _INSTANCES.c.uuid)
        .where(_INSTANCES.c.deleted == 0)
        .where(EXTRA.c.flavor.contains(text, autoescape=True))
    )
    return set(connection.scalars(query))


def with_name(connection: sa.Connection, name: str) -> set[str]:
    rows = _INSTANCES.c
    query = sa.select(rows.uuid, rows.display_name).where(
        rows.display_name == name, rows.deleted == 0
    )
    # MySQL ignores letter case, accents and spaces at the end.
    return {uuid for uuid, its in connection.execute(query) if its == name}


def lock(connection: sa.Connection, uuid: str) -> None:
    """Keep Nova from starting a task until this transaction ends.

    A write, since Galera and SQLite take no notice of SELECT FOR UPDATE.
    """
    connection.execute(
        _INSTANCES.update()
        .where(_INSTANCES.c.uuid == uuid)
        .values(updated_at=timeutils.utcnow())
    )


def replace_metadata(
    connection: sa.Connection,
    uuid: str,
    key_prefix: str,
    items: Mapping[str, str],
) -> None:
    """Make an instance's metadata under a prefix what ``items`` has there."""
    now = timeutils.utcnow()
    left = {key: items[key] for key in items if key.startswith(key_prefix)}
    rows = _live_rows(connection, _METADATA, [uuid], _has_prefix(key_prefix))
    for row in rows:
        # LIKE ignores letter case on MySQL and SQLite.
        if not row.key.startswith(key_prefix):
            continue
        this_row = _METADATA.c.id == row.id
        if row.key not in left:
            # Nova does not soft-delete these rows either.
            connection.execute(_METADATA.delete().where(this_row))
        elif (value := left.pop(row.key)) != row.value:
            change = _METADATA.update().values(value=value, updated_at=now)
            connection.execute(change.where(this_row))
    for key, value in left.items():
        connection.execute(
            _METADATA.insert().values(
                instance_uuid=uuid, key=key, value=value, created_at=now
            )
        )


def _has_prefix(key_prefix: str) -> sa.ColumnElement[bool]:
    return _METADATA.c.key.startswith(key_prefix, autoescape=True)


def _live_rows(
    connection: sa.Connection,
    table: sa.Table,
    uuids: Collection[str],
    *conditions: sa.ColumnElement[bool],
) -> list[sa.Row[Any]]:
    query = sa.select(table).where(
        table.c.instance_uuid.in_(uuids), table.c.deleted == 0, *conditions
    )
    # Sorted here: ORDER BY id can tempt a planner away from the index.
    return sorted(connection.execute(query), key=lambda row: row.id)


def _instance(
    row: sa.Row[Any], mappings: list[sa.Row[Any]], metadata: dict[str, str]
) -> Instance:
    flavor = current_flavor(row.flavor)
    return Instance(
        uuid=row.uuid,
        host=row.host,
        node=row.node,
        vm_state=row.vm_state,
        task_state=row.task_state,
        launched=row.launched_at is not None,
        root_device_name=row.root_device_name,
        image_bus=metadata.pop(_IMAGE_BUS, None),
        root_gb=flavor.get('root_gb') or 0,
        ephemeral_gb=row.ephemeral_gb or 0,
        swap_mb=flavor.get('swap') or 0,
        mappings=tuple(mappings),
        system_metadata=metadata,
        extra_specs=flavor.get('extra_specs') or {},
        name=row.display_name,
        project_id=row.project_id,
        launched_at=row.launched_at,
    )


def current_flavor(flavors: str | None) -> dict[str, Any]:
    try:
        return dict(json.loads(flavors or '')['cur']['nova_object.data'])
    except (ValueError, LookupError, TypeError):
        return {}
