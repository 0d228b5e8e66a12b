"""Instances in a cell's database, and domains to go with them."""

import datetime
import json
import uuid

import sqlalchemy as sa

from nova_serials.identity import domain as domains
from nova_serials.identity import record as records

_LOCAL = {'destination_type': 'local', 'source_type': 'blank'}
_MAPPINGS = {
    'disk': _LOCAL | {'source_type': 'image', 'boot_index': 0, 'tag': 'root'},
    'disk.eph0': _LOCAL | {'tag': 'data'},
    'disk.eph1': _LOCAL | {'tag': 'logs'},
    'disk.swap': _LOCAL | {'guest_format': 'swap'},
}


def insert(db, name, *rows):
    rows = [{'deleted': 0, **row} for row in rows]
    columns = {column for row in rows for column in row}
    with db.engine.begin() as connection:
        connection.execute(
            sa.table(name, *map(sa.column, columns)).insert(),
            [dict.fromkeys(columns) | row for row in rows],
        )


class Server:
    """A launched instance with no record. ``serials`` are its BDM uuids."""

    def __init__(
        self,
        db,
        bus='virtio',
        disks=('disk', 'disk.eph0'),
        swap=0,
        flavor=(),
        **columns,
    ):
        self.db, self.bus = db, bus
        self.uuid = columns.setdefault('uuid', str(uuid.uuid4()))
        self.serials = {name: str(uuid.uuid4()) for name in disks}
        self.prefix = 'vd' if bus == 'virtio' else 'sd'
        self.volumes = {}
        defaults = {
            'host': 'host1',
            'node': 'node1',
            'vm_state': 'active',
            'launched_at': datetime.datetime(2020, 1, 1).isoformat(' '),
            'root_device_name': f'/dev/{self.prefix}a',
        }
        insert(db, 'instances', defaults | columns)
        flavor = {'cur': {'nova_object.data': {'swap': swap, **dict(flavor)}}}
        self._insert('instance_extra', flavor=json.dumps(flavor))
        for letter, name in zip('abcd', disks, strict=False):
            self._insert(
                'block_device_mapping',
                uuid=self.serials[name],
                device_name=f'/dev/{self.prefix}{letter}',
                disk_bus=bus,
                **_MAPPINGS[name],
            )

    def _insert(self, table, **row):
        insert(self.db, table, {'instance_uuid': self.uuid, **row})

    def attach(self, tag=None):
        volume_id = self.volumes[f'{self.prefix}z'] = str(uuid.uuid4())
        self._insert(
            'block_device_mapping',
            uuid=str(uuid.uuid4()),
            source_type='volume',
            destination_type='volume',
            device_name=f'/dev/{self.prefix}z',
            volume_id=volume_id,
            tag=tag,
        )
        return volume_id

    def entries(self, held=False, **others):
        """Return the record that the driver would have made."""
        record = {
            name: records.Entry(serial, serial, held)
            for name, serial in self.serials.items()
        }
        rescue = str(uuid.uuid5(uuid.UUID(self.uuid), 'disk.rescue'))
        record['disk.rescue'] = records.Entry(rescue)
        for name, serial in others.items():
            record[f'disk.{name}'] = records.Entry(serial)
        return records.dump(record)

    def store(self, items):
        for key, value in items.items():
            self._insert('instance_system_metadata', key=key, value=value)
        return self

    @property
    def metadata(self):
        rows = self.db.sql(
            'SELECT * FROM instance_system_metadata WHERE instance_uuid = :u',
            {'u': self.uuid},
        )
        items = {row.key: row.value for row in rows}
        assert len(items) == len(rows)
        return items

    def xml(self, shown=None, copied=None):
        """:param shown: serials by disk, in the order of the guest's disks."""
        shown = dict.fromkeys(self.serials) if shown is None else shown
        disks = [
            (f'/x/{self.uuid}/{name}', self.prefix + letter, shown[name])
            for letter, name in zip('abcd', shown, strict=False)
        ]
        disks.append((f'/x/{self.uuid}/disk.config', f'{self.prefix}y', None))
        disks += [(f'/x/{s}', target, s) for target, s in self.volumes.items()]
        return domain_xml(self.uuid, disks, self.bus, copied or {})


def domain_xml(domain_uuid, disks, bus='virtio', copied=()):
    entries = ''.join(
        '<s:disk name="{name}" entry="{entry}"/>'.format(
            **domains.copy_attributes(name, value)
        )
        for name, value in records.stored_values(dict(copied)).items()
    )
    devices = ''.join(
        f'<disk type="file"><source file="{path}"/>'
        f'<target dev="{target}" bus="{bus}"/>'
        + (f'<serial>{serial}</serial>' if serial else '')
        + '</disk>'
        for path, target, serial in disks
    )
    return (
        f'<domain type="test"><name>{domain_uuid}</name>'
        f'<uuid>{domain_uuid}</uuid><memory>1024</memory>'
        f'<metadata><s:record xmlns:s="{domains.COPY_NAMESPACE}">{entries}'
        '</s:record></metadata><os><type>hvm</type></os>'
        f'<devices>{devices}</devices></domain>'
    )
