"""Moving a volume to another drive of its group. Needs root."""

from collections.abc import Callable
from collections.abc import Iterator
import contextlib
import dataclasses
import functools
import logging
import os

from nova_serials import exceptions
from nova_serials.groups import errors
from nova_serials.groups import naming
from nova_serials.groups.pools import write_faults
from nova_serials.host import process
from nova_serials.host import retry
from nova_serials.moves.drives import copiers
from nova_serials.moves.drives import guest_domain
from nova_serials.moves.drives import recovery
from nova_serials.moves.drives import server_lock
from nova_serials.moves.move import Cancelled
from nova_serials.moves.move import Move
from nova_serials.replicas.record import inventory
from nova_serials.servers import backup_traces
from nova_serials.servers import disk_lists
from nova_serials.servers import links
from nova_serials.volumes import api
from nova_serials.volumes import overview
from nova_serials.volumes import relocation
from nova_serials.volumes import routes

LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Mover:
    volumes: api.Volumes
    instances_path: str
    libvirt_uri: str
    #: In bytes a second.
    rate: int | None = None
    show: copiers.Show = lambda doing, done, total: None

    def router(self) -> routes.Router:
        return routes.Router(self.volumes.overview())

    def move(
        self, name: str, leaving: str | None = None, to: str | None = None
    ) -> None:
        """``leaving`` and ``to`` are disks, or the ids of drives."""
        old, new = (d and self.volumes.drive(d).id for d in (leaving, to))
        self.follow(name, lambda router: router.to_move(name, old, new))

    def extend(self, name: str, size: int) -> overview.VolumeInfo:
        """Grow a volume, and first move what cannot grow where it is."""
        while True:
            try:
                return self.volumes.extend(name, size)
            except errors.NoSpace:
                if not self.follow(name, lambda r: r.to_grow(name, size)):
                    raise

    @process.as_host_error()
    def follow(
        self, name: str, choose: Callable[[routes.Router], routes.Route | None]
    ) -> bool:
        """Move a volume by the route that is chosen once it is locked."""
        return write_faults.elsewhere(lambda: self._follow(name, choose))

    def _follow(
        self, name: str, choose: Callable[[routes.Router], routes.Route | None]
    ) -> bool:
        with self.locked(name) as (view, is_wanted):
            route = choose(self.router())
            if route is None:
                return False
            with self.domain(name) as domain:
                self._take(view, route, domain, is_wanted)
        return True

    def _take(
        self,
        view: inventory.Inventory,
        route: routes.Route,
        domain: guest_domain.Domain | None,
        is_wanted: Callable[[], bool],
    ) -> None:
        def copier(job: copiers.Job) -> copiers.Copier:
            if isinstance(work, relocation.Mirror):
                return copiers.Rebuild(job, work)
            assert isinstance(work, relocation.Plain)
            if domain and live:
                return copiers.ToDrive(job, work, domain, live)
            return copiers.Idle(job, work, domain)

        live = None if route.order.mirror else self.live(route.name, domain)
        links_path = self.volumes.links_path
        link = links.other(links_path, live.source) if live else ''
        work = relocation.planned(view, route, link, self.libvirt_uri)
        reserve = functools.partial(work.reserve, route.order)
        self.run(work, route.part.size, reserve, copier, is_wanted)

    @contextlib.contextmanager
    def locked(
        self, name: str
    ) -> Iterator[tuple[inventory.Inventory, Callable[[], bool]]]:
        """Lock a volume and its server, and end any interrupted move.

        Also yield a way to learn that Nova wants the server.
        """
        with contextlib.ExitStack() as stack:
            owner = naming.owner_of(name)
            is_wanted = owner and stack.enter_context(
                server_lock.for_move(self.volumes, owner.instance)
            )
            view = stack.enter_context(
                self.volumes.relocating(name, server_lock.WAIT_SECONDS)
            )
            if interrupted := relocation.found(view, name):
                recovery.recover(self.volumes, interrupted)
            yield view, is_wanted or bool

    @contextlib.contextmanager
    def domain(self, name: str) -> Iterator[guest_domain.Domain | None]:
        """Yield None for an operator's own volume."""
        if not (owner := naming.owner_of(name)):
            yield None
            return
        disk_lists.require_present(self.instances_path, owner)
        uuid = owner.instance
        with guest_domain.connected(self.libvirt_uri, owner) as domain:
            # A live migration would write to it, and knows of no lock.
            if not (domain and domain.is_defined):
                raise errors.Busy(
                    f'libvirt has no definition of server {uuid}; wait if it '
                    'is arriving, or else hard reboot it'
                )
            home = os.path.join(self.instances_path, uuid)
            backup_traces.remove_nodes(home, domain._handle)
            yield domain

    def live(
        self, name: str, domain: guest_domain.Domain | None
    ) -> guest_domain.Disk | None:
        """Return the disk if QEMU is to copy it, or None if it is idle."""
        disk = domain.attached() if domain else None
        if not (domain and disk):
            if user := self.volumes.in_use(name):
                raise errors.in_use(name, user)
            return None
        saved = domain.disk(saved=True)
        # After a kill of QEMU, only a change in the saved XML shows a pivot.
        if disk.copy or not saved or saved.source != disk.source:
            raise errors.Busy(
                f'Something else is copying {name}, or has changed its '
                f'definition; wait, or hard reboot server {domain.uuid}'
            )
        return disk

    def run(
        self,
        work: relocation.Relocation,
        size: int,
        reserve: Callable[[copiers.Check], None],
        copier: Callable[[copiers.Job], copiers.Copier],
        is_wanted: Callable[[], bool],
    ) -> None:
        """Take every step of a move. The caller holds the locks."""
        name = work.move.name

        def watch() -> None:
            if work.is_cancelled or is_wanted():
                raise Cancelled(
                    f'The move of {name} was cancelled, since it or its '
                    'server is being deleted, stopped or changed'
                )

        move = Move(
            name,
            what='volume',
            journal=lambda state: work.note(state=state.value),
            watch=watch,
        )
        with move:
            self.show('Preparing', 0, size)
            move.reserve(self._reserved(work, lambda: reserve(move.check)))
            job = copiers.Job(self.volumes, name, size, self.rate, self.show)
            with job.held:
                copying = copier(job)
                move.copy(copying)
                move.verify()
                with move.switch():
                    copying.switch(move.check)
            with move.release():
                recovery.recover(self.volumes, work)

    @contextlib.contextmanager
    def _reserved(
        self, work: relocation.Relocation, reserve: Callable[[], None]
    ) -> Iterator[None]:
        def recover() -> None:
            if work.hangs:
                # This process would hang too, and could not even exit.
                raise errors.Unavailable('The new copy does not answer')
            # The journal may be ahead of what this process knows.
            if found := relocation.found(work.view, work.move.name):
                recovery.recover(self.volumes, found)

        try:
            reserve()
            yield
        except BaseException:
            try:
                retry.call(recover, guest_domain.LibvirtFailed, attempts=3)
            except (exceptions.Error, OSError) as error:
                LOG.error(
                    'The move has not ended; nova-compute or "nova-serials '
                    'group apply" will end it. %s',
                    error,
                )
            raise
