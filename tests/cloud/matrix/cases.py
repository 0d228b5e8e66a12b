"""The states at which a move is held, and where it may end."""

import dataclasses

SOURCE, DESTINATION = 'host1', 'host2'
BOTH = (SOURCE, DESTINATION)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    #: The host whose nova-compute waits, and its point in ``holding.py``.
    holder: str
    point: str
    #: The hosts that have a QEMU for the server at that point.
    qemu: tuple[str, ...] = ()
    #: The hosts on which the server may end.
    ends: tuple[str, ...] = BOTH
    #: Where the move leads.
    target: str = DESTINATION
    #: An action on the finished resize, which is the one that is held.
    then: str | None = None
    running: bool = True
    #: The hold ends just before the fault, which meets QEMU's copy.
    in_flight: bool = False

    @property
    def is_live(self):
        return self.name.startswith('live')


_OLD, _NEW = (SOURCE,), (DESTINATION,)
CASES = (
    Case('cold_reserved', SOURCE, 'reserved', _OLD),
    Case('cold_copying', SOURCE, 'after-blockCopy', _OLD),
    Case('cold_paused', SOURCE, 'pivoting', _OLD),
    Case('cold_pivoted', SOURCE, 'before-destroy', _OLD),
    Case('cold_verified', SOURCE, 'verified'),
    Case('cold_committed', DESTINATION, 'before-finish_resize', (), _NEW),
    Case('cold_switched', DESTINATION, 'switched', (), _NEW),
    Case('cold_started', DESTINATION, 'after-finish_migration', _NEW, _NEW),
    Case('cold_stopped', SOURCE, 'copying', running=False),
    Case('cold_one_host', SOURCE, 'verified', (), _OLD, target=SOURCE),
    Case(
        *('cold_confirm', SOURCE, 'before-confirm_migration', (), _NEW),
        then='confirmResize',
    ),
    Case(
        *('cold_revert_leaving', DESTINATION, 'before-cleanup', (), _OLD),
        then='revertResize',
    ),
    Case(
        *('cold_revert_back', SOURCE, 'before-finish_revert_migration'),
        ends=_OLD,
        then='revertResize',
    ),
    Case(
        'live_reserved',
        *(SOURCE, 'after-_do_pre_live_migration_from_source', _OLD),
    ),
    Case('live_copying', SOURCE, 'before-migrateToURI3', BOTH, in_flight=True),
    # libvirt has finished, and Nova does not know.
    Case('live_verified', SOURCE, 'verified', _NEW, _NEW),
    Case(
        'live_switched',
        *(DESTINATION, 'before-post_live_migration_at_destination'),
        *(_NEW, _NEW),
    ),
)
