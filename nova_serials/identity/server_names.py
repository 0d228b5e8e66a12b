"""Which server an operator means by a name or an id.

A tenant chooses a server's name, and may choose another server's id. So an id
is never looked up as a name, even where no server has that id.
"""

from collections.abc import Callable
from collections.abc import Collection

from nova_serials import exceptions
from nova_serials.identity import serial

#: Returns the ids of the servers that have exactly this name.
Lookup = Callable[[str], Collection[str]]


def as_id(text: str) -> str | None:
    """Know an id only as Nova writes it, in either letter case."""
    uuid = serial.canonical(text.strip())
    return uuid if uuid == text.strip().lower() else None


def match(
    text: str,
    named: Lookup,
    refusal: type[exceptions.Error] = exceptions.Error,
) -> str | None:
    """Return an id, which need not exist, or None for an unknown name."""
    if uuid := as_id(text):
        return uuid
    # An id in another spelling, such as with no hyphens, looks like a name.
    uuid = serial.canonical(text.strip())
    meant = sorted({*named(text), *([uuid] if uuid else [])})
    if len(meant) > 1:
        raise refusal(
            f'{_quoted(text)} can mean several servers; give one of these '
            f'ids: {", ".join(meant)}'
        )
    return meant[0] if meant else None


def resolve(text: str, named: Lookup, where: str) -> str:
    """:param where: what ``named`` searches, to start a sentence."""
    if uuid := match(text, named):
        return uuid
    raise exceptions.Error(
        f'{where} has no server named {_quoted(text)}; give the id that '
        '"openstack server list" shows'
    )


def _quoted(text: str) -> str:
    return repr(text[:255])
