import asyncio
import json
import subprocess
import sys

from tests.support.harness import TOKENS, Harness, policy_with
from tests.support.ports import free_port
from tests.support.processes import listening
from tests.support.wire import receipt_of


async def test_standard_output_is_only_events_and_an_idle_reader_stalls_no_call(tmp_path, puppet, http):
    config = {
        "server": {"port": (port := free_port())},
        "auth": {"tokens": TOKENS},
        "activity": {"stdout": True, "arguments": "full"},
        "approvals": {"hold": "1ms"},
        "policy": policy_with(
            tmp_path, [{"tools": ["up__echo"], "when": "has(args.n)", "effect": "approve"}]
        ),
        "upstreams": {"up": {"url": (await puppet("modern")).url}},
    }
    (tmp_path / "gateway.yaml").write_text(json.dumps(config))
    gateway, command = Harness(http, f"http://127.0.0.1:{port}"), [sys.executable, "-m", "gateway", "serve"]
    with listening(command, port, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        client = gateway.wire("modern")
        for _ in range(4):  # more than a pipe holds
            await client.call("up__echo", text="é\n" * 20_000)
        await gateway.decide(held := receipt_of(await client.call("up__echo", n=1)))
        await client.collect(held)
        events = await gateway.events()
        process.terminate()
        printed = await asyncio.to_thread(process.stdout.read)
    assert list(map(json.loads, printed.splitlines())) == events
    assert [event["type"] for event in events].count("execution") == 1
