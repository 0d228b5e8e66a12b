"""``Volumes.shared``: what only a volume that every host reaches can do.

It is created, activated, extended and retired as any other, by ``Volumes``.
Any host may activate it. But ``Volumes.retire`` passes it by unless this host
holds it, so the cleanup of a host that a server has left removes nothing.

Each call raises ``Unavailable`` if the group does not answer in time, and can
be repeated.
"""

from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Iterator
from collections.abc import Sequence
import contextlib
import functools

from oslo_config import cfg

from nova_serials.groups import api as groups_api
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups.pools.shared import finding
from nova_serials.groups.pools.shared import lifecycle
from nova_serials.groups.pools.shared import pool as pools
from nova_serials.groups.pools.shared import record as records
from nova_serials.groups.pools.shared import upkeep
from nova_serials.host import retry
from nova_serials.host.qemu.access import Access
from nova_serials.volumes import gate

# Ceph counts a killed client as a user of its images for half a minute.
_WATCH_SECONDS = 45


def until_closed(is_closed: Callable[[], object]) -> bool:
    """Wait while a killed client could be the cause, and tell if it was."""
    return retry.until(is_closed, _WATCH_SECONDS, longest_pause=3)


class SharedVolumes:
    def __init__(
        self,
        config: cfg.ConfigOpts,
        groups: groups_api.DiskGroups | None = None,
    ) -> None:
        self._groups = groups or groups_api.DiskGroups(config, None, True)

    @property
    def groups(self) -> tuple[model.GroupSpec, ...]:
        """By the groups file alone."""
        return self._groups.settings().shared if self._groups.enabled else ()

    def is_shared(self, group: str) -> bool:
        return any(s.name.lower() == group.lower() for s in self.groups)

    def pool(
        self, group: str, hurried: bool = False
    ) -> contextlib.AbstractContextManager[pools.SharedPool]:
        """Open a group for ``lifecycle``. Only root can."""
        settings = self._groups.settings()
        if spec := settings.shared_group(group):
            return finding.opened(settings, spec, hurried)
        raise errors.GroupNotFound(
            f'This host has no shared disk group {group}; check the groups '
            'file and its nodeLabel'
        )

    def pool_of(
        self, name: str
    ) -> contextlib.AbstractContextManager[pools.SharedPool]:
        """Open the group that has a volume."""
        return self.pool(finding.group_of(self._groups.settings(), name).name)

    def _pools(
        self, groups: Collection[str] | None
    ) -> Iterator[pools.SharedPool]:
        for spec in self.groups:
            if groups is None or spec.name.lower() in map(str.lower, groups):
                with self.pool(spec.name) as pool:
                    yield pool

    @gate.privileged
    def of_server(
        self, instance: str, groups: Collection[str] | None = None
    ) -> Sequence[records.Entry]:
        """Return a server's volumes in every state, whichever host has them.

        :param groups: ask only these. Those that are local are passed by, so
            a server on local groups alone waits for no shared one.
        """
        owner = records.of_server(instance)
        return [e for p in self._pools(groups) for e in p.read(owner).entries]

    @gate.privileged
    def stalled(self, entries: Collection[records.Entry]) -> str | None:
        """Say why a guest would wait for these volumes, if that is known.

        An image may open though a part of its pool does not answer.
        """
        for group, place in {(e.group, e.image.pool) for e in entries}:
            if cause := self.stall_of(group, place):
                return cause
        return None

    def stall_of(self, group: str, place: str) -> str | None:
        with (
            contextlib.suppress(errors.Unavailable),
            self.pool(group, hurried=True) as pool,
        ):
            return pool.stalled(place)
        return None

    @gate.privileged
    def everything(self, group: str) -> Sequence[records.Record]:
        """Return the whole cloud's. This is for an operator's command."""
        with self.pool(group) as pool:
            return pool.of_host(None)

    @gate.privileged
    def mark(
        self,
        current: Collection[str] = (),
        kept: Collection[str] = (),
        retired: Collection[str] = (),
    ) -> None:
        """Change the states of volumes.

        ``HeldElsewhere`` is raised if another host holds one of them. It is
        also raised if one is to become current beside one that another holds.

        Those of one server in one group change in one step. A group that
        gains a current volume goes last. What is retired may be gone already,
        and is removed in the background once nothing has it open.
        """
        settings = self._groups.settings()
        states = dict.fromkeys(kept, records.KEPT)
        states |= dict.fromkeys(current, records.CURRENT)
        steps: dict[tuple[str, str], list[str]] = {}
        for name in (*retired, *states):
            try:
                group = finding.group_of(settings, name).name
            except errors.VolumeNotFound:
                if name in states:
                    raise
            else:
                key = (group, records.owner_of(name))
                steps[key] = [*steps.pop(key, ()), name]
        for (group, owner), names in steps.items():
            wanted = {name: states.get(name) for name in names}
            with self.pool(group) as pool:
                edit = functools.partial(
                    lifecycle.marked, states=wanted, host=settings.host
                )
                lifecycle.change(pool, owner, edit)
        for name in retired:
            finding.forget(settings, name)

    @gate.privileged
    def swap(self, old: records.Entry, new: records.Entry) -> bool:
        """Replace an entry, unless it has changed since it was read."""
        with self.pool(old.group) as pool:
            stored = lifecycle.update(
                pool, old.name, lambda now: new if now == old else now
            )
        return stored == new

    @gate.privileged
    def take_over(
        self, seen: Collection[records.Entry], fence: bool = True
    ) -> None:
        """Let this host hold volumes. Call it before each start of a guest.

        If another host has not let go, its QEMU is first fenced for good,
        with all else that has the images open. A change of copies that it was
        making is dropped.

        :param seen: read them first, and then check that the server is this
            host's. If a host has taken one since, ``HeldElsewhere`` is raised.
            So a host that was frozen meanwhile cannot take it back.
        :param fence: False only at the end of a live migration, when this
            host's QEMU has the images open and the other has handed over.
        """
        for entry in seen:
            with self.pool(entry.group) as pool:
                finding.note(pool.settings, entry.name, pool.spec)
                lifecycle.take_over(pool, entry, fence)

    @gate.privileged
    def let_go(self, names: Collection[str]) -> None:
        """Say that no QEMU of this host will write them again.

        Those that another host has taken, or that are gone, are passed by.
        """
        for name in names:
            with contextlib.suppress(errors.VolumeNotFound):
                self._each([name], lifecycle.let_go)

    @gate.privileged
    def note_clients(self, names: Collection[str]) -> None:
        """Record the addresses of the QEMU that has just opened them.

        A frozen QEMU soon leaves no other trace by which to fence it. If this
        host does not hold them, ``HeldElsewhere`` is raised: end that QEMU.
        """
        self._each(names, lifecycle.note_clients)

    @contextlib.contextmanager
    def tool_writing(self, access: Access) -> Iterator[None]:
        """Enter it once a tool has a volume open, and before that writes."""
        addresses = self._note_tool(access.name, access.place)
        yield
        self._forget_tool(access.name, addresses)

    @gate.privileged
    def _note_tool(self, name: str, place: str) -> Sequence[str]:
        with self.pool_of(name) as pool:
            return lifecycle.note_tool(pool, name, place)

    @gate.privileged
    def _forget_tool(self, name: str, addresses: Collection[str]) -> None:
        with self.pool_of(name) as pool:
            lifecycle.forget_writers(pool, name, addresses)

    @gate.privileged
    def snapshot(self, names: Collection[str], tag: str) -> None:
        """Take a snapshot, unless it is there. One of another tag goes."""
        self._each(names, functools.partial(lifecycle.keep_snapshot, tag=tag))

    @gate.privileged
    def roll_back(self, names: Collection[str], tag: str) -> None:
        """Restore the bytes and sizes of those that have such a snapshot.

        It stays. While a volume is open, ``Busy`` is raised.
        """
        self._each(names, functools.partial(lifecycle.roll_back, tag=tag))

    def drop_snapshot(self, names: Collection[str]) -> None:
        self.snapshot(names, '')

    def _each(
        self,
        names: Collection[str],
        action: Callable[[pools.SharedPool, str], object],
    ) -> None:
        with contextlib.ExitStack() as stack:
            pool = functools.cache(lambda g: stack.enter_context(self.pool(g)))
            for name in names:
                spec = finding.group_of(self._groups.settings(), name)
                action(pool(spec.name), name)

    @gate.privileged
    def reclaim(self, group: str) -> int:
        """Remove the retired images that are due, and count those still open.

        This takes as long as the images are large.
        """
        with self.pool(group) as pool:
            return upkeep.reclaim(pool)

    def delete(self, group: str, name: str, wait: bool) -> None:
        with self.pool(group) as pool:
            lifecycle.delete(pool, name, wait)
            finding.forget(pool.settings, name)

    def refuse(self, name: str) -> None:
        """Refuse a shared volume of this host to a command about drives."""
        if spec := finding.noted(self._groups.settings(), name):
            raise errors.has_no_drives(f'Volume {name}', spec.name)
