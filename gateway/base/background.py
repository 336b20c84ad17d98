"""Work that outlives the request that started it, held so that shutdown can end it."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

import structlog

log = structlog.get_logger()
T = TypeVar("T")


def end_of(work: asyncio.Future[Any]) -> asyncio.Future[None]:
    """A cheaper `asyncio.wait`: it raises nothing of the work's, and never cancels it."""
    ended = work.get_loop().create_future()
    work.add_done_callback(lambda _: None if ended.done() else ended.set_result(None))
    return ended


class Background:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(
        self, work: Coroutine[Any, Any, T], *, expected: tuple[type[Exception], ...] = ()
    ) -> asyncio.Task[T]:
        """Start `work`. A failure is logged as a bug unless it is one of `expected`."""

        def finished(task: asyncio.Task[T]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()) and not isinstance(error, expected):
                log.error("background task failed", exc_info=error)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(finished)
        return task

    async def finish(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def close(self, grace: float = 0) -> None:
        """Give what is running `grace` seconds to finish, then cancel it."""
        if self._tasks and grace > 0:
            await asyncio.wait(self._tasks, timeout=grace)
        while self._tasks:  # a cancelled task may start its own clean-up
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
