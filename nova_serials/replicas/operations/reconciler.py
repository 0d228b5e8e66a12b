"""Making the drives and the array what a set's record says.

The caller holds the set's change lock. Each intention is in the record before
the first step towards it, and every step can be repeated.
"""

import contextlib
import dataclasses
import time

from nova_serials import exceptions
from nova_serials.groups import errors as groups_errors
from nova_serials.groups import model as groups_model
from nova_serials.groups import naming
from nova_serials.groups.pools import allocation
from nova_serials.groups.pools import lookup
from nova_serials.host import process
from nova_serials.host import retry
from nova_serials.host import sysfs
from nova_serials.host.devices import mdadm
from nova_serials.host.devices import usage
from nova_serials.replicas.operations import placing
from nova_serials.replicas.operations import rebuilding
from nova_serials.replicas.record import copies
from nova_serials.replicas.record import inventory
from nova_serials.replicas.record import records
from nova_serials.replicas.record import stops
from nova_serials.replicas.rules import assembly
from nova_serials.replicas.rules import edits
from nova_serials.replicas.rules import errors
from nova_serials.replicas.rules import model
from nova_serials.replicas.rules import status
from nova_serials.replicas.rules import steps

_MAX_STEPS = 50


def require_md() -> None:
    if not mdadm.available():
        raise groups_errors.Unavailable(
            'This kernel has no md, which replicas need; run "modprobe raid1"'
        )


def user_of(record: model.ReplicaSet) -> str | None:
    process.settle()
    return usage.user_of(sysfs.node(record.array))


def stop(record: model.ReplicaSet, advice: str) -> None:
    """Stop a set's array, or raise ``Busy`` with this advice."""
    try:
        mdadm.stop(record.array)
    except process.HostError:
        user = user_of(record)
        if user is None:
            raise
        raise groups_errors.Busy(
            f'Volume {record.name} is {user}; {advice}'
        ) from None


class Reconciler:
    def __init__(
        self, view: inventory.Inventory, stored: records.StoredSet
    ) -> None:
        self.view = view
        self.stored = stored

    @property
    def record(self) -> model.ReplicaSet:
        return self.stored.record

    def begin(self) -> None:
        """Record a new set on the host, before any replica is made."""
        group = self.view.survey.group(self.record.group).name
        self.stored.commit(dataclasses.replace(self.record, group=group), {})

    def complete(self) -> model.ReplicaSet:
        self.run()
        return self.describe()

    def describe(self) -> model.ReplicaSet:
        return self.view.describe(self.stored)

    def discard(self) -> None:
        """Stop the set, and retire its replicas, the removed ones too."""
        record, view = self.record, self.view
        stop(record, 'stop using it first')
        ids = view.removed(record) | record.states.keys()
        replicas = tuple(model.Replica(i, model.REMOVED) for i in sorted(ids))
        headers = view.headers(record.name).items()
        self.stored.commit(
            record.with_status(phase=model.DELETING, replicas=replicas),
            {device: h for device, h in headers if h.uid == record.uid},
        )
        view.retire(record.name, ids)
        self.stored.forget()

    def run(self) -> None:
        """Do all that can be done now. A stopped set stays stopped."""
        if self.record.status.phase == model.INIT:
            self._create()
        for _ in range(_MAX_STEPS):
            kernel = self.stored.kernel
            if kernel is None:
                return
            mdadm.make_writable(self.record.array)
            step = steps.next_step(self.record, kernel)
            idle = dataclasses.replace(kernel, syncing=False)
            # A check of md's own would keep a repair waiting for a day.
            if steps.next_step(self.record, idle) and mdadm.end_check(
                self.record.array
            ):
                self.stored.refresh()
                continue
            if step is None:
                for device in self._unretired():
                    copies.try_wipe_superblock(device)
                return
            self._take(step)
            self.stored.refresh()
        raise groups_errors.Unavailable(
            f'{self.record.array} does not follow its changes; see the '
            'kernel log'
        )

    def _take(self, step: steps.Step) -> None:
        match step:
            case steps.Evict(member):
                if self.stored.fail(member):
                    mdadm.remove(self.record.array, member)
            case steps.KeepLeaving():
                self.stored.refresh(
                    lambda r: status.keep_leaving(r, time.time())
                )
            case steps.Grow(size):
                self._grow(size)
            case steps.SetSlots(slots):
                mdadm.set_slots(self.record.array, slots)
            case steps.Attach(replica_id):
                self._attach(replica_id)

    def is_at_rest(self) -> bool:
        """Tell whether the set runs, and there is nothing to do for it."""
        kernel = self.stored.kernel
        return bool(
            kernel
            and self.record.status.phase != model.INIT
            and not steps.next_step(self.record, kernel)
            and not self._unretired()
        )

    def _unretired(self) -> list[str]:
        """Return the removed replicas that md could still recognise."""
        found = self.view.volumes(self.record.name)
        removed = (
            volume.device
            for replica_id, volume in found.items()
            if volume.device and replica_id not in self.record.states
        )
        return [
            device
            for device, header in records.read_headers(removed).items()
            if header.superblock
            and header.uid == self.record.uid
            and not mdadm.holding(device)
        ]

    def _label(self, volume: groups_model.Volume) -> str:
        """Return the device of a replica that md never had."""
        assert volume.device
        inventory.stop_strays([volume.device])
        copies.wipe_superblock(volume.device)
        copies.write_label(volume.device, self.record.uid, volume.name)
        process.settle()
        return volume.device

    def _attach(self, replica_id: str) -> None:
        record = self.record
        (drive,) = (
            r.drive for r in record.status.replicas if r.id == replica_id
        )
        try:
            # A move makes the volume beforehand, and may make it larger.
            if made := self.view.volumes(record.name).get(replica_id):
                (volume,) = lookup.activate(self.view.survey, [made.name])
            else:
                others = self.view.survey.group(record.group).drives
                avoid = [other.id for other in others if other.id != drive]
                orders = placing.orders(record, [replica_id], avoid)
                (volume,) = allocation.create(self.view.survey, orders)
            device = self._label(volume)
            copies.empty_bad_block_list(device)
            rebuilding.begin(self.view.settings.groups, record)
            mdadm.add(record.array, device)
        except (exceptions.Error, OSError) as error:
            why = str(error)
            self.stored.refresh(
                lambda r: status.discard(r, replica_id, why, time.time())
            )
            raise
        self.stored.refresh(
            lambda r: (
                r.with_replica(replica_id, state=model.REBUILDING)
                if r.states.get(replica_id) == model.PENDING
                else r
            )
        )

    def _grow(self, size: int) -> None:
        array, kernel = self.stored.array, self.stored.kernel
        assert array and kernel
        try:
            for leg in kernel.legs:
                name = naming.replica(self.record.name, leg.id or '')
                has = lookup.get(self.view.survey, name)[1].size
                wanted = max(has, model.replica_size(size))
                allocation.extend(self.view.survey, name, wanted)
            mdadm.grow(array, size)
        except (exceptions.Error, OSError) as error:
            why = f'Cannot extend the volume: {error}'
            now = mdadm.read(array.name) or array
            self.stored.refresh(
                lambda r: edits.refuse(
                    dataclasses.replace(r, size=now.size), why, time.time()
                )
            )
            raise

    def _create(self) -> None:
        """Build a set that nobody has had yet, so that it is all zeros."""
        require_md()
        record = self.record
        mdadm.stop(record.array)
        made = self.view.volumes(record.name)
        # A killed run may have made some, which have their drives.
        if missing := [i for i in record.states if i not in made]:
            taken = [
                v.drives[0] for i, v in made.items() if i in record.states
            ]
            group = self.view.survey.group(record.group)
            orders = placing.orders(record, missing, group.sharing(taken))
            allocation.create(self.view.survey, orders)
        names = [naming.replica(record.name, i) for i in record.states]
        devices = {}
        for volume in lookup.activate(self.view.survey, names):
            replica_id = naming.parse(volume.name).id
            devices[replica_id] = self._label(volume)
            record = record.with_replica(
                replica_id, state=model.HEALTHY, drive=volume.drives[0]
            )
        paths = list(devices.values())
        mdadm.create(
            record.array, record.uid, paths, record.size, model.HEADER_SIZE
        )
        headers = records.read_headers(paths)
        found = _superblocks(headers)
        if found.keys() != devices.keys():
            raise process.HostError(
                f'A drive of {record.name} cannot be read; see the kernel log'
            )
        known = tuple((i, assembly.guid_of(b)) for i, b in found.items())
        record = edits.with_known(record, known).with_event(
            time.time(), model.NORMAL, 'Created', f'Replicas: {len(known)}'
        )
        self.stored.commit(record.with_status(phase=model.HEALTHY), headers)
        self.stored.refresh()

    def start(self, force: bool = False) -> None:
        """Assemble the set, unless it is running and has a drive."""
        array = self.stored.array
        if self.record.status.phase == model.INIT:
            return
        if array:
            if any(m.in_sync and m.present for m in array.members):
                return
            # md holds on to its last member, even after the drive is back.
            stop(self.record, 'it has lost its drives, so stop using it first')
            self.view.survey.outdate()
        require_md()
        try:
            # udev may have been quicker to take a replica.
            retry.call(
                lambda: self._assemble(force), process.HostError, attempts=3
            )
        except exceptions.Error as error:
            self.stored.note_event(model.WARNING, 'FailStart', str(error))
            raise
        # A waiver of the quorum lasts for one run of the array.
        self.stored.refresh(lambda record: record.with_status(waived=False))

    def _assemble(self, force: bool) -> None:
        record = self.record
        mdadm.stop(record.array)
        self.view.unmap_dead(record.name)
        devices = self.view.devices(record.name)
        inventory.stop_strays(devices.values())
        headers = records.read_headers(devices.values())
        found = _superblocks(headers)
        settings = self.view.settings
        try:
            chosen = assembly.current(record, found)
        except errors.NotCurrent:
            at_stop = stops.events(settings.state_path, record)
            chosen = sure = assembly.unchanged(record, found, at_stop)
            if not chosen and force:
                chosen = assembly.best(record, found)
            if not chosen and settings.start_degraded:
                chosen = assembly.without_missing(record, found)
            if not chosen:
                raise
            self.stored.commit(
                assembly.only(record, chosen, time.time(), bool(sure)),
                {devices[i]: headers[devices[i]] for i in chosen},
            )
            inventory.stop_strays(devices.values())
        stops.forget(settings.state_path, record.name)
        mdadm.assemble(record.array, record.uid, [devices[i] for i in chosen])
        if mdadm.is_busy(record.array):
            rebuilding.begin(settings.groups, record)

    def stop(self) -> None:
        """Stop the set, and note which replicas have every write."""
        record = self.record
        if record.status.phase == model.INIT:
            return
        stop(record, 'stop using it first')
        found = _superblocks(self.view.headers(record.name))
        with contextlib.suppress(errors.NotCurrent):
            current = {i: found[i] for i in assembly.current(record, found)}
            self.stored.note_stop(current)
        self.stored.refresh()


def _superblocks(headers: records.Headers) -> assembly.Found:
    return {
        naming.parse(header.volume).id: header.superblock
        for header in headers.values()
        if header.superblock
    }
