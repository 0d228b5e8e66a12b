"""``metrics`` among clients that misbehave, and when it cannot start."""

import contextlib
import socket
import sys

import psutil
import pytest

from tests.rigs.drives import scrapes
from tests.unit.surface import command_line

# A client has all day here, so only the server's design lets a scrape pass.
SERVER = """
import sys, types
from nova_serials.health import exporter, readings

exporter._CLIENT_SECONDS = float(sys.argv[2])
reader = types.SimpleNamespace(read=lambda seconds: readings.Reading())
collector = exporter.Collector(reader, 1)
exporter.Server(collector, '127.0.0.1', int(sys.argv[1])).serve_forever()
"""
START = b'GET /metrics HTTP/1.1\r\nHost: a'


@contextlib.contextmanager
def serving(patience=86400):
    """Yield the server's place and process, and a way to connect."""
    place = scrapes.free_place()
    address, port = place.split(':')
    argv = [sys.executable, '-I', '-c', SERVER, port, str(patience)]
    with (
        scrapes.serving(place, argv) as server,
        contextlib.ExitStack() as ends,
    ):

        def connect(said):
            client = socket.create_connection((address, int(port)), 30)
            ends.enter_context(client).sendall(said)
            return client

        yield place, server, connect


@pytest.mark.parametrize('said', [b'', START])
def test_clients_that_do_not_finish_hold_up_no_scrape(said):
    with serving() as (place, server, connect):
        for _ in range(600):
            connect(said)

        assert scrapes.Scrape(scrapes.get(place))('reading_fresh') == 1
        assert psutil.Process(server.pid).num_fds() < 300


def test_a_request_may_come_in_pieces():
    with serving() as (place, _, connect):
        client = connect(START)
        for piece in (b'\r\n', b'\r', b'\n'):
            # By the end of this, the server has seen the last piece.
            scrapes.get(place)
            client.sendall(piece)

        with client.makefile('rb') as answer:
            assert b'nova_serials_reading_fresh 1' in answer.read()


@pytest.mark.parametrize(
    ('patience', 'said', 'ends'),
    [(0.1, START, False), (86400, START, True), (86400, b'a' * 20000, False)],
    ids=['late', 'cut short', 'endless'],
)
def test_a_request_that_cannot_end_is_dropped(patience, said, ends):
    with serving(patience) as (_, _, connect):
        client = connect(said)
        if ends:
            client.shutdown(socket.SHUT_WR)

        with contextlib.suppress(ConnectionResetError):
            assert client.recv(1) == b''


def test_a_file_that_cannot_be_renewed_is_not_fresh(tmp_path):
    file = tmp_path / 'a.prom'
    file.write_text('nova_serials_reading_fresh 1.0\nnova_serials_moves 1.0\n')

    code, _, err = command_line.run(
        *('nova-serials', 'metrics', f'--output={file}'),
        f'--config-file={tmp_path}/absent',
    )

    assert code == 1 and 'absent' in err
    scraped = scrapes.Scrape(file.read_text())
    assert (scraped('reading_fresh'), scraped('moves')) == (0, 1)
