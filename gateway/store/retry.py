"""Optimistic concurrency: read, decide, commit under a version check, and start again if it fails."""

from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from gateway.base.clock import Clock
from gateway.store.contract import Conflict, StoreError

P = ParamSpec("P")
T = TypeVar("T")

# Each conflict means that another writer got through, so this is reached only by as many rivals.
MAX_ATTEMPTS = 1000
OUTAGE_SECONDS, OUTAGE_PAUSE_SECONDS = 600.0, 0.2


def retry_on_conflict(attempt: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """`attempt` must read afresh whatever it checks, and be safe to repeat up to its commit."""

    @wraps(attempt)
    async def retrying(*arguments: P.args, **options: P.kwargs) -> T:
        for _ in range(MAX_ATTEMPTS):
            with suppress(Conflict):
                return await attempt(*arguments, **options)
        raise StoreError(f"a record was changed by others during each of {MAX_ATTEMPTS} attempts")

    return retrying


async def outwait_outage(write: Callable[[], Coroutine[Any, Any, T]], clock: Clock) -> T:
    """For what cannot be had again, such as a token that has just replaced another."""
    for _ in range(int(OUTAGE_SECONDS / OUTAGE_PAUSE_SECONDS)):
        with suppress(StoreError):
            return await write()
        await clock.sleep(OUTAGE_PAUSE_SECONDS)
    return await write()
