"""Where the journal of moves between hosts is, and which servers it names."""

from collections.abc import Callable
import os
import pathlib
import re

from nova_serials import exceptions
from nova_serials.host import small_files

#: Ours in the instances directory. It has a folder of entries for each host.
DIRECTORY = 'nova-serials'
FOLDER = 'moves-'
#: The server, the migration, the kind of move, and this host's part in it.
NAME = re.compile(
    r'([\w-]+)\.([\w-]+)\.(cold|live)\.(source|destination|both)'
)


def servers(instances_path: str) -> set[str]:
    """Return those with a move that has not ended, on any host found here."""
    return {
        entry[1]
        for folder in folders(instances_path)
        for entry in entries(folder)
    }


def folders(instances_path: str) -> list[pathlib.Path]:
    parent = pathlib.Path(instances_path, DIRECTORY)
    found = _listed(parent, os.listdir)
    return [parent / name for name in found if name.startswith(FOLDER)]


def entries(folder: pathlib.Path) -> list[re.Match[str]]:
    return list(filter(None, map(NAME.fullmatch, names(folder))))


def names(folder: pathlib.Path) -> list[str]:
    return _listed(folder, small_files.names)


def _listed(
    folder: pathlib.Path, read: Callable[[pathlib.Path], list[str]]
) -> list[str]:
    try:
        return sorted(read(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise exceptions.Error(
            f'Cannot read the moves in {folder}: {error.strerror}; run this '
            "as root, or as nova-compute's user"
        ) from error
