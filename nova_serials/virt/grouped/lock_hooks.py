"""The driver's overrides that only take the server's lock.

Whatever makes or removes a server's links takes it too, in ``disks``.
"""

from typing import Any

from nova.virt.libvirt import driver as libvirt_driver

from nova_serials.moves.drives.server_lock import Need
from nova_serials.virt.grouped import server_locks


class LockHooks(libvirt_driver.LibvirtDriver):
    """Nova's libvirt driver, kept apart from moves of single disks."""

    _locks: server_locks.ServerLocks

    # These are refused while a disk moves.

    def reboot(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with self._locks.rebooting(instance):
            return super().reboot(context, instance, *args, **kwargs)

    def power_on(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        with self._locks.waiting(instance):
            super().power_on(context, instance, *args, **kwargs)

    def pause(self, instance: Any) -> None:
        with self._locks.waiting(instance):
            super().pause(instance)

    def unpause(self, instance: Any) -> None:
        with self._locks.waiting(instance, Need.ENDED):
            super().unpause(instance)

    def suspend(self, context: Any, instance: Any) -> None:
        with self._locks.waiting_or_rolling_back(instance):
            super().suspend(context, instance)

    def resume(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        with self._locks.waiting_or_rolling_back(instance):
            super().resume(context, instance, *args, **kwargs)

    def snapshot(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        with self._locks.waiting(instance, Need.ENDED):
            super().snapshot(context, instance, *args, **kwargs)

    def migrate_disk_and_power_off(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with self._locks.waiting_or_rolling_back(instance):
            return super().migrate_disk_and_power_off(
                context, instance, *args, **kwargs
            )

    # These cancel the move.

    def power_off(self, instance: Any, *args: Any, **kwargs: Any) -> None:
        # A rescue and a rebuild begin here, and any failure ends in ERROR.
        with self._locks.cancelling(instance, Need.NOTHING):
            super().power_off(instance, *args, **kwargs)

    def rescue(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        with self._locks.cancelling(instance):
            super().rescue(context, instance, *args, **kwargs)

    def unrescue(self, context: Any, instance: Any) -> None:
        with self._locks.cancelling(instance):
            super().unrescue(context, instance)

    def _hard_reboot(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        with self._locks.cancelling(instance):
            super()._hard_reboot(context, instance, *args, **kwargs)

    def _create_guest(
        self, context: Any, xml: str, instance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with self._locks.cancelling(instance):
            return super()._create_guest(
                context, xml, instance, *args, **kwargs
            )

    def destroy(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        with self._locks.cancelling(instance, Need.NOTHING):
            super().destroy(context, instance, *args, **kwargs)

    def live_migration(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        # Its check has refused any move that began earlier.
        with self._locks.cancelling(instance, Need.ENDED):
            super().live_migration(context, instance, *args, **kwargs)
