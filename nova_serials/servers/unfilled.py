"""The volumes of a build that has not yet filled them.

They have no disk list yet, and must not pass for disks whose list was lost.
The note is beside the server's directory, which Nova must make by itself.
"""

from collections.abc import Collection
import pathlib

from nova_serials.host import files
from nova_serials.servers import layouts

_SUFFIX = '_unfilled'


def note(directory: str, volumes: Collection[str]) -> None:
    if volumes:
        files.replace(directory + _SUFFIX, '\n'.join(volumes).encode())


def forget(directory: str) -> None:
    files.remove(directory + _SUFFIX)


def refuse(directory: str, volumes: Collection[str]) -> None:
    try:
        noted = pathlib.Path(directory + _SUFFIX).read_text(errors='replace')
    except FileNotFoundError:
        return
    if set(noted.split()).intersection(volumes):
        raise layouts.MissingDisk(
            "The server's disks are not complete, because its last build or "
            'unshelve broke off; rebuild it. After an unshelve, use the image '
            'that the shelve made'
        )
