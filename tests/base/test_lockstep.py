import asyncio

import pytest

from gateway.base.lockstep import QUIET_AFTER, in_lockstep


async def test_a_burst_takes_each_stretch_together_and_a_lone_caller_never_pauses():
    seen = []

    async def inner(name):
        seen.append(f"{name} in")
        await asyncio.sleep(0)
        if name == "failing":
            raise LookupError

    paused = in_lockstep(inner, and_after=True)

    async def call(name):
        seen.append(f"{name} before")
        await paused(name)

    await asyncio.gather(*map(call, "abc"))
    assert seen.index("c before") < seen.index("b in")

    for _ in range(QUIET_AFTER):
        with pytest.raises(LookupError):
            await call("failing")
    seen.clear()
    asyncio.get_running_loop().call_soon(seen.append, "another task")
    await call("lone")
    assert seen == ["lone before", "lone in", "another task"]
