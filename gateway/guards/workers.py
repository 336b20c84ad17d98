"""Hands long inspections to processes of their own, which start when they are first needed.

A thread would have to win the interpreter's lock back after each search, and in a busy gateway it then
takes several times as long over a result with many finds. Nor can a thread be stopped.
"""

import asyncio
import os
import pickle
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import nullcontext, suppress

import structlog

from gateway.base.clock import Clock
from gateway.guards import worker
from gateway.guards.inspection import Inspection
from gateway.guards.worker import LENGTH, MAX_SECONDS
from gateway.policy.guard_model import Guard
from gateway.protocol.fields import size_of

log = structlog.get_logger()

MAX_WORKERS = 3
LARGE_BYTES = 1 << 18  # one worker is always left for smaller content


class Workers:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._idle: list[Process] = []
        self._any, self._large = asyncio.Semaphore(MAX_WORKERS), asyncio.Semaphore(MAX_WORKERS - 1)

    async def close(self) -> None:
        while self._idle:
            await _end(self._idle.pop())

    async def apply(self, guard: Guard, inspection: Inspection) -> None:
        is_large = size_of(inspection.fields) > LARGE_BYTES
        try:
            async with (
                self._clock.timeout(MAX_SECONDS),
                self._large if is_large else nullcontext(),
                self._any,
            ):
                vars(inspection).update(vars(await self._ask(guard, inspection)))
        except TimeoutError:
            inspection.fail(guard, f"it takes more than {MAX_SECONDS} s")
        except (OSError, EOFError) as error:
            log.error("a guard's worker failed", guard=guard.name, reason=type(error).__name__)
            inspection.fail(guard, "the process that was inspecting it failed")

    async def _ask(self, guard: Guard, inspection: Inspection) -> Inspection:
        self._idle = [process for process in self._idle if process.returncode is None]
        process = self._idle.pop() if self._idle else await _start()
        assert process.stdin is not None and process.stdout is not None
        try:
            request = pickle.dumps((guard, inspection))
            process.stdin.writelines((LENGTH.pack(len(request)), request))
            answer = await process.stdout.readexactly(
                *LENGTH.unpack(await process.stdout.readexactly(LENGTH.size))
            )
        except BaseException:
            await _end(process)
            raise
        self._idle.append(process)
        done: Inspection = pickle.loads(answer)
        return done


async def _start() -> Process:
    """It imports what this process would, and nothing from the working directory."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", worker.__name__),
        stdin=PIPE,
        stdout=PIPE,
        env=environment,
        start_new_session=True,
    )


async def _end(process: Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await process.wait()
