"""What a server has left on a host that has no entry for a move of it.

That is after a failure under an earlier release, or after the loss of an
entry. Only Nova's database can then say which copy is current, so each plan
needs the operator's word.
"""

import dataclasses
import enum
from typing import Protocol

from nova_serials.moves.hosts.plans import Current
from nova_serials.moves.hosts.plans import Plan


class Step(enum.Enum):
    UNDEFINE = 'undefine the domain here'
    RETIRE = "erase the server's volumes here"
    REMOVE = "remove the server's directories here"
    DISCARD = 'erase the disks that were set aside'
    PUT_BACK = 'put back the directory that was set aside'


@dataclasses.dataclass(frozen=True)
class Facts:
    #: Nova has the server on this host.
    is_here: bool
    #: The other host that Nova has it on, if any.
    elsewhere: str | None = None
    #: Nova has a task for it, or a resize that can be reverted.
    busy: bool = False
    domain: bool = False
    running: bool = False
    volumes: bool = False
    #: A guest has used ``<uuid>``.
    directory_used: bool = False
    #: There is a ``<uuid>``, or a ``<uuid>_resize``, that no other host has.
    directory: bool = False
    set_aside: bool = False


class Remains(Protocol):
    def facts(self, server: str) -> Facts: ...

    def act(self, step: Step, server: str) -> None: ...


def decide(facts: Facts) -> Plan | None:
    """Return None if the server has left nothing."""
    if facts.busy:
        return None
    if facts.is_here:
        return _at_home(facts) if facts.set_aside else None
    parts = {
        Step.UNDEFINE: facts.domain and 'a domain',
        Step.RETIRE: facts.volumes and 'volumes',
        Step.REMOVE: (facts.directory or facts.set_aside) and 'a directory',
    }
    left = {step: part for step, part in parts.items() if part}
    if not left:
        return None
    here, there = ', '.join(left.values()), facts.elsewhere or 'no host'
    if facts.running:
        reason = f'The guest runs here, but Nova has the server on {there}.'
        return Plan(Current.UNKNOWN, reason, here, 'not known')
    return Plan(
        Current.THERE if facts.elsewhere else Current.NEITHER,
        f'No move is open, and Nova has the server on {there}.',
        *(here, 'not known', tuple(left)),
        ends=True,
        loss='The copy on this host is erased. If the server has no complete '
        'disks elsewhere, its data is lost.',
    )


def _at_home(facts: Facts) -> Plan:
    if facts.directory_used or facts.running:
        return Plan(
            Current.HERE,
            'No move is open, and an earlier one has left disks set aside.',
            *("the server's disks, and older ones", 'not known'),
            (Step.DISCARD,),
            ends=True,
            loss='The disks from before that move are erased.',
        )
    return Plan(
        Current.HERE,
        'No move is open, and an earlier one has set the disks aside.',
        *('only the disks that were set aside', 'not known'),
        (Step.PUT_BACK,),
        ends=True,
        loss='A copy that the move had made is not used.',
    )
