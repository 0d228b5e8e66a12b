"""The layers of a volume, and its life from its creation to its erase.

A volume is a stack of layers with the same verbs. ``Plain`` is one volume of
a group. ``Mirror`` is an md array over several of those. ``Shared`` is an
image that every host reaches. ``Encrypted`` is a qcow2 image with LUKS in any
of them. ``Volumes`` finds the stack for a name and calls its top, so no caller
knows which layers there are.

create
    Each layer says what it needs from a group, and the room for all of it is
    reserved in one step. Room that still has old data is zeroed first. Then
    the layers are completed from the bottom up: the array starts, and the
    header gets its key. A failure retires all that was made.
activate
    The volume gets its device, which a reboot takes away. This can be
    repeated, and returns the ``Access`` by which QEMU and its tools open it.
extend
    It grows, in use or not, and the new bytes read as zeros.
move
    A copy on another drive is filled, and takes the name over. See
    ``moves/move.py``.
retire
    It is marked on its drives, and can never be activated again. This is
    quick. A key is destroyed now, by the pool, because each replica and each
    copy has one too and can leave without its volume.
erase
    The eraser zeroes it later, and the room is free. Only a create that needs
    those very bytes waits for that.

A volume whose drive is missing or has failed is *lost*. It is never replaced
without an operator's word: ``recreate`` gives a blank one of the same name,
which is *unformatted* until its server next starts.
"""

import abc
from collections.abc import Callable
from collections.abc import Iterator
from collections.abc import Mapping
from collections.abc import Sequence
import contextlib
import dataclasses
import functools
import logging
import os

from nova_serials import exceptions
from nova_serials.flavors import encryption
from nova_serials.groups import api as groups_api
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups import spec as specs
from nova_serials.groups.pools import allocation
from nova_serials.groups.pools import lookup
from nova_serials.groups.pools.shared import finding
from nova_serials.groups.pools.shared import lifecycle as shared_life
from nova_serials.groups.pools.shared import pool as shared_pool
from nova_serials.groups.pools.shared import record as records
from nova_serials.host.devices import blockio
from nova_serials.host.qemu import qemu_images
from nova_serials.host.qemu.access import Access
from nova_serials.host.qemu.access import Kind
from nova_serials.replicas.operations import lifecycle
from nova_serials.replicas.operations import placing
from nova_serials.replicas.record import inventory
from nova_serials.volumes import group_keys
from nova_serials.volumes import keys
from nova_serials.volumes import overview

LOG = logging.getLogger(__name__)

#: Any file system has its header within so many bytes.
HEAD = 1 << 20


@dataclasses.dataclass(frozen=True)
class Creation:
    """How a layer makes a volume out of those of a group."""

    orders: list[specs.Order]
    #: Called once there is room for the orders, before any is made.
    begin: Callable[[], None]
    #: Gets the volumes by name, once they all are made.
    complete: Callable[[Mapping[str, model.Volume]], overview.VolumeInfo]


class Layer(abc.ABC):
    """The volume of one name."""

    def __init__(self, view: inventory.Inventory, name: str) -> None:
        naming.check(name)
        self.view = view
        self.name = name

    @abc.abstractmethod
    def creating(
        self, spec: specs.VolumeSpec
    ) -> contextlib.AbstractContextManager[Creation]:
        """Make a new volume. If the block fails, nothing of it stays."""

    @abc.abstractmethod
    def reuse(self, spec: specs.VolumeSpec) -> overview.VolumeInfo:
        """Activate the volume if it is as the spec says, or else refuse."""

    @abc.abstractmethod
    def activate(self) -> overview.VolumeInfo: ...

    @abc.abstractmethod
    def extend(self, size: int) -> overview.VolumeInfo: ...

    @abc.abstractmethod
    def in_use(self) -> str | None: ...

    @abc.abstractmethod
    def retire(self, drive: str | None = None) -> None: ...

    def access(self) -> Access:
        return self.activate().stored

    def starts_blank(self, access: Access) -> bool:
        with blockio.opened(access.place) as descriptor:
            return blockio.read(descriptor, 0, HEAD) == bytes(HEAD)

    def write_head(self, access: Access, head: bytes) -> None:
        """Store the first bytes of a new volume, or of its new copy."""
        with blockio.opened(access.place, os.O_RDWR) as descriptor:
            blockio.write(descriptor, 0, head)

    def prepare_copy(self, copy: Access, size: int) -> Access:
        """Let a new volume take what a guest sees of this one."""
        return copy

    def secret(self) -> keys.Secret:
        return keys.load(self.view.settings.groups.state_path)

    def check_secret(self) -> None:
        """Refuse, unless the secret is fit to protect a new key."""
        check_host_secret(self.view)

    def resume_writes(self) -> None:  # noqa: B027
        """Let writes end that the layer is holding back."""

    def require_new(self) -> None:
        if self.view.is_mirror(self.name) or lookup.find(
            self.view.survey, self.name
        ):
            raise errors.exists(self.name)


class Plain(Layer):
    @contextlib.contextmanager
    def creating(self, spec: specs.VolumeSpec) -> Iterator[Creation]:
        def complete(made: Mapping[str, model.Volume]) -> overview.VolumeInfo:
            return overview.VolumeInfo.of(made[self.name])

        def begin() -> None:
            # From here on, a volume of this name is ours to take back.
            undo.callback(_quietly, lambda: lookup.retire(drives, self.name))

        _refuse_parts(self.name)
        drives = self.view.survey
        with drives.names.holding([self.name]), contextlib.ExitStack() as undo:
            yield Creation([specs.Order(spec)], begin, complete)
            undo.pop_all()

    def reuse(self, spec: specs.VolumeSpec) -> overview.VolumeInfo:
        if spec.replicas:
            raise errors.Conflict(
                f'{self.name} already exists, without replicas; choose '
                'another name'
            )
        orders = [specs.Order(spec)]
        (volume,) = allocation.create(self.view.survey, orders)
        return overview.VolumeInfo.of(volume)

    def activate(self) -> overview.VolumeInfo:
        # Whoever can write a replica can forge its mirror's record.
        if naming.mirror_of(self.name):
            raise errors.InvalidRequest(f'{self.name} is a replica')
        (volume,) = lookup.activate(self.view.survey, [self.name])
        return overview.VolumeInfo.of(volume)

    def extend(self, size: int) -> overview.VolumeInfo:
        self._refuse_replica()
        volume = allocation.extend(self.view.survey, self.name, size)
        return overview.VolumeInfo.of(volume)

    def in_use(self) -> str | None:
        return lookup.in_use(self.view.survey, self.name)

    def retire(self, drive: str | None = None) -> None:
        self._refuse_replica()
        lookup.retire(self.view.survey, self.name, drive)

    def _refuse_replica(self) -> None:
        owner = naming.mirror_of(self.name)
        mirror = self.view.observe(owner) if owner else None
        if mirror and self.name in (r.volume for r in mirror.status.replicas):
            raise errors.InvalidRequest(
                f'{self.name} is a replica; name the volume {owner}, or use '
                '"nova-serials replica remove" and "replica delete"'
            )


class Mirror(Layer):
    @contextlib.contextmanager
    def creating(self, spec: specs.VolumeSpec) -> Iterator[Creation]:
        def begin() -> None:
            undo.callback(_quietly, work.discard)
            work.begin()

        with (
            lifecycle.blank(self.view, spec) as work,
            contextlib.ExitStack() as undo,
        ):
            yield Creation(
                placing.orders(work.record, list(work.record.states)),
                begin,
                lambda _: overview.VolumeInfo.of(work.complete()),
            )
            undo.pop_all()

    def reuse(self, spec: specs.VolumeSpec) -> overview.VolumeInfo:
        if not spec.replicas:
            raise _mirrored(self.name)
        return overview.VolumeInfo.of(lifecycle.reuse(self.view, spec))

    def activate(self) -> overview.VolumeInfo:
        return overview.VolumeInfo.of(lifecycle.activate(self.view, self.name))

    def extend(self, size: int) -> overview.VolumeInfo:
        return overview.VolumeInfo.of(
            lifecycle.extend(self.view, self.name, size)
        )

    def in_use(self) -> str | None:
        return lifecycle.in_use(self.view, self.name)

    def retire(self, drive: str | None = None) -> None:
        lifecycle.retire(self.view, self.name)

    def resume_writes(self) -> None:
        lifecycle.resume(self.view, self.name)


class Shared(Layer):
    """It asks no local group for room, and never takes the host's lock."""

    def __init__(
        self, view: inventory.Inventory, name: str, group: model.GroupSpec
    ) -> None:
        super().__init__(view, name)
        self._settings = view.settings.groups
        self.group = group

    def _pool(
        self,
    ) -> contextlib.AbstractContextManager[shared_pool.SharedPool]:
        return finding.opened(self._settings, self.group)

    @contextlib.contextmanager
    def creating(self, spec: specs.VolumeSpec) -> Iterator[Creation]:
        def complete(_: object) -> overview.VolumeInfo:
            finding.note(self._settings, self.name, self.group)
            undo.callback(_quietly, lambda: self._drop(is_new))
            shared_life.add(pool, new)
            made = shared_life.make(pool, new)
            return overview.VolumeInfo.of_shared(made, pool.cluster())

        def is_new(entry: records.Entry) -> bool:
            return entry.image == new.image

        _refuse_parts(self.name)
        with (
            self.view.survey.names.holding([self.name]),
            self._pool() as pool,
            contextlib.ExitStack() as undo,
        ):
            new = shared_life.planned(pool, spec)
            yield Creation([], lambda: None, complete)
            undo.pop_all()

    def reuse(self, spec: specs.VolumeSpec) -> overview.VolumeInfo:
        with self._pool() as pool:
            entry = shared_life.get(pool, self.name)
            if (
                (entry.group.lower(), entry.size)
                != (spec.group.lower(), spec.size)
                or spec.replicas not in (None, entry.image.copies)
                or spec.exclusive
            ):
                raise errors.Conflict(
                    f'{self.name} already exists, with '
                    f'{model.format_size(entry.size)} in pool '
                    f'{entry.image.pool} of group {entry.group}; choose '
                    'another name'
                )
            if entry.state == records.FILLING:
                shared_life.make(pool, entry)
        return self.activate()

    def activate(self) -> overview.VolumeInfo:
        with self._pool() as pool:
            entry = shared_life.activate(pool, self.name)
            return overview.VolumeInfo.of_shared(entry, pool.cluster())

    def extend(self, size: int) -> overview.VolumeInfo:
        with self._pool() as pool:
            entry = shared_life.extend(pool, self.name, size)
            return overview.VolumeInfo.of_shared(entry, pool.cluster())

    def in_use(self) -> str | None:
        with self._pool() as pool:
            image = shared_life.get(pool, self.name).image
            return shared_life.user_of(pool, image)

    def starts_blank(self, access: Access) -> bool:
        """It is never lost, and so never recreated."""
        return False

    def write_head(self, access: Access, head: bytes) -> None:
        with (
            self._pool() as pool,
            shared_life.writing(pool, self.name) as entry,
        ):
            images = {image.place: image for image in entry.images}
            if access.place not in images:
                raise entry.elsewhere()
            pool.write(images[access.place], head)

    def secret(self) -> keys.Secret:
        return group_keys.load(self._settings, self.group)

    def check_secret(self) -> None:
        group_keys.checked(self._settings, self.group, choose=True)

    def retire(self, drive: str | None = None) -> None:
        """Leaving a host removes nothing."""
        self._drop(lambda entry: entry.is_held_by(self._settings.host))

    def _drop(self, test: Callable[[records.Entry], bool]) -> None:
        with self._pool() as pool:
            shared_life.retire_if(pool, self.name, test)
        finding.forget(self._settings, self.name)


class Encrypted(Layer):
    """A qcow2 container with LUKS, in a volume of any other layer.

    QEMU opens it, so its device is that of the volume below.
    """

    def __init__(self, below: Layer) -> None:
        super().__init__(below.view, below.name)
        self._below = below

    @contextlib.contextmanager
    def creating(self, spec: specs.VolumeSpec) -> Iterator[Creation]:
        def complete(made: Mapping[str, model.Volume]) -> overview.VolumeInfo:
            volume = creation.complete(made)
            self._give_key(volume.stored, spec.size)
            return volume

        self._below.check_secret()
        with self._below.creating(spec.stored) as creation:
            yield dataclasses.replace(creation, complete=complete)

    def reuse(self, spec: specs.VolumeSpec) -> overview.VolumeInfo:
        return self._below.reuse(spec.stored)

    def activate(self) -> overview.VolumeInfo:
        return self._below.activate()

    def access(self) -> Access:
        return keys.inside(self._below.access(), self.name)

    def starts_blank(self, access: Access) -> bool:
        if not access.unformatted:
            return False
        # A record from a backup does not know that a guest has had it.
        with contextlib.suppress(exceptions.Error):
            secret = self._own_secret(access)
            with qemu_images.opened(access, secret.passphrase) as image:
                return not qemu_images.holds_data(image)
        # A kill has left it half made.
        self._below.check_secret()
        self._give_key(access, access.size)
        return True

    def prepare_copy(self, copy: Access, size: int) -> Access:
        self._below.check_secret()
        # libvirt has one passphrase for a disk and its copy.
        return self._give_key(copy, size, self._own_secret(self.access()))

    def _own_secret(self, access: Access) -> keys.Secret:
        secret = self._below.secret()
        return (secret.previous and secret.opening(access)) or secret

    def _give_key(
        self, stored: Access, size: int, secret: keys.Secret | None = None
    ) -> Access:
        access = keys.inside(dataclasses.replace(stored, size=size), self.name)
        # A rotation may have begun while this volume waited for zeros.
        with keys.unchanging(self.view.settings.groups.lock_path):
            secret = secret or self._below.secret()
            self._below.write_head(access, secret.new_head(access))
        return access

    def extend(self, size: int) -> overview.VolumeInfo:
        """Grow the volume below. The image follows in QEMU, or at a start."""
        if size > encryption.MAX_SIZE:
            raise errors.InvalidRequest(
                f'An encrypted disk has {encryption.MAX_SIZE >> 40} TiB at '
                'most; give a smaller size'
            )
        specs.refuse_shrinking(self.name, self.activate().size, size)
        return self._below.extend(encryption.stored_size(size))

    def in_use(self) -> str | None:
        return self._below.in_use()

    def retire(self, drive: str | None = None) -> None:
        self._below.retire(drive)

    def resume_writes(self) -> None:
        self._below.resume_writes()


# The volumes of one create share a view, and so one check.
@functools.lru_cache(maxsize=1)
def check_host_secret(view: inventory.Inventory) -> None:
    """Prove the host's secret, or make it for its first such volume."""
    if not view.settings.groups.unlisted:
        every = dataclasses.replace(view.settings.groups, unlisted=True)
        settings = dataclasses.replace(view.settings, groups=every)
        view = inventory.Inventory(settings, view.survey.known)
    found = overview.take(view)
    others = keys.present(found)
    # After a reboot there may be no device on which to try the secret.
    for other in () if any(v.device for v in others) else others:
        with contextlib.suppress(exceptions.Error, OSError):
            of(view, other.name).activate()
            view.survey.outdate()
            found = overview.take(view)
            break
    state_path = view.settings.groups.state_path
    with keys.unchanging(view.settings.groups.lock_path):
        secret = keys.examine(state_path, found) or keys.make(state_path)
        secret.note_in_use()


def for_new(view: inventory.Inventory, spec: specs.VolumeSpec) -> Layer:
    if group := view.settings.groups.shared_group(spec.group):
        return _topmost(Shared(view, spec.name, group))
    return _topmost((Mirror if spec.replicas else Plain)(view, spec.name))


def of(view: inventory.Inventory, name: str) -> Layer:
    """Return the layer that has a volume, or ``Plain`` if none has."""
    if group := shared_group_of(view, name):
        return _topmost(Shared(view, name, group))
    return here(view, name)


def secret_of(view: inventory.Inventory, name: str) -> keys.Secret:
    """Return the secret that is to open an encrypted volume."""
    settings = view.settings.groups
    if group := shared_group_of(view, name):
        return group_keys.load(settings, group)
    return keys.load(settings.state_path)


def shared_group_of(
    view: inventory.Inventory, name: str
) -> model.GroupSpec | None:
    settings = view.settings.groups
    if not settings.shared:
        return None
    if group := finding.noted(settings, name):
        return group
    return None if _is_local(view, name) else finding.search(settings, name)


def _is_local(view: inventory.Inventory, name: str) -> bool:
    def has(groups: Sequence[model.Group]) -> bool:
        volumes = (volume for group in groups for volume in group.volumes)
        return any(
            v.name == name and v.state != model.ERASING for v in volumes
        )

    # Each of these tests may cost more than the one before it.
    return (
        has(view.survey.found)
        or view.is_mirror(name)
        or has(view.survey.groups)
    )


def here(view: inventory.Inventory, name: str) -> Layer:
    """Do the same, but ask no shared group for what this host never took."""
    naming.check(name)
    if group := finding.noted(view.settings.groups, name):
        return _topmost(Shared(view, name, group))
    known = (v for group in view.survey.found for v in group.volumes)
    if not view.has_record(name) and any(
        volume.name == name and volume.state != model.ERASING
        for volume in known
    ):
        return _topmost(Plain(view, name))
    return _topmost((Mirror if view.is_mirror(name) else Plain)(view, name))


def _topmost(layer: Layer) -> Layer:
    return Encrypted(layer) if naming.is_encrypted(layer.name) else layer


def presumed(groups: groups_api.DiskGroups, spec: specs.VolumeSpec) -> Access:
    """Describe a volume that cannot be activated now, by the groups file.

    A device has no place. That of a file is its directory.
    """
    kind, place = Kind.BLOCK, ''
    with contextlib.suppress(exceptions.Error):
        for group in groups.settings().groups:
            if group.places and group.name.lower() == spec.group.lower():
                kind, place = Kind.FILE, group.places[0]
    stored = Access(spec.name, spec.size, kind, place)
    return keys.inside(stored, spec.name) if spec.encrypted else stored


def parts_of(view: inventory.Inventory, name: str) -> list[str]:
    """Return the names under which a volume has room in the groups."""
    every = (v.name for group in view.survey.groups for v in group.volumes)
    return sorted({v for v in every if name in (v, naming.mirror_of(v))})


def _quietly(undo: Callable[[], None]) -> None:
    """The failure that led here is the one to report."""
    try:
        undo()
    except errors.NotFound:
        pass
    except (exceptions.Error, OSError) as error:
        LOG.error('A volume stays behind: %s', error)


def _refuse_parts(name: str) -> None:
    if naming.mirror_of(name):
        raise _mirrored(name)
    if naming.original_of(name):
        raise errors.InvalidRequest(
            f'{name} is the name of a copy in a move; choose another'
        )


def _mirrored(name: str) -> errors.Conflict:
    return errors.Conflict(
        f'The name {name} belongs to a mirrored volume; pass --replicas, or '
        'choose another'
    )
