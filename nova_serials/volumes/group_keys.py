"""A shared group's secret, which the operator puts on each host.

It takes the place of the host's secret, so that a disk opens anywhere. The
group's first encrypted volume leaves a check value in the pool. A host whose
secret has another makes no volume, since no other host could open it.
"""

import os

from nova_serials.groups import model
from nova_serials.groups.pools.shared import finding
from nova_serials.volumes import keys

_NOTE = 'secret'


def path_of(settings: model.Settings, group: model.GroupSpec) -> str:
    return os.path.join(settings.state_path, f'secret-{group.name.lower()}')


def load(settings: model.Settings, group: model.GroupSpec) -> keys.Secret:
    """Return what this host has, to be tried on a volume."""
    path = path_of(settings, group)
    title = f'The secret of group {group.name}'
    fix = 'copy it from another host, or restore it from its backup'
    try:
        return keys.read(path, title, fix)
    except FileNotFoundError:
        raise keys.NoKey(
            f'{title} is not on this host, and its encrypted disks need it. '
            f'Create {path} once, and copy it to each host'
        ) from None


def is_chosen(settings: model.Settings, group: model.GroupSpec) -> bool:
    """Tell whether any host has made an encrypted volume in the group."""
    with finding.opened(settings, group, hurried=True) as pool:
        return pool.note(_NOTE) is not None


def checked(
    settings: model.Settings, group: model.GroupSpec, choose: bool = False
) -> keys.Secret:
    """Return this host's, unless the group has another.

    :param choose: make it the group's, if that has none yet.
    """
    secret = load(settings, group)
    with finding.opened(settings, group, hurried=not choose) as pool:
        chosen = pool.note(_NOTE, secret.check if choose else None)
    if chosen not in (None, secret.check):
        raise keys.NoKey(
            f'{secret.title} on this host is not the one that its disks '
            f'have; {secret.path} is wrong, so {secret.fix}'
        )
    return secret
