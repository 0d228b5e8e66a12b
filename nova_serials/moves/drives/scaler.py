"""What the ``replica`` commands do to a shared volume. Needs root.

A pool has a fixed number of copies. So one copy more or fewer is a move to
another pool of the group, after which the old image stays.
"""

from collections.abc import Callable
from collections.abc import Iterator
from collections.abc import Sequence
import contextlib
import dataclasses
import functools
import logging
import os
import time

from nova_serials import exceptions
from nova_serials.groups import errors as groups_errors
from nova_serials.groups import model as groups_model
from nova_serials.groups import naming
from nova_serials.groups.pools.shared import lifecycle
from nova_serials.groups.pools.shared import record as records
from nova_serials.groups.reading import names
from nova_serials.host import process
from nova_serials.host.locking import locks
from nova_serials.moves.drives import copiers
from nova_serials.moves.drives import guest_domain
from nova_serials.moves.drives import mover as movers
from nova_serials.moves.drives import pool_copiers
from nova_serials.moves.drives import recovery
from nova_serials.moves.move import State
from nova_serials.replicas.rules import edits
from nova_serials.replicas.rules import errors
from nova_serials.replicas.rules import images
from nova_serials.replicas.rules import model
from nova_serials.servers import open_moves
from nova_serials.volumes import api
from nova_serials.volumes import relocation

LOG = logging.getLogger(__name__)

_CANCEL_SECONDS = 150
# Nova keeps it in a server's directory for as long as it is rescued.
_RESCUED = 'unrescue.xml'


def described(
    volumes: api.Volumes, entries: Sequence[records.Entry]
) -> list[model.ReplicaSet]:
    @functools.cache
    def healthy(group: str, place: str) -> int:
        try:
            with volumes.shared.pool(group, hurried=True) as pool:
                return pool.fewest_copies(place)
        except groups_errors.Unavailable as error:
            # Only Ceph's manager knows, and the record does without it.
            LOG.warning('No copy in %s counts as healthy. %s', place, error)
            return 0

    return [
        images.describe(e, healthy(e.group, e.image.pool)) for e in entries
    ]


def describe(volumes: api.Volumes, name: str) -> model.ReplicaSet:
    """Any host can."""
    with volumes.shared.pool_of(name) as pool:
        return described(volumes, [lifecycle.get(pool, name)])[0]


@dataclasses.dataclass(frozen=True)
class Scaler:
    """It has the verbs of ``ReplicaSets``. Each returns when it is done."""

    _mover: movers.Mover

    @property
    def _volumes(self) -> api.Volumes:
        return self._mover.volumes

    def advance(self, name: str) -> model.ReplicaSet:
        return describe(self._volumes, name)

    def apply(self, name: str, edit: model.Edit) -> model.ReplicaSet:
        return self._change(name, lambda _: edit)

    def add(self, name: str, drive: str | None = None) -> model.ReplicaSet:
        return self._change(name, edits.addition, drive)

    def remove(self, name: str, replica: str | None) -> model.ReplicaSet:
        return self._change(name, lambda s: edits.addition(s, -1), replica)

    def remove_failed(self, name: str) -> model.ReplicaSet:
        with self._editing(name):
            raise images.no_ids(name)

    def cancel_add(self, name: str) -> model.ReplicaSet:
        """End a change in either direction, whichever process is at it."""
        volumes = self._volumes
        was_here = any(move.name == name for move in volumes.moves())
        flags = names.Names(volumes.groups.lock_path)
        # This much needs no answer from Ceph.
        with (
            flags.flagging(locks.CANCELLED, [name]),
            volumes.relocating(name, _CANCEL_SECONDS),
        ):
            pass
        with self._editing(name), self._mover.locked(name) as (view, _):
            entry = self._entry(name)
            images.require_here(entry, self._host)
            if entry.change:
                # This host's journal does not know how far it has come.
                place, uri = entry.change.image.place, self._mover.libvirt_uri
                work = relocation.Shared.to(view, name, place, uri)
                work.note(state=State.VERIFIED.value, target=place)
                recovery.recover(volumes, work)
            elif not was_here:
                raise errors.Refused(f'No change of {name} is under way')
        return self.advance(name)

    def delete_replica(self, name: str, replica: str | None) -> None:
        """Remove the old images. Any host can."""
        with self._editing(name, replica):
            old = self._entry(name).old
            self._update(name, images.without_old)
        with self._volumes.shared.pool_of(name) as pool:
            for retired in pool.read(records.owner_of(name)).retired:
                try:
                    if retired.image in old:
                        lifecycle.reclaim(pool, retired)
                except groups_errors.Busy as error:
                    LOG.warning('nova-compute will remove it later: %s', error)

    @property
    def _host(self) -> str:
        return self._volumes.groups.settings().host

    def _entry(self, name: str) -> records.Entry:
        with self._volumes.shared.pool_of(name) as pool:
            return lifecycle.get(pool, name)

    def _update(
        self, name: str, edit: Callable[..., records.Entry], *args: object
    ) -> None:
        with self._volumes.shared.pool_of(name) as pool:
            lifecycle.update(pool, name, lambda e: edit(e, *args, time.time()))

    @contextlib.contextmanager
    def _editing(self, name: str, chosen: str | None = None) -> Iterator[None]:
        """Record a refusal as an event.

        :param chosen: a replica or a drive, which cannot be chosen here.
        """
        try:
            with process.as_host_error():
                if chosen is not None:
                    raise images.no_ids(name)
                yield
        except exceptions.Error as error:
            with contextlib.suppress(exceptions.Error):
                self._update(name, images.refused, error)
            raise

    def _change(
        self,
        name: str,
        wanted: Callable[[model.ReplicaSet], model.Edit],
        chosen: str | None = None,
    ) -> model.ReplicaSet:
        with self._editing(name, chosen):
            with contextlib.suppress(relocation.Moving):
                recovery.recover_named(self._volumes, name, seconds=0)
            entry = self._entry(name)
            before = images.describe(entry)
            edit = wanted(before)
            # Again in the step that records it, which may wait for locks.
            images.check(entry, edit, self._host)
            if edit.spec != before.spec:
                self._move(name, edit)
        return self.advance(name)

    def _move(self, name: str, edit: model.Edit) -> None:
        def copier(job: copiers.Job) -> copiers.Copier:
            if domain and live:
                return pool_copiers.ToPool(job, work, domain, live, plan)
            return pool_copiers.Idle(job, work, plan)

        mover = self._mover
        with contextlib.ExitStack() as stack:
            view, is_wanted = stack.enter_context(mover.locked(name))
            self._require_staying(name)
            domain = stack.enter_context(mover.domain(name))
            live = mover.live(name, domain)
            plan = self._plan(name, edit)
            if domain:
                _require_plain_state(domain, live, plan.entry)
            place = plan.target.place
            work = relocation.Shared.to(view, name, place, mover.libvirt_uri)
            mover.run(
                work,
                plan.entry.guest_size,
                lambda check: work.begin(plan.target, edit),
                copier,
                is_wanted,
            )

    def _plan(self, name: str, edit: model.Edit) -> pool_copiers.Plan:
        with self._volumes.shared.pool_of(name) as pool:
            entry = lifecycle.get(pool, name)
            images.check(entry, edit, self._host)
            place = groups_model.place_for(
                entry.group, pool.places(), edit.spec.desired
            )
            target = records.Image.new(name, place.name, place.copies)
            plan = pool_copiers.Plan(entry, target)
            plan.require_clean(pool)
        return plan

    def _require_staying(self, name: str) -> None:
        if not (owner := naming.owner_of(name)):
            return
        path, uuid = self._mover.instances_path, owner.instance
        if uuid in open_moves.servers(path):
            raise errors.Refused(
                f'Server {uuid} is migrating or being resized; wait for that, '
                'or confirm it'
            )
        if os.path.exists(os.path.join(path, uuid, _RESCUED)):
            raise errors.Refused(f'Server {uuid} is rescued; unrescue it')


def _require_plain_state(
    domain: guest_domain.Domain,
    live: guest_domain.Disk | None,
    entry: records.Entry,
) -> None:
    if domain.is_suspended:
        raise errors.Refused(f'Server {domain.uuid} is suspended; resume it')
    if live and live.source != entry.image.place:
        raise errors.Refused(
            f'Server {domain.uuid} has {live.source} open, and its current '
            f'image is {entry.image.place}; hard reboot it'
        )
