"""``volume extend``, for a volume that may be a server's disk. Needs root.

The command only grows the volume, which is safe at any time. nova-compute
says beforehand whether the server is idle. Afterwards it tells the guest,
Nova's database and placement: see ``virt/grouped/growing.py``.
"""

from collections.abc import Callable
import logging

from nova_serials import exceptions
from nova_serials.groups import errors
from nova_serials.groups import naming
from nova_serials.moves.hosts import relay
from nova_serials.servers import disk_lists
from nova_serials.servers import open_moves
from nova_serials.volumes import overview

LOG = logging.getLogger(__name__)

REQUEST = 'extend'
_SECONDS = 120


class Unfinished(exceptions.Error):
    """The volume has grown, and its server has not followed."""


def extend(
    instances_path: str, name: str, grow: Callable[[], overview.VolumeInfo]
) -> overview.VolumeInfo:
    owner = naming.owner_of(name)
    if owner is None:
        return grow()
    disk_lists.require_present(instances_path, owner)
    _ask(instances_path, owner.instance, grown=False)
    volume = grow()
    try:
        answered = _ask(instances_path, owner.instance, grown=True)
    except exceptions.Error as error:
        raise Unfinished(f'The volume has grown, but: {error}') from error
    if not answered:
        LOG.warning(
            'nova-compute does not run. The guest and Nova learn of the new '
            'size when it starts'
        )
    return volume


def _ask(instances_path: str, server: str, grown: bool) -> bool:
    """Return False if there is no nova-compute, or raise its refusal."""
    line = relay.first_line(REQUEST, server=server, grown=grown)
    try:
        with relay.connected(instances_path, line, _SECONDS):
            return True
    except relay.NoService:
        # The other host's copy may turn out to be the current one.
        if server in open_moves.servers(instances_path):
            raise errors.Busy(
                f'Server {server} has a move that has not ended; start '
                'nova-compute, and run this again'
            ) from None
        return False
    except OSError as error:
        raise exceptions.Error(
            f'nova-compute does not answer ({error}); see its log, and run '
            'this again'
        ) from None
