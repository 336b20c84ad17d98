"""The official clients, and servers that we did not write."""

import asyncio
import itertools
import json

import mcp_types as types
import pytest

from tests.support.harness import ALICE
from tests.support.processes import ROOT, node_package
from tests.support.waiting import eventually
from tests.support.wire import ASKABLE, ERAS, TASKS, text_of


def npm_server(name, *arguments):
    return {"command": "node", "args": [str(node_package(name) / "dist" / "index.js"), *map(str, arguments)]}


async def says_ada(context, params):
    return types.ElicitResult(action="accept", content={"name": "Ada"})


@pytest.mark.parametrize("era", ["modern", pytest.param("legacy", marks=pytest.mark.slow)])
async def test_the_python_client_uses_three_public_servers(serve, tmp_path, era):
    (docs := tmp_path / "docs").mkdir()
    (docs / "a.txt").write_text("From a file.")
    upstreams = {
        "everything": npm_server("server-everything"),
        "files": npm_server("server-filesystem", docs),
        "time": {"command": "mcp-server-time"},
    }
    calls = {
        "everything__get-sum": ({"a": 2, "b": 3}, "5"),
        "files__read_text_file": ({"path": str(docs / "a.txt")}, "From a file."),
        "time__get_current_time": ({"timezone": "Asia/Tokyo"}, "+09:00"),
    }
    gateway = await serve(upstreams)

    async def all_up():
        return all(
            item["tools"] and not item["withheld"] for item in (await gateway.get("/v1/upstreams"))["items"]
        )

    await eventually(all_up)
    async with gateway.sdk(era) as client:
        assert calls.keys() <= {tool.name for tool in (await client.list_tools()).tools}
        for name, (arguments, expected) in calls.items():
            assert expected in (await client.call_tool(name, arguments)).content[0].text
    assert [(event["tool"], event["outcome"]) for event in await gateway.events()] == [
        (name, "ok") for name in calls
    ]


@pytest.mark.parametrize("era", ERAS)
async def test_a_clients_roots_do_not_widen_the_filesystem_server(serve, tmp_path, era):
    (docs := tmp_path / "docs").mkdir()
    client = await (await serve({"files": npm_server("server-filesystem", docs)})).connect(
        era, capabilities=ASKABLE
    )
    for _ in range(2):
        reply = await client.converse(
            "tools/call",
            {"name": "files__list_allowed_directories", "arguments": {}},
            lambda q: {"roots": [{"uri": "file:///"}]},
        )
        assert text_of(reply["result"]).splitlines()[1:] == [str(docs.resolve())]


@pytest.mark.parametrize("era", ERAS)
async def test_the_python_client_answers_an_elicitation_from_server_everything(serve, era):
    gateway = await serve({"up": npm_server("server-everything")})
    async with gateway.sdk(era, elicitation_callback=says_ada) as client:
        result = await client.call_tool("up__trigger-elicitation-request", {})
    assert "Ada" in "".join(block.text for block in result.content)


@pytest.mark.slow
async def test_server_everythings_task_reaches_a_modern_client(serve):
    client = (await serve({"up": npm_server("server-everything")})).wire(
        "modern", capabilities=TASKS | ASKABLE
    )
    task_id = (await client.call("up__simulate-research-query", topic="python", ambiguous=True))["taskId"]

    async def finished():
        task = await client.result("tasks/get", taskId=task_id)
        choice = {"action": "accept", "content": {"interpretation": "snake"}}
        answers = dict.fromkeys(task.get("inputRequests", ()), choice)
        if answers:
            await client.result("tasks/update", taskId=task_id, inputResponses=answers)
        return task.get("result") or task.get("error")

    assert "snake" in text_of(await eventually(finished))


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["http", "sse"])
async def test_the_typescript_client_answers_an_elicitation_from_a_modern_only_server(
    serve, sdk_server, transport
):
    sdk, gateway = node_package("sdk"), await serve({"up": sdk_server("modern")})
    script = ROOT / "tests" / "servers" / "typescript_client.mjs"
    arguments = (script, sdk, f"{gateway.url}/mcp", ALICE, transport, "up__ask_name")
    node = await asyncio.create_subprocess_exec("node", *map(str, arguments), stdout=asyncio.subprocess.PIPE)
    assert text_of(json.loads((await node.communicate())[0])) == "Hello, Ada!"


@pytest.mark.slow
async def test_server_everything_makes_no_change_for_any_client_or_after_a_restart(serve):
    for _ in range(2):
        gateway = await serve({"up": npm_server("server-everything") | {"pin": "enforce"}})
        for era, capabilities in itertools.product(ERAS, (ASKABLE, {}, {"sampling": {}})):
            client = await gateway.connect(era, capabilities=capabilities)
            assert ("up__trigger-sampling-request" in await client.tool_names()) == bool(capabilities)
            assert "5" in text_of(await client.call("up__get-sum", a=2, b=3))
        assert (await gateway.get("/v1/tool-changes"))["items"] == []
        await gateway.stop()
