"""A cold move's records in Nova, placement, Neutron and Cinder.

Each change says what is to be, so it can be repeated from any state.
"""

import contextlib
from typing import Any

from nova import availability_zones
from nova import exception
from nova import objects
from nova import utils
from nova.compute import power_state
from nova.compute import task_states
from nova.compute import vm_states
from nova.network import constants
from nova.network import model as network_model
from nova.virt import hardware
from oslo_log import log as logging
import oslo_messaging
from oslo_utils import timeutils

from nova_serials import exceptions
from nova_serials.moves.hosts import cold_plans
from nova_serials.moves.hosts.journal import Entry
from nova_serials.virt.grouped import nova_records
from nova_serials.virt.grouped.moving import allocations
from nova_serials.virt.grouped.moving import following

LOG = logging.getLogger(__name__)

_UNBOUND = (
    network_model.VIF_TYPE_UNBOUND,
    network_model.VIF_TYPE_BINDING_FAILED,
)
_OPEN = (
    *('pre-migrating', 'migrating', 'post-migrating'),
    *('finished', 'confirming', 'reverting'),
)


def claimed_by(instance: Any) -> Any:
    """Return the migration that the server's migration context names."""
    claim = instance.migration_context
    return claim and objects.Migration.get_by_id(
        instance.obj_context.elevated(), claim.migration_id
    )


def source_address(migration: Any) -> str:
    """Nova records only the destination's."""
    node = objects.ComputeNode.get_by_host_and_nodename(
        migration.obj_context.elevated(),
        *(migration.source_compute, migration.source_node),
    )
    return str(node.host_ip)


def source_is_up(migration: Any) -> bool:
    context = migration.obj_context.elevated()
    return nova_records.is_up(context, migration.source_compute)


def remembered(driver: Any, instance: Any, migration: Any) -> dict[str, Any]:
    """Return the flavors and the allocations, each as old and new."""
    client, context = driver.virtapi.reportclient, instance.obj_context
    # Up to the commit, a stashed flavor may be that of an earlier move.
    moved = instance.task_state == task_states.RESIZE_FINISH
    old = instance.old_flavor if moved else instance.flavor
    return {
        'flavors': [
            flavor.obj_to_primitive()
            for flavor in (old, instance.new_flavor or old)
        ],
        'allocations': [
            allocations.of(client, context, consumer)
            for consumer in (migration.uuid, instance.uuid)
        ],
    }


def flavors(entry: Entry) -> list[Any]:
    return [
        objects.Flavor.obj_from_primitive(each)
        for each in entry.data['flavors']
    ]


class Records:
    """Those of one move, as they were read a moment ago."""

    def __init__(
        self, compute: Any, entry: Entry, instance: Any, migration: Any
    ) -> None:
        self._compute = compute
        self._client = compute.reportclient
        self._entry = entry
        self._instance = instance
        self._migration = migration
        self._context = instance.obj_context

    @property
    def _claimed(self) -> bool:
        claim = self._instance.migration_context
        return bool(claim and claim.migration_id == self._migration.id)

    def hold_new(self, seen: str | None, task: str) -> None:
        """Give the server a task state, which keeps its users out."""
        migration = self._migration
        resting = vm_states.ACTIVE if self._entry.ran else vm_states.STOPPED
        self._hold(seen, task, resting, new=True)
        old, new = self._entry.data['allocations']
        self._allocate(self._instance.uuid, new)
        try:
            self._allocate(migration.uuid, old)
        except exceptions.Error as error:
            # Nova has freed it, and the room is taken. Only a revert needs it.
            LOG.warning('%s', error, instance=self._instance)

    def hold_old(self, seen: str | None) -> None:
        migration = self._migration
        task = task_states.RESIZE_REVERTING
        self._hold(seen, task, vm_states.RESIZED, new=False)
        if migration.status == 'finished':
            # A delete would confirm it.
            self._set_status('reverting')

    def _hold(
        self, seen: str | None, task: str, vm_state: str, new: bool
    ) -> None:
        instance, migration = self._instance, self._migration
        host = migration.dest_compute if new else migration.source_compute
        node = migration.dest_node if new else migration.source_node
        found = objects.ComputeNode.get_by_host_and_nodename(
            self._context, host, node
        )
        instance.host, instance.node, instance.compute_id = (
            host,
            node,
            found.id,
        )
        instance.task_state = task
        if instance.vm_state in cold_plans.PLAIN_STATES:
            instance.vm_state = vm_state
        # Alone, since Nova saves flavors before it compares the task state.
        instance.save(expected_task_state=[seen])
        both = flavors(self._entry)
        instance.old_flavor, instance.new_flavor = both
        self._compute._set_instance_info(instance, flavors(self._entry)[new])
        if self._claimed and new:
            instance.apply_migration_context()
        elif self._claimed:
            instance.revert_migration_context()
        instance.save(expected_task_state=[task])

    def swap_here(self, new: bool) -> None:
        instance = self._instance
        other = instance.old_flavor if new else instance.new_flavor
        mapped = any(b.guest_format == 'swap' for b in instance.get_bdms())
        # Nova would replace the mapping that it has made.
        if other.swap or not mapped:
            self._compute._update_bdm_for_swap_to_finish_resize(
                self._context, instance, confirm=new
            )

    def ports_here(self, new: bool) -> None:
        compute, instance, context = (
            self._compute,
            self._instance,
            self._context,
        )
        network = compute.network_api
        ports = network.list_ports(
            context, device_id=instance.uuid, tenant_id=instance.project_id
        )['ports']
        if any(self._is_astray(port, new) for port in ports):
            with utils.temporary_mutation(
                self._migration,
                dest_compute=compute.host,
                status='post-migrating' if new else 'reverted',
            ):
                network.migrate_instance_finish(
                    context, instance, self._migration, self._providers(new)
                )
        network.get_instance_nw_info(context, instance)

    def _is_astray(self, port: Any, new: bool) -> bool:
        if (
            port.get(constants.BINDING_HOST_ID) != self._compute.host
            or port.get('binding:vif_type') in _UNBOUND
        ):
            return True
        # On one host, a port with a PCI device moves to another device.
        migration = self._migration
        slot = (port.get(constants.BINDING_PROFILE) or {}).get('pci_slot')
        return bool(
            slot
            and self._claimed
            and migration.source_compute == migration.dest_compute
            and slot
            in self._instance.migration_context.get_pci_mapping_for_migration(
                not new
            )
        )

    def _providers(self, new: bool) -> Any:
        """Nova has these only in the request that was lost."""
        if not self._instance.get_network_info().has_port_with_allocation():
            return None
        groups, _ = (
            self._compute.network_api.get_requested_resource_for_instance(
                self._context, self._instance.uuid
            )
        )
        return self._compute._fill_provider_mapping_based_on_allocs(
            self._context,
            self._entry.data['allocations'][new],
            objects.RequestSpec(requested_resources=groups),
        )

    def volumes_here(self, connected: bool) -> None:
        """:param connected: the attachments are known to be this host's."""
        compute, instance, context = (
            self._compute,
            self._instance,
            self._context,
        )
        bdms = [b for b in instance.get_bdms() if b.is_volume]
        for bdm in (b for b in bdms if b.attachment_id and not connected):
            # First the new one, or the volume would be free for a moment.
            old = bdm.attachment_id
            bdm.attachment_id = compute.volume_api.attachment_create(
                context, bdm.volume_id, instance.uuid
            )['id']
            bdm.save()
            with contextlib.suppress(exception.VolumeAttachmentNotFound):
                compute.volume_api.attachment_delete(context, old)
        following.delete_spare_attachments(compute, context, instance, bdms)
        if not connected:
            compute._update_volume_attachments(context, instance, bdms)
            compute._get_instance_block_device_info(
                context, instance, refresh_conn_info=True
            )
        compute._complete_volume_attachments(context, bdms)

    def finished(self) -> None:
        self._set_status('finished')
        self._instance.launched_at = timeutils.utcnow()
        self._release(vm_states.RESIZED, task_states.RESIZE_FINISH)

    def failed(self, seen: str | None) -> None:
        self._release(vm_states.ERROR, seen)

    def confirmed(self, overtaken: bool) -> None:
        instance = self._instance
        failed = self._migration.status == 'error'
        self._free()
        if not overtaken and instance.task_state is None:
            self._forget_flavors()
            if instance.vm_state == vm_states.RESIZED or (
                failed and instance.vm_state == vm_states.ERROR
            ):
                instance.vm_state = self._resting_state()
            instance.save(expected_task_state=[None])
            self._drop_claim(new=False)
        self._set_status('confirmed')

    def undone(self, overtaken: bool, reverted: bool) -> None:
        instance, migration = self._instance, self._migration
        task = instance.task_state
        held = self._client.get_allocs_for_consumer(
            self._context, migration.uuid
        )
        if held['allocations'] and not overtaken:
            if not self._client.move_allocations(
                self._context, migration.uuid, instance.uuid
            ):
                raise exceptions.Error('Placement has kept the allocation')
        elif overtaken:
            self._free()
        elif task == task_states.RESIZE_REVERTING:
            self._allocate(instance.uuid, self._entry.data['allocations'][0])
        ours = task in (None, *cold_plans.MOVING) or (
            task == task_states.RESIZE_PREP and migration.status in _OPEN
        )
        if migration.status != 'reverted':
            self._set_status('reverted' if reverted else 'error')
        instance.refresh()
        vm_state = instance.vm_state
        failed = vm_state in (vm_states.ERROR, vm_states.RESIZED)
        if overtaken or not ours or instance.task_state != task:
            return
        self._take_back_request()
        if not (task or failed or self._claimed):
            return
        self._drop_claim(new=True)
        self._forget_flavors()
        if failed:
            vm_state = (
                vm_states.ACTIVE if self._entry.ran else vm_states.STOPPED
            )
        self._release(vm_state, task)

    def write_off(self, awaited: bool) -> None:
        """The server is deleted, or another move has taken it away."""
        self._free()
        migration = self._migration
        if migration is None:
            self._free(self._entry.server)
            return
        if migration.status in _OPEN:
            self._set_status('error')
        # An evacuation adds to what the server has, and frees only its source.
        host = self._compute.host
        if (
            migration.dest_compute == host != self._instance.host
            and not awaited
        ):
            node = self._compute.rt.get_node_by_name(migration.dest_node)
            self._client.remove_provider_tree_from_instance_allocation(
                self._context, self._entry.server, node.uuid
            )

    def _take_back_request(self) -> None:
        """Do what Nova's API does in a revert.

        The next live migration or evacuation is charged by the request spec.
        """
        instance, context = self._instance, self._context.elevated()
        flavor = instance.flavor
        try:
            spec = objects.RequestSpec.get_by_instance_uuid(
                context, instance.uuid
            )
            if spec.flavor.id != flavor.id:
                spec.flavor = flavor
                spec.numa_topology = hardware.numa_get_constraints(
                    flavor, instance.image_meta
                )
                spec.save()
            zone = availability_zones.get_host_availability_zone(
                context, instance.host
            )
        except (
            # The cell's conductor may have no access to the API's database.
            oslo_messaging.RemoteError,
            exception.RequestSpecNotFound,
        ) as error:
            LOG.warning(
                'Cannot put the old flavor back into the request spec. Resize '
                'the server, or migrate it cold, before any other move: %s',
                error,
                instance=instance,
            )
            return
        if instance.availability_zone != zone:
            instance.availability_zone = zone
            instance.save()

    def _resting_state(self) -> Any:
        """As in Nova's confirm, which may run on the other host."""
        off = self._instance.power_state == power_state.SHUTDOWN
        return vm_states.STOPPED if off else vm_states.ACTIVE

    def _release(self, vm_state: str, task: str | None) -> None:
        instance = self._instance
        if instance.vm_state in cold_plans.PLAIN_STATES:
            instance.vm_state = vm_state
        instance.task_state = None
        instance.power_state = self._compute._get_power_state(instance)
        instance.save(expected_task_state=[task])

    def _drop_claim(self, new: bool) -> None:
        """Free the pinned CPUs and devices of the flavor that has lost."""
        if not self._claimed:
            return
        tracker, instance = self._compute.rt, self._instance
        migration, flavor = self._migration, flavors(self._entry)[new]
        node = migration.dest_node if new else migration.source_node
        tracked = instance.uuid in tracker.tracked_migrations
        if tracked and node in tracker.compute_nodes:
            if new:
                tracker.drop_move_claim(self._context, instance, node, flavor)
            else:
                with utils.temporary_mutation(instance, old_flavor=flavor):
                    tracker.drop_move_claim_at_source(
                        self._context, instance, migration
                    )
        instance.drop_migration_context()

    def _forget_flavors(self) -> None:
        instance = self._instance
        if instance.old_flavor or instance.new_flavor:
            instance.old_flavor = instance.new_flavor = None
            instance.system_metadata.pop('old_vm_state', None)

    def _set_status(self, status: str) -> None:
        if self._migration.status != status:
            self._migration.status = status
            self._migration.save()

    def _free(self, consumer: str | None = None) -> None:
        # This one raises when placement is down, and the delete does not.
        consumer = consumer or self._entry.migration
        found = self._client.get_allocs_for_consumer(self._context, consumer)
        if found['allocations']:
            self._client.delete_allocation_for_instance(
                self._context, consumer
            )

    def _allocate(self, consumer: str, wanted: dict[str, Any]) -> None:
        allocations.restore(
            self._client, self._context, self._instance, consumer, wanted
        )
