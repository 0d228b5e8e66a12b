"""How a flavor writes the time between backups, and who can take them."""

import re

#: A host reports it to placement while it can back up.
TRAIT = 'CUSTOM_DISK_GROUP_BACKUP'
INTERVAL = '[1-9][0-9]{0,3}[mhd]'

_SECONDS = {'d': 86400, 'h': 3600, 'm': 60}


def seconds(text: str) -> int | None:
    """Return None for a text that is no interval."""
    if not re.fullmatch(INTERVAL, text):
        return None
    return int(text[:-1]) * _SECONDS[text[-1]]


def text(seconds: int) -> str:
    unit = next(unit for unit in _SECONDS if not seconds % _SECONDS[unit])
    return f'{seconds // _SECONDS[unit]}{unit}'
