"""How many rows the migration takes at a time, and how often."""

FIRST_SIZE = 200

_TARGET_SECONDS = 0.05
# A round trip or a commit alone can take longer than the target. Smaller
# batches would then hold their locks no less, and never finish.
_SMALLEST = 100
# Keeps a statement under a megabyte, the least packet size that servers allow.
_LARGEST = 5000


def next_size(size: int, rows: int, seconds: float) -> int:
    """Size the next batch by the time that ``rows`` took in the last one."""
    fitting = int(rows * _TARGET_SECONDS / max(seconds, 1e-6))
    if rows < size and seconds < _TARGET_SECONDS:
        # A short batch is mostly overhead, and says nothing of a full one.
        return size
    # At most halve or double, so that one stall does not slow the rest.
    return min(max(fitting, size // 2, _SMALLEST), 2 * size, _LARGEST)


def size_after_conflict(size: int) -> int:
    """Close in on a locked row, so that few others wait along with us."""
    return max(size // 8, 1)


def allowed(size: int, budget: int | None, max_rate: int | None = None) -> int:
    """Cut a batch down to the rows and the rate that the operator allows."""
    if max_rate is not None:
        size = min(size, max(max_rate // 10, 1))
    return size if budget is None else min(size, budget)


def pause(rows: int, seconds: float, max_rate: int | None) -> float:
    """Return how long to rest after ``rows`` took ``seconds``."""
    return 0 if max_rate is None else max(rows / max_rate - seconds, 0)
