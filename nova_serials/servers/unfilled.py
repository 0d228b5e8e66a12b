"""The volumes of a build that has not yet filled them.

They have no disk list yet, and must not pass for disks whose list was lost.
The note is beside the server's directory, which Nova must make by itself.
"""

from collections.abc import Collection
import json
import pathlib

from nova_serials.host import documents
from nova_serials.host import files
from nova_serials.servers import layouts

_SUFFIX = '_unfilled'


def note(directory: str, volumes: Collection[str]) -> None:
    if volumes:
        data = documents.encode(1, {'volumes': sorted(volumes)})
        files.replace(directory + _SUFFIX, data)


def forget(directory: str) -> None:
    files.remove(directory + _SUFFIX)


def has(directory: str, volumes: Collection[str]) -> bool:
    try:
        noted = pathlib.Path(directory + _SUFFIX).read_text(errors='replace')
    except FileNotFoundError:
        return False
    # A name counts even in a note that is damaged, or from a newer release.
    return any(json.dumps(name) in noted for name in volumes)


def refuse(directory: str, volumes: Collection[str]) -> None:
    if has(directory, volumes):
        raise layouts.MissingDisk(
            "The server's disks are not complete, because its last build or "
            'unshelve broke off; rebuild it. After an unshelve, use the image '
            'that the shelve made'
        )
