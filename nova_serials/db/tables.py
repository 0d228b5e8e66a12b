"""The columns of Nova's tables that this package uses.

Nova owns the tables: these definitions build queries and never a schema. They
keep to columns that every release since Pike has, and the mapping's uuid.
"""

import sqlalchemy as sa

_METADATA = sa.MetaData()


def _soft_deleted(name: str, *columns: sa.schema.SchemaItem) -> sa.Table:
    return sa.Table(
        name,
        _METADATA,
        sa.Column('id', sa.Integer, primary_key=True),
        sa.Column('created_at', sa.DateTime),
        sa.Column('updated_at', sa.DateTime),
        sa.Column('deleted_at', sa.DateTime),
        # 0 for a live row, and the row's id once it is deleted.
        sa.Column('deleted', sa.Integer, default=0),
        *columns,
    )


BLOCK_DEVICE_MAPPING = _soft_deleted(
    'block_device_mapping',
    sa.Column('uuid', sa.String(36)),
    sa.Column('instance_uuid', sa.String(36)),
    sa.Column('source_type', sa.String(255)),
    sa.Column('destination_type', sa.String(255)),
    sa.Column('guest_format', sa.String(255)),
    sa.Column('device_type', sa.String(255)),
    sa.Column('disk_bus', sa.String(255)),
    sa.Column('boot_index', sa.Integer),
    sa.Column('device_name', sa.String(255)),
    sa.Column('delete_on_termination', sa.Boolean, default=False),
    sa.Column('snapshot_id', sa.String(36)),
    sa.Column('volume_id', sa.String(36)),
    sa.Column('volume_size', sa.Integer),
    sa.Column('image_id', sa.String(36)),
    sa.Column('no_device', sa.Boolean),
    sa.Column('tag', sa.String(255)),
)

INSTANCES = _soft_deleted(
    'instances',
    sa.Column('uuid', sa.String(36)),
    sa.Column('display_name', sa.String(255)),
    sa.Column('project_id', sa.String(255)),
    sa.Column('host', sa.String(255)),
    sa.Column('node', sa.String(255)),
    sa.Column('vm_state', sa.String(255)),
    sa.Column('task_state', sa.String(255)),
    sa.Column('launched_at', sa.DateTime),
    sa.Column('root_device_name', sa.String(255)),
    sa.Column('ephemeral_gb', sa.Integer),
)

INSTANCE_SYSTEM_METADATA = _soft_deleted(
    'instance_system_metadata',
    sa.Column('instance_uuid', sa.String(36)),
    sa.Column('key', sa.String(255)),
    sa.Column('value', sa.String(255)),
)

SERVICES = _soft_deleted(
    'services',
    sa.Column('host', sa.String(255)),
    sa.Column('binary', sa.String(255)),
    sa.Column('version', sa.Integer),
    sa.Column('disabled', sa.Boolean),
    sa.Column('forced_down', sa.Boolean),
    sa.Column('last_seen_up', sa.DateTime),
)

COMPUTE_NODES = _soft_deleted(
    'compute_nodes',
    sa.Column('host', sa.String(255)),
    sa.Column('stats', sa.Text),
    sa.Column('uuid', sa.String(36)),
)

MIGRATIONS = _soft_deleted(
    'migrations',
    sa.Column('uuid', sa.String(36)),
    sa.Column('instance_uuid', sa.String(36)),
    sa.Column('source_compute', sa.String(255)),
    sa.Column('dest_compute', sa.String(255)),
    sa.Column('status', sa.String(255)),
    sa.Column('migration_type', sa.String(255)),
)

# In the API database.
CELL_MAPPINGS = sa.Table(
    'cell_mappings',
    _METADATA,
    sa.Column('id', sa.Integer, primary_key=True),
    sa.Column('uuid', sa.String(36)),
    sa.Column('name', sa.String(255)),
    sa.Column('database_connection', sa.Text),
)

BUILD_REQUESTS = sa.Table(
    'build_requests', _METADATA, sa.Column('instance_uuid', sa.String(36))
)

FLAVORS = sa.Table(
    'flavors',
    _METADATA,
    sa.Column('id', sa.Integer, primary_key=True),
    sa.Column('flavorid', sa.String(255)),
    sa.Column('name', sa.String(255)),
    sa.Column('root_gb', sa.Integer),
    sa.Column('ephemeral_gb', sa.Integer),
    sa.Column('swap', sa.Integer),
)

FLAVOR_EXTRA_SPECS = sa.Table(
    'flavor_extra_specs',
    _METADATA,
    sa.Column('flavor_id', sa.Integer),
    sa.Column('key', sa.String(255)),
    sa.Column('value', sa.String(255)),
)

# In placement's database.
ALLOCATIONS = sa.Table(
    'allocations',
    _METADATA,
    sa.Column('consumer_id', sa.String(36)),
    sa.Column('resource_provider_id', sa.Integer),
    sa.Column('resource_class_id', sa.Integer),
    sa.Column('used', sa.Integer),
)

RESOURCE_CLASSES = sa.Table(
    'resource_classes',
    _METADATA,
    sa.Column('id', sa.Integer, primary_key=True),
    sa.Column('name', sa.String(255)),
)

RESOURCE_PROVIDERS = sa.Table(
    'resource_providers',
    _METADATA,
    sa.Column('id', sa.Integer, primary_key=True),
    sa.Column('uuid', sa.String(36)),
    sa.Column('name', sa.String(200)),
)
