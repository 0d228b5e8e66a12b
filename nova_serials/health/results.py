"""What one of ``doctor``'s checks says."""

from collections.abc import Callable
from collections.abc import Iterable
from collections.abc import Iterator
from typing import Literal

from nova_serials.host import threads

#: The check, its status, and the detail.
Result = tuple[str, Literal['ok', 'warning', 'failed'], str]


def begin(check: Callable[[], Iterable[Result | None]]) -> Iterator[Result]:
    """Run a check beside the others. Reading its results waits for it.

    An error is raised to the reader, after the results that came before it.
    """
    found: list[Result] = []
    ended = threads.later(lambda: found.extend(filter(None, check())))

    def read() -> Iterator[Result]:
        ended.exception()
        yield from found
        ended.result()

    return read()
