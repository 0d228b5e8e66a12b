"""How Nova's operations meet an operator's move of the same server's disk."""

from collections.abc import Iterator
import contextlib
from typing import Any

from nova.compute import power_state
from nova.virt.libvirt import utils as libvirt_utils

from nova_serials.moves.drives import server_lock
from nova_serials.moves.drives.server_lock import Need
from nova_serials.servers import backup_traces
from nova_serials.servers import disk_lists
from nova_serials.virt import errors
from nova_serials.volumes import api
from nova_serials.volumes import relocation

Held = contextlib.AbstractContextManager[None]


class ServerLocks:
    def __init__(self, driver: Any, volumes: api.Volumes) -> None:
        self._driver = driver
        self._volumes = volumes

    def cancelling(self, instance: Any, need: Need = Need.DECIDED) -> Held:
        """For a delete, and for what Nova would answer with ERROR."""
        return self._taking(instance, True, need)

    def waiting(self, instance: Any, need: Need = Need.DECIDED) -> Held:
        """Wait briefly, and then refuse."""
        return self._taking(instance, False, need)

    @contextlib.contextmanager
    def waiting_or_rolling_back(self, instance: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with errors.as_rollback():
                stack.enter_context(self.waiting(instance))
            yield

    @contextlib.contextmanager
    def rebooting(self, instance: Any, hard: bool) -> Iterator[None]:
        """A refused reboot ends in ERROR, unless the guest is running."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._taking(instance, hard, Need.NOTHING))
            except errors.Refused as error:
                state = self._driver.get_info(instance, use_cache=False).state
                moving = isinstance(error.__cause__, relocation.Moving)
                if state == power_state.RUNNING or not moving:
                    raise
                stack.enter_context(self.cancelling(instance, Need.NOTHING))
            yield

    @contextlib.contextmanager
    def _taking(
        self, instance: Any, cancel: bool, need: Need
    ) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            directory = libvirt_utils.get_instance_path(instance)
            # Only a disk that is in the server's list can move.
            if self._volumes.groups.enabled and disk_lists.exists(directory):
                with errors.as_fault():
                    stack.enter_context(
                        server_lock.for_nova(
                            self._volumes, instance.uuid, cancel, need
                        )
                    )
                if need is not Need.NOTHING and backup_traces.has_nodes(
                    directory
                ):
                    guest = self._driver._copy.guest(instance)
                    domain = guest and guest._domain
                    backup_traces.remove_nodes(directory, domain)
            yield
