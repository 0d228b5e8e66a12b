"""Recovery: ending a volume's move, from any state in its journal.

A move that succeeds, fails, is cancelled or was killed ends by these same
steps. Each can be repeated.
"""

from collections.abc import Collection
from collections.abc import Sequence
import logging

from nova_serials import exceptions
from nova_serials.groups import errors
from nova_serials.groups import naming
from nova_serials.groups.pools import journal
from nova_serials.moves.drives import guest_domain
from nova_serials.moves.move import State
from nova_serials.servers import links
from nova_serials.volumes import api
from nova_serials.volumes import gate
from nova_serials.volumes import relocation

LOG = logging.getLogger(__name__)

# A slow target must still take the requests that are open.
_ABORT_SECONDS = 30


class NeedsReboot(exceptions.Error):
    """The move can end only once QEMU has stopped."""


def is_decided(move: journal.Move) -> bool:
    """Tell whether the journal alone says which copy is current."""
    return (
        not move.link or move.switched or move.state == State.ABANDONED.value
    )


def recover(volumes: api.Volumes, work: relocation.Relocation) -> None:
    owner = naming.owner_of(work.move.name)
    trouble = None
    if owner and isinstance(work, relocation.Switched):
        if work.move.link:
            uri = work.move.libvirt_uri
            with guest_domain.connected(uri, owner) as domain:
                is_gone = _cancel(domain, work, seconds=0)
                _decide(work, domain)
                trouble = _resume_guest(work, domain)
                is_gone = is_gone or _cancel(domain, work, _ABORT_SECONDS)
            if not is_gone:
                raise errors.Unavailable(
                    f'The guest runs on, but QEMU still waits for the copy of '
                    f'{work.move.name}; look for a hung drive or OSD'
                )
        # First, or a link could come to lead to another tenant's volume.
        links.restore(volumes, work.move.name)
    if owner and trouble:
        raise NeedsReboot(
            f'The data of volume {work.move.name} is safe, but {trouble}; '
            f'hard reboot server {owner.instance}'
        )
    work.end()


def _decide(
    work: relocation.Switched, domain: guest_domain.Domain | None
) -> None:
    """Record which copy is current."""
    if is_decided(work.move):
        return
    # Until the guest resumes after a pivot, both copies hold the same data.
    pivoted = domain and _has_pivoted(domain, work.move)
    if (
        domain
        and pivoted
        and work.move.target
        and (domain.is_running or work.has_copy)
    ):
        with work.switching(work.move.paused) as switch:
            switch()
    else:
        # On its source, the guest need not wait for the journal or for Ceph.
        if domain and work.move.paused and not pivoted:
            domain.resume()
        work.decide_for_source()


def _resume_guest(
    work: relocation.Switched, domain: guest_domain.Domain | None
) -> str | None:
    """Undo the move's pause if that is safe. Say why QEMU must restart."""
    move = work.move
    trouble = None
    if domain and (disk := domain.attached()):
        seen = disk.source == move.link
        on_copy = seen or bool(move.target and domain.writes_to(move.link))
        if on_copy and not move.switched:
            return 'its new copy was lost during the switch'
        if on_copy and not seen:
            trouble = 'libvirt has missed its move'
        try:
            if seen:
                domain.restore_filter()
        except guest_domain.LibvirtFailed as error:
            trouble = str(error)
        if move.paused:
            domain.resume()
    work.note(paused=False)
    return trouble


def _cancel(
    domain: guest_domain.Domain | None,
    work: relocation.Switched,
    seconds: float,
) -> bool:
    """Tell whether the job is gone. Either way, it cannot pivot any more."""
    disk = domain.attached() if domain else None
    if not (domain and disk) or disk.copy not in (None, work.move.link):
        return True
    return domain.job(disk).cancel(seconds, work.copy_answers)


def _has_pivoted(domain: guest_domain.Domain, move: journal.Move) -> bool:
    # Once QEMU is gone, this is the saved XML, which a pivot changes too.
    disk = domain.disk()
    if disk is None or disk.source == move.link:
        return disk is not None
    # If libvirtd was dead at the pivot, both of its XMLs name the source.
    may_have = disk.active and move.state == State.VERIFIED.value
    return may_have and domain.writes_to(move.link)


def recover_named(volumes: api.Volumes, name: str, seconds: float) -> None:
    """End a volume's move, if it has one and no process is at it."""
    with volumes.relocating(name, seconds) as view:
        if work := relocation.found(view, name):
            recover(volumes, work)
            LOG.warning(
                'Ended the interrupted move of volume %s. "nova-serials '
                'volume list --long" shows where it is',
                name,
            )


@gate.privileged
def recover_interrupted(
    volumes: api.Volumes, skipped: Collection[str] = ()
) -> Sequence[tuple[str, str]]:
    """End the moves of killed processes. Return which failed, and why."""
    failures = []
    for move in volumes.moves():
        try:
            if move.name not in skipped:
                recover_named(volumes, move.name, seconds=0)
        except relocation.Moving:
            continue
        except (exceptions.Error, OSError) as error:
            failures.append((move.name, str(error)))
    return failures
