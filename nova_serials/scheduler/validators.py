"""The ``disk_group:`` extra specs, for Nova's API."""

from typing import Any

from nova.api.validation.extra_specs import base

from nova_serials.flavors import backup
from nova_serials.flavors import flavor_specs


def register() -> list[Any]:
    return [
        *(
            base.ExtraSpecValidator(
                name=flavor_specs.PREFIX + role,
                description=f'The disk group that holds the {role} storage.',
                value={
                    'type': str,
                    'description': "The group's name",
                    'pattern': flavor_specs.GROUP_NAME,
                },
            )
            for role in flavor_specs.ROLES
        ),
        base.ExtraSpecValidator(
            name=flavor_specs.EXCLUSIVE,
            description='Give each grouped disk a whole drive.',
            value={'type': bool, 'description': 'Whether to do so'},
        ),
        base.ExtraSpecValidator(
            name=flavor_specs.ENCRYPTED,
            description='Encrypt each grouped disk with a key of its own.',
            value={'type': bool, 'description': 'Whether to do so'},
        ),
        base.ExtraSpecValidator(
            name=flavor_specs.BACKUP,
            description='Back up the grouped root and ephemeral disks.',
            value={
                'type': str,
                'description': 'The time between two backups, such as 30m, '
                '6h or 1d',
                'pattern': backup.INTERVAL,
            },
        ),
        base.ExtraSpecValidator(
            name=flavor_specs.REPLICAS,
            description='Keep each grouped disk on so many drives of a local '
            'group, or hosts of a shared one.',
            value={
                'type': int,
                'description': 'The number of copies',
                'min': 1,
                'max': flavor_specs.MAX_REPLICAS,
            },
        ),
    ]
