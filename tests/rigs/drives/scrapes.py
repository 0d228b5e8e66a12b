"""Running ``nova-serials metrics``, and reading what it says."""

import contextlib
import http.client
import pathlib
import socket
import subprocess
import sys

from prometheus_client import parser

from nova_serials.host import retry

COMMAND = pathlib.Path(sys.executable).with_name('nova-serials')


class Scrape:
    def __init__(self, text):
        self.text = text
        families = parser.text_string_to_metric_families(text)
        self.samples = [s for family in families for s in family.samples]

    def __call__(self, name, **labels):
        """Return the value of the one series that matches, or None."""
        values = [
            sample.value
            for sample in self.samples
            if sample.name == f'nova_serials_{name}'
            and labels.items() <= sample.labels.items()
        ]
        assert len(values) <= 1, values
        return values[0] if values else None


def once(host, *argv):
    code, out, err = host.cli('metrics', *argv)
    assert code == 0, err
    return Scrape(out)


def _family(address):
    return socket.AF_INET6 if ':' in address else socket.AF_INET


def free_place(address='127.0.0.1'):
    """Return ``ADDRESS:PORT`` with a port that nothing uses."""
    with socket.create_server((address, 0), family=_family(address)) as probe:
        port = probe.getsockname()[1]
    return f'[{address}]:{port}' if ':' in address else f'{address}:{port}'


def get(place, path='/metrics'):
    client = http.client.HTTPConnection(place, timeout=120)
    with contextlib.closing(client):
        client.request('GET', path)
        answer = client.getresponse()
        assert answer.status == 200
        return answer.read().decode()


@contextlib.contextmanager
def serving(place, argv, **options):
    """Yield a server's process, once it takes connections."""

    def is_up():
        assert process.poll() is None, f'{argv} has ended'
        client = http.client.HTTPConnection(place)
        with contextlib.closing(client), contextlib.suppress(OSError):
            client.connect()
            return True

    with subprocess.Popen(argv, **options) as process:
        try:
            assert retry.until(is_up, 120)
            yield process
        finally:
            process.terminate()


def listening(host, place, *argv):
    config = f'--config-file={host.config_file}'
    return serving(
        place, [COMMAND, 'metrics', config, f'--listen={place}', *argv]
    )
