"""The ``disk_group:`` extra specs, for Nova's API."""

from typing import Any

from nova.api.validation.extra_specs import base

from nova_serials.groups import flavors


def register() -> list[Any]:
    return [
        *(
            base.ExtraSpecValidator(
                name=flavors.PREFIX + role,
                description=f'The disk group that holds the {role} storage.',
                value={
                    'type': str,
                    'description': "The group's name",
                    'pattern': flavors.GROUP_NAME,
                },
            )
            for role in flavors.ROLES
        ),
        base.ExtraSpecValidator(
            name=flavors.EXCLUSIVE,
            description='Give each grouped disk a whole drive.',
            value={'type': bool, 'description': 'Whether to do so'},
        ),
        base.ExtraSpecValidator(
            name=flavors.REPLICAS,
            description='Mirror each grouped disk on distinct drives.',
            value={
                'type': int,
                'description': 'The number of copies',
                'min': 1,
                'max': flavors.MAX_REPLICAS,
            },
        ),
    ]
