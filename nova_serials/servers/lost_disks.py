"""Which servers have lost a disk, and what an operator does about it."""

from collections.abc import Iterable
import os

from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups import naming
from nova_serials.groups.reading import survey
from nova_serials.identity import names
from nova_serials.servers import disk_lists
from nova_serials.volumes import api
from nova_serials.volumes import overview as overviews


def describe(volume: str, overview: overviews.Overview) -> str:
    """Name a lost volume as its user knows it, with the fix."""
    owner = naming.owner_of(volume)
    if owner is None:
        return f'Volume {volume} is lost. {fix(volume, overview)}'
    disk = 'The root disk' if owner.disk == names.ROOT else owner.disk
    return (
        f'{disk} of server {owner.instance} is lost. {fix(volume, overview)}'
    )


def fix(volume: str, overview: overviews.Overview) -> str:
    groups = (
        g for g in overview.groups for v in g.volumes if v.name == volume
    )
    group = next(groups, model.Group('', '', False))
    owner = naming.owner_of(volume)
    replace = f'get a new one with "nova-serials volume recreate {volume}"'
    if owner and owner.disk == names.ROOT:
        replace = 'rebuild the server or restore its backup'
    return group.words.if_lost.format(
        holder=group.words.holder, replace=replace, problem=group.problem
    )


def of_servers(
    overview: overviews.Overview, instances_path: str, uuids: Iterable[str]
) -> dict[tuple[str, str], str]:
    """Return the volumes that this host's servers lack, by server and disk.

    A disk list also knows what was lost before the host kept a record.
    """
    gone = (model.LOST, model.STALE, model.ERASING)
    there = {v.name for v in overview.volumes if v.state not in gone}
    # A shared volume is never lost, whichever host has it.
    shared = {g.name.lower() for g in overview.groups if g.shared}
    lists = {
        u: disk_lists.load(os.path.join(instances_path, u)) for u in uuids
    }
    return {
        (uuid, disk): spec.name
        for uuid, disk_list in lists.items()
        for disk, spec in disk_list.items()
        if spec.name not in there
        and spec.group not in shared
        and survey.is_readable(overview.groups, spec.group)
    }


def recreate(
    volumes: api.Volumes, name: str, has_backup: bool = False
) -> overviews.VolumeInfo:
    owner = naming.owner_of(name)
    if owner and owner.disk == names.ROOT and not has_backup:
        raise errors.InvalidRequest(
            f'{name} is a root disk, and a blank one would not boot; if it is '
            f'lost, run "openstack server rebuild {owner.instance}"'
        )
    return volumes.recreate(name)
