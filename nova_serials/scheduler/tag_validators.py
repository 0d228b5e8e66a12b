"""The ``disk_tag:`` extra specs, for Nova's API."""

from typing import Any

from nova.api.validation.extra_specs import base

from nova_serials.identity import tags


def register() -> list[Any]:
    return [
        base.ExtraSpecValidator(
            name=tags.SPEC_PREFIX + role,
            description=(
                f'The device tag of the {role} disk, unless the user gives '
                'it one.'
            ),
            value={
                'type': str,
                'description': 'The tag',
                'pattern': tags.PATTERN,
            },
        )
        for role in tags.ROLES
    ]
