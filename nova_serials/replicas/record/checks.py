"""The host's file of a set's last check, and what that check means now."""

from collections.abc import Sequence
import dataclasses
import logging

from nova_serials.groups import errors
from nova_serials.groups import model as groups_model
from nova_serials.host import documents
from nova_serials.replicas.record import copies
from nova_serials.replicas.rules import model

LOG = logging.getLogger(__name__)

_VERSION = 1


@dataclasses.dataclass(frozen=True)
class _File:
    uid: str
    checks: tuple[model.Check, ...]


def _files(state_path: str) -> copies.HostFiles:
    return copies.HostFiles(state_path, '.check')


def load_all(state_path: str, record: model.ReplicaSet) -> list[model.Check]:
    """Return the checks that are kept, the newest last."""
    if not (data := _files(state_path).read(record.name)):
        return []
    try:
        kept = documents.decode(data, _File, [_VERSION])
    except documents.UnknownVersion as version:
        raise errors.Unavailable(
            f'The last check of {record.name} is in format {version}; upgrade '
            'nova-serials'
        ) from None
    except documents.Damaged:
        LOG.warning(
            'The file of the last check of %s is damaged, so its result is '
            'unknown; run "nova-serials replica check %s"',
            *(record.name, record.name),
        )
        return []
    return list(kept.checks) if kept.uid == record.uid else []


def load(state_path: str, record: model.ReplicaSet) -> model.Check | None:
    """Return the newest check, finished or not."""
    return next(reversed(load_all(state_path, record)), None)


def is_unresolved(
    kept: Sequence[model.Check], record: model.ReplicaSet
) -> bool:
    """Tell whether the operator has yet to resolve a check's differences."""
    serving = {
        replica.id
        for replica in record.status.replicas
        if replica.state not in (model.FAILED, model.REMOVED)
    }
    for check in kept:
        left = [camp for camp in check.camps if serving.intersection(camp)]
        if len(left) > 1 and not check.swap:
            return True
    return False


def save(
    state_path: str, record: model.ReplicaSet, check: model.Check
) -> None:
    """The last result holds until a new check has ended."""
    earlier = [
        c
        for c in load_all(state_path, record)
        if c.finished or (len(c.camps) > 1 and c.started != check.started)
    ]
    kept = _File(record.uid, (check,) if check.finished else (*earlier, check))
    data = documents.encode(_VERSION, vars(kept))
    _files(state_path).write(record.name, data)


def forget(state_path: str, name: str) -> None:
    _files(state_path).remove(name)


def told(check: model.Check) -> str:
    """Say what a check has found, and what to do."""
    if not check.differing:
        return f'The {len(check.replicas)} replicas are equal'
    size = groups_model.format_size(check.differing)
    found = f'The replicas differ in {size}, first at byte {check.first}'
    if not check.is_harmful:
        return f'{found}. That is harmless in swap'
    if check.unreadable and (check.swap or len(check.camps) == 1):
        return (
            f'{found}. {", ".join(check.unreadable)} cannot read that; add a '
            'replica, then remove what cannot read'
        )
    if check.suspects:
        odd = f'The others agree against {", ".join(check.suspects)}'
    else:
        odd = 'Nothing shows which one is right'
    return f'{found}. {odd}. Name the one to drop with "replica remove"'
