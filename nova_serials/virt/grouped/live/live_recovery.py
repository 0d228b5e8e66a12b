"""The steps that finish or undo a live migration.

The host whose copy is current puts Nova's records right, so it needs nothing
of the other. The other host removes only what is its own.
"""

import contextlib
import dataclasses
from typing import Any

from nova import exception
from nova import objects
from nova.compute import power_state
from nova.compute import task_states
from nova.compute import vm_states
from nova.network import model as network_model
from nova.virt.libvirt import guest as libvirt_guest

from nova_serials import exceptions
from nova_serials.moves.hosts import live_plans
from nova_serials.moves.hosts import plans
from nova_serials.moves.hosts import questions
from nova_serials.moves.hosts.journal import Entry
from nova_serials.moves.hosts.journal import Role
from nova_serials.moves.hosts.live_plans import Guest
from nova_serials.moves.hosts.live_plans import Status
from nova_serials.moves.hosts.live_plans import Step
from nova_serials.servers import disk_lists
from nova_serials.virt import compat
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.virt.grouped.images import ceph_disks
from nova_serials.virt.grouped.live import live_facts
from nova_serials.virt.grouped.live import live_guest
from nova_serials.virt.grouped.live.live_facts import Gathered
from nova_serials.virt.grouped.live.live_facts import Records
from nova_serials.virt.grouped.moving import allocations
from nova_serials.virt.grouped.moving import following


class StepFailed(exceptions.Error):
    """The recoverer will take it again."""


def journaled(instance: Any, block_device_info: Any) -> dict[str, Any]:
    """Return what Nova forgets of a host, once it has turned to the other."""
    return {
        'ports': instance.get_network_info().json(),
        'attachments': following.attachments_of(block_device_info),
        'zone': instance.availability_zone,
    }


class LiveRecovery:
    unlocked = (Step.HAND_OVER,)

    def __init__(self, driver: Any, disks: group_disks.GroupedDisks) -> None:
        self._driver = driver
        self._disks = disks
        self._journal = driver._journal
        self._gatherer = live_facts.Gatherer(driver)

    @property
    def _compute(self) -> Any:
        return self._driver.virtapi._compute

    def facts(self, entry: Entry, ask: plans.Ask) -> Gathered:
        return self._gatherer.gather(entry, ask)

    def decide(self, entry: Entry, facts: Gathered) -> plans.Plan:
        return live_plans.decide(
            dataclasses.replace(facts.facts, other_lost=entry.other_lost)
        )

    def answer(
        self, question: questions.Question, entry: Entry | None, driven: bool
    ) -> dict[str, Any]:
        arriving = not entry or entry.role is Role.DESTINATION
        seen = live_guest.look(self._driver, question.server, arriving)
        return {'guest': live_facts.standing(entry, seen).name}

    def act(self, step: Step, entry: Entry, facts: Gathered) -> None:
        {
            Step.HOLD: self._hold,
            Step.ABORT: self._abort,
            Step.STOP: self._stop,
            Step.KEEP: self._keep,
            Step.YIELD: self._yield,
            Step.FENCE: self._fence,
            Step.RESUME: self._resume,
            Step.ROLL_BACK: self._roll_back,
            Step.FOLLOW: self._follow,
            Step.START: self._start,
            Step.SWEEP: self._sweep,
            Step.SHOW: self._show,
            Step.HAND_OVER: self._hand_over,
            Step.ERASE: self._erase,
            Step.COMPLETE: self._complete,
            Step.CLOSE: self._close,
            Step.RELEASE: self._release,
        }[step](entry, facts)

    # While nothing is decided.

    def _hold(self, entry: Entry, found: Gathered) -> None:
        """Nova's start-up clears the task, which keeps other requests away."""
        records = found.records
        if found.facts.own.guest is Guest.RESUMED:
            self._journal.note(entry.migration, resumed=True)
        if entry.role is Role.SOURCE and records.status is Status.RUNNING:
            # The destination learns from it that nobody watches any more.
            self._compute._set_migration_status(records.migration, 'error')
        instance = records.instance
        if instance.host == self._compute.host and not instance.task_state:
            self._take_task(entry, instance)
            now = Records.load(entry).instance
            if now and now.host != instance.host:
                # The other host has finished meanwhile.
                _set_task(instance, None)

    def _take_task(self, entry: Entry, instance: Any) -> None:
        """The note has a later plan end the task, whatever else is right."""
        if not instance.task_state:
            self._journal.note(entry.migration, held=True)
            _set_task(instance, task_states.MIGRATING)

    def _abort(self, entry: Entry, found: Gathered) -> None:
        # libvirt refuses in post-copy, and at the very end.
        with contextlib.suppress(libvirt_guest.libvirt.libvirtError):
            self._driver._host.get_guest(found.records.instance).abort_job()

    def _stop(self, entry: Entry, found: Gathered) -> None:
        self._driver._destroy(live_guest.placeholder(entry.server))

    def _hand_over(self, entry: Entry, found: Gathered) -> None:
        context, instance = found.records.context, found.records.instance
        compute = self._compute
        _set_task(instance, task_states.MIGRATING)
        towards = found.records.migration
        try:
            compute.network_api.migrate_instance_start(
                context, instance, towards
            )
            compute.compute_rpcapi.post_live_migration_at_destination(
                context, instance, True, entry.other_host
            )
        except Exception as error:
            raise StepFailed(
                f'{entry.other_host} did not take the server: {error}'
            ) from error
        self._complete(entry, found)

    # On the host whose copy is current.

    def _keep(self, entry: Entry, found: Gathered) -> None:
        state = live_plans.state_of(found.facts.arriving, current=True)
        self._journal.set(entry.migration, state=state)

    def _fence(self, entry: Entry, found: Gathered) -> None:
        # Nova completes a migration only after the source's QEMU has ended.
        fence = found.records.status is not Status.COMPLETED
        self._driver._shared_moves.decide(entry, fence)

    def _roll_back(self, entry: Entry, found: Gathered) -> None:
        context, instance = found.records.context, found.records.instance
        migration = found.records.migration
        if found.records.status is not Status.ROLLED_BACK:
            if found.facts.is_older and not found.facts.arriving:
                self.recall(context, instance, entry)
            # From now on the destination gives way, whatever it has.
            self._compute._set_migration_status(migration, 'failed')
        client = self._compute.reportclient
        if _allocations(client, context, migration.uuid) and (
            not client.move_allocations(context, migration.uuid, instance.uuid)
        ):
            raise StepFailed('Placement did not move the allocation')

    def recall(self, context: Any, instance: Any, entry: Entry) -> None:
        """Send Nova's own word, which a host of any release obeys."""
        following.activate_ports(self._compute, context, instance)
        ceph = ceph_disks.is_default_storage()
        data = objects.LibvirtLiveMigrateData(
            is_shared_instance_path=False,
            is_shared_block_storage=ceph,
            instance_relative_path=instance.uuid,
        )
        self._compute.compute_rpcapi.rollback_live_migration_at_destination(
            context, instance, entry.other_host, not ceph, data
        )

    def _follow(self, entry: Entry, found: Gathered) -> None:
        given = self._compute, found.records.context, found.records.instance
        following.ports_to(*given, self._compute.host, entry.other_host)
        following.volumes_here(*given, entry.data['attachments'])

    def _sweep(self, entry: Entry, found: Gathered) -> None:
        given = self._compute, found.records.context, found.records.instance
        following.sweep(*given, entry.data['attachments'])

    def _resume(self, entry: Entry, found: Gathered) -> None:
        seen = live_guest.look(self._driver, entry.server, False)
        if seen.guest is Guest.PAUSED and found.wanted == vm_states.ACTIVE:
            with contextlib.suppress(libvirt_guest.libvirt.libvirtError):
                self._driver._host.get_guest(found.records.instance).resume()

    def _start(self, entry: Entry, found: Gathered) -> None:
        if found.wanted not in (vm_states.ACTIVE, vm_states.PAUSED):
            return
        self._take_task(entry, found.records.instance)
        instance = found.records.instance.obj_clone()
        self._resume(entry, found)
        seen = live_guest.look(self._driver, entry.server, False)
        if not live_facts.needs_start(found.wanted, seen):
            return
        if entry.role is Role.DESTINATION:
            instance.apply_migration_context()
        self._compute._power_on(found.records.context, instance)
        if found.wanted == vm_states.PAUSED:
            self._driver.pause(instance)

    def _show(self, entry: Entry, found: Gathered) -> None:
        context, instance = found.records.context, found.records.instance
        compute = self._compute
        if found.wanted in (vm_states.STOPPED, vm_states.SOFT_DELETED):
            self._stop(entry, found)
        arriving = entry.role is Role.DESTINATION
        finishing = arriving and found.records.status is not Status.COMPLETED
        if finishing:
            _set_task(instance, task_states.MIGRATING)
        if finishing and found.records.evacuation_failed:
            # Nova then frees all that the server has on the host it tried.
            allocations.restore(
                *(compute.reportclient, context, instance, instance.uuid),
                entry.data.get('allocation'),
            )
        if instance.vm_state != found.wanted:
            instance.vm_state = found.wanted
        if finishing:
            instance.availability_zone = entry.data['zone']
            compute.post_live_migration_at_destination(context, instance, True)
        else:
            self._take_back(found.records)
            self._release(entry, found)
        compute._update_scheduler_instance_info(context, instance)

    def _take_back(self, records: Records) -> None:
        context, instance = records.context, records.instance
        compute = self._compute
        if instance.host != compute.host:
            node = compute._get_compute_info(context, compute.host)
            instance.host, instance.compute_id = compute.host, node.id
            instance.node = node.hypervisor_hostname
        instance.power_state = compute._get_power_state(instance)
        if instance.power_state == power_state.RUNNING:
            # Nova has detached the ports that cannot migrate.
            ports = compute.network_api.get_instance_nw_info(context, instance)
            self._driver._reattach_instance_vifs(context, instance, ports)

    def _release(self, entry: Entry, found: Gathered) -> None:
        instance = found.records.instance
        task = instance.task_state
        instance.drop_migration_context()
        if task:
            instance.task_state = None
        instance.progress = 0
        instance.save(expected_task_state=[task])

    # On the other host.

    def _yield(self, entry: Entry, found: Gathered) -> None:
        state = live_plans.state_of(found.facts.arriving, current=False)
        self._journal.set(entry.migration, state=state)

    def _erase(self, entry: Entry, found: Gathered) -> None:
        # Nova's own clean-up saves the server, which is another host's now.
        instance = live_guest.placeholder(entry.server)
        context, driver = found.records.context, self._driver
        self._stop(entry, found)
        ports = network_model.NetworkInfo.hydrate(entry.data['ports'])
        driver._unplug_vifs(instance, ports, True)
        following.volumes_away(
            *(self._compute, context, instance, entry.data['attachments']),
            entry.data.get('disconnected', ()),
        )
        driver.instance_claimed_mdevs.pop(entry.server, None)
        compat.forget_live_arrival(self._compute, entry.server)
        tracker = self._compute.rt
        tracker.free_pci_device_claims_for_instance(context, instance)
        tracker.free_pci_device_allocations_for_instance(context, instance)
        driver._undefine_domain(instance)
        self.erase_disks(entry)

    def erase_disks(self, entry: Entry) -> None:
        instance = live_guest.placeholder(entry.server)
        directory = group_disks.directory_of(instance)
        if entry.volumes or disk_lists.exists(directory):
            self._disks.retire(instance)
        self._disks.keys.take_back(entry.data.get('staying', ()))
        if not self._driver.delete_instance_files(instance):
            raise StepFailed(f'Cannot remove {directory}')

    # On either host.

    def _complete(self, entry: Entry, found: Gathered) -> None:
        self._end(entry, found.records, 'completed')

    def _close(self, entry: Entry, found: Gathered) -> None:
        records, compute = found.records, self._compute
        last = records.later[-1] if records.later else None
        if last and last.migration_type == 'evacuation':
            self._leave_destination(records)
        if records.status is not Status.ROLLED_BACK:
            moved = records.status is Status.COMPLETED
            self._end(entry, records, 'completed' if moved else 'failed')
        else:
            _free(compute.reportclient, records.context, entry.migration)

    def _leave_destination(self, records: Records) -> None:
        """An evacuation adds to the allocation, which is the destination's."""
        context, migration = records.context, records.migration
        client = self._compute.reportclient
        if records.instance.host == migration.dest_compute:
            _undouble(client, context, records.instance)
            return
        with contextlib.suppress(exception.NotFound):
            node = objects.ComputeNode.get_by_host_and_nodename(
                context, migration.dest_compute, migration.dest_node
            )
            server = migration.instance_uuid
            if node.uuid in _allocations(client, context, server):
                client.remove_provider_tree_from_instance_allocation(
                    context, server, node.uuid
                )

    def _end(self, entry: Entry, records: Records, status: str) -> None:
        _free(self._compute.reportclient, records.context, entry.migration)
        if records.migration and records.migration.status != status:
            self._compute._set_migration_status(records.migration, status)


def _set_task(instance: Any, task: str | None) -> None:
    before = instance.task_state
    if before != task:
        instance.task_state = task
        instance.save(expected_task_state=[before])


def _allocations(client: Any, context: Any, consumer: str) -> Any:
    """Nova's other ways of asking take an outage for an empty answer."""
    return client.get_allocs_for_consumer(context, consumer)['allocations']


def _undouble(client: Any, context: Any, instance: Any) -> None:
    """Nova takes an evacuation to that very host for a resize on it."""
    held = client.get_allocs_for_consumer(context, instance.uuid)
    parts = [each['resources'] for each in held['allocations'].values()]
    memory = sum(part.get('MEMORY_MB', 0) for part in parts)
    if memory == 2 * instance.flavor.memory_mb:
        for part in parts:
            part.update({name: max(n // 2, 1) for name, n in part.items()})
        if not client.put_allocations(context, instance.uuid, held):
            raise StepFailed('Placement did not change the allocation')


def _free(client: Any, context: Any, migration: str) -> None:
    if _allocations(client, context, migration):
        client.delete_allocation_for_instance(
            context, migration, consumer_type='migration', force=True
        )
