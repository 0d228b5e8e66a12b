"""``doctor``'s check of the secrets behind the encrypted volumes."""

from collections.abc import Iterator
import os

from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.health.results import Result
from nova_serials.volumes import group_keys
from nova_serials.volumes import keys
from nova_serials.volumes import overview as overviews

_CHECK = 'secret'


def examine(state_path: str, overview: overviews.Overview) -> Iterator[Result]:
    """Say nothing on a host that has never encrypted."""
    path = keys.path_of(state_path)
    if not (keys.encrypted(overview) or os.path.lexists(path)):
        return
    try:
        secret = keys.examine(state_path, overview) or keys.load(state_path)
    except keys.NoKey as error:
        yield _CHECK, 'failed', f'{error}.'
        return
    if keys.is_rotating(state_path):
        fix = 'Run "nova-serials secret rotate" again.'
        yield _CHECK, 'warning', f'Its rotation has not ended. {fix}'
    verdicts = dict(keys.verdicts(secret, overview))
    if closed := [name for name, opened in verdicts.items() if not opened]:
        count = f'{len(closed)} of {len(verdicts)} do not open'
        yield _CHECK, 'failed', f'{secret.refused_by(closed[0])} ({count}).'
    else:
        opened = f'opens all {len(verdicts)} encrypted volumes that are active'
        yield _right(_CHECK, path, opened)


def of_groups(settings: model.Settings) -> Iterator[Result]:
    """Say nothing of a shared group in which nobody has encrypted."""
    for group in settings.shared:
        check = f'{_CHECK} of {group.name}'
        path = group_keys.path_of(settings, group)
        try:
            chosen = group_keys.is_chosen(settings, group)
            if not (chosen or os.path.lexists(path)):
                continue
            secret = group_keys.checked(settings, group)
        except keys.NoKey as error:
            yield check, 'failed', f'{error}.'
        except errors.Unavailable:
            # The check of the group itself says why.
            if os.path.lexists(path):
                yield check, 'warning', 'The group does not answer.'
        else:
            unused = (
                'is not in use yet; compare it between the hosts by its check '
                f'value, {secret.check[:14]}'
            )
            used = "is the one that the group's disks have"
            yield _right(check, path, used if chosen else unused)


def _right(check: str, path: str, finding: str) -> Result:
    if os.stat(path).st_mode & 0o077 or os.stat(path).st_uid:
        fix = f'Run "chown root" and "chmod 400" on {path}.'
        return check, 'failed', f'Other users can read the secret. {fix}'
    return check, 'ok', f'{path} {finding}. Keep a backup of it.'
