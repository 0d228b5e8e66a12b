"""The two ways to fill the new image of a shared volume, and to switch."""

from collections.abc import Callable
import contextlib
import dataclasses
import functools
import time

from nova_serials.groups import errors
from nova_serials.groups.pools.shared import lifecycle
from nova_serials.groups.pools.shared import pool as pools
from nova_serials.groups.pools.shared import record as records
from nova_serials.host.qemu.access import Access
from nova_serials.moves import transfer
from nova_serials.moves.drives import copiers
from nova_serials.moves.drives import guest_domain
from nova_serials.moves.move import Cancelled
from nova_serials.replicas.rules import images
from nova_serials.volumes import overview
from nova_serials.volumes import relocation

# How often an idle copy asks whether another host has cancelled it.
_ASK_SECONDS = 10
_TRIMMING = 'Freeing zeros'


@dataclasses.dataclass(frozen=True)
class Plan:
    #: As it was before the change.
    entry: records.Entry
    target: records.Image

    def require_clean(self, pool: pools.SharedPool) -> None:
        for image in (self.entry.image, self.target):
            if how := pool.unclean(image.pool):
                raise images.unclean(image.pool, how)


@dataclasses.dataclass
class Idle:
    """For a volume that nothing uses. Nothing can write it meanwhile."""

    _job: copiers.Job
    _work: relocation.Shared
    _plan: Plan

    def copy(self, check: copiers.Check) -> None:
        job, source = self._job, self._plan.entry.image
        target, asked = self._plan.target, time.monotonic()

        def on_step(doing: str, done: int) -> None:
            nonlocal asked
            job.show(doing, min(done, job.size), job.size)
            check()
            if time.monotonic() - asked > _ASK_SECONDS:
                asked = time.monotonic()
                if not self._work.has_copy:
                    raise Cancelled(
                        f'Another host has cancelled the change of {job.name}'
                    )

        self._pool = job.held.enter_context(self._work.pool())
        job.held.enter_context(lifecycle.writing(self._pool, job.name))
        job.held.enter_context(self._pool.exclusive(source))
        self._require_alone()
        self._pool.copy(source, target, functools.partial(on_step, 'Copying'))
        self._pool.sparsify(target, functools.partial(on_step, _TRIMMING))

    def verify(self, check: copiers.Check) -> None:
        """Each piece has been read back already."""
        self._plan.require_clean(self._pool)

    def switch(self, check: copiers.Check) -> None:
        with self._work.switching(check=check) as switch:
            check()
            self._require_alone()
            switch()

    def _require_alone(self) -> None:
        # Another user would go on with the old image.
        if len(self._pool.users(self._plan.entry.image)) > 1:
            raise errors.in_use(self._job.name, 'open elsewhere')


@dataclasses.dataclass
class ToPool(copiers.BlockCopy):
    _work: relocation.Shared
    _plan: Plan

    def _open(self) -> Access:
        held, plan = self._job.held, self._plan
        self._hurried = held.enter_context(self._work.pool(hurried=True))
        held.push(self._note_hang)
        copy = dataclasses.replace(plan.entry, image=plan.target)
        with self._work.pool() as pool:
            return overview.VolumeInfo.of_shared(copy, pool.cluster()).stored

    def copy(self, check: copiers.Check) -> None:
        def on_step(done: int) -> None:
            job.show(_TRIMMING, min(done, job.size), job.size)
            self._copy.follow()

        job = self._job
        super().copy(check)
        # QEMU leaves zeros out only where a whole megabyte has no data.
        with self._explained(), self._work.pool() as pool:
            pool.sparsify(self._plan.target, on_step)

    def verify(self, check: copiers.Check) -> None:
        super().verify(check)
        with self._work.pool() as pool:
            self._plan.require_clean(pool)

    def _answers(
        self, seconds: float = 2.0, check: Callable[[], object] = lambda: None
    ) -> bool:
        """Ask the record, for which a guest would wait after its pivot."""
        name, place = self._job.name, self._plan.target.place
        try:
            entry = self._hurried.read(records.owner_of(name)).entry(name)
        except errors.Unavailable:
            return False
        if not (entry and images.is_changing_to(entry, place)):
            raise self._failure('has been dropped by another host')
        return True

    def _note_hang(self, failure: object, *_: object) -> None:
        # Only recovery can resume a guest that may have pivoted.
        if failure and not self._work.move.paused:
            with contextlib.suppress(guest_domain.LibvirtFailed):
                self._work.hangs = self._domain.job(self._disk).exists()

    def _failure(self, what: str) -> transfer.CopyFailed:
        return transfer.CopyFailed(
            f'Cannot copy {self._job.name}: its new image {what}; see "ceph '
            'status" and "nova-serials replica events"'
        )
