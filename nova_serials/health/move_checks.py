"""The moves between hosts that have not ended."""

from collections.abc import Iterator
from typing import NamedTuple

from oslo_config import cfg

from nova_serials import exceptions
from nova_serials.health.results import Result
from nova_serials.host import nova_options
from nova_serials.moves.hosts import journal
from nova_serials.moves.hosts import offers

RUNNING = 'running'
#: For a confirm or a revert.
WAITING = 'waiting'
INTERRUPTED = 'interrupted'
STATES = (RUNNING, WAITING, INTERRUPTED)

_CHECK = 'move'
_SECONDS = 5


class Move(NamedTuple):
    entry: journal.Entry
    state: str
    #: Why it has not ended, if that is known.
    obstacle: str = ''


def find(client: offers.Client, seconds: int) -> Iterator[Move]:
    """Only nova-compute knows whether it is working on a move.

    If it does not answer in so many seconds, it is not asked again.
    """
    silence = None
    for entry in journal.read(client.instances_path, client.host):
        if entry.resting:
            yield Move(entry, WAITING)
            continue
        try:
            status = silence or client.status(entry, seconds)
        except exceptions.Error as error:
            status = silence = offers.Status(obstacle=str(error))
        if not status.ended:
            state = RUNNING if status.healthy else INTERRUPTED
            yield Move(entry, state, status.obstacle)


def examine(config: cfg.ConfigOpts) -> Iterator[Result]:
    try:
        client = offers.Client(
            nova_options.instances_path(config), nova_options.host(config)
        )
    except (cfg.Error, exceptions.Error):
        return  # The check of the configuration reports it.
    try:
        yield from map(_judge, find(client, _SECONDS))
    except exceptions.Error as error:
        yield _CHECK, 'warning', f'{error}.'


def _judge(move: Move) -> Result:
    title = f'The {move.entry.title}'
    if move.state == WAITING:
        return _CHECK, 'ok', f'{title} waits for a confirm or a revert.'
    if move.state == RUNNING:
        return _CHECK, 'ok', f'{title} is under way.'
    why = move.obstacle.rstrip('.') or 'nova-compute is recovering it'
    return (
        _CHECK,
        'warning',
        f'{title} has not ended. {why}. If it stays so, run "nova-serials '
        f'disk recover {move.entry.server}".',
    )
