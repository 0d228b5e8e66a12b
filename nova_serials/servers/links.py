"""The paths by which domains name grouped disks, the same on every host."""

import os


def path(directory: str, instance_uuid: str, disk: str) -> str:
    return os.path.join(directory, instance_uuid, disk)


def is_link(directory: str, source: str | None) -> bool:
    return (source or '').startswith(os.path.join(directory, ''))
