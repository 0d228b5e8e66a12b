"""What is to be done about a move that broke off, and who decides it."""

from collections.abc import Callable
from collections.abc import Collection
import dataclasses
import enum
from typing import Any
from typing import Protocol
from typing import TypeVar

from nova_serials.moves.hosts.journal import Entry
from nova_serials.moves.hosts.questions import Answer
from nova_serials.moves.hosts.questions import Question
from nova_serials.moves.hosts.questions import Silence

Facts = TypeVar('Facts')

#: Asks the entry's other host, within a time limit. It does not raise.
Ask = Callable[[], Answer | Silence]


class Current(enum.Enum):
    """Where the current copy of the disks is."""

    HERE = 'this host'
    THERE = 'the other host'
    #: The server is deleted, or has gone on to a third host.
    NEITHER = 'neither host'
    UNKNOWN = 'cannot be told'


@dataclasses.dataclass(frozen=True)
class Plan:
    """Operators read its texts. Keep times and counters out of them."""

    current: Current
    #: A sentence that says why.
    reason: str
    #: What each side has, as in "a complete copy; the guest is stopped".
    here: str
    there: str
    #: The value of each is its plain words, as in "erase the copy here".
    #: With no step, and no end, the plan is to wait.
    steps: tuple[enum.Enum, ...] = ()
    #: After the steps the entry is removed. Otherwise a new plan is made.
    ends: bool = False
    #: A sentence that says what is lost, or may be, if this plan runs.
    loss: str = ''
    #: The wait is for a move that is healthy, and deserves no warning.
    expected: bool = False

    @property
    def waits(self) -> bool:
        return not (self.steps or self.ends)

    @property
    def digest(self) -> str:
        """What an operator agrees to. A reason may be worded otherwise."""
        steps = [step.name for step in self.steps]
        return repr((self.current.name, steps, self.ends, self.loss))


class Recovery(Protocol[Facts]):
    """How one kind of move is finished or undone."""

    @property
    def unlocked(self) -> Collection[enum.Enum]:
        """The steps that must run without Nova's lock of the server.

        They take it themselves, or wait for another thread that takes it or
        that drives the move.
        """

    def facts(self, entry: Entry, ask: Ask) -> Facts:
        """Read libvirt, Nova's database and the like. Change nothing."""

    def decide(self, entry: Entry, facts: Facts) -> Plan:
        """A pure function.

        If its plan is to wait, ``disk recover`` calls it again with
        ``other_lost`` set, and offers that plan to the operator. It should
        still wait if the other host answers and can do its part.
        """

    def act(self, step: Any, entry: Entry, facts: Facts) -> None:
        """Take a step. After a kill or an error it may be taken again."""

    def answer(
        self, question: Question, entry: Entry | None, driven: bool
    ) -> dict[str, Any]:
        """Return JSON for the other host's ``Answer.data``.

        This runs without Nova's lock, beside any thread that drives or
        recovers the move, and must not ask back. ``Journal.update`` is atomic.
        """
