"""Nova's names for the local disks that back an instance."""

import re

ROOT = 'disk'
SWAP = 'disk.swap'
RESCUE = 'disk.rescue'
# The flavor's ephemeral space, when no block device mapping describes it.
UNMAPPED_EPHEMERAL = 'disk.local'

_NAME = re.compile(r'disk(?:\.(?:swap|rescue|local|eph(?:0|[1-9][0-9]*)))?')
#: In the name of each image of a server on a shared group.
SHARED = '/serials.nova-'
# What follows the server's uuid there. The last part differs for each image.
_OF_SHARED = re.compile(r'-[0-9a-f]{8}(?:-luks)?-(disk.*)\.[0-9a-f]{8}')
_CONFIG_DRIVES = ('disk.config', 'disk.config.rescue')


def ephemeral(index: int) -> str:
    return f'disk.eph{index}'


def index_of(name: str) -> int:
    """Return an ephemeral's number. The unmapped one is the first."""
    return int(name.removeprefix('disk.eph')) if is_ephemeral(name) else 0


def is_ephemeral(name: str) -> bool:
    return name.startswith('disk.eph')


def takes_serial(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def from_source(instance_uuid: str, source: str | None) -> str | None:
    """Name the local disk at a path or an RBD name; None for a volume.

    Files are ``.../<instance>/<name>``. Logical volumes and RBD images are
    ``.../<instance>_<name>``, with ``-dmcrypt`` after it if encrypted. An
    image on a shared group has its volume's name in its own.
    """
    start, found, rest = (source or '').rpartition(instance_uuid)
    if start.endswith(SHARED) and (image := _OF_SHARED.fullmatch(rest)):
        rest = f'/{image[1]}'
    separator, name = rest[:1], rest[1:].removesuffix('-dmcrypt')
    if not found or separator not in ('/', '_'):
        return None
    return name if takes_serial(name) or name in _CONFIG_DRIVES else None
