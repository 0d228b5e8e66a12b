"""Rows of Nova's ``block_device_mapping`` table, without Nova.

The context of these objects is the ``cells.Cell`` that holds the row.
Soft-deleted rows are never returned.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any
from typing import cast

from oslo_utils import versionutils
from oslo_versionedobjects import base as ovo_base
from oslo_versionedobjects import exception
from oslo_versionedobjects import fields

from nova_serials.db import cells
from nova_serials.db import mappings
from nova_serials.objects import base


@ovo_base.VersionedObjectRegistry.register
class DiskMapping(base.SerialsObject):
    """A block device mapping, whose stored uuid never changes."""

    # Version 1.0: Initial version
    # Version 1.1: Added uuid
    VERSION = '1.1'

    id: int

    # connection_info is left out because it holds storage credentials.
    fields = {
        'id': fields.IntegerField(read_only=True),
        'uuid': fields.UUIDField(read_only=True),
        'instance_uuid': fields.UUIDField(nullable=True),
        'source_type': fields.StringField(nullable=True),
        'destination_type': fields.StringField(nullable=True),
        'guest_format': fields.StringField(nullable=True),
        'device_type': fields.StringField(nullable=True),
        'disk_bus': fields.StringField(nullable=True),
        'boot_index': fields.IntegerField(nullable=True),
        'device_name': fields.StringField(nullable=True),
        'delete_on_termination': fields.BooleanField(nullable=True),
        'snapshot_id': fields.StringField(nullable=True),
        'volume_id': fields.StringField(nullable=True),
        'volume_size': fields.IntegerField(nullable=True),
        'image_id': fields.StringField(nullable=True),
        'no_device': fields.BooleanField(nullable=True),
        'tag': fields.StringField(nullable=True),
    }

    def obj_make_compatible(
        self, primitive: dict[str, Any], target_version: str
    ) -> None:
        super().obj_make_compatible(primitive, target_version)
        if versionutils.convert_version_to_tuple(target_version) < (1, 1):
            primitive.pop('uuid', None)

    @classmethod
    def get_by_id(cls, cell: cells.Cell, mapping_id: int) -> DiskMapping:
        return cls._from_row(cell, mappings.get_by_id(cell, mapping_id))

    @classmethod
    def get_by_uuid(cls, cell: cells.Cell, uuid: str) -> DiskMapping:
        return cls._from_row(cell, mappings.get_by_uuid(cell, uuid))

    def create(self) -> None:
        if self.obj_attr_is_set('id'):
            raise exception.ObjectActionError(
                action='create', reason='already created'
            )
        self._load(mappings.create(self._cell, self.obj_get_changes()))

    def save(self) -> None:
        changes = self.obj_get_changes()
        changes.pop('id', None)
        self._load(mappings.update(self._cell, self.id, changes))

    def destroy(self) -> None:
        mappings.soft_delete(self._cell, self.id)

    @property
    def _cell(self) -> cells.Cell:
        if self._context is None:
            raise exception.OrphanedObjectError(
                method='a database method', objtype=self.obj_name()
            )
        return cast(cells.Cell, self._context)

    @classmethod
    def _from_row(cls, cell: cells.Cell, row: mappings.Row) -> DiskMapping:
        mapping = cls(cast(Any, cell))
        mapping._load(row)
        return mapping

    def _load(self, row: mappings.Row) -> None:
        # The stored uuid replaces one that the caller offered in vain.
        if self.obj_attr_is_set('uuid'):
            delattr(self, 'uuid')
        for name in self.fields:
            setattr(self, name, row[name])
        self.obj_reset_changes()


@ovo_base.VersionedObjectRegistry.register
class DiskMappingList(ovo_base.ObjectListBase, base.SerialsObject):  # type: ignore[type-arg]
    """Mappings in the order of their ids, which is that of their creation."""

    # Version 1.0: Initial version
    VERSION = '1.0'

    fields = {'objects': fields.ListOfObjectsField('DiskMapping')}

    @classmethod
    def get_by_instance_uuid(
        cls, cell: cells.Cell, instance_uuid: str
    ) -> DiskMappingList:
        return cls.get_by_instance_uuids(cell, [instance_uuid])

    @classmethod
    def get_by_instance_uuids(
        cls, cell: cells.Cell, instance_uuids: Collection[str]
    ) -> DiskMappingList:
        """Load with one SELECT, and one UPDATE for all that lack a uuid."""
        rows = mappings.get_by_instances(cell, instance_uuids)
        found = cls(
            cast(Any, cell),
            objects=[DiskMapping._from_row(cell, row) for row in rows],
        )
        found.obj_reset_changes()
        return found

    def by_instance(self) -> dict[str | None, list[DiskMapping]]:
        grouped: dict[str | None, list[DiskMapping]] = {}
        for mapping in self.objects:
            grouped.setdefault(mapping.instance_uuid, []).append(mapping)
        return grouped
