"""What a command asks of this host's nova-compute about a move.

The command first gets an offer: a plan, and whether it needs the operator's
word. It then names the plan that it wants run. nova-compute makes the plan
again, and runs it only if it is still the same.
"""

from collections.abc import Callable
import dataclasses
import enum
from typing import IO
from typing import Any
from typing import TypeVar

from nova_serials import exceptions
from nova_serials.host import documents
from nova_serials.moves.hosts import recoverer as recoverers
from nova_serials.moves.hosts import relay
from nova_serials.moves.hosts import transfer_stream
from nova_serials.moves.hosts.journal import Entry
from nova_serials.moves.hosts.plans import Current
from nova_serials.moves.hosts.plans import Plan

_T = TypeVar('_T')
_VERSION = 1
_STATUS_SECONDS = 5
_PLAN_SECONDS = 180


@dataclasses.dataclass(frozen=True)
class Offer:
    server: str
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
    driven: bool = False
    #: Why it has not ended, if that is known.
    obstacle: str = ''


@dataclasses.dataclass(frozen=True)
class Client:
    instances_path: str
    host: str

    def status(self, entry: Entry) -> Status:
        return self._call(
            Status, _STATUS_SECONDS, 'status', entry.server, entry.migration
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
            raise relay.NoService(
                f'No nova-compute listens in {self.instances_path}. Start it; '
                'if it runs, use sudo, and pass its --config-file'
            ) from None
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
    ) -> None:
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
            case ['accept', str(server), str(migration), str(digest)]:
                self._accept(migration, digest)
                answer = self._status(server, migration)
            case _:
                raise relay.unknown_request()
        data = documents.encode(_VERSION, vars(answer))
        sink.write(transfer_stream.OK + data + b'\n')

    def _status(self, server: str, migration: str) -> Status:
        return Status(
            self._journal.get(migration) is None,
            self._recoverer.is_driven(server),
            self._recoverer.obstacles.get(migration, ''),
        )

    def _best_offer(self, text: str) -> Offer:
        offers = [self._offer(entry) for entry in self._entries(text)]
        return next((offer for offer in offers if offer.digest), offers[-1])

    def _entries(self, text: str) -> list[Entry]:
        entries = self._journal.entries()
        found = [e for e in entries if e.server == text.strip().lower()] or [
            e for e in entries if self._name_of(e.server) == text
        ]
        if not found:
            raise relay.Unexpected(
                f'No move of server {text} is open on this host; '
                '"nova-serials doctor" names those that are'
            )
        if len(servers := sorted({entry.server for entry in found})) > 1:
            raise relay.Unexpected(
                'Several servers have that name; give one of these uuids: '
                f'{", ".join(servers)}'
            )
        return found

    def _offer(self, entry: Entry) -> Offer:
        if self._recoverer.is_driven(entry.server):
            reason = 'The move is under way, and needs no recovery.'
            return offer_of(entry, Plan(Current.UNKNOWN, reason, '', ''))
        if entry.damage:
            return offer_of(entry, _forgetting(entry), needs_word=True)
        plan, if_lost = self._recoverer.plan(entry)
        if plan.waits and not if_lost.waits:
            reasons = dict.fromkeys([plan.reason, if_lost.reason])
            if_lost = dataclasses.replace(if_lost, reason=' '.join(reasons))
            return offer_of(entry, if_lost, needs_word=True)
        return offer_of(entry, plan)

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


def offer_of(entry: Entry, plan: Plan, needs_word: bool = False) -> Offer:
    steps = [step.value for step in plan.steps]
    return Offer(
        *(entry.server, entry.migration, entry.title, entry.state.value),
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
