"""Like `asyncio.gather`, for many steps that seldom wait."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


async def map_concurrently(step: Callable[[T], Awaitable[R]], items: Sequence[T]) -> list[R]:
    """A task for each would cost more than the steps do. Here one more begins only when a step waits."""
    results: dict[int, R] = {}
    remaining = enumerate(items)

    async def work() -> None:
        successor = None
        try:
            for number, item in remaining:
                successor = successor or asyncio.create_task(work())
                results[number] = await step(item)
            if successor:
                await successor
        finally:
            if successor:
                successor.cancel()

    await work()
    return [results[number] for number in range(len(items))]
