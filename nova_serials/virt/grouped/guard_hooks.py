"""The driver's overrides that keep Nova from a copy that it must not use.

They hold for every server, with grouped disks or without. Nova makes several
of these calls when nova-compute starts, for a task that a restart cut short.
"""

from typing import Any

from nova import utils
from nova.compute import task_states
from nova.compute import utils as compute_utils
from nova.virt.libvirt import driver as libvirt_driver
from oslo_log import log as logging

from nova_serials.virt import errors
from nova_serials.virt.grouped import current_copy

LOG = logging.getLogger(__name__)


class GuardHooks(libvirt_driver.LibvirtDriver):
    """Nova's libvirt driver, which uses only a server's current disks."""

    _copy: current_copy.CurrentCopy

    # These leave a running guest alone.

    def finish_revert_migration(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        interrupted = instance.task_state == task_states.RESIZE_MIGRATING
        if interrupted and self._copy.is_open(instance):
            LOG.info(
                'The move had not stopped the guest, which continues.',
                instance=instance,
            )
            return
        self._copy.require_closed(instance)
        self._copy.require_own_set_aside(instance)
        # Nova's revert fails without it, and only the destination sets it.
        old_flavor = instance.old_flavor or instance.flavor
        with utils.temporary_mutation(instance, old_flavor=old_flavor):
            super().finish_revert_migration(context, instance, *args, **kwargs)

    def power_on(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        # Nova repeats a start that it had not recorded, as a hard reboot.
        if not self._copy.is_running(instance):
            super().power_on(context, instance, *args, **kwargs)

    def _create_guest_with_network(
        self, context: Any, xml: str, instance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # After a failure in here, Nova unplugs the ports and the volumes.
        self._copy.require_closed(instance)
        return super()._create_guest_with_network(
            context, xml, instance, *args, **kwargs
        )

    def _create_guest(
        self, context: Any, xml: str, instance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._copy.require_closed(instance)
        return super()._create_guest(context, xml, instance, *args, **kwargs)

    # These would run or copy disks that may have been superseded.

    def _hard_reboot(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._copy.require(instance)
        super()._hard_reboot(context, instance, *args, **kwargs)

    def _soft_reboot(self, instance: Any) -> Any:
        self._copy.require(instance)
        return super()._soft_reboot(instance)

    def resume_state_on_host_boot(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        try:
            super().resume_state_on_host_boot(
                context, instance, *args, **kwargs
            )
        except errors.Refused as error:
            # Nova sets ERROR, and records no reason.
            compute_utils.add_instance_fault_from_exc(context, instance, error)
            raise

    def pause(self, instance: Any) -> None:
        # Otherwise a guest that libvirt has paused would pass for a proof.
        self._copy.require(instance)
        super().pause(instance)

    def unpause(self, instance: Any) -> None:
        self._copy.require(instance)
        super().unpause(instance)

    def suspend(self, context: Any, instance: Any) -> None:
        with errors.as_rollback():
            self._copy.require(instance)
        super().suspend(context, instance)

    def snapshot(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._copy.require(instance)
        super().snapshot(context, instance, *args, **kwargs)

    def migrate_disk_and_power_off(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with errors.as_rollback():
            self._copy.require(instance)
        return super().migrate_disk_and_power_off(
            context, instance, *args, **kwargs
        )

    def rebuild(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        # A guest on the other host would have the same ports and volumes.
        if not kwargs.get('evacuate'):
            self._copy.require(instance)
        super().rebuild(context, instance, *args, **kwargs)

    # These end the doubt.

    def get_available_resource(self, nodename: str) -> Any:
        self._copy.prove_all()
        return super().get_available_resource(nodename)

    def power_off(self, instance: Any, *args: Any, **kwargs: Any) -> None:
        self._copy.prove(instance)
        super().power_off(instance, *args, **kwargs)

    def post_live_migration_at_destination(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        # Stock Nova also calls this if the guest has stopped during the copy.
        if self._copy.guest(instance):
            self._copy.declare(instance)
        super().post_live_migration_at_destination(
            context, instance, *args, **kwargs
        )

    def finish_migration(
        self,
        context: Any,
        migration: Any,
        instance: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._copy.declare(instance)
        super().finish_migration(context, migration, instance, *args, **kwargs)

    def spawn(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._copy.discard_doubtful(instance)
        super().spawn(context, instance, *args, **kwargs)
