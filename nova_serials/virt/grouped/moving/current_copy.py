"""Whether this host's copy of a server's disks may be used.

It may not while a running guest has it open, or while a migration that broke
off may have left a newer copy elsewhere.
"""

import contextlib
import os
from typing import Any

from nova import exception
from nova.compute import power_state
from nova.compute import task_states

from nova_serials.host import retry
from nova_serials.moves.hosts import live_plans
from nova_serials.moves.hosts.journal import Entry
from nova_serials.moves.hosts.journal import Kind
from nova_serials.moves.hosts.journal import Role
from nova_serials.servers import disk_lists
from nova_serials.virt import errors
from nova_serials.virt.grouped import disks as group_disks

#: How long a new move waits for the last live migration's clean-up.
END_SECONDS = 20


class CurrentCopy:
    def __init__(self, driver: Any) -> None:
        self._driver = driver

    def guest(self, instance: Any) -> Any:
        """Return None if libvirt has no such domain."""
        try:
            return self._driver._host.get_guest(instance)
        except exception.InstanceNotFound:
            return None

    def is_open(self, instance: Any) -> bool:
        """QEMU has the disks, even if the guest is paused."""
        guest = self.guest(instance)
        return bool(guest and guest.is_active())

    def is_running(self, instance: Any) -> bool:
        return bool(self._state(instance) == power_state.RUNNING)

    def live_entries(self, instance: Any) -> list[Entry]:
        with errors.as_fault():
            entries = self._driver._journal.entries(instance.uuid)
        return [entry for entry in entries if entry.kind is Kind.LIVE]

    def doubts(self, instance: Any) -> list[Entry]:
        """Return the live migrations that may have left the copy behind."""
        return [
            entry
            for entry in self.live_entries(instance)
            if entry.damage
            # The destination's QEMU may still have the shared disks.
            or (entry.role is Role.SOURCE and _is_unfenced(entry))
            or not (
                entry.data.get('replaced')
                or live_plans.is_current(
                    entry.role is Role.DESTINATION, entry.state
                )
            )
        ]

    def require(self, instance: Any) -> None:
        if self.doubts(instance):
            # Tenants read this, and Nova cuts it after 255 characters.
            raise errors.Refused(
                reason='A live migration of this server broke off, and '
                'another host may have newer disks. If that host does not '
                'return, an operator must run "nova-serials disk recover" on '
                "the server's host"
            )

    def require_ended(self, instance: Any) -> None:
        """Keep a new move from the clean-up of the last live migration."""
        if not self.live_entries(instance):
            return
        self._driver._recoverer.wake(instance.uuid)
        if not retry.until(
            lambda: not self.live_entries(instance), END_SECONDS
        ):
            self.require(instance)
            raise errors.Refused(
                reason='The last live migration of this server is still '
                'being cleaned up; try again later'
            )

    def require_closed(self, instance: Any) -> None:
        if self.is_open(instance):
            raise errors.Refused(
                reason='The guest is running already, and was left alone'
            )
        self.require(instance)

    def require_own_set_aside(self, instance: Any) -> None:
        """Keep a revert from replacing the disks with an earlier move's.

        Nova puts back whatever has the name ``<uuid>_resize``. If this move
        had set the directory aside, no guest has used one of the old name.
        """
        directory = group_disks.directory_of(instance)
        set_aside = directory + disk_lists.SET_ASIDE
        used = disk_lists.is_used(directory)
        interrupted = instance.task_state == task_states.RESIZE_MIGRATING
        if interrupted and used and os.path.exists(set_aside):
            raise errors.Refused(
                reason=f'An earlier move has left {set_aside}, which was not '
                'put back; run "nova-serials disk recover", and hard reboot '
                'the server'
            )

    def _state(self, instance: Any) -> Any:
        with contextlib.suppress(exception.InstanceNotFound):
            return self._driver.get_info(instance, use_cache=False).state
        return power_state.NOSTATE


def _is_unfenced(entry: Entry) -> bool:
    return bool(entry.data.get('before')) and not entry.data.get('replaced')
