"""The frame around each record that we write: magic, version, length, CRC."""

import struct
import zlib

from nova_serials.groups import errors

_VERSION = 1
_HEADER = struct.Struct('<12sIII')


def pack(magic: bytes, body: bytes) -> bytes:
    return _HEADER.pack(magic, _VERSION, len(body), zlib.crc32(body)) + body


def unpack(magic: bytes, data: bytes, what: str) -> bytes | None:
    """Return the body, or None if the record is absent or torn."""
    if len(data) < _HEADER.size or not data.startswith(magic):
        return None
    _, version, length, crc = _HEADER.unpack_from(data)
    if version > _VERSION:
        raise errors.Unavailable(
            f'{what} in format {version}; upgrade nova-serials'
        )
    body = data[_HEADER.size : _HEADER.size + length]
    return body if zlib.crc32(body) == crc else None
