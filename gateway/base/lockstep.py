"""Lets requests that arrive together take each step together."""

from collections.abc import Generator

# The first of a burst is alone too, and must not run ahead of the rest.
QUIET_AFTER = 4


class Lockstep:
    """Use in a `with` block around a request, and await it between that request's steps.

    A call's whole path does not fit the processor's caches. Running one step for every waiting call,
    and only then the next, is much quicker than running each call through. Calls that come one
    at a time do not pause.
    """

    def __init__(self) -> None:
        self._inside = 0
        self._alone = QUIET_AFTER  # requests in a row

    def __enter__(self) -> None:
        self._alone = 0 if self._inside else self._alone + 1
        self._inside += 1

    def __exit__(self, *_: object) -> None:
        self._inside -= 1

    def __await__(self) -> Generator[None, None, None]:
        if self._alone < QUIET_AFTER:
            yield  # for one turn of the event loop
