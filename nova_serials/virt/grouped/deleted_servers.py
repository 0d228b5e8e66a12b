"""The shared volumes of servers that were deleted while their host was down.

That host may never return, so any other of the cell removes them.
"""

import datetime
import time
from typing import Any

from nova import context as nova_context
from nova import objects
from oslo_log import log as logging
from oslo_utils import timeutils

from nova_serials.volumes import api
from nova_serials.volumes import overview as overviews

LOG = logging.getLogger(__name__)

_SECONDS = 600
# "volume orphans" finds what is older.
_WINDOW = datetime.timedelta(days=1)
_PAGE = 50


class DeletedServers:
    def __init__(self, driver: Any, volumes: api.Volumes) -> None:
        self._driver = driver
        self._volumes = volumes
        self._next = 0.0
        # Those that are known to have left nothing.
        self._cleared: set[str] = set()

    def examine(self, overview: overviews.Overview) -> bool:
        """Tell whether any volume was retired."""
        groups = [g.name for g in overview.groups if g.shared and not g.broken]
        if not groups or time.monotonic() < self._next:
            return False
        self._next = time.monotonic() + _SECONDS
        deleted = _not_cleaned_up()
        self._cleared &= deleted
        retired = False
        for uuid in deleted - self._cleared:
            entries = self._volumes.shared.of_server(uuid, groups)
            names = [entry.name for entry in entries]
            if any(map(self._volumes.in_use, names)):
                continue
            if entries:
                self._driver._grouped.shared.discard(entries)
                LOG.info('Retired %s, whose server is deleted.', names)
                retired = True
            self._cleared.add(uuid)
        return retired


def _not_cleaned_up() -> set[str]:
    """Read the newest first, since a filter's time would cross RPC as text."""
    filters = {'deleted': True, 'soft_deleted': False, 'cleaned': False}
    context = nova_context.get_admin_context(read_deleted='yes')
    since = timeutils.utcnow(with_timezone=True) - _WINDOW
    recent: list[str] = []
    while True:
        page = objects.InstanceList.get_by_filters(
            context,
            filters,
            sort_key='deleted_at',
            limit=_PAGE,
            marker=recent[-1] if recent else None,
            expected_attrs=[],
        )
        new = [i.uuid for i in page if i.deleted_at and i.deleted_at >= since]
        recent += new
        if len(new) < _PAGE:
            return set(recent)
