"""The moves between hosts that have not ended."""

from collections.abc import Iterator

from oslo_config import cfg

from nova_serials import exceptions
from nova_serials.health.results import Result
from nova_serials.host import nova_options
from nova_serials.moves.hosts import journal
from nova_serials.moves.hosts import offers

_CHECK = 'move'


def examine(config: cfg.ConfigOpts) -> Iterator[Result]:
    try:
        client = offers.Client(
            nova_options.instances_path(config), nova_options.host(config)
        )
    except (cfg.Error, exceptions.Error):
        return  # The check of the configuration reports it.
    try:
        entries = journal.read(client.instances_path, client.host)
    except exceptions.Error as error:
        yield _CHECK, 'warning', f'{error}.'
        return
    for entry in entries:
        yield _judge(client, entry)


def _judge(client: offers.Client, entry: journal.Entry) -> Result:
    move = f'The {entry.title}'
    if entry.resting:
        return _CHECK, 'ok', f'{move} waits for a confirm or a revert.'
    try:
        status = client.status(entry)
    except exceptions.Error as error:
        status = offers.Status(obstacle=str(error))
    if status.ended:
        return _CHECK, 'ok', f'{move} has just ended.'
    if status.healthy:
        return _CHECK, 'ok', f'{move} is under way.'
    why = status.obstacle.rstrip('.') or 'nova-compute is recovering it'
    return (
        _CHECK,
        'warning',
        f'{move} has not ended. {why}. If it stays so, run "nova-serials disk '
        f'recover {entry.server}".',
    )
