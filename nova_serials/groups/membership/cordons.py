"""Closing a drive to new volumes, and opening it again."""

from nova_serials.groups import errors
from nova_serials.groups.membership import recovery
from nova_serials.groups.pools import kinds
from nova_serials.groups.pools import write_faults
from nova_serials.groups.reading import progress
from nova_serials.groups.reading import survey


def cordon(view: survey.Survey, name: str, cordoned: bool) -> None:
    with view.locked():
        group, drive = view.drive(name)
        if (drive.problem and not drive.failing) or not group.adopted:
            raise errors.Unavailable(
                f'{group.words.member.capitalize()} {drive.where or drive.id} '
                f'{drive.problem or "is not adopted yet"}, so it cannot be '
                'marked; it takes no new volumes as it is'
            )
        if drive.failing and not cordoned:
            raise write_faults.WriteFailed.of(drive)
        if drive.cordoned == cordoned:
            return
        try:
            kinds.pool(view, group).cordon(drive, cordoned)
        except write_faults.WriteFailed:
            if not cordoned:
                raise
            view.amend(lambda record: record.with_cordon(drive.id))
        else:
            view.amend(lambda record: record.with_cordon(drive.id, False))


def retest(view: survey.Survey, name: str) -> None:
    """Use a failing drive again, if it takes a write. A cordon stays."""
    with view.locked():
        group, drive = view.drive(name)
        if not drive.disk:
            raise errors.Unavailable(
                f'{drive.where or drive.id} {drive.problem}, '
                'so it cannot be tested; see "nova-serials group show"'
            )
        readable = [each for each in group.drives if each.disk]
        # Changes to its old metadata could come to outrank the newest.
        if (
            group.pooled
            and len(readable) < len(group.drives)
            and all(each.failing for each in readable)
        ):
            raise errors.Unavailable(
                f'{drive.disk} may have an old list of the volumes of group '
                f'{group.name}; bring the missing drive back first'
            )
        pool = kinds.pool(view, group)
        if not pool.takes_writes(drive):
            view.note_failing(group, drive.id)
            raise errors.Unavailable(
                f'Drive {drive.disk} still fails writes; check its cable and '
                'the kernel log, or drain it and release it'
            )
        view.amend(lambda record: record.with_failing(drive.id, False))
        view.read()
        # This also brings a pool's metadata on the drive up to date.
        pool.cordon(drive, drive.cordoned)
        view.amend(lambda record: record.with_cordon(drive.id, False))
    progress.note_retired(view.settings.lock_path)
    recovery.catch_up(view)
