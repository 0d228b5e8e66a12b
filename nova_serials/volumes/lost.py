"""Discarding lost volumes, plain or mirrored."""

from collections.abc import Callable

from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups import spec as specs
from nova_serials.groups.membership import recovery
from nova_serials.groups.ownership import drive_record
from nova_serials.groups.pools import lookup
from nova_serials.replicas.operations import lifecycle
from nova_serials.replicas.operations import placing
from nova_serials.replicas.operations import reconciler
from nova_serials.replicas.record import inventory
from nova_serials.volumes import layers
from nova_serials.volumes import overview as overviews


def discard(view: inventory.Inventory, name: str) -> specs.VolumeSpec:
    """Clear the way for a lost volume's successor, and return its spec."""
    naming.check(name)
    drives = view.survey
    if not view.is_mirror(name):
        with drives.names.holding([name]), drives.locked():
            spec = _spec(view, name)
            orders = [specs.Order(spec.stored)]
            recovery.make_way(drives, spec, [name], orders)
        return spec
    drives.outdate()
    _spec(view, name)
    with lifecycle.opened(view, name) as work:
        # md keeps its last replica open, however dead that is.
        reconciler.stop(work.record, 'stop using it first')
        with drives.locked():
            spec = _spec(view, name)
            ids = [placing.new_id() for _ in range(spec.replicas or 1)]
            parts = layers.parts_of(view, name)
            orders = placing.orders(work.record, ids)
            recovery.make_way(drives, spec, parts, orders)
        work.discard()
    return spec


def _spec(view: inventory.Inventory, name: str) -> specs.VolumeSpec:
    named = [v for v in overviews.take(view).volumes if v.name == name]
    for volume in named:
        if volume.state not in (model.LOST, model.STALE, model.ERASING):
            raise errors.InvalidRequest(
                f'Volume {name} is not lost, but {volume.state}; nothing was '
                'changed'
            )
    for volume in named:
        if volume.state == model.LOST:
            return specs.VolumeSpec(
                name,
                volume.group,
                volume.size,
                volume.exclusive,
                volume.replicas,
            )
    raise lookup.not_found(view.survey, name)


def forget(view: inventory.Inventory, name: str) -> bool:
    """Drop what is left of a deleted volume's past; tell if there was any."""

    def change(record: drive_record.Record) -> drive_record.Record:
        return record.formatted(name).unwanted(
            lambda old: name in (old, naming.mirror_of(old))
        )

    drives = view.survey
    if change(drives.record) == drives.record:
        return False
    with drives.locked():
        drives.amend(change)
    recovery.retire_unwanted(drives)
    return True


def release(view: inventory.Inventory, act: Callable[[], None]) -> None:
    """Have the mirrors let go of missing drives, around a release."""
    for mirror in view.observe_all():
        if mirror.device and not all(r.disk for r in mirror.status.replicas):
            lifecycle.advance(view, mirror.name)
    act()
    view.survey.outdate()
    for mirror in view.observe_all():
        view.drop_released(mirror)
