"""Trying again, and waiting. The pauses let green threads run."""

from collections.abc import Callable
from typing import TypeVar

import tenacity

_T = TypeVar('_T')


def call(
    function: Callable[[], _T],
    errors: type[Exception] | tuple[type[Exception], ...] = Exception,
    *,
    when: Callable[[Exception], bool] = lambda error: True,
    attempts: int = 5,
    longest_pause: float = 0.25,
) -> _T:
    """Call until none of these errors comes, or raise the last one."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(
            lambda error: isinstance(error, errors) and when(error)
        ),
        stop=tenacity.stop_after_attempt(attempts),
        # Chance keeps rivals from coming back at the same moment.
        wait=tenacity.wait_exponential(0.02, longest_pause)
        + tenacity.wait_random(0, 0.02),
        reraise=True,
    )(function)


def until(
    condition: Callable[[], object],
    seconds: float | None,
    longest_pause: float = 0.25,
) -> bool:
    """Wait for a condition, and tell whether it came in time."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_result(lambda met: not met),
        stop=tenacity.stop_never
        if seconds is None
        else tenacity.stop_after_delay(seconds),
        wait=tenacity.wait_exponential(0.002, longest_pause),
        retry_error_callback=lambda _: False,
    )(lambda: bool(condition()))
