"""The results of a slow check, kept while none of its files changes.

They are in the user's cache directory, which can be emptied at any time.
"""

from collections.abc import Callable
from collections.abc import Iterable
import contextlib
import dataclasses
import os
import sys
import time
from typing import cast

from nova_serials.health.results import Result
from nova_serials.host import documents
from nova_serials.host import files
from nova_serials.host.locking import locks

_VERSION = 1
# The clock that dates files lags behind by a tick.
_LAG_SECONDS = 0.05


@dataclasses.dataclass(frozen=True)
class _Kept:
    results: tuple[tuple[str, str, str], ...]
    #: By path.
    stamps: dict[str, str]


def results(
    question: object,
    check: Callable[[], Iterable[Result]],
    paths: Callable[[], Iterable[str]],
) -> list[Result]:
    """A failure is not kept, since a repair may change any other file.

    :param paths: called after the check, for all that it depends on.
    """
    place = _place(question)
    with (
        contextlib.suppress(
            OSError, documents.Damaged, documents.UnknownVersion
        ),
        open(place, 'rb') as file,
    ):
        kept = documents.decode(file.read(), _Kept, [_VERSION])
        if kept.stamps == _stamps(kept.stamps):
            return cast(list[Result], list(kept.results))
    began = time.time() - _LAG_SECONDS
    found = list(check())
    if all(status != 'failed' for _, status, _ in found):
        with contextlib.suppress(OSError):
            _keep(place, _Kept(tuple(found), _stamps(paths())), began)
    return found


def _place(question: object) -> str:
    cache = os.environ.get('XDG_CACHE_HOME') or os.path.expanduser('~/.cache')
    name = locks.digest(repr((question, os.geteuid(), sys.prefix, __file__)))
    return os.path.join(cache, 'nova-serials', f'doctor-{name}')


def _stamps(paths: Iterable[str]) -> dict[str, str]:
    return {path: str(documents.stamp(path)) for path in paths}


def _keep(place: str, kept: _Kept, began: float) -> None:
    # The check may have seen what such a file was before.
    regular = filter(os.path.isfile, kept.stamps)
    if any(os.stat(path).st_ctime >= began for path in regular):
        return
    nearest = os.path.dirname(place)
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest) or os.curdir
    # sudo may leave root the home of another user.
    if os.stat(nearest).st_uid == os.geteuid():
        os.makedirs(os.path.dirname(place), exist_ok=True)
        files.replace(place, documents.encode(_VERSION, vars(kept)), 0o600)
