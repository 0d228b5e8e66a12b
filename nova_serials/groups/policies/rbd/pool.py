"""A Ceph group's images, and the fencing of their clients."""

from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Iterator
from collections.abc import Mapping
from collections.abc import Sequence
import contextlib
import dataclasses
import functools
import re
from typing import Any
from typing import TypeVar

from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups.policies.rbd import catalog
from nova_serials.groups.policies.rbd import client as clients
from nova_serials.groups.policies.rbd import copying
from nova_serials.groups.policies.rbd import entry as entries
from nova_serials.groups.policies.rbd import offer
from nova_serials.groups.policies.rbd import removing
from nova_serials.groups.pools.shared import pool as pools
from nova_serials.groups.pools.shared import record as records
from nova_serials.host.qemu.access import Cluster

_T = TypeVar('_T')

_FEATURES = (
    'LAYERING',
    'EXCLUSIVE_LOCK',
    'OBJECT_MAP',
    'FAST_DIFF',
    'DEEP_FLATTEN',
)
# A placement group is "peered" below its pool's min_size.
_STALLED = ('peered', 'down', 'incomplete')
_SNAPSHOT = 'resize-'
_MONITOR = re.compile(r'\[?(.+?)\]?:([0-9]+)/[0-9]+')


class RbdPool(pools.SharedPool):
    def __init__(
        self, settings: model.Settings, spec: model.GroupSpec, hurried: bool
    ) -> None:
        super().__init__(settings, spec, hurried)
        self._client = clients.Client(settings, spec.name, hurried)

    @classmethod
    def spec_in(
        cls, entry: Mapping[str, Any], spec: model.GroupSpec
    ) -> model.GroupSpec:
        return entries.read(entry, spec)

    def close(self) -> None:
        self._client.close()

    def places(self) -> tuple[model.Place, ...]:
        self._places = self._described()
        user = self.settings.cluster.user
        return tuple(
            offer.closed(place, user)
            if place.copies and self._client.is_refused(place.name)
            else place
            for place in self._places
        )

    def _described(self) -> tuple[model.Place, ...]:
        ask = self._client.ask
        found = ask('osd pool ls', detail='detail')
        rules, wide = ask('osd crush rule dump'), set(offer.WIDE)
        # The whole map is large.
        if offer.choices(rules) - wide - {'osd'}:
            wide = offer.wide_among(ask('osd crush dump')['types'])
        fsid = self._client.rados.get_fsid()
        novas = self.settings.novas_pool
        return offer.places(self.spec.pools, novas, fsid, found, rules, wide)

    @functools.cached_property
    def _places(self) -> tuple[model.Place, ...]:
        return self._described()

    @functools.cached_property
    def _catalog(self) -> catalog.Catalog:
        return catalog.Catalog(self._client, self.spec, self._places)

    def cluster(self) -> Cluster:
        listed = self._client.ask('mon dump')['mons']
        found = (_MONITOR.fullmatch(monitor['addr']) for monitor in listed)
        monitors = tuple((each[1], int(each[2])) for each in found if each)
        return dataclasses.replace(self.settings.cluster, monitors=monitors)

    def address(self) -> str:
        return str(self._client.call(self._client.rados.get_addrs))

    def _placement_groups(self, pool: str) -> Any:
        # The monitors pass this on, so the user needs no cap for the manager.
        found = self._client.ask('pg ls-by-pool', vital=False, poolstr=pool)
        return found.get('pg_stats', ())

    def unclean(self, pool: str) -> str | None:
        return offer.unclean(self._placement_groups(pool))

    def stalled(self, pool: str) -> str | None:
        found = self._client.ask(
            'pg ls-by-pool', vital=False, poolstr=pool, states=_STALLED
        )
        if count := len(found.get('pg_stats', ())):
            return (
                f"Ceph's pool {pool} has {count} placement groups with too "
                'few copies to answer; see "ceph status"'
            )
        return None

    def fewest_copies(self, pool: str) -> int:
        return offer.fewest_copies(self._placement_groups(pool))

    def read(self, owner: str) -> records.Record:
        return self._catalog.read(owner)

    def swap(self, old: records.Record, new: records.Record) -> bool:
        return self._catalog.swap(old, new)

    def totals(self) -> records.Totals:
        return self._catalog.totals()

    def of_host(self, host: str | None) -> Sequence[records.Record]:
        return self._catalog.of_host(host)

    def with_retired(self) -> Sequence[records.Record]:
        return self._catalog.with_retired()

    def note(self, key: str, value: str | None = None) -> str | None:
        return self._catalog.note(key, value)

    def secure_records(self) -> None:
        self._catalog.move_to_most_copies(attended=True)

    @contextlib.contextmanager
    def _opened(
        self, image: records.Image, read_only: bool = False
    ) -> Iterator[Any]:
        """Only a writer counts among an image's users."""
        rbd = clients.module('rbd')

        def open_in(context: Any) -> Any:
            try:
                return rbd.Image(context, image.name, read_only=read_only)
            except rbd.ImageNotFound:
                raise errors.VolumeNotFound(
                    f'Ceph has no image {image.place}; restore it, or delete '
                    'its volume'
                ) from None

        opened = self._client.in_pool(image.pool, open_in)
        try:
            yield opened
        finally:
            self._client.call(opened.close, image.pool)

    def _with(
        self,
        image: records.Image,
        action: Callable[[Any], _T],
        read_only: bool = False,
    ) -> _T:
        with self._opened(image, read_only) as opened:
            return self._client.call(lambda: action(opened), image.pool)

    def _look(
        self, image: records.Image, look: Callable[[Any], _T], missing: _T
    ) -> _T:
        try:
            return self._with(image, look, read_only=True)
        except errors.VolumeNotFound:
            return missing

    def make(self, image: records.Image, size: int) -> None:
        rbd = clients.module('rbd')
        features = sum(getattr(rbd, f'RBD_FEATURE_{f}') for f in _FEATURES)

        def create(context: Any) -> None:
            removing.prepare(context)
            # A kill may have left a part of it.
            removing.remove(context, image.name)
            rbd.RBD().create(
                context,
                image.name,
                size,
                old_format=False,
                features=features,
                # ceph.conf may name a pool for data, with other copies.
                data_pool=image.pool,
            )

        if self.size_of(image) is None:
            self._catalog.sign(image.pool)
            self._client.in_pool(image.pool, create)

    def size_of(self, image: records.Image) -> int | None:
        return self._look(image, lambda opened: opened.size(), None)

    def grow(self, image: records.Image, size: int) -> None:
        def resize(opened: Any) -> None:
            if opened.size() < size:
                opened.resize(size, allow_shrink=False)

        self._with(image, resize)

    def write(self, image: records.Image, data: bytes) -> None:
        def store(opened: Any) -> None:
            opened.write(data.rstrip(b'\0'), 0)
            opened.flush()

        self._with(image, store)

    @contextlib.contextmanager
    def exclusive(self, image: records.Image) -> Iterator[None]:
        mode = clients.module('rbd').RBD_LOCK_MODE_EXCLUSIVE
        with self._opened(image) as opened:
            # A lock that is taken in this way is not handed over on request.
            self._client.call(lambda: opened.lock_acquire(mode), image.pool)
            yield

    def copy(
        self,
        source: records.Image,
        target: records.Image,
        on_step: Callable[[int], object],
    ) -> None:
        with (
            self._opened(source, read_only=True) as old,
            self._opened(target) as new,
        ):
            size = self._client.call(old.size)
            for start in range(0, size, copying.STEP):
                end = min(start + copying.STEP, size)
                self._client.call(
                    functools.partial(copying.copy, old, new, start, end)
                )
                on_step(end)

    def sparsify(
        self, image: records.Image, on_step: Callable[[int], object]
    ) -> None:
        facts = self._with(image, lambda opened: opened.stat(), read_only=True)
        for start in range(0, facts['size'], copying.STEP):
            end = min(start + copying.STEP, facts['size'])
            step = functools.partial(copying.sparsify, facts, start, end)
            self._client.in_pool(image.pool, step)
            on_step(end)

    def zero(self, image: records.Image, size: int) -> bool:
        def discard(opened: Any) -> bool:
            had_data = any(opened.read(0, 512))
            _remove_snapshots(opened)
            opened.write_zeroes(0, min(size, opened.size()))
            opened.flush()
            return had_data

        return self._with(image, discard)

    def remove(self, image: records.Image) -> None:
        if self._look(image, lambda opened: [*opened.list_snaps()], []):
            self._with(image, _remove_snapshots)
        self._client.in_pool(
            image.pool, lambda context: removing.remove(context, image.name)
        )

    def users(self, image: records.Image) -> set[str]:
        return self._look(image, _watchers, set())

    def clients(self, image: records.Image) -> set[str]:
        def every(opened: Any) -> set[str]:
            return _watchers(opened) | {lock[2] for lock in _locks(opened)}

        return self._look(image, every, set())

    def fence(
        self, images: Collection[records.Image], addresses: Collection[str]
    ) -> None:
        if not addresses:
            return
        for address in addresses:
            self._client.ask(
                'osd blocklist',
                blocklistop='add',
                addr=address,
                expire=float(clients.FENCE_SECONDS),
            )
        # Whoever connects from now on has a map with these, and makes each
        # OSD catch up before it serves a request.
        self._client.call(self._client.rados.wait_for_latest_osdmap)
        # If QEMU broke such a lock, it would cut the fence down to one hour.
        for image in images:
            held: list[tuple[str, str, str]] = self._look(image, _locks, [])
            for client, cookie, address in held:
                if address in addresses:
                    self._with(image, _breaking(client, cookie))

    def keep_snapshot(self, image: records.Image, tag: str) -> None:
        wanted = {_SNAPSHOT + tag} if tag else set()

        def keep(opened: Any) -> None:
            ours = {n for n in _snapshots(opened) if n.startswith(_SNAPSHOT)}
            for name in ours - wanted:
                opened.remove_snap(name)
            for name in wanted - ours:
                opened.create_snap(name)

        self._with(image, keep)

    def drop_snapshot(self, image: records.Image, tag: str) -> None:
        def drop(opened: Any) -> None:
            if _SNAPSHOT + tag in _snapshots(opened):
                opened.remove_snap(_SNAPSHOT + tag)

        self._with(image, drop)

    def roll_back(self, image: records.Image, tag: str) -> bool:
        def restore(opened: Any) -> bool:
            if found := _SNAPSHOT + tag in _snapshots(opened):
                opened.rollback_to_snap(_SNAPSHOT + tag)
            return found

        return self._with(image, restore)


def _snapshots(opened: Any) -> list[str]:
    return [snapshot['name'] for snapshot in opened.list_snaps()]


def _remove_snapshots(opened: Any) -> None:
    for name in _snapshots(opened):
        opened.remove_snap(name)


def _watchers(opened: Any) -> set[str]:
    return {watcher['addr'] for watcher in opened.watchers_list()}


def _locks(opened: Any) -> list[tuple[str, str, str]]:
    """Return the client, the cookie and the address of each."""
    found = opened.list_lockers()
    return list(found['lockers']) if found else []


def _breaking(client: str, cookie: str) -> Callable[[Any], None]:
    def run(opened: Any) -> None:
        with contextlib.suppress(clients.module('rbd').ImageNotFound):
            opened.break_lock(client, cookie)

    return run
