"""The shared volumes of servers that were deleted while their host was down.

That host may never return, so any other of the cell removes them.
"""

from collections.abc import Iterator
import datetime
import time
from typing import Any

from nova import context as nova_context
from nova import objects
from nova import servicegroup
from oslo_log import log as logging
from oslo_utils import timeutils

from nova_serials.volumes import api
from nova_serials.volumes import overview as overviews

LOG = logging.getLogger(__name__)

_SECONDS = 600
# Other hosts, or else "volume orphans", find what is older at a start.
_AT_START = datetime.timedelta(hours=1)
# The clock that dates a delete is another machine's.
_OVERLAP = datetime.timedelta(minutes=5)
_PAGE = 50


class DeletedServers:
    def __init__(self, driver: Any, volumes: api.Volumes) -> None:
        self._driver = driver
        self._volumes = volumes
        self._next = 0.0
        self._since = timeutils.utcnow(with_timezone=True) - _AT_START
        # Those that may still have volumes.
        self._pending: set[str] = set()

    def examine(self, overview: overviews.Overview) -> bool:
        """Tell whether any volume was retired."""
        groups = [g.name for g in overview.groups if g.shared and not g.broken]
        if not groups or time.monotonic() < self._next:
            return False
        self._next = time.monotonic() + _SECONDS
        now = timeutils.utcnow(with_timezone=True)
        self._pending |= _left_by_their_hosts(self._since)
        self._since = now - _OVERLAP
        retired = False
        for uuid in sorted(self._pending):
            entries = self._volumes.shared.of_server(uuid, groups)
            names = [entry.name for entry in entries]
            if any(map(self._volumes.in_use, names)):
                continue
            if entries:
                self._driver._grouped.shared.discard(entries)
                LOG.info('Retired %s, whose server is deleted.', names)
                retired = True
            if len(groups) == sum(group.shared for group in overview.groups):
                self._pending.remove(uuid)
        return retired


def _left_by_their_hosts(since: datetime.datetime) -> set[str]:
    """A host that is up clears up by itself.

    A server's ``cleaned`` says nothing: any rebuild or move sets it for good.
    """
    context = nova_context.get_admin_context()
    deleted = list(_deleted(context.elevated(read_deleted='yes'), since))
    if not deleted:
        return set()
    services = objects.ServiceList.get_by_binary(
        context, 'nova-compute', include_disabled=True
    )
    up = {s.host for s in filter(servicegroup.API().service_is_up, services)}
    return {each.uuid for each in deleted if each.host not in up}


def _deleted(context: Any, since: datetime.datetime) -> Iterator[Any]:
    """Read the newest first, since a filter's time would cross RPC as text."""
    marker = None
    while True:
        page = objects.InstanceList.get_by_filters(
            context,
            {'deleted': True, 'soft_deleted': False},
            sort_key='deleted_at',
            limit=_PAGE,
            marker=marker,
            expected_attrs=[],
        )
        new = [i for i in page if i.deleted_at and i.deleted_at >= since]
        yield from new
        if len(new) < _PAGE:
            return
        marker = new[-1].uuid
