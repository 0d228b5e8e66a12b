"""Giving the host a new secret, under running guests. Needs root.

The new secret is stored first, beside the old one, and new volumes get it from
then on. Each volume is then rekeyed under the locks of a move. Once none is
left, the new secret replaces the old one. The volumes themselves say how far
this has come, so a second run finishes what the first has left.
"""

import dataclasses
import os

from nova_serials import exceptions
from nova_serials.groups import errors
from nova_serials.groups import naming
from nova_serials.host import process
from nova_serials.host import retry
from nova_serials.host.locking import locks
from nova_serials.host.qemu import luks
from nova_serials.moves.drives import guest_domain
from nova_serials.moves.drives import mover as movers
from nova_serials.moves.hosts import journal
from nova_serials.replicas.record import inventory
from nova_serials.servers import unfilled
from nova_serials.volumes import keys
from nova_serials.volumes import layers
from nova_serials.volumes import overview
from nova_serials.volumes import rekeying

ROTATED = 'rotated'
#: It had the new secret already.
UNCHANGED = 'unchanged'
#: It still needs the old one.
WAITS = 'waits'


@dataclasses.dataclass(frozen=True)
class Outcome:
    name: str
    result: str
    reason: str | None = None


@dataclasses.dataclass(frozen=True)
class Report:
    outcomes: tuple[Outcome, ...] = ()
    #: The discarded copies that the old secret may still open.
    out_of_reach: tuple[str, ...] = ()
    #: Why there was nothing to do.
    needless: str | None = None

    @property
    def finished(self) -> bool:
        return all(each.result != WAITS for each in self.outcomes)


@process.as_host_error()
def rotate(mover: movers.Mover, new: keys.Secret | None = None) -> Report:
    """Go as far as is possible now.

    :param mover: its volumes include the groups that are not listed.
    :param new: in place of a random secret.
    """
    volumes = mover.volumes
    state_path, lock_path = volumes.groups.state_path, volumes.groups.lock_path
    if not process.is_installed(luks.TOOL):
        raise process.HostError(f'{luks.TOOL} is not installed; install it')
    refusal = errors.Busy('Another "secret rotate" is running; wait for it')
    with (
        locks.held(lock_path, locks.ROTATION, timeout=0, refusal=refusal),
        volumes.rekeying() as view,
    ):
        if keys.examine(state_path, overview.take(view)) is None:
            return Report(needless='This host has no secret yet')
        # After a reboot, only this tries the secret on a volume.
        layers.check_host_secret(view)
        secret = keys.begin_rotation(state_path, lock_path, new)
        if secret.previous is None:
            return Report(needless='This host has that secret already')
        report = Report()
        # A nova-compute that was not restarted after its upgrade still gives
        # new volumes the old secret. So look until there are no more.
        while report.finished and (names := _unseen(view, report)):
            more = (
                _outcome(mover, rekeying.Rekeying(view, name, secret))
                for name in names
            )
            report = Report((*report.outcomes, *more))
        report = Report(report.outcomes, tuple(rekeying.out_of_reach(view)))
        if report.finished:
            keys.end_rotation(state_path, lock_path)
        return report


def _unseen(view: inventory.Inventory, report: Report) -> list[str]:
    view.survey.outdate()
    rekeying.require_all_known(view)
    seen = {outcome.name for outcome in report.outcomes}
    return [name for name in rekeying.names(view) if name not in seen]


def _outcome(mover: movers.Mover, work: rekeying.Rekeying) -> Outcome:
    try:
        with process.as_host_error():
            # udev may take an idle volume's node away for a moment.
            changed = retry.call(lambda: _rekey(mover, work), OSError)
    except exceptions.Error as error:
        return Outcome(work.name, WAITS, str(error))
    return Outcome(work.name, ROTATED if changed else UNCHANGED)


def _rekey(mover: movers.Mover, work: rekeying.Rekeying) -> bool:
    """Tell whether there was anything to do."""

    def tell(device: str, passphrase: str) -> None:
        if owner:
            uri = mover.libvirt_uri
            guest_domain.change_secret(uri, owner, device, passphrase)

    owner = naming.owner_of(work.name)
    if not (is_done := work.is_done()):
        if owner:
            _refuse_backup(mover, owner)
        with mover.locked(work.name):
            if owner:
                _refuse_arrival(mover, owner)
            work.run(tell)
    work.destroy_retired()
    return not is_done


def _refuse_backup(mover: movers.Mover, owner: naming.Owner) -> None:
    """The server's lock would end it, and it may have run for hours."""
    lock_path = mover.volumes.groups.lock_path
    if locks.is_held(lock_path, locks.BACKUP.of(owner.instance)):
        raise errors.Busy(
            'Its server is being backed up or restored; wait for that'
        )


def _refuse_arrival(mover: movers.Mover, owner: naming.Owner) -> None:
    """What fills a new volume has its passphrase, and holds no lock."""
    home = os.path.join(mover.instances_path, owner.instance)
    if unfilled.has(home, [owner.volume]):
        raise errors.Busy(
            'Its server is being built; wait, or rebuild it if that broke off'
        )
    for entry in journal.of_all_hosts(mover.instances_path):
        if entry.server == owner.instance and not entry.resting:
            raise errors.Busy(
                f'The {entry.title} has not ended; wait, or see '
                '"nova-serials disk recover"'
            )
