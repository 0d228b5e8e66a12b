"""One fault for many servers, each held at a state of its own."""

import contextlib
import functools
import json
import threading
import time

from tests.cloud.matrix import subject
from tests.rigs.cloud import consoles
from tests.rigs.cloud import control


class Stage:
    """What the servers of one round share."""

    def __init__(self, cloud, catalog, logs):
        self.cloud = cloud
        self.catalog = catalog
        self.consoles = logs
        self.servers = []
        self._began = time.monotonic()
        self._locks = {name: threading.Lock() for name in cloud.hosts}
        self._listings = dict.fromkeys(cloud.hosts, (0, []))
        self._usual = self.findings()

    def add(self, case, kind):
        self.servers.append(subject.Subject(self, case, kind))
        return self.servers[-1]

    @property
    def sound(self):
        return [server for server in self.servers if not server.error]

    def each(self, step, servers=None):
        """Take a step with all sound servers at once."""

        def take(server):
            with server.recording():
                step(server)

        servers = self.sound if servers is None else servers
        if servers:
            control.in_parallel(*(functools.partial(take, s) for s in servers))
        self.note(step.__name__)

    def note(self, step):
        seconds = time.monotonic() - self._began
        print(f'{seconds:4.0f} s: {step}; {len(self.sound)} sound', flush=True)

    def volumes(self, host):
        """List a host's volumes, once for all who ask at the same time."""
        asked = time.monotonic()
        with self._locks[host]:
            if self._listings[host][0] < asked:
                time.sleep(1)
                began = time.monotonic()
                listed = self.cloud.hosts[host].run(
                    'nova-serials', 'volume', 'list', '-f', 'json'
                )
                self._listings[host] = (began, json.loads(listed.stdout))
            return self._listings[host][1]

    def findings(self):
        """Return what ``doctor`` complains of."""
        found = set()

        def examine(host):
            argv = ('nova-serials', 'doctor', '-f', 'json')
            rows = json.loads(host.run(*argv, check=False).stdout)
            found.update(
                (host.name, row['check'], row['detail'])
                for row in rows
                if row['status'] != 'ok'
            )

        hosts = self.cloud.hosts.values()
        control.in_parallel(*(functools.partial(examine, h) for h in hosts))
        return found

    def check_doctor(self):
        """A new finding fails the server that it names, or else all."""
        usual = {finding[:2] for finding in self._usual}
        for finding in self.findings():
            named = [s for s in self.servers if s.id in finding[2]]
            if named or finding[:2] not in usual:
                for server in named or self.servers:
                    with server.recording():
                        raise AssertionError(f'doctor says {finding}')

    def wait_for_services(self):
        """Nova disables a host while its libvirtd is away."""

        def are_enabled():
            assert not self.cloud.control.rows(
                'nova_cell1', 'SELECT host FROM services WHERE disabled'
            )
            assert not self.cloud.control.rows(
                'placement',
                'SELECT 1 FROM resource_provider_traits, traits t WHERE '
                "trait_id = t.id AND t.name = 'COMPUTE_STATUS_DISABLED'",
            )

        subject.eventually(are_enabled)

    def release(self):
        for server in self.servers:
            if server.hold:
                server.hold.release()


@contextlib.contextmanager
def staged(state, catalog):
    """Yield a stage on empty hosts, and leave them so."""
    state.add_groups()
    state.delete_servers()
    is_sound = False
    with consoles.Consoles(list(state.cloud.hosts.values())) as logs:
        stage = Stage(state.cloud, catalog, logs)
        try:
            yield stage
            is_sound = stage.sound == stage.servers
        finally:
            stage.release()
            if is_sound:
                state.delete_servers()
            else:
                state.reset()


def play(stage, fault, wanted):
    """Return each case's failure and its server's last state, if it failed.

    :param wanted: pairs of a case and a kind.
    """
    for case, kind in wanted:
        stage.add(case, kind)
    stage.each(subject.Subject.boot)
    stage.each(subject.Subject.approach)
    flying = [server for server in stage.sound if server.case.in_flight]
    stage.each(subject.Subject.take_off, flying)
    if stage.sound:
        with fault.inject(stage.cloud.hosts[fault.host], stage.sound):
            stage.release()
        stage.note(fault.name)
    stage.each(subject.Subject.recovers)
    stage.check_doctor()
    stage.wait_for_services()
    stage.each(subject.Subject.moves_again)
    return {
        server.case: (server.error, server.describe())
        for server in stage.servers
        if server.error
    }
