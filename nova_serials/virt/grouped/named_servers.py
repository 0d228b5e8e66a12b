"""Finding this host's servers by name, for commands that reach no database."""

import json
from typing import IO
from typing import Any

from nova import context as nova_context
from nova import objects

from nova_serials.identity import server_names
from nova_serials.moves.hosts import relay
from nova_serials.moves.hosts import transfer_stream


class NamedServers:
    def __init__(self, host: str, handlers: dict[str, relay.Handler]) -> None:
        self._host = host
        handlers[relay.NAMED] = self._answer

    def find(self, text: str) -> str:
        """Return the id of a server that is on this host."""
        here = self._names()
        uuid = server_names.match(
            text,
            lambda name: [u for u in here if here[u] == name],
            relay.Unexpected,
        )
        if uuid is None or uuid not in here:
            raise relay.Unexpected(
                f'This host has no server {text[:255]!r}; run this on the '
                "server's host"
            )
        return uuid

    def _answer(
        self, request: dict[str, Any], source: IO[bytes], sink: IO[bytes]
    ) -> None:
        # Hosts may share the directory of their sockets.
        if request.get('host') != self._host:
            raise relay.Unexpected('This is the service of another host')
        names = self._names()
        uuids = [uuid for uuid in names if names[uuid] == request.get('name')]
        sink.write(transfer_stream.OK + json.dumps(uuids).encode() + b'\n')

    def _names(self) -> dict[str, str]:
        servers = objects.InstanceList.get_by_host(
            nova_context.get_admin_context(), self._host, []
        )
        return {each.uuid: each.display_name or '' for each in servers}
