"""The throttle of the host's own reads and writes of volumes."""

from collections.abc import Collection
from collections.abc import Iterator
import contextlib
import functools

from nova_serials.groups.pools import host_work
from nova_serials.host import throttle
from nova_serials.volumes import api
from nova_serials.volumes import gate

# On root's side of the gate, by ticket.
_jobs: dict[tuple[api.Volumes, int], host_work.Job] = {}


@contextlib.contextmanager
def of(
    volumes: api.Volumes,
    used: Collection[str] = (),
    idle: Collection[str] = (),
) -> Iterator[throttle.Throttle]:
    """Yield the throttle of a job that reads or writes all these volumes.

    :param used: those that a guest may be using.
    :param idle: the others. The job may have their shares too.
    """
    ticket = _begin(volumes, used, idle)
    try:
        yield throttle.Throttle(functools.partial(_limit, volumes, ticket))
    finally:
        volumes.let_go(ticket)


@gate.privileged
def _begin(
    volumes: api.Volumes, used: Collection[str], idle: Collection[str]
) -> int:
    job = host_work.Job(volumes.groups.settings(), [*used, *idle], idle)
    stack = contextlib.ExitStack()
    key = volumes, volumes.hold(stack)
    _jobs[key] = stack.enter_context(job)
    stack.callback(_jobs.pop, key)
    return key[1]


@gate.privileged
def _limit(volumes: api.Volumes, ticket: int) -> throttle.Limit | None:
    job = _jobs.get((volumes, ticket))
    return job.limit() if job else None
