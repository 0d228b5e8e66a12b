"""What a command asks of this host's nova-compute about a move.

The command first gets an offer: a plan, and whether it needs the operator's
word. It then names the plan that it wants run. nova-compute makes the plan
again, and runs it only if it is still the same.
"""

from collections.abc import Callable
import dataclasses
import enum
import logging
import re
from typing import IO
from typing import Any
from typing import TypeVar

from nova_serials import exceptions
from nova_serials.host import documents
from nova_serials.identity import server_names
from nova_serials.moves.hosts import recoverer as recoverers
from nova_serials.moves.hosts import relay
from nova_serials.moves.hosts import remains
from nova_serials.moves.hosts import transfer_stream
from nova_serials.moves.hosts.journal import Entry
from nova_serials.moves.hosts.plans import Current
from nova_serials.moves.hosts.plans import Plan

LOG = logging.getLogger(__name__)

_T = TypeVar('_T')
_VERSION = 1
_UUID = re.compile(r'[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}')
_PLAN_SECONDS = 180


@dataclasses.dataclass(frozen=True)
class Offer:
    server: str
    #: These three are empty if the server has no entry.
    migration: str
    move: str
    state: str
    here: str
    there: str
    current: str
    reason: str
    steps: tuple[str, ...]
    loss: str
    #: nova-compute would not run this plan by itself.
    needs_word: bool
    #: Empty if the plan is to wait.
    digest: str


@dataclasses.dataclass(frozen=True)
class Status:
    ended: bool = False
    healthy: bool = False
    #: Why it has not ended, if that is known.
    obstacle: str = ''


@dataclasses.dataclass(frozen=True)
class Client:
    instances_path: str
    host: str

    def status(self, entry: Entry, seconds: int) -> Status:
        return self._call(
            Status, seconds, 'status', entry.server, entry.migration
        )

    def offer(self, server: str) -> Offer:
        """:param server: its uuid or its name."""
        return self._call(Offer, _PLAN_SECONDS, 'offer', server)

    def accept(self, offer: Offer) -> Status:
        return self._call(
            Status, None, 'accept', offer.server, offer.migration, offer.digest
        )

    def _call(self, kind: type[_T], seconds: int | None, *words: str) -> _T:
        line = relay.first_line(relay.RECOVER, words=words)
        try:
            with relay.connected(
                self.instances_path, line, seconds, self.host
            ) as (_, answers):
                return documents.decode(answers.readline(), kind, [_VERSION])
        except relay.NoService:
            raise relay.no_service_for_operator(self.instances_path) from None
        except TimeoutError:
            raise exceptions.Error(
                f'nova-compute has not answered in {seconds} seconds; check '
                'its log, libvirt and the message queue'
            ) from None
        except (OSError, documents.Damaged, documents.UnknownVersion):
            raise exceptions.Error(
                "nova-compute's answer cannot be read; restart it"
            ) from None


class _Step(enum.Enum):
    FORGET = "remove the entry, and go by Nova's database from now on"


class Service:
    """nova-compute's end.

    :param name_of: returns the name of a server, or None.
    """

    def __init__(
        self,
        recoverer: recoverers.Recoverer,
        name_of: Callable[[str], str | None],
        left: remains.Remains,
    ) -> None:
        self._left = left
        self._recoverer = recoverer
        self._journal = recoverer.journal
        self._name_of = name_of

    def serve(
        self, document: dict[str, Any], source: IO[bytes], sink: IO[bytes]
    ) -> None:
        if not self._recoverer.ready:
            raise relay.Unexpected(
                'nova-compute is starting or stopping; try again in a minute'
            )
        answer: Offer | Status
        match document.get('words'):
            case ['status', str(server), str(migration)]:
                answer = self._status(server, migration)
            case ['offer', str(server)]:
                answer = self._best_offer(server)
            case ['accept', str(server), '', str(digest)]:
                self._remove_remains(server, digest)
                answer = Status(ended=True)
            case ['accept', str(server), str(migration), str(digest)]:
                self._accept(migration, digest)
                answer = self._status(server, migration)
            case _:
                raise relay.unknown_request()
        data = documents.encode(_VERSION, vars(answer))
        sink.write(transfer_stream.OK + data + b'\n')

    def _status(self, server: str, migration: str) -> Status:
        obstacle = self._recoverer.obstacles.get(migration)
        reason, expected = obstacle or recoverers.Obstacle()
        return Status(
            self._journal.get(migration) is None,
            expected or self._recoverer.is_driven(server),
            reason,
        )

    def _best_offer(self, text: str) -> Offer:
        server = (
            server_names.match(text, self._named, relay.Unexpected) or text
        )
        entries = [e for e in self._journal.entries() if e.server == server]
        offers = [self._offer(entry) for entry in entries]
        if offers:
            return next((each for each in offers if each.digest), offers[-1])
        if plan := self._remains(server):
            return _offer(server, None, plan, needs_word=True)
        raise relay.Unexpected(
            f'No move of server {text} is open on this host; "nova-serials '
            'doctor" names those that are'
        )

    def _remains(self, server: str) -> Plan | None:
        if (
            not _UUID.fullmatch(server)
            or self._recoverer.is_driven(server)
            or self._journal.entries(server)
        ):
            return None
        return remains.decide(self._left.facts(server))

    def _remove_remains(self, server: str, digest: str) -> None:
        with self._recoverer.acting(server):
            plan = self._remains(server)
            if plan is None or plan.digest != digest:
                raise recoverers.PlanChanged()
            LOG.warning("On the operator's word for %s: %s", server, plan.loss)
            for step in plan.steps:
                self._left.act(remains.Step(step), server)

    def _named(self, name: str) -> list[str]:
        servers = {entry.server for entry in self._journal.entries()}
        return [each for each in servers if self._name_of(each) == name]

    def _offer(self, entry: Entry) -> Offer:
        if self._recoverer.is_driven(entry.server):
            reason = 'The move is under way, and needs no recovery.'
            return _offer(
                entry.server, entry, Plan(Current.UNKNOWN, reason, '', '')
            )
        if entry.damage:
            return _offer(
                entry.server, entry, _forgetting(entry), needs_word=True
            )
        plan, if_lost = self._recoverer.plan(entry)
        if plan.waits and not if_lost.waits:
            reasons = dict.fromkeys([plan.reason, if_lost.reason])
            if_lost = dataclasses.replace(if_lost, reason=' '.join(reasons))
            return _offer(entry.server, entry, if_lost, needs_word=True)
        return _offer(entry.server, entry, plan)

    def _accept(self, migration: str, digest: str) -> None:
        entry = self._journal.get(migration)
        if entry is None:
            return
        if entry.damage and digest == _forgetting(entry).digest:
            self._journal.remove(migration)
            return
        try:
            self._recoverer.recover(entry, digest)
            self._recoverer.attend(entry)
        finally:
            self._recoverer.wake(entry.server)


def _offer(
    server: str, entry: Entry | None, plan: Plan, needs_word: bool = False
) -> Offer:
    steps = [step.value for step in plan.steps]
    move = ('', '', '')
    if entry:
        move = entry.migration, entry.title, entry.state.value
    return Offer(
        server,
        *move,
        *(plan.here, plan.there, plan.current.value, plan.reason),
        tuple(steps or ['record that the move has ended'] * plan.ends),
        *(plan.loss, needs_word, '' if plan.waits else plan.digest),
    )


def _forgetting(entry: Entry) -> Plan:
    return Plan(
        Current.UNKNOWN,
        f"The move's entry in the journal cannot be read: {entry.damage}.",
        *('not known', 'not known', (_Step.FORGET,)),
        ends=True,
        loss='If the guest has run on another host than the one that Nova '
        'shows, what it wrote there is lost.',
    )
