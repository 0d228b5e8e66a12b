"""Giving the metrics to Prometheus, in a file or over HTTP."""

from collections.abc import Iterator
import contextlib
import dataclasses
import logging
import os
import re
import selectors
import signal
import socket
import socketserver
import stat
import sys
import time
from typing import Any

import prometheus_client
from prometheus_client import core

from nova_serials import exceptions
from nova_serials.health import metrics
from nova_serials.health import readings
from nova_serials.host import files

LOG = logging.getLogger(__name__)

# For a client to send its request and to take the answer.
_CLIENT_SECONDS = 10
# Of more clients that are still sending, the oldest is dropped.
_MOST_WAITING = 256
_LONGEST_REQUEST = 16384
_FRESH = re.compile(rf'(?m)^({metrics.PREFIX}reading_fresh) .*'.encode())


class Collector:
    """Each collection reads the drives, and answers within ``seconds``."""

    def __init__(self, reader: readings.Reader, seconds: float) -> None:
        self._reader = reader
        self.seconds = seconds
        #: A reading has failed, and waiting longer would not have helped.
        self.failed = False
        self.registry = prometheus_client.CollectorRegistry()
        self.registry.register(self)

    def describe(self) -> Iterator[core.Metric]:
        for name, text in metrics.HELP.items():
            yield core.GaugeMetricFamily(metrics.PREFIX + name, text)

    def collect(self) -> Iterator[core.Metric]:
        try:
            reading, fresh = self._reader.read(self.seconds), True
        except exceptions.Error as error:
            self.failed = not isinstance(error, readings.Late)
            LOG.log(
                logging.ERROR if self.failed else logging.WARNING, '%s', error
            )
            reading, fresh = self._reader.last(), False
        families = dict(zip(metrics.HELP, self.describe(), strict=True))
        samples: tuple[metrics.Sample, ...] = (
            ('reading_fresh', {}, fresh),
            ('reading_timestamp_seconds', {}, reading.began),
            *reading.samples,
        )
        for name, labels, value in samples:
            # The last reading may be another release's.
            if family := families.get(name):
                family.add_sample(family.name, labels, float(value))
        return (family for family in families.values() if family.samples)

    def text(self) -> bytes:
        return prometheus_client.generate_latest(self.registry)


def write(collector: Collector, path: str) -> None:
    path = os.path.abspath(path)
    try:
        # Root would replace even /dev/null.
        if os.path.lexists(path) and not stat.S_ISREG(os.lstat(path).st_mode):
            raise exceptions.Error(
                f'{path} is not a regular file; name a file such as '
                'nova-serials.prom, or leave out --output'
            )
        _replace(path, collector.text())
    except OSError as error:
        raise exceptions.Error(
            f'Cannot write {path}: {error.strerror}; check its directory'
        ) from None


def mark_stale(path: str) -> None:
    """Keep the values of a file that ``write`` cannot renew, and say so."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG(os.lstat(path).st_mode):
            with open(path, 'rb') as file:
                text, found = _FRESH.subn(rb'\1 0.0', file.read())
            if found:
                _replace(os.path.abspath(path), text)


def _replace(path: str, text: bytes) -> None:
    # The node exporter has a user of its own.
    with files.readable_by_all():
        files.replace(path, text, 0o644)


@dataclasses.dataclass
class _Client:
    address: Any
    deadline: float
    #: The bytes of its request that have come.
    sent: int = 0


class Server(socketserver.ForkingTCPServer):
    """prometheus-client's own has threads, without a limit or a timeout.

    A client gets one of the few processes only once its request is whole.
    """

    allow_reuse_address = True
    block_on_close = False
    max_children = 16
    request_queue_size = socket.SOMAXCONN

    def __init__(self, collector: Collector, address: str, port: int) -> None:
        self._seconds = collector.seconds + _CLIENT_SECONDS
        self._waiting: dict[socket.socket, _Client] = {}
        self._selector = selectors.PollSelector()
        handler = prometheus_client.MetricsHandler.factory(collector.registry)
        try:
            self.address_family, _, _, _, place = socket.getaddrinfo(
                address, port, type=socket.SOCK_STREAM
            )[0]
            super().__init__(place, handler)  # type: ignore[arg-type]
        except (OSError, UnicodeError) as error:
            raise exceptions.Error(
                f'Cannot listen on port {port} of {address}: '
                f'{getattr(error, "strerror", "Not an address")}; choose an '
                'address of this host, and a free port'
            ) from None

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:
            # Or [::] would mean every IPv4 address too.
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        super().server_bind()

    def serve_forever(self, poll_interval: float = 0.5) -> None:
        self._selector.register(self.socket, selectors.EVENT_READ)
        while True:
            ready = {
                k.fileobj for k, _ in self._selector.select(poll_interval)
            }
            for request in [each for each in self._waiting if each in ready]:
                self._look_at(request)
            if self.socket in ready:
                self._accept()
            for request, client in list(self._waiting.items()):
                crowded = len(self._waiting) > _MOST_WAITING
                if not crowded and time.monotonic() < client.deadline:
                    break
                self._forget(request)
            self.service_actions()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            request, address = self.get_request()
            deadline = time.monotonic() + _CLIENT_SECONDS
            self._waiting[request] = _Client(address, deadline)
            self._selector.register(request, selectors.EVENT_READ)

    def _look_at(self, request: socket.socket) -> None:
        client = self._waiting[request]
        try:
            data = request.recv(
                _LONGEST_REQUEST, socket.MSG_PEEK | socket.MSG_DONTWAIT
            )
            is_whole = re.search(rb'\n\r?\n', data)
            # The bytes stay for the handler, so wake up only for further ones.
            least = 1 if is_whole else len(data) + 1
            request.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, least)
            if is_whole:
                self.process_request(request, client.address)
            elif client.sent < len(data) < _LONGEST_REQUEST:
                client.sent = len(data)
                return
        except OSError:
            self.handle_error(request, client.address)
        self._forget(request)

    def _forget(self, request: socket.socket) -> None:
        del self._waiting[request]
        self._selector.unregister(request)
        request.close()

    def finish_request(self, request: Any, client_address: Any) -> None:
        # This is the request's own process, which a restart must not wait for.
        for other in {self.socket, *self._waiting} - {request}:
            other.close()
        signal.setitimer(signal.ITIMER_REAL, self._seconds)
        super().finish_request(request, client_address)

    def handle_error(self, request: Any, client_address: Any) -> None:
        LOG.warning(
            'Cannot answer %s: %s', client_address[0], sys.exc_info()[1]
        )
