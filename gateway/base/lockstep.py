"""Lets calls that arrive together take the same stretch of their path together.

A call's whole path does not fit the processor's caches. Running one stretch of it for every waiting call,
and only then the next, is quicker than running each call through; docs/architecture.md has the figure.
It decides nothing, and the gateway is correct without it.
"""

import asyncio
import types
from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeVar, TypeVarTuple

# Pauses stop only after this many lone calls in a row, because the first of a burst also arrives alone.
QUIET_AFTER = 4

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")


def in_lockstep(
    function: Callable[[*Arguments], Awaitable[T]], *, and_after: bool = False, in_a_task: bool = False
) -> Callable[[*Arguments], Awaitable[T]]:
    """A caller pauses for one turn of the event loop before the function, and perhaps after it.
    Callers that come one at a time do not pause.

    Each pause costs a step through every coroutine above it. A task of its own pauses before and after too,
    and spares the pauses within it those steps.
    """
    inside, alone_in_a_row = 0, QUIET_AFTER
    work: Callable[..., Any] = function  # mypy does not know that such a generator may yield from a coroutine

    @types.coroutine  # a bare `yield` is what `asyncio.sleep(0)` does, in two frames fewer
    def paused(*arguments: *Arguments) -> Generator[Any, None, T]:
        nonlocal inside, alone_in_a_row
        alone_in_a_row = 0 if inside else alone_in_a_row + 1
        inside += 1
        try:
            if alone_in_a_row < QUIET_AFTER:
                if in_a_task:
                    return (yield from asyncio.get_running_loop().create_task(work(*arguments)))  # type: ignore[no-any-return]
                yield
            result: T = yield from work(*arguments)
            if and_after and alone_in_a_row < QUIET_AFTER:
                yield
            return result
        finally:
            inside -= 1

    return paused
