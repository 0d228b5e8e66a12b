"""``group bench``: measuring each drive on a temporary volume.

That volume is a placeholder from the start, as for a create that waits for
zeros. So its room is taken while we live, and after a kill the eraser has it.
"""

from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Iterator
from collections.abc import Sequence
import contextlib
import dataclasses
import functools
import secrets

from nova_serials import exceptions
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import spec as specs
from nova_serials.groups.config import speeds
from nova_serials.groups.pools import allocation
from nova_serials.groups.pools import kinds
from nova_serials.groups.pools import space
from nova_serials.groups.reading import progress
from nova_serials.groups.reading import survey
from nova_serials.host import process
from nova_serials.host import sysfs
from nova_serials.host.devices import measuring
from nova_serials.host.locking import locks

_LEAST_ROOM = 32 * model.MIB
_LARGEST_VOLUME = 4 << 30
# A guest may use up both figures at once, so each gets under half of the
# drive's time. A spinning disk is also half as fast on its inner tracks and
# across all of them as on one small volume.
_SAFE_PART, _SAFE_PART_IF_SPINNING = 0.4, 0.25


@dataclasses.dataclass(frozen=True)
class Result:
    """It has figures, or else the reason why it has none."""

    disk: str
    figures: measuring.Figures | None = None
    spins: bool = False
    reason: str | None = None


def keys(results: Collection[Result]) -> model.Speed:
    """Return what each drive can do under any mix of requests. Pure."""
    safe = [
        (found, _SAFE_PART_IF_SPINNING if result.spins else _SAFE_PART)
        for result in results
        if (found := result.figures)
    ]
    iops = min(min(f.read_iops, f.write_iops) * part for f, part in safe)
    bandwidth = min(
        min(f.read_bandwidth, f.write_bandwidth) * part for f, part in safe
    )
    return model.Speed(
        max(_rounded_down(iops), speeds.MIN_IOPS),
        max(_rounded_down(bandwidth / model.MIB), 1) * model.MIB,
    )


def _rounded_down(figure: float) -> int:
    """Two digits are all that a second run would repeat."""
    digits = str(int(figure))
    return int(digits[:2].ljust(len(digits), '0'))


def has_volumes(groups: Sequence[model.Group], drive: model.Drive) -> bool:
    """Tell whether a load on this drive may reach a volume of any group."""
    return any(
        volume.state != model.ERASING
        for group in groups
        for volume in group.volumes_on(
            [d for d in group.drives if d.physical == drive.physical]
        )
    )


def volume_size(group: model.Group, drive: str) -> int:
    """Return the size of the temporary volume, or refuse the drive. Pure."""
    group = space.now(group)
    found = next((d for d in group.drives if d.id == drive), None)
    if found is None or found.problem:
        raise errors.Unavailable(
            f'It {found.problem if found else model.MISSING}'
        )
    if found.cordoned:
        raise errors.Unavailable('It is cordoned; uncordon it first')
    if found not in group.open_drives and found.slots != 0:
        raise errors.Unavailable(group.problem or model.not_configured(group))
    room = max(found.gaps, default=0)
    if room < _LEAST_ROOM or found.slots == 0:
        raise errors.NoSpace(
            f'It is full, and a temporary volume needs '
            f'{model.format_size(_LEAST_ROOM)} free; move a volume away, or '
            'wait for an erase'
        )
    # The rest stays for a build that is on its way.
    return min(room // 2 // model.MIB * model.MIB, _LARGEST_VOLUME)


@dataclasses.dataclass
class Bench:
    """:param has_guests: tells of a drive's users that no group lists."""

    view: survey.Survey
    name: str
    has_guests: Callable[[model.Drive], bool]

    @property
    def group(self) -> model.Group:
        return self.view.group(self.name)

    @process.as_host_error()
    def plan(self) -> list[model.Drive]:
        """Return the drives that can be measured, or refuse the group."""
        group, usable, refusals = self.group, [], []
        if not group.drives:
            raise errors.Unavailable(
                f'Group {group.name} has no {group.words.members} yet; see '
                '"nova-serials group plan"'
            )
        for drive in group.drives:
            try:
                volume_size(group, drive.id)
                usable.append(drive)
            except exceptions.Error as error:
                refusals.append(f'{drive.where or drive.id}: {error}')
        if not usable:
            raise errors.Unavailable(f'Cannot measure {refusals[0]}')
        return usable

    def is_in_use(self, drive: model.Drive) -> bool:
        return has_volumes(self.view.expected, drive) or self.has_guests(drive)

    @process.as_host_error()
    def run(
        self,
        seconds: float,
        may_disturb: Callable[[model.Drive], bool],
        show: Callable[[model.Drive, str], None],
    ) -> list[Result]:
        """Measure one drive at a time. One that fails stops no other."""
        busy = errors.Busy('Another "group bench" is running; wait for it')
        lock_path, results = self.view.settings.lock_path, []
        with locks.held(lock_path, locks.BENCH, timeout=0, refusal=busy):
            for drive in self.group.drives:
                where = drive.where or drive.id
                try:
                    with self._volume(drive, may_disturb) as (opened, size):
                        figures = measuring.measure(
                            *(opened, size, seconds),
                            functools.partial(show, drive),
                        )
                        spins = sysfs.may_spin(where)
                    results.append(Result(where, figures, spins))
                except exceptions.Error as error:
                    results.append(Result(where, reason=str(error)))
        return results

    @contextlib.contextmanager
    def _volume(
        self, drive: model.Drive, may_disturb: Callable[[model.Drive], bool]
    ) -> Iterator[tuple[int, int]]:
        """Yield the descriptor and the size of a volume on this drive."""
        view, name = self.view, f'bench-{secrets.token_hex(4)}'
        with process.as_host_error(), contextlib.ExitStack() as stack:
            view.outdate()
            size = volume_size(self.group, drive.id)
            if self.is_in_use(drive) and not may_disturb(drive):
                raise errors.Busy('It has a new volume; run this again')
            others = (d.id for d in self.group.drives if d.id != drive.id)
            spec = specs.VolumeSpec(name, self.group.name, size)
            order = specs.Order(spec, avoid=tuple(others), scratch=True)
            # So that nova-compute reports the group's room at once.
            report = functools.partial(
                progress.note_retired, view.settings.lock_path
            )
            stack.callback(report)
            stack.enter_context(allocation.reserving(view, [name]))
            stack.enter_context(view.names.flagging(locks.URGENT, [drive.id]))
            (claim,) = allocation.reserve(view, [order])
            stack.callback(allocation.give_back, view, [claim])
            report()
            assert claim.volume
            with view.locked(name):
                pool = kinds.pool(view, self.group)
                volume = pool.current(claim.volume)
                descriptor = stack.enter_context(
                    pool.driver(volume.drives).open_for_erasing(volume)
                )
            yield descriptor, size
