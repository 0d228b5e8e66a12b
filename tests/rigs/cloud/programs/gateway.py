"""Let clients in: ``gateway.py DESCRIPTOR:PORT...``.

Each descriptor is a socket that listens on the machine's loopback. Its
connections are relayed to a port in the namespace of this process.
"""

import asyncio
import contextlib
import functools
import socket
import sys


async def copy(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()


async def relay(port, client_reader, client_writer):
    with contextlib.closing(client_writer):
        reader, writer = await asyncio.open_connection('127.0.0.1', port)
        await asyncio.gather(
            copy(client_reader, writer), copy(reader, client_writer)
        )


async def serve(pair):
    descriptor, port = map(int, pair.split(':'))
    server = await asyncio.start_server(
        functools.partial(relay, port), sock=socket.socket(fileno=descriptor)
    )
    await server.serve_forever()


async def main():
    await asyncio.gather(*map(serve, sys.argv[1:]))


if __name__ == '__main__':
    asyncio.run(main())
