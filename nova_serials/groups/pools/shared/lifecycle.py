"""The life of a volume in a shared pool.

An image is in the record before it is made, and stays there until after it is
removed. So a kill at any step leaves nothing that no record names, and only
an image that a record names is ever removed.

Whatever writes to a volume is first connected, then noted in the record, and
only then writes. So wherever a host freezes, the next one that takes the
volume fences the writer, or the writer learns that the volume has left.
"""

from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Iterator
from collections.abc import Mapping
import contextlib
import dataclasses
import logging
import secrets
import time

from nova_serials import exceptions
from nova_serials.flavors import encryption
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups import spec as specs
from nova_serials.groups.pools import audit
from nova_serials.groups.pools.shared import pool as pools
from nova_serials.groups.pools.shared import record as records
from nova_serials.groups.reading import progress
from nova_serials.host import retry
from nova_serials.host.locking import locks

LOG = logging.getLogger(__name__)

_SWAP_SECONDS = 60


def change(
    pool: pools.SharedPool, owner: str, edit: pools.Edit
) -> records.Record:
    """Change a record by compare-and-swap. This always writes.

    Each image that the edit drops from a volume is retired in the same step.
    """
    old = new = records.Record(owner)

    def attempt() -> bool:
        nonlocal old, new
        old = pool.read(owner)
        new = edit(old).retiring(old, pool.settings.host, time.time())
        new = dataclasses.replace(new, stamp=secrets.token_hex(8))
        return pool.swap(old, new)

    if not retry.until(attempt, _SWAP_SECONDS):
        raise errors.Busy(
            f'Other hosts keep changing group {pool.spec.name}; try again'
        )
    images = {each.image for each in old.retired}
    retired = [r for r in new.retired if r.image not in images]
    for each in retired:
        try:
            _destroy_key(pool, each, new)
        except exceptions.Error as error:
            LOG.warning(
                'The key of %s is NOT destroyed, and stays until its image '
                'is removed: %s',
                *(each.volume, error),
            )
    if retired:
        progress.note_retired(pool.settings.lock_path)
    return new


def get(pool: pools.SharedPool, name: str) -> records.Entry:
    return _entry_in(pool.read(records.owner_of(name)), name)


def update(
    pool: pools.SharedPool,
    name: str,
    edit: Callable[[records.Entry], records.Entry],
) -> records.Entry:
    """Do as ``change`` does, for one volume."""
    owner = records.owner_of(name)
    record = change(pool, owner, lambda r: r.having(edit(_entry_in(r, name))))
    return _entry_in(record, name)


def _entry_in(record: records.Record, name: str) -> records.Entry:
    if entry := record.entry(name):
        return entry
    raise errors.VolumeNotFound(
        f'There is no volume {name}; "nova-serials volume list" shows those '
        'that there are'
    )


@contextlib.contextmanager
def writing(
    pool: pools.SharedPool, name: str, any_host: bool = False
) -> Iterator[records.Entry]:
    """Let this connection write to a volume that no other host holds."""

    def noted(entry: records.Entry) -> records.Entry:
        if not any_host:
            entry.require_not_elsewhere(pool.settings.host)
        return entry.written_by(own)

    own = [pool.address()]
    yield update(pool, name, noted)
    # Not after a failure: a write that timed out may still be on its way.
    forget_writers(pool, name, own)


def note_tool(pool: pools.SharedPool, name: str, place: str) -> list[str]:
    """Let the tool that has an image open write, and return its address."""
    found: list[str] = []

    def noted(entry: records.Entry) -> records.Entry:
        # What a tool has planned is wrong once another host's guest has run.
        if naming.owner_of(name) and entry.host != pool.settings.host:
            raise entry.elsewhere()
        found[:] = sorted(pool.users(entry.image))
        if entry.image.place != place or not found:
            raise errors.Busy(f'Volume {name} has just changed; try again')
        return entry.written_by(found)

    update(pool, name, noted)
    return found


def forget_writers(
    pool: pools.SharedPool, name: str, addresses: Collection[str]
) -> None:
    # One that stays is only fenced in vain.
    with contextlib.suppress(exceptions.Error):
        update(pool, name, lambda entry: entry.without_writers(addresses))


def planned(pool: pools.SharedPool, spec: specs.VolumeSpec) -> records.Entry:
    """Return the entry of a new volume, or say why there can be none."""
    if spec.exclusive:
        raise errors.not_whole_drives(pool.spec.name, pool.spec.policy)
    place = model.place_for(pool.spec.name, pool.places(), spec.replicas)
    entry = records.Entry(
        spec.name,
        pool.spec.name,
        spec.size,
        records.Image.new(spec.name, place.name, place.copies),
        paid=0,
        host=pool.settings.host,
    )
    paid = entry.used if naming.owner_of(spec.name) else 0
    return dataclasses.replace(entry, paid=paid)


def add(pool: pools.SharedPool, entry: records.Entry) -> None:
    """Reserve a new volume's room."""

    def adding(record: records.Record) -> records.Record:
        if record.entry(entry.name):
            raise errors.exists(entry.name)
        return record.having(entry)

    change(pool, records.owner_of(entry.name), adding)


def make(pool: pools.SharedPool, entry: records.Entry) -> records.Entry:
    """Give a new volume its image. Nobody fills an operator's own."""
    pool.make(entry.image, entry.size)
    state = records.FILLING if naming.owner_of(entry.name) else records.CURRENT

    def made(record: records.Record) -> records.Record:
        now = record.entry(entry.name)
        if now and now.image == entry.image:
            return record.having(dataclasses.replace(now, state=state))
        # It may have been retired and reclaimed before it was made.
        before = records.Record(record.owner, (entry,))
        return record.retiring(before, entry.host, time.time())

    record = change(pool, records.owner_of(entry.name), made)
    LOG.info('Volume %s has %d bytes', entry.name, entry.size)
    return _entry_in(record, entry.name)


def activate(pool: pools.SharedPool, name: str) -> records.Entry:
    """Check a volume's image, and finish a growth that a kill broke off."""
    entry = get(pool, name)
    size = pool.size_of(entry.image)
    if size is None:
        raise errors.Unavailable(
            f'Volume {name} has no image {entry.image.place}: its creation '
            'broke off, or the image was removed; restore it, or delete the '
            'volume'
        )
    if size < entry.size:
        # The host that holds it does this itself.
        with (
            contextlib.suppress(errors.HeldElsewhere),
            writing(pool, name) as now,
        ):
            pool.grow(now.image, now.size)
    return entry


def extend(pool: pools.SharedPool, name: str, size: int) -> records.Entry:
    def grown(entry: records.Entry) -> records.Entry:
        entry.require_not_elsewhere(pool.settings.host)
        specs.refuse_shrinking(name, entry.size, size)
        _refuse_change(entry)
        return dataclasses.replace(entry, size=size)

    update(pool, name, grown)
    return activate(pool, name)


def _refuse_change(entry: records.Entry) -> None:
    if entry.change:
        raise errors.Busy(
            f'{entry.change.host} is changing the copies of {entry.name}; '
            'wait until that has ended'
        )


def take_over(
    pool: pools.SharedPool, seen: records.Entry, fence: bool = True
) -> records.Entry:
    name = seen.name
    host = pool.settings.host

    def taken(entry: records.Entry) -> records.Entry:
        if entry.is_held_by(host):
            return entry
        if entry.term != seen.term:
            raise entry.elsewhere()
        # If that host notes another QEMU meanwhile, this is done again.
        if fence and entry.held:
            found = {a for image in entry.images for a in pool.clients(image)}
            # These must not be the clients of a host that took it meanwhile.
            if (now := get(pool, name)).term != seen.term:
                raise now.elsewhere()
            pool.fence(entry.images, found.union(entry.addresses))
            LOG.warning('Fenced %s off volume %s', entry.host, name)
        pool.fence(entry.images, entry.writers)
        return entry.taken_by(host).without_writers(entry.writers)

    entry = get(pool, name)
    if not entry.is_held_by(host):
        entry = update(pool, name, taken)
    if entry.rolling_back:
        roll_back(pool, name, entry.snapshot)
    return entry


def let_go(pool: pools.SharedPool, name: str) -> None:
    def left(entry: records.Entry) -> records.Entry:
        if entry.host != pool.settings.host:
            return entry
        return dataclasses.replace(entry, held=False, addresses=())

    update(pool, name, left)


def note_clients(pool: pools.SharedPool, name: str) -> None:
    def noted(entry: records.Entry) -> records.Entry:
        if not entry.is_held_by(pool.settings.host):
            raise entry.elsewhere()
        return entry.opened_by(sorted(pool.clients(entry.image)))

    update(pool, name, noted)


def keep_snapshot(pool: pools.SharedPool, name: str, tag: str) -> None:
    def tagged(entry: records.Entry) -> records.Entry:
        if tag:
            _refuse_change(entry)
        return dataclasses.replace(entry, snapshot=tag)

    with writing(pool, name, any_host=not tag) as entry:
        if not tag and entry.is_held_elsewhere(pool.settings.host):
            _drop_ended_snapshot(pool, name)
            return
        # The record names a snapshot for as long as there may be one.
        if tag:
            entry = update(pool, name, tagged)
        pool.keep_snapshot(entry.image, tag)
        if not tag:
            update(pool, name, tagged)


def _drop_ended_snapshot(pool: pools.SharedPool, name: str) -> None:
    """A host that has been left may be late, and meet a later move's."""

    def dropped(now: records.Entry) -> records.Entry:
        is_same = now.snapshot == entry.snapshot
        return dataclasses.replace(now, snapshot='') if is_same else now

    record = pool.read(records.owner_of(name))
    entry = _entry_in(record, name)
    if entry.snapshot not in ('', record.move):
        pool.drop_snapshot(entry.image, entry.snapshot)
        update(pool, name, dropped)


def roll_back(pool: pools.SharedPool, name: str, tag: str) -> bool:
    def marking(begun: bool, size: int) -> None:
        def edit(now: records.Entry) -> records.Entry:
            now.require_not_elsewhere(pool.settings.host)
            return dataclasses.replace(now, rolling_back=begun, size=size)

        update(pool, name, edit)

    with writing(pool, name) as entry:
        if entry.snapshot != tag:
            return False
        _require_closed(pool, name, entry.image)
        # If this host dies, the next one that takes the volume finishes it.
        marking(True, entry.size)
        found = pool.roll_back(entry.image, tag)
        marking(False, pool.size_of(entry.image) or entry.size)
        return found


def user_of(pool: pools.SharedPool, image: records.Image) -> str | None:
    users = ', '.join(sorted(pool.users(image)))
    return f'open at {users}' if users else None


def _require_closed(
    pool: pools.SharedPool, name: str, image: records.Image
) -> None:
    if user := user_of(pool, image):
        raise errors.in_use(name, user)


def _destroy_key(
    pool: pools.SharedPool,
    retired: records.Retired,
    record: records.Record,
) -> None:
    if naming.is_encrypted(retired.volume) and pool.size_of(retired.image):
        _require_closed(pool, retired.volume, retired.image)
        if pool.zero(retired.image, encryption.KEY_AREA):
            _log(pool, retired, record, audit.Method.KEY)


def _log(
    pool: pools.SharedPool,
    retired: records.Retired,
    record: records.Record,
    method: audit.Method,
) -> None:
    is_old = record.entry(retired.volume) is not None
    where = (pool.spec.name, retired.volume, retired.image.place)
    audit.note_image(pool.settings, *where, method, is_old)


def reclaim(pool: pools.SharedPool, retired: records.Retired) -> None:
    """Remove a retired image. That may be slow, and ``Busy`` is likely."""
    lock = locks.REMOVAL.of(retired.image.place)
    with locks.held(pool.settings.lock_path, lock):
        _reclaim(pool, retired)


def _reclaim(pool: pools.SharedPool, retired: records.Retired) -> None:
    owner, host = records.owner_of(retired.volume), pool.settings.host

    def putting(*new: records.Retired) -> pools.Edit:
        def edit(record: records.Record) -> records.Record:
            left = [r for r in record.retired if r.image != retired.image]
            if new and retired not in record.retired:
                raise errors.in_use(retired.volume, 'being removed elsewhere')
            return dataclasses.replace(record, retired=(*left, *new))

        return edit

    _require_closed(pool, retired.volume, retired.image)
    if retired.host != host:
        mine = dataclasses.replace(retired, host=host, since=time.time())
        change(pool, owner, putting(mine))
    # A frozen client could wake, and write objects that nothing would remove.
    image = retired.image
    pool.fence([image], pool.clients(image) - pool.users(image))
    record = pool.read(owner)
    _destroy_key(pool, retired, record)
    pool.remove(retired.image)
    _log(pool, retired, record, audit.Method.IMAGE)
    change(pool, owner, putting())


def marked(
    record: records.Record, states: Mapping[str, str | None], host: str
) -> records.Record:
    """Give volumes their new states. One that gets None is retired."""
    gains = records.CURRENT in states.values()
    for entry in record.entries:
        if entry.name in states or (gains and entry.state == records.CURRENT):
            entry.require_not_elsewhere(host)
    changed = (
        dataclasses.replace(_entry_in(record, name), state=state)
        for name, state in states.items()
        if state
    )
    return record.having(*changed).without(
        [name for name, state in states.items() if not state]
    )


def retire_if(
    pool: pools.SharedPool, name: str, test: Callable[[records.Entry], bool]
) -> records.Record:
    def edit(record: records.Record) -> records.Record:
        entry = record.entry(name)
        return record.without([name]) if entry and test(entry) else record

    return change(pool, records.owner_of(name), edit)


def delete(pool: pools.SharedPool, name: str, wait: bool) -> None:
    """Retire a volume that nothing has open, on an operator's word."""

    def may_go(entry: records.Entry) -> bool:
        entry.require_not_elsewhere(pool.settings.host)
        _require_closed(pool, name, entry.image)
        return True

    left = retire_if(pool, name, may_go).retired
    for retired in left if wait else ():
        if retired.volume == name:
            reclaim(pool, retired)
