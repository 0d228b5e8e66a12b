"""The sizes of a server's disks that its flavor and mappings do not tell.

The volumes know their sizes, but an evacuation and an unshelve have no volume
to ask. So each disk that has grown has a key in ``system_metadata``::

    nova_serials_size:disk.eph0 = v=1;mib=1200

It is outside the prefix of the serials, where older releases refuse what they
do not know. nova-compute writes it again from the volumes whenever it differs,
so a value that cannot be read counts as none.
"""

from collections.abc import Mapping
from collections.abc import MutableMapping
import re

VERSION = 1
KEY_PREFIX = 'nova_serials_size:'

_VALUE = re.compile(rf'v={VERSION};mib=([1-9][0-9]{{0,11}})')

#: In bytes, by Nova's name for the disk.
Sizes = Mapping[str, int]


def load(system_metadata: Mapping[str, str]) -> dict[str, int]:
    return {
        key.removeprefix(KEY_PREFIX): int(match[1]) << 20
        for key, value in system_metadata.items()
        if key.startswith(KEY_PREFIX)
        and (match := _VALUE.fullmatch(value or ''))
    }


def store(system_metadata: MutableMapping[str, str], sizes: Sizes) -> bool:
    """Replace the record, and tell whether that has changed it."""
    if load(system_metadata) == sizes:
        return False
    for key in [k for k in system_metadata if k.startswith(KEY_PREFIX)]:
        del system_metadata[key]
    for name, size in sizes.items():
        system_metadata[KEY_PREFIX + name] = f'v={VERSION};mib={size >> 20}'
    return True
