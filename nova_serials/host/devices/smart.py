"""What drives say of their own health, if smartctl is installed."""

from collections.abc import Collection
import contextlib
import json
import tempfile
from typing import IO

from nova_serials.host import process
from nova_serials.host import retry

PASSED = 'passed'
FAILED = 'failed'
UNKNOWN = 'unknown'

_ANSWER_SECONDS = 15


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
            process.start(['smartctl', '--json', '--health', path], to=output)
            for path, output in outputs.items()
        ]
        retry.until(
            lambda: all(child.poll() is not None for child in children),
            _ANSWER_SECONDS,
        )
        for child in children:
            child.kill()
        return {path: _verdict(output) for path, output in outputs.items()}


def _verdict(output: IO[bytes]) -> str:
    # Its exit status is not 0 for a drive that fails, either.
    output.seek(0)
    try:
        passed = json.load(output)['smart_status']['passed']
    except (KeyError, ValueError):
        return UNKNOWN
    return PASSED if passed else FAILED
