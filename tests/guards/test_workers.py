"""Long inspections, which run in processes of their own."""

import asyncio
import os
import signal

import pytest

from gateway.guards import workers
from tests.support.guards import CARD, MASKED_CARD, guard
from tests.support.waiting import eventually
from tests.support.wire import outcome_of, text_of, value_of


@pytest.mark.parametrize("fault", ["it takes more than 60 s", "the process that was inspecting it failed"])
async def test_one_that_never_ends_holds_up_nobody_and_is_blocked(serve, puppet, clock, monkeypatch, fault):
    async def noting():
        started.append(await start())
        return started[-1]

    started, start = [], workers._start
    monkeypatch.setattr(workers, "_start", noting)
    # Each find costs a search to the end of the text.
    gateway = await serve(
        {"up": await puppet("modern")}, {"guards": [guard(find=["card"], patterns=["x.*y|x"])]}
    )
    client = gateway.wire("modern")
    stuck = asyncio.ensure_future(client.call("up__echo", a="x" * 2_000_000))
    await eventually(lambda: started)
    assert value_of(await client.call("up__echo", a=f"{CARD} " * 500)) == {"a": f"{MASKED_CARD} " * 500}
    clock.advance(61) if "60 s" in fault else os.kill(started[0].pid, signal.SIGKILL)
    assert outcome_of(await stuck) == "blocked" and fault in text_of(await stuck)
    await gateway.stop()
    assert [process.returncode for process in started] == [-signal.SIGKILL] * 2
