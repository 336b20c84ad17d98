"""How long to wait before a server is tried again."""

MAX_BACKOFF_SECONDS = 30.0
# A caller waits this long for a process that is due to restart, and is refused if it is due later.
RESTART_WAIT_SECONDS = 2.0


def backoff(failures: int) -> float:
    """The first retry is immediate."""
    return 0.0 if failures <= 1 else min(0.25 * 2.0 ** min(failures - 1, 10), MAX_BACKOFF_SECONDS)
