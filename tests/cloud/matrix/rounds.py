"""One fault for many servers, each held at a state of its own."""

import functools
import json
import threading
import time

from tests.cloud.matrix import subject
from tests.rigs.cloud import consoles
from tests.rigs.cloud import control

#: Checks of what the rig's hosts share with the machine, and cannot change.
_NOT_SET_UP = ('udev', 'lvm filter', 'group files')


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

    def hold_all(self, wanted):
        """Bring a new server to its state, for each case and kind."""
        for case, kind in wanted:
            self.servers.append(subject.Subject(self, case, kind))
        self.each(subject.Subject.boot)
        self.each(subject.Subject.approach)
        flying = [server for server in self.sound if server.case.in_flight]
        self.each(subject.Subject.take_off, flying)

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
                if row['status'] != 'ok' and row['check'] not in _NOT_SET_UP
            )

        hosts = self.cloud.hosts.values()
        control.in_parallel(*(functools.partial(examine, h) for h in hosts))
        return found

    def check_doctor(self):
        """A finding fails the server that it names, or else all."""
        for finding in self.findings():
            named = [s for s in self.servers if s.id in finding[2]]
            for server in named or self.sound:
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

    def finish(self):
        self.check_doctor()
        self.wait_for_services()
        self.each(subject.Subject.moves_again)


class Outcome:
    def __init__(self):
        #: By case: its failure, and what Nova then said of its server.
        self.failures = {}
        #: A failure that belongs to no single server.
        self.error = None

    def report(self, case):
        error, state = self.failures.get(
            case, (self.error, 'The round failed')
        )
        if error:
            raise AssertionError(f'{error}\n{state}') from error


def run(state, catalog, play, *arguments):
    """Call ``play(stage, *arguments)`` on empty hosts, and leave them so."""
    outcome = Outcome()
    state.add_groups()
    state.delete_servers()
    with consoles.Consoles(list(state.cloud.hosts.values())) as logs:
        stage = Stage(state.cloud, catalog, logs)
        try:
            play(stage, *arguments)
        except Exception as error:
            outcome.error = error
        finally:
            stage.release()
    outcome.failures = {
        server.case: (server.error, server.describe())
        for server in stage.servers
        if server.error
    }
    if outcome.error or outcome.failures:
        state.reset()
    else:
        state.delete_servers()
    stage.note('cleanup')
    return outcome


def selected(request, test):
    """Return the parameters of a test's cases that this session runs."""
    items = request.session.items
    return [item.callspec.params for item in items if item.function is test]
