"""``Volumes``: the one way to this host's volumes.

``layers`` tells the life of a volume.
"""

from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Iterator
from collections.abc import Sequence
import contextlib
import dataclasses
import functools
import itertools
import logging
import os
import threading
import time

from oslo_config import cfg

from nova_serials import exceptions
from nova_serials.groups import api as groups_api
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups import spec as specs
from nova_serials.groups.membership import choosing
from nova_serials.groups.membership import recovery
from nova_serials.groups.pools import allocation
from nova_serials.groups.pools import drive_eraser
from nova_serials.groups.pools import erasing
from nova_serials.groups.pools import journal
from nova_serials.groups.pools import lookup
from nova_serials.groups.pools import write_faults
from nova_serials.groups.pools.shared import finding
from nova_serials.groups.reading import progress
from nova_serials.groups.reading import survey
from nova_serials.host import process
from nova_serials.host import retry
from nova_serials.host.devices import blockio
from nova_serials.host.locking import locks
from nova_serials.host.qemu.access import Access
from nova_serials.replicas import api as replicas_api
from nova_serials.replicas.record import inventory
from nova_serials.volumes import gate
from nova_serials.volumes import group_keys
from nova_serials.volumes import keys
from nova_serials.volumes import layers
from nova_serials.volumes import lost
from nova_serials.volumes import overview as overviews
from nova_serials.volumes import relocation
from nova_serials.volumes import shared

LOG = logging.getLogger(__name__)

# QEMU closes its disks a moment after libvirt says that it is gone.
_BUSY_ATTEMPTS = 12
# A move that is cancelled ends within this time, unless a drive hangs.
_CANCEL_SECONDS = 150
# The steps of one start share the proof of a passphrase.
_PROOF_SECONDS = 30


class Volumes:
    """Every call reads the drives afresh, and may come from any thread.

    A caller that is not root has only the methods that pass the gate.
    """

    def __init__(
        self,
        config: cfg.ConfigOpts,
        groups_file: str | None = None,
        unlisted: bool = True,
    ) -> None:
        #: The groups file, and the claiming and releasing of drives.
        self.groups = groups_api.DiskGroups(config, groups_file, unlisted)
        #: The changes that only a mirror has, such as one more replica.
        self.mirrors = replicas_api.ReplicaSets(config, self.groups)
        #: What only a volume in a shared group can do.
        self.shared = shared.SharedVolumes(config, self.groups)
        self.links_path: str = config.grouped_disks.links_path
        # Where the volumes were last seen, so that one can be found again
        # without reading every drive.
        self._known = survey.Known()
        self._latest: overviews.Overview | None = None
        self._erasers: dict[str, drive_eraser.DriveEraser] = {}
        self._stopping = threading.Event()
        self._held_open: dict[int, contextlib.ExitStack] = {}
        self._tickets = itertools.count()
        # By passphrase: until when it need not be tried again.
        self._proved: dict[str, float] = {}

    @contextlib.contextmanager
    def _view(self) -> Iterator[inventory.Inventory]:
        with process.as_host_error():
            view = inventory.Inventory(self.mirrors.settings(), self._known)
            try:
                yield view
            finally:
                self._known = view.survey.known

    @gate.privileged
    def overview(self) -> overviews.Overview:
        if not self.groups.enabled:
            return overviews.Overview()
        with self._view() as view:
            local = overviews.take(view)
            self._latest = overviews.with_shared(local, view.settings.groups)
            return self._latest

    @gate.privileged
    def rescan(self) -> model.Plan:
        """Claim new drives, as the groups file says. This erases nothing."""
        return self.groups.apply(sweep=False, unattended=True)

    @gate.privileged
    def create(
        self,
        wanted: Sequence[specs.VolumeSpec],
        replacing: Collection[str] = (),
    ) -> Sequence[overviews.VolumeInfo]:
        """Make new volumes of zeros: all of them, or none.

        Their room is reserved in one step. This then waits only if that room
        is not zeroed yet. The volumes in ``replacing`` are retired first, and
        nobody else can take their room meanwhile. If a drive fails a write,
        the others are tried.
        """
        if len({spec.name for spec in wanted}) < len(wanted):
            raise errors.InvalidRequest('Two new volumes have the same name')
        with self._view() as view:
            old = [p for n in replacing for p in layers.parts_of(view, n)]
            with view.survey.names.flagging(locks.RESERVED, old):
                return write_faults.elsewhere(
                    lambda: _try_to_create(view, wanted, replacing, old)
                )

    def ensure(
        self, spec: specs.VolumeSpec, on_reuse: Callable[[], object] = object
    ) -> overviews.VolumeInfo:
        """Return a new volume, or the same one if it exists already."""
        with contextlib.suppress(errors.Exists):
            return self.create([spec])[0]
        with contextlib.suppress(errors.VolumeNotFound), self._view() as view:
            volume = layers.of(view, spec.name).reuse(spec)
            on_reuse()
            return volume
        # A killed run had begun to delete it.
        return self.create([spec])[0]

    def recreate(self, name: str) -> overviews.VolumeInfo:
        """Replace a lost volume with a blank one of the same spec."""
        self.shared.refuse(name)
        with self._view() as view:
            spec = lost.discard(view, name)
        return self.create([spec])[0]

    def choose(self, name: str, drive: str) -> None:
        """Say which copy of a volume is current. Nothing is erased."""
        self.shared.refuse(name)
        with self.relocating(name, seconds=2) as view:
            choosing.choose(view.survey, name, drive)

    def retire_unwanted(self) -> None:
        """Retire the copies that a killed move has left over."""
        with self._view() as view:
            recovery.retire_unwanted(view.survey)

    @gate.privileged
    def note_formatted(self, name: str) -> None:
        """A guest may use the volume only after this has returned."""
        with self._view() as view, view.survey.locked(name):
            view.survey.amend(lambda record: record.formatted(name))

    @gate.privileged
    def activate(self, names: Collection[str]) -> Sequence[Access]:
        with self._view() as view:
            active = [layers.of(view, name).access() for name in names]
            blank = {spec.name for spec in view.survey.record.recreated}
        return [
            dataclasses.replace(access, unformatted=access.name in blank)
            for access in active
        ]

    def describe(self, name: str) -> overviews.VolumeInfo:
        """Activate a volume, and return it as a listing shows it."""
        with self._view() as view:
            return layers.of(view, name).activate()

    @gate.privileged
    def starts_blank(self, name: str, wipe: bool = False) -> bool:
        """Tell whether a recreated volume still has no file system.

        :param wipe: first take the header of a half made one off.
        """
        with self.held_open([name]) as (access,), self._view() as view:
            if wipe and access.unformatted:
                with blockio.opened(access.place, os.O_RDWR) as descriptor:
                    blockio.write_zeros(descriptor, 0, layers.HEAD)
            return layers.of(view, name).starts_blank(access)

    @gate.privileged
    def obstacle_to_encryption(self) -> str | None:
        """Say why no encrypted volume could be made, by the last overview."""
        try:
            latest = self._latest or self.overview()
            keys.examine(self.groups.state_path, latest)
        except keys.NoKey as error:
            return str(error)
        return None

    @gate.privileged
    def obstacle_to_group_secret(self, group: str) -> str | None:
        """Say why this host could not use a shared group's encrypted disks."""
        settings = self.groups.settings()
        try:
            if spec := settings.shared_group(group):
                with process.as_host_error():
                    group_keys.checked(settings, spec)
        except (errors.Unavailable, process.HostError) as error:
            return str(error)
        return None

    @gate.privileged
    def is_rotating(self) -> bool:
        """Tell whether a rotation of the host's secret has not ended."""
        return keys.is_rotating(self.groups.state_path)

    @process.as_host_error()
    def passphrase(self, name: str) -> str:
        """Return what opens an encrypted volume, once that is proved."""
        with self._view() as view:
            secret, now = layers.secret_of(view, name), time.monotonic()
        passphrase = secret.passphrase(name)
        proved = {k: end for k, end in self._proved.items() if end > now}
        if passphrase not in proved:
            with self.held_open([name]) as (access,):
                opening = secret.opening(access)
            if opening is None:
                raise secret.refused_by(name)
            passphrase = opening.passphrase(name)
            self._proved = proved | {passphrase: now + _PROOF_SECONDS}
        return passphrase

    def prepare_copy(self, name: str, copy: Access, size: int) -> Access:
        """Return where QEMU is to copy ``size`` bytes of a guest's disk."""
        with self._view() as view:
            return layers.of(view, name).prepare_copy(copy, size)

    def release(self, drive: str, force: bool = False) -> None:
        """Take an empty drive out of its group, or forget a missing one."""
        with self._view() as view:
            lost.release(view, lambda: self.groups.release(drive, force))

    def extend(self, name: str, size: int) -> overviews.VolumeInfo:
        """Grow a volume, in use or not, to this size."""
        specs.check_size(size)
        with self._view() as view:
            layer = layers.of(view, name)
            with relocation.kept_away(view, name, seconds=2):
                return layer.extend(size)

    def drive(self, name: str) -> model.Drive:
        """Return the drive that an operator means by a disk or an id."""
        with self._view() as view:
            return view.survey.drive(name)[1]

    def moves(self) -> Sequence[journal.Move]:
        """Return the moves that have begun and not ended."""
        return journal.moves(self.groups.state_path)

    @contextlib.contextmanager
    def relocating(
        self, name: str, seconds: float
    ) -> Iterator[inventory.Inventory]:
        """Lock a volume for a move, and yield what ``relocation`` needs."""
        naming.check(name)
        with self._view() as view, relocation.locked(view, name, seconds):
            yield view

    def rekeying(
        self,
    ) -> contextlib.AbstractContextManager[inventory.Inventory]:
        """Yield what the module ``rekeying`` needs."""
        return self._view()

    def is_shared(self, name: str) -> bool:
        """No shared group is asked about a volume that is on this host."""
        naming.check(name)
        with self._view() as view:
            return layers.shared_group_of(view, name) is not None

    @gate.privileged
    def in_use(self, name: str) -> str | None:
        """Say how a volume is in use, as in "held by md0", if it is."""
        with self._view() as view:
            return layers.of(view, name).in_use()

    @gate.privileged
    def resume_writes(self, names: Collection[str]) -> None:
        """Resume the writes that are held back for lack of a quorum."""
        with self._view() as view:
            for name in names:
                with contextlib.suppress(errors.NotFound):
                    layers.of(view, name).resume_writes()

    @gate.privileged
    def retire(self, names: Collection[str]) -> None:
        """Mark those that exist for erasing, on their drives. It is quick."""
        with self._view() as view:
            _retire_all(view, names)

    def delete(
        self,
        name: str,
        drive: str | None = None,
        wait: bool = True,
        on_step: Callable[[int], object] = int,
    ) -> None:
        """Retire and erase a volume. ``drive`` picks one of two of a name."""
        with self._view() as view:
            if not drive and (group := layers.shared_group_of(view, name)):
                with relocation.kept_away(view, name, seconds=2):
                    return self.shared.delete(group.name, name, wait)
            self.shared.refuse(name)
            view.survey.outdate()
            parts = layers.parts_of(view, name)
            layer = (
                layers.Plain(view, name) if drive else layers.of(view, name)
            )
            try:
                _retire(layer, drive)
            except errors.VolumeNotFound:
                # All that is left of a retired mirror is its replicas.
                if drive or not parts:
                    raise
            for part in parts if wait else ():
                erasing.finish(view.survey, part, on_step=on_step)

    @gate.privileged
    def test_logged_drives(self) -> None:
        """Test those on which the kernel has just seen a write fail."""
        lock_path = self.groups.lock_path
        if suspects := write_faults.logged(lock_path, self._known.groups):
            with self._view() as view, view.survey.locked(*suspects):
                write_faults.find_out(view.survey, suspects)

    @gate.privileged
    def last_retired(self) -> int:
        """Return a number that rises when any process retires a volume."""
        return progress.last_retired(self.groups.lock_path)

    @gate.privileged
    def erase_for(self, drive: str, seconds: float) -> drive_eraser.Outcome:
        """Give a drive's eraser one turn."""
        eraser = self._erasers.setdefault(
            drive,
            drive_eraser.DriveEraser(drive, stopping=self._stopping.is_set),
        )
        with self._view() as view:
            return eraser.take_turn(view.survey, seconds)

    @gate.privileged
    def stop_erasing(self) -> None:
        """End the turns that are under way, after their present step."""
        self._stopping.set()

    @contextlib.contextmanager
    def held_open(self, names: Collection[str]) -> Iterator[Sequence[Access]]:
        """Activate volumes, and keep their nodes in place for a tool.

        udev has the kernel read a drive's table again whenever a writer closes
        it. Unless a partition is open, all their nodes vanish for a moment.
        """
        ticket, active = self._hold_open(names) if names else (None, ())
        try:
            yield active
        finally:
            if ticket is not None:
                self.let_go(ticket)

    @gate.privileged
    def _hold_open(
        self, names: Collection[str]
    ) -> tuple[int, Sequence[Access]]:
        def attempt() -> tuple[int, Sequence[Access]]:
            with contextlib.ExitStack() as stack:
                active = self.activate(names)
                for access in (each for each in active if not each.shared):
                    descriptor = os.open(access.place, os.O_RDONLY)
                    stack.callback(os.close, descriptor)
                return self.hold(stack.pop_all()), active

        return retry.call(attempt, OSError)

    def hold(self, stack: contextlib.ExitStack) -> int:
        """Keep something open on root's side of the gate, under a ticket."""
        ticket = next(self._tickets)
        self._held_open[ticket] = stack
        return ticket

    @gate.privileged
    def let_go(self, ticket: int) -> None:
        if stack := self._held_open.pop(ticket, None):
            stack.close()

    def device_of(self, name: str) -> str:
        return self.activate([name])[0].place


def _try_to_create(
    view: inventory.Inventory,
    wanted: Sequence[specs.VolumeSpec],
    replacing: Collection[str],
    old: Collection[str],
) -> Sequence[overviews.VolumeInfo]:
    drives = view.survey
    new = {spec: layers.for_new(view, spec) for spec in wanted}
    with contextlib.ExitStack() as stack:
        # Nobody who holds another volume waits for a new one. So the new
        # ones' locks may come first, before those of the ones they replace.
        creations = []
        for spec, layer in new.items():
            with locks.uncounted():
                creations.append(stack.enter_context(layer.creating(spec)))
        orders = [order for each in creations for order in each.orders]
        names = [order.spec.name for order in orders]
        with locks.uncounted():
            stack.enter_context(allocation.reserving(drives, names))

        def check() -> None:
            for layer in new.values():
                layer.require_new()

        def begin() -> None:
            for creation in creations:
                creation.begin()

        _retire_all(view, replacing)
        for spec in wanted:
            finding.require_new(view.settings.groups, spec.name)
        claims = allocation.reserve(drives, orders, check, begin, old)
        allocation.prepare(drives, claims, [spec.name for spec in wanted])
        made = {c.volume.name: c.volume for c in claims if c.volume}
        used = {drive for volume in made.values() for drive in volume.drives}
        with write_faults.watching(drives, used):
            return [creation.complete(made) for creation in creations]


def _retire(
    layer: layers.Layer, drive: str | None = None, every: bool = False
) -> None:
    """:param every: it does not matter which of its copies is current."""
    # A move, or a create that still waits for zeros, would keep us waiting.
    with (
        layer.view.survey.names.flagging(locks.CANCELLED, [layer.name]),
        relocation.kept_away(layer.view, layer.name, _CANCEL_SECONDS),
    ):
        try:
            layer.retire(drive)
        except lookup.InDoubt:
            if not every:
                raise
            lookup.retire_every(layer.view.survey, layer.name)
            lost.forget(layer.view, layer.name)
        except errors.VolumeNotFound:
            if drive or not lost.forget(layer.view, layer.name):
                raise
        else:
            if not drive:
                lost.forget(layer.view, layer.name)


def _retire_all(view: inventory.Inventory, names: Collection[str]) -> None:
    """One that fails does not keep the others from being retired."""
    failures: list[Exception] = []
    for name in names:
        try:
            retry.call(
                functools.partial(
                    _retire, layers.here(view, name), every=True
                ),
                errors.Busy,
                attempts=_BUSY_ATTEMPTS if not failures else 1,
                longest_pause=0.5,
            )
        except errors.NotFound:
            continue
        except (exceptions.Error, OSError) as error:
            LOG.warning('Volume %s stays behind: %s', name, error)
            failures.append(error)
    if failures:
        raise failures[0]
