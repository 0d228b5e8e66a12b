"""The file systems that this process sees."""

import os


def file_system_of(path: str) -> str:
    """Return the type of the one that has a path, or would have it."""
    path = os.path.realpath(path)
    # psutil before 6 touches every mount, and so hangs on a dead NFS server.
    with open('/proc/self/mounts', errors='replace') as table:
        kinds = {fields[1]: fields[2] for fields in map(str.split, table)}
    above = (m for m in kinds if os.path.commonpath([m, path]) == m)
    return kinds.get(max(above, key=len, default=''), '')
