"""Finishing or undoing each move that no thread of this process is driving.

A server with an entry in the journal has a thread of its own here, so a host
or a guest that hangs holds up no other. With no entry, nothing runs.

The thread makes a plan with no lock, since most plans are to wait. To act, it
takes Nova's lock of the server, shuts out those who would drive the move, and
makes the plan again.
"""

from collections.abc import Callable
from collections.abc import Iterator
from collections.abc import Sequence
import contextlib
import dataclasses
import functools
import logging
import math
import threading
import time
from typing import IO
from typing import Any
from typing import NamedTuple
from typing import Protocol

from nova_serials import exceptions
from nova_serials.host import retry
from nova_serials.moves.hosts import journal
from nova_serials.moves.hosts import plans
from nova_serials.moves.hosts import questions
from nova_serials.moves.hosts import relay
from nova_serials.moves.hosts.journal import Entry
from nova_serials.moves.hosts.plans import Plan

LOG = logging.getLogger(__name__)

FIRST_PAUSE = 1.0
LONGEST_PAUSE = 15.0
RESTING_PAUSE = 60.0
_LOCK_SECONDS = 30


class Busy(exceptions.Error):
    """Another thread is working on the server."""


class PlanChanged(exceptions.Error):
    def __init__(self) -> None:
        super().__init__(
            'Nothing was done, since the plan has changed; run the command '
            'again'
        )


class Obstacle(NamedTuple):
    """Why a move has not ended."""

    reason: str = ''
    #: The move is healthy.
    expected: bool = False


class Lock(Protocol):
    def acquire(self, *, timeout: float) -> bool: ...

    def release(self) -> None: ...


@dataclasses.dataclass
class _Server:
    #: For each thread that has driven a move: whether it still does.
    drivers: list[Callable[[], bool]] = dataclasses.field(default_factory=list)
    #: The thread that is taking a plan's steps, and whether it has the locks.
    actor: int | None = None
    exclusive: bool = False
    #: Wakes the server's thread, if it has one.
    alarm: threading.Event | None = None
    #: Since when that thread has been pausing.
    idle_since: float = math.inf


class Recoverer:
    """A subclass supplies what only Nova knows."""

    def __init__(self, instances_path: str, host: str) -> None:
        self.journal = journal.Journal(instances_path, host, self.wake)
        #: By migration, as it was last logged.
        self.obstacles: dict[str, Obstacle] = {}
        self._kinds: dict[journal.Kind, plans.Recovery[Any]] = {}
        self._servers: dict[str, _Server] = {}
        self._changed = threading.Condition()
        self._starting: Callable[[], bool] = lambda: True
        self._started = self._stopped = False

    def server_lock(self, server: str) -> Lock:
        raise NotImplementedError

    def receiver(self, address: str) -> Sequence[str]:
        """Return the command that reaches another host's relay."""
        raise NotImplementedError

    def request_under_way(self) -> Callable[[], bool]:
        """Return a test of whether the calling thread's task continues."""
        return lambda: False

    def register(
        self, kind: journal.Kind, recovery: plans.Recovery[Any]
    ) -> None:
        self._kinds[kind] = recovery

    def start(self, starting: Callable[[], bool] = lambda: False) -> None:
        """Nothing is recovered or answered while ``starting`` says so."""
        self._starting = starting
        self._started, self._stopped = True, False
        try:
            for entry in self.journal.entries():
                self.wake(entry.server)
            self.journal.prepare()
        except exceptions.Error as error:
            LOG.warning('%s', error)

    def stop(self) -> None:
        """A step that has begun continues."""
        with self._changed:
            self._stopped = True
            for server in list(self._servers):
                self.wake(server)

    @property
    def ready(self) -> bool:
        return not (self._stopped or self._starting())

    # Driving.

    @contextlib.contextmanager
    def driving(self, server: str) -> Iterator[None]:
        """Keep recovery away from a server's moves.

        That lasts for the block, and then until Nova's request that led here
        has ended. Several threads may drive at once. Entering waits for a
        plan that is running, unless one of its steps has led here.
        """
        inside = True
        under_way = self.request_under_way()
        self.drive_while(server, lambda: inside or under_way())
        try:
            yield
        finally:
            inside = False

    def drive_while(self, server: str, test: Callable[[], bool]) -> None:
        """Drive across several calls. The test is quick, and has no lock."""
        with self._changed:
            if self._server(server).actor != threading.get_ident():
                self._changed.wait_for(
                    lambda: not self._server(server).exclusive
                )
                self._server(server).drivers.append(test)
                self.wake(server)

    def is_driven(self, server: str) -> bool:
        with self._changed:
            drivers = self._servers.get(server, _Server()).drivers
            drivers[:] = [drives for drives in drivers if drives()]
            return bool(drivers)

    def wake(self, server: str) -> None:
        """Look at a server's moves as soon as nobody drives them."""
        with self._changed:
            known = self._server(server)
            if known.alarm is None and self._started:
                known.alarm = threading.Event()
                threading.Thread(
                    target=self._watch, args=[server, known.alarm], daemon=True
                ).start()
            if known.alarm:
                known.alarm.set()

    def _server(self, server: str) -> _Server:
        return self._servers.setdefault(server, _Server())

    # Recovering.

    def plan(self, entry: Entry) -> tuple[Plan, Plan]:
        """Return the plan, and the one if the other host is beyond repair."""
        facts = self._facts(dataclasses.replace(entry, examined=True))
        decide = self._recovery(entry).decide
        lost = dataclasses.replace(entry, other_lost=True)
        return decide(entry, facts), decide(lost, facts)

    def recover(self, entry: Entry, agreed: str = '') -> Plan | None:
        """Make a plan and run it. Return None if the move has ended already.

        :param agreed: the digest of the only plan that may run. If that one
            would not run anyway, the operator has given up the other host.
        """
        with self.acting(entry.server) as locks:
            fresh = self.journal.get(entry.migration)
            if fresh is None:
                return None
            entry, recovery = fresh, self._recovery(fresh)
            facts = self._facts(
                dataclasses.replace(entry, examined=bool(agreed))
            )
            plan = recovery.decide(entry, facts)
            if agreed and plan.digest != agreed:
                lost = dataclasses.replace(entry, other_lost=True)
                waited, plan = plan.waits, recovery.decide(lost, facts)
                if not waited or plan.digest != agreed:
                    raise PlanChanged()
                LOG.warning(
                    'The operator has given up the other host of the %s. %s',
                    entry.title,
                    plan.loss,
                )
                self.journal.set(entry.migration, other_lost=True)
            if not plan.waits:
                LOG.info('Recovering the %s. %s', entry.title, plan.reason)
            for step in plan.steps:
                if step in recovery.unlocked:
                    locks.close()
                entry = self.journal.get(entry.migration) or entry
                LOG.info('The %s: %s.', entry.title, step.value)
                recovery.act(step, entry, facts)
                if step in recovery.unlocked:
                    locks.enter_context(self._locked(entry.server))
            if plan.ends:
                self.journal.remove(entry.migration)
                LOG.info('The %s has ended.', entry.title)
            return plan

    def _recovery(self, entry: Entry) -> plans.Recovery[Any]:
        if entry.damage:
            raise journal.CannotRecord(
                f'Its entry in the journal cannot be read: {entry.damage}'
            )
        return self._kinds[entry.kind]

    def _facts(self, entry: Entry) -> Any:
        ask = functools.partial(self.ask, entry)
        return self._recovery(entry).facts(entry, ask)

    @contextlib.contextmanager
    def acting(self, server: str) -> Iterator[contextlib.ExitStack]:
        """Shut all others out. Closing the result lets Nova in again."""
        with self._changed:
            if not self._changed.wait_for(
                lambda: self._server(server).actor is None, _LOCK_SECONDS
            ):
                raise Busy('The move is being recovered; try again later')
            known = self._server(server)
            known.actor = threading.get_ident()
        try:
            with contextlib.ExitStack() as locks:
                locks.enter_context(self._locked(server))
                yield locks
        finally:
            with self._changed:
                known.actor = None
                self._changed.notify_all()

    @contextlib.contextmanager
    def _locked(self, server: str) -> Iterator[None]:
        # In this order, since a thread that would drive may have Nova's lock.
        lock = self.server_lock(server)
        if not lock.acquire(timeout=_LOCK_SECONDS):
            raise Busy('Nova is busy with the server; try again later')
        try:
            with self._changed:
                if self.is_driven(server):
                    raise Busy('The move is under way; let it continue')
                self._server(server).exclusive = True
            yield
        finally:
            with self._changed:
                self._server(server).exclusive = False
                self._changed.notify_all()
            lock.release()

    def _watch(self, server: str, alarm: threading.Event) -> None:
        pause = FIRST_PAUSE
        entries: list[Entry] | None = None
        while True:
            retry.until(
                lambda: (
                    self._stopped
                    or (self.ready and not self.is_driven(server))
                ),
                None,
            )
            alarm.clear()
            before = entries
            entries = [] if self._stopped else self._pass(server)
            if entries == []:
                for entry in before or ():
                    self.obstacles.pop(entry.migration, None)
                if self._retire(server, alarm):
                    return
            same = entries == before
            pause = min(2 * pause, LONGEST_PAUSE) if same else FIRST_PAUSE
            resting = entries and all(entry.resting for entry in entries)
            self._servers[server].idle_since = time.monotonic()
            alarm.wait(RESTING_PAUSE if resting else pause)
            self._servers[server].idle_since = math.inf

    def _pass(self, server: str) -> list[Entry] | None:
        """Return the entries that are left, if that is known."""
        try:
            for entry in self.journal.entries(server):
                self.attend(entry)
            return self.journal.entries(server)
        except exceptions.Error as error:
            LOG.warning('%s', error)
            return None

    def attend(self, entry: Entry) -> None:
        """Run plans until one waits or ends, or comes round again."""
        done: list[Plan | None] = []
        try:
            while not self._stopped and (
                fresh := self.journal.get(entry.migration)
            ):
                entry = fresh
                plan = self._recovery(entry).decide(entry, self._facts(entry))
                if plan.waits or plan in done:
                    expected = plan.expected or entry.resting
                    self._report(entry, Obstacle(plan.reason, expected))
                    return
                done += plan, self.recover(entry)
        except Busy:
            return
        except Exception as error:
            trace = not isinstance(error, exceptions.Error)
            self._report(entry, Obstacle(str(error) or repr(error)), trace)

    def _report(
        self, entry: Entry, obstacle: Obstacle, trace: bool = False
    ) -> None:
        if self.obstacles.get(entry.migration) != obstacle:
            self.obstacles[entry.migration] = obstacle
            LOG.log(
                logging.DEBUG if obstacle.expected else logging.WARNING,
                'The %s has not ended. %s',
                entry.title,
                obstacle.reason,
                exc_info=trace,
            )

    def _retire(self, server: str, alarm: threading.Event) -> bool:
        with self._changed:
            if alarm.is_set() and not self._stopped:
                return False
            known = self._server(server)
            known.alarm = None
            if known.actor is None and not self.is_driven(server):
                del self._servers[server]
            return True

    # Asking and answering.

    def ask(self, entry: Entry) -> questions.Answer | questions.Silence:
        if entry.role is journal.Role.BOTH:
            return questions.Silence('the move has no other host')
        if entry.other_lost:
            return questions.Silence('the operator has given it up')
        question = questions.Question(
            *(entry.server, entry.migration, entry.kind.value),
            *(self.journal.host, entry.other_host),
        )
        return questions.ask(self.receiver(entry.address), question)

    def answer(
        self, document: dict[str, Any], source: IO[bytes], sink: IO[bytes]
    ) -> None:
        """Serve the other host's question."""
        question = questions.parse(document)
        if question.host != self.journal.host:
            raise relay.Unexpected(
                f'The nova-compute of {question.host} does not listen there'
            )
        if not self.ready:
            raise relay.Unexpected('Its nova-compute is starting or stopping')
        kinds = {kind.value: each for kind, each in self._kinds.items()}
        # First, since a thread writes the entry before it stops driving.
        driven = self.is_driven(question.server)
        entry = self.journal.get(question.migration)
        if entry and entry.damage:
            raise relay.Unexpected('Its entry in the journal cannot be read')
        if question.kind not in kinds or (
            entry
            and (entry.server, entry.kind, entry.other_host)
            != (question.server, question.kind, question.asker)
        ):
            raise relay.Unexpected('It knows no such move')
        data = kinds[question.kind].answer(question, entry, driven)
        entry = self.journal.get(question.migration)
        state = entry.state.value if entry else None
        answer = questions.Answer(state, driven, data)
        sink.write(questions.encode(answer))
        # The other host is back. But two that wait must not chase each other.
        idle_since = self._servers.get(question.server, _Server()).idle_since
        if time.monotonic() - idle_since > 2 * FIRST_PAUSE:
            self.wake(question.server)
