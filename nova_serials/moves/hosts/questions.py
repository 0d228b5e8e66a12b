"""Asking the other host of a move what it knows.

A question only names the move. The answer comes from the journal there, and
from what that host reads itself.
"""

from collections.abc import Sequence
import dataclasses
import subprocess
from typing import Any

from nova_serials.host import documents
from nova_serials.host import process
from nova_serials.moves import transfer
from nova_serials.moves.hosts import relay
from nova_serials.moves.hosts import transfer_stream

REQUEST = 'question'
VERSION = 1
SECONDS = 30
_OLDER = 'its release of nova-serials answers no questions'


@dataclasses.dataclass(frozen=True)
class Question:
    server: str
    migration: str
    #: The value of a ``journal.Kind``.
    kind: str
    #: The host that asks, and the one that is to answer.
    asker: str
    host: str


@dataclasses.dataclass(frozen=True)
class Answer:
    #: The value of its entry's ``State``. None if it has no entry: the move
    #: has ended there, or never began.
    state: str | None = None
    #: A thread there is driving the move.
    driven: bool = False
    #: What its ``Recovery.answer`` returned.
    data: dict = dataclasses.field(default_factory=dict)  # type: ignore[type-arg]


@dataclasses.dataclass(frozen=True)
class Silence:
    """The other host cannot be asked."""

    reason: str

    @property
    def is_older(self) -> bool:
        return self.reason == _OLDER


def ask(
    argv: Sequence[str], question: Question, seconds: float = SECONDS
) -> Answer | Silence:
    """:param argv: runs ``volume receive`` on the other host."""
    request = relay.first_line(REQUEST, question=vars(question))
    try:
        with process.as_input(request) as stdin:
            done = subprocess.run(
                argv, stdin=stdin, capture_output=True, timeout=seconds
            )
    except OSError as error:
        return Silence(f'cannot run {argv[0]}: {error.strerror}')
    # eventlet's subprocess raises another class than the one that it shows.
    except Exception as error:
        if type(error).__name__ != 'TimeoutExpired':
            raise
        return Silence(f'it did not answer within {seconds:g} seconds')
    if not done.stdout.startswith(transfer_stream.OK):
        return Silence(_reason(done.stderr, done.returncode))
    try:
        data = done.stdout.removeprefix(transfer_stream.OK)
        return documents.decode(data, Answer, [VERSION])
    except (documents.Damaged, documents.UnknownVersion):
        return Silence('its answer cannot be read')


def parse(document: dict[str, Any]) -> Question:
    try:
        return documents.shaped(document.get('question'), Question)
    except documents.Damaged:
        raise transfer.CopyFailed('This question cannot be read') from None


def encode(answer: Answer) -> bytes:
    return transfer_stream.OK + documents.encode(VERSION, vars(answer)) + b'\n'


def _reason(said: bytes, status: int) -> str:
    lines = said.decode(errors='replace').strip().splitlines()
    if not lines:
        return f'SSH ended with status {status}'
    # Such a release takes every request for a list of disks.
    if 'list of grouped disks' in lines[-1]:
        return _OLDER
    return lines[-1].removeprefix('nova-serials: ').rstrip('.')
