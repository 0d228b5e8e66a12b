"""When a server's next backup is due. Times are seconds since 1970.

Each server has fixed moments, one interval apart, which its id decides. So
servers that were made together are not backed up together, on any host, and a
restart moves nothing.
"""

import dataclasses
import zlib

#: A server with new disks gets its first backup within this time.
FIRST_SECONDS = 900
#: The pause after a failure. It doubles, up to the interval.
RETRY_SECONDS = 120


@dataclasses.dataclass(frozen=True)
class Failures:
    """Those since the last success."""

    count: int
    last: float


def due(
    server: str,
    interval: int,
    launched: float,
    last: float | None,
    now: float,
    failures: Failures | None = None,
) -> float:
    """A time that is still to come is from a wrong clock, and is not used.

    :param launched: when a build, a rebuild or a move last gave it disks.
    :param last: the time of its newest backup.
    """
    phase = zlib.crc32(server.encode())
    latest = now + interval
    launched = launched if launched <= latest else 0
    if last is not None and launched <= last <= latest:
        moment = last + interval - (last - phase) % interval
    else:
        moment = launched + phase % min(interval, FIRST_SECONDS)
    if not failures or failures.last > latest:
        return moment
    pause = min(RETRY_SECONDS << min(failures.count - 1, 20), interval)
    return max(moment, failures.last + pause)
