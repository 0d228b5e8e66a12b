"""What drives say of their own health, if smartctl is installed."""

from collections.abc import Collection
from collections.abc import Mapping
import contextlib
import json
import os
import pathlib
import subprocess
import tempfile
import time
from typing import Any
from typing import NamedTuple

from nova_serials.host import process
from nova_serials.host import retry
from nova_serials.host.locking import locks

PASSED = 'passed'
FAILED = 'failed'
UNKNOWN = 'unknown'

_ANSWER_SECONDS = 15
# A hard disk holds up its guests' requests while it answers.
_RENEW_SECONDS = 600
_GLANCE_SECONDS = 0.25
_ASK = ('smartctl', '--json', '--health')
_WITH_WEAR = ('--attributes', '--log=ssd')
_UNLESS_ASLEEP = '--nocheck=standby'
_ATA_WEAR = 'Percentage Used Endurance Indicator'


class Health(NamedTuple):
    verdict: str = UNKNOWN
    #: The part of its rated writes that is used up. It can exceed 1.
    wear: float | None = None
    #: When the drive said so, in seconds since 1970.
    time: float = 0


def verdicts(paths: Collection[str]) -> dict[str, str]:
    """Ask all the drives at once, and wait for none that hangs."""
    if not process.is_installed('smartctl'):
        return {}
    with contextlib.ExitStack() as stack:
        outputs = {
            path: stack.enter_context(tempfile.TemporaryFile())
            for path in paths
        }
        children = [
            process.start([*_ASK, path], to=output)
            for path, output in outputs.items()
        ]
        _wait(children, _ANSWER_SECONDS)
        for child in children:
            child.kill()
        for output in outputs.values():
            output.seek(0)
        return {path: parse(outputs[path].read()).verdict for path in paths}


def latest(lock_path: str, drives: Mapping[str, str]) -> dict[str, Health]:
    """Return the last answer of each drive that has given one.

    Where that is old, smartctl is started, and is not waited for. It writes a
    file for a later call, and holds a lock, so a hung drive has only one. It
    lets a drive sleep.

    :param drives: their paths, by their ids. A path may go to another drive.
    """
    if not process.is_installed('smartctl'):
        return {}
    answers = {
        key: pathlib.Path(lock_path, f'smart-{locks.digest(key)}')
        for key in drives
    }
    children = []
    for key, path in drives.items():
        # A full file system must not stop the caller.
        with contextlib.suppress(OSError), locks.opened(lock_path) as file:
            answer = answers[key]
            if file.take(locks.SMART.of(key).byte) and _is_old(answer):
                if _read(answer):
                    os.replace(answer, _earlier(answer))
                argv = [*_ASK, *_WITH_WEAR, _UNLESS_ASLEEP, path]
                with answer.open('wb') as output:
                    child = process.start(argv, file.descriptor, to=output)
                children.append(child)
    _wait(children, _GLANCE_SECONDS)
    return {
        key: health
        for key, answer in answers.items()
        if (health := _read(answer) or _read(_earlier(answer)))
    }


def parse(output: bytes) -> Health:
    """smartctl's exit status is not 0 for a drive that fails, either."""
    try:
        said = json.loads(output)
        passed = said['smart_status']['passed']
    except (KeyError, TypeError, ValueError):
        return Health()
    return Health(PASSED if passed else FAILED, _wear(said))


def _wear(said: Any) -> float | None:
    pages = said.get('ata_device_statistics', {}).get('pages', ())
    rows = (row for page in pages for row in page.get('table', ()))
    nvme = said.get('nvme_smart_health_information_log', {})
    percents = (
        nvme.get('percentage_used'),
        said.get('scsi_percentage_used_endurance_indicator'),
        *(row.get('value') for row in rows if row.get('name') == _ATA_WEAR),
        # Later releases of smartctl also know the vendors' own attributes.
        said.get('endurance_used', {}).get('current_percent'),
    )
    return next((p / 100 for p in percents if isinstance(p, int)), None)


def _wait(
    children: Collection['subprocess.Popen[bytes]'], seconds: float
) -> None:
    retry.until(
        lambda: all(child.poll() is not None for child in children),
        seconds,
        longest_pause=0.02,
    )


def _earlier(answer: pathlib.Path) -> pathlib.Path:
    return answer.with_suffix('.earlier')


def _is_old(answer: pathlib.Path) -> bool:
    try:
        return abs(time.time() - answer.stat().st_mtime) > _RENEW_SECONDS
    except FileNotFoundError:
        return True


def _read(answer: pathlib.Path) -> Health | None:
    with contextlib.suppress(OSError), answer.open('rb') as file:
        if (health := parse(file.read())).verdict != UNKNOWN:
            return health._replace(time=os.fstat(file.fileno()).st_mtime)
    return None
