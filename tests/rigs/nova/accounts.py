"""Rows of servers, migrations and allocations, for hosts that do not run."""

import datetime
import itertools
import json
import uuid

from tests.rigs.nova import compute_nodes

FAST = 'CUSTOM_DISK_GROUP_FAST'
CEPH = 'CUSTOM_DISK_GROUP_CEPH'
LOCAL = {'disk_group:root': 'Fast', f'resources:{FAST}': '10'}
SHARED = {'disk_group:root': 'ceph', f'resources_CEPH:{CEPH}': '30'}
#: The name of that group's provider.
CEPHS = 'disk_group:ceph'

_CLASSES = {'VCPU': 0, FAST: 10_001, CEPH: 10_002}


def ago(seconds):
    now = datetime.datetime.now(datetime.timezone.utc).replace(tzinfo=None)
    return (now - datetime.timedelta(seconds=seconds)).isoformat(' ')


def _flavor(specs):
    """It is as long as Nova's own."""
    data = {'id': 1, 'name': 'flavor', 'memory_mb': 2048, 'vcpus': 1}
    data |= {'root_gb': 10, 'ephemeral_gb': 0, 'flavorid': '1', 'swap': 0}
    data |= {'rxtx_factor': 1.0, 'vcpu_weight': 0, 'disabled': False}
    data |= {'is_public': True, 'extra_specs': specs, 'description': None}
    data |= {'created_at': '2026-01-01T00:00:00Z', 'updated_at': None}
    data |= {'deleted_at': None, 'deleted': False}
    flavor = {'nova_object.name': 'Flavor', 'nova_object.namespace': 'nova'}
    flavor |= {'nova_object.version': '1.2', 'nova_object.data': data}
    flavor |= {'nova_object.changes': ['extra_specs']}
    return json.dumps({'cur': flavor, 'old': None, 'new': None})


class Accounts:
    """Gathers rows, until ``write``. All have been still for an hour."""

    def __init__(self, cell, placement):
        self._urls = cell, placement
        self._providers = {}
        self._numbers = itertools.count(1)
        self._rows = {}
        for name in FAST, CEPH:
            self._add(1, 'resource_classes', id=_CLASSES[name], name=name)

    def _add(self, database, table, **row):
        self._rows.setdefault((self._urls[database], table), []).append(row)

    def provider(self, name):
        if name not in self._providers:
            number = self._providers[name] = next(self._numbers)
            self._add(
                *(1, 'resource_providers'),
                **{'id': number, 'root_provider_id': number, 'name': name},
                uuid=compute_nodes.uuid_of(name),
            )
        return self._providers[name]

    def allocate(self, consumer, provider, used=10, resource_class=None):
        usual = CEPH if provider == CEPHS else FAST
        self._add(
            *(1, 'allocations'),
            consumer_id=consumer,
            resource_provider_id=self.provider(provider),
            resource_class_id=_CLASSES[resource_class or usual],
            used=used,
        )

    def server(self, host, specs=LOCAL, pays=True, age=3600, **columns):
        made = columns.setdefault('uuid', str(uuid.uuid4()))
        row = {'host': host, 'display_name': 'db', 'project_id': 'tenant'}
        row |= {'vm_state': 'active', 'task_state': None, 'hidden': False}
        row |= {'launched_at': ago(7200), 'updated_at': ago(age), 'deleted': 0}
        self._add(0, 'instances', **row | columns)
        self._add(
            0, 'instance_extra', instance_uuid=made, flavor=_flavor(specs)
        )
        if pays:
            self.allocate(made, host, 1, 'VCPU')
            self.allocate(made, *(CEPHS, 30) if specs is SHARED else [host])
        return made

    def migration(self, server, source, to, status, kind='resize', age=3600):
        made = str(uuid.uuid4())
        self._add(
            *(0, 'migrations'),
            **{'uuid': made, 'instance_uuid': server, 'status': status},
            **{'source_compute': source, 'dest_compute': to, 'deleted': 0},
            **{'migration_type': kind, 'updated_at': ago(age)},
        )
        return made

    def write(self):
        first = ('instances', 'resource_providers')
        for url, table in sorted(self._rows, key=lambda k: k[1] not in first):
            compute_nodes.insert(url, table, self._rows.pop((url, table)))
