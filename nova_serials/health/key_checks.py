"""``doctor``'s check of the secret behind the encrypted volumes."""

from collections.abc import Iterator
import os

from nova_serials.health.results import Result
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
    verdicts = dict(keys.verdicts(secret, overview))
    if closed := [name for name, opened in verdicts.items() if not opened]:
        count = f'{len(closed)} of {len(verdicts)} do not open'
        yield _CHECK, 'failed', f'{secret.refused_by(closed[0])} ({count}).'
    elif os.stat(path).st_mode & 0o077 or os.stat(path).st_uid:
        fix = f'Run "chown root" and "chmod 400" on {path}.'
        yield _CHECK, 'failed', f'Other users can read the secret. {fix}'
    else:
        opened = f'opens all {len(verdicts)} encrypted volumes that are active'
        yield _CHECK, 'ok', f'{path} {opened}. Keep a backup of it.'
