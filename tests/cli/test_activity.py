import asyncio
import json
import signal
import sys

from tests.support.harness import ADMIN
from tests.support.ports import free_port


async def test_following_shows_each_event_once_and_in_order_across_a_restart(serve, puppet):
    upstreams, server = {"up": await puppet("modern")}, {"port": free_port()}
    gateway = await serve(upstreams, server=server)
    for n in range(3):
        await gateway.wire("modern").call("up__echo", n=n)
    command = ("-m", "gateway", "activity", "--follow", "--json", "--limit", "2", "--url", gateway.url)
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(sys.executable, *command, "--key", ADMIN, **pipes)

    async def numbers(count):
        return [json.loads(await process.stdout.readline())["arguments"]["n"] for _ in range(count)]

    try:
        assert await numbers(2) == [1, 2]
        await gateway.stop()
        assert b"still trying" in await process.stderr.readline()
        gateway = await serve(upstreams, server=server)
        for n in range(3, 8):
            await gateway.wire("modern").call("up__echo", n=n)
        assert await numbers(5) == [3, 4, 5, 6, 7]
    finally:
        process.send_signal(signal.SIGINT)
        rest = await process.communicate()
    assert (process.returncode, *rest) == (0, b"", b"")
