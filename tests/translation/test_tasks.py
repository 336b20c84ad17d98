import asyncio

import pytest
from aiohttp import web

from tests.servers.puppet import Failure, text, tool
from tests.support.harness import BOB
from tests.support.records import records_in
from tests.support.waiting import eventually
from tests.support.wire import ASKABLE, ERAS, META, TASKS, text_of

RELATED = f"{META}related-task"
YES = {"action": "accept", "content": {"confirm": True}}
FORM = {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}


@pytest.fixture
async def legacy_server(puppet):
    """Revision 2025-11-25's tasks, with the tools that the SDK fixture has for the modern ones."""
    tasks = {}
    support = {
        "slow_compute": "optional",
        "failing_job": "required",
        "protocol_error_job": "required",
        "confirm_delete": "required",
    }
    tools = [
        tool("greet"),
        *(tool(name, execution={"taskSupport": level}) for name, level in support.items()),
    ]
    up = await puppet("legacy", tools, tasks={"cancel": {}, "requests": {"tools": {"call": {}}}})

    def state(turn):
        if (task := tasks.get((turn.session, turn.params["taskId"]))) is None:
            raise Failure(-32602)
        return task

    def call(turn):
        name = turn.params["name"]
        if ("task" in turn.params) != (name in support) and support.get(name) != "optional":
            raise Failure(-32601)
        if "task" not in turn.params:
            return text("Computed")
        status = {"slow_compute": "completed", "confirm_delete": "input_required"}.get(name, "failed")
        status = "working" if turn.params.get("arguments", {}).get("seconds") else status
        times = dict.fromkeys(("createdAt", "lastUpdatedAt"), "2026-01-01T00:00:00Z")
        task = {"taskId": f"{name} {len(tasks)}", "ttl": 60000, "pollInterval": 50, **times}
        tasks[turn.session, task["taskId"]] = task | {"status": status}
        return {"task": task | {"status": "working"}}

    async def result(turn):
        task, related = state(turn), {RELATED: {"taskId": turn.params["taskId"]}}
        if task["status"] == "working":
            await asyncio.Future()
        if task["status"] == "input_required":
            reply = (await turn.ask("elicitation/create", **FORM, _meta=related))["result"]
            assert reply["_meta"] == related
            task |= {"status": "completed", "statusMessage": f"notes.txt: {reply['action']}"}
        if task["taskId"].startswith("protocol_error_job"):
            raise Failure(-32603, "The job crashed")
        return text(task.get("statusMessage", "Computed"), isError=task["status"] == "failed", _meta=related)

    up.on |= {"tools/call": call, "tasks/get": state, "tasks/result": result}
    up.on["tasks/cancel"] = lambda turn: state(turn).update(status="cancelled") or state(turn)
    return up


@pytest.fixture(params=["modern-http", pytest.param("modern-stdio", marks=pytest.mark.slow), "legacy-http"])
async def gateway(request, serve, sdk_server, legacy_server):
    era, transport = request.param.split("-")
    return await serve({"up": sdk_server(era, transport) if era == "modern" else legacy_server})


async def reaches(client, task_id, *statuses):
    async def reached():
        task = await client.result("tasks/get", taskId=task_id)
        return task if task["status"] in statuses else None

    return await eventually(reached)


async def legacy_task(client, name, **arguments):
    result = await client.result("tools/call", name=f"up__{name}", arguments=arguments, task={"ttl": 60000})
    assert {"ttl", "createdAt", "status"} <= result["task"].keys() and "ttlMs" not in result["task"]
    return result["task"]["taskId"]


async def test_a_modern_client_follows_a_task_to_each_of_its_ends(gateway):
    client = gateway.wire("modern", capabilities=TASKS | ASKABLE)
    assert (await client.describe())["capabilities"]["extensions"] == TASKS["extensions"]
    assert (await client.call("up__greet"))["resultType"] == "complete"
    done, failing, crashing = [
        await client.call(f"up__{name}") for name in ("slow_compute", "failing_job", "protocol_error_job")
    ]
    assert (done["resultType"], "ttl" in done, done["ttlMs"] > 0) == ("task", False, True)
    result = (await reaches(client, done["taskId"], "completed"))["result"]
    assert text_of(result) == "Computed" and "_meta" not in result
    assert (await reaches(client, failing["taskId"], "completed"))["result"]["isError"] is True
    assert (await reaches(client, crashing["taskId"], "failed"))["error"] == {
        "code": -32603,
        "message": "The job crashed",
    }

    slow = (await client.call("up__slow_compute", seconds=60))["taskId"]
    assert (await client.result("tasks/cancel", taskId=slow)).keys() == {"resultType", "_meta"}
    await reaches(client, slow, "cancelled")

    asking = (await client.call("up__confirm_delete"))["taskId"]
    poller = gateway.wire(
        "modern", capabilities=TASKS
    )  # other capabilities, and still the same upstream session
    (key,) = (await reaches(poller, asking, "input_required"))["inputRequests"]
    await poller.result("tasks/update", taskId=asking, inputResponses={key: YES})
    assert text_of((await reaches(poller, asking, "completed"))["result"]) == "notes.txt: accept"
    assert await gateway.outcomes() == ["ok", *["task"] * 5]


async def test_a_legacy_client_follows_a_task_to_each_of_its_ends(gateway):
    client = await gateway.connect("legacy", capabilities=ASKABLE)
    assert client.welcome["capabilities"]["tasks"]["requests"] == {"tools": {"call": {}}}
    listed = {each["name"]: each for each in (await client.result("tools/list"))["tools"]}
    assert listed["up__slow_compute"]["execution"] == {"taskSupport": "optional"}
    ids = [
        await legacy_task(client, name)
        for name in ("slow_compute", "greet", "failing_job", "protocol_error_job", "confirm_delete")
    ]
    done, immediate, failing, crashing, asking = ids
    result = await client.result("tasks/result", taskId=done)
    assert (text_of(result), result["_meta"]) == ("Computed", {RELATED: {"taskId": done}})
    assert "result" not in await reaches(client, immediate, "completed")
    assert text_of(await client.result("tasks/result", taskId=immediate))
    await reaches(client, failing, "failed")
    assert (await client.result("tasks/result", taskId=failing))["isError"] is True
    assert (await client.error("tasks/result", taskId=crashing))["message"] == "The job crashed"

    await reaches(client, asking, "input_required")
    seen = []
    final = await client.converse(
        "tasks/result", {"taskId": asking}, lambda q: seen.append(q["params"]["_meta"]) or YES
    )
    assert (text_of(final["result"]), seen) == ("notes.txt: accept", [{RELATED: {"taskId": asking}}])

    slow = await legacy_task(client, "slow_compute", seconds=60)
    assert (await client.result("tasks/cancel", taskId=slow))["status"] == "cancelled"
    assert (await client.error("tasks/cancel", taskId=slow))["code"] == -32602
    assert {task["taskId"] for task in (await client.result("tasks/list"))["tasks"]} == {*ids, slow}


async def test_a_legacy_client_that_asks_for_no_task_gets_the_result(gateway):
    client = await gateway.connect("legacy", capabilities=ASKABLE, version="2025-06-18")
    assert "tasks" not in client.welcome["capabilities"]
    assert (await client.call("up__failing_job"))["isError"] is True
    assert (
        text_of(
            (await client.converse("tools/call", {"name": "up__confirm_delete"}, lambda q: YES))["result"]
        )
        == "notes.txt: accept"
    )
    assert await gateway.outcomes() == ["tool_error", "ok"]


async def test_a_modern_client_without_the_extension_gets_a_legacy_tasks_result(serve, legacy_server):
    client = (await serve({"up": legacy_server})).wire("modern", capabilities=ASKABLE)
    assert (
        text_of(
            (await client.converse("tools/call", {"name": "up__confirm_delete"}, lambda q: YES))["result"]
        )
        == "notes.txt: accept"
    )
    assert (await client.error("tasks/get", taskId="x"))["code"] == -32021


async def test_a_task_that_the_gateway_follows_is_cancelled_with_its_call(serve, puppet):
    up, task = await puppet("modern", **TASKS), {"taskId": "t", "status": "working", "pollIntervalMs": 50}
    up.on |= {
        "tools/call": lambda turn: {"resultType": "task", **task},
        "tasks/get": lambda turn: task,
        "tasks/cancel": lambda turn: {},
    }
    client = await (await serve({"up": up})).connect("legacy")
    message = client.message("tools/call", {"name": "up__echo"})
    calling = asyncio.create_task(client.post(message))
    await eventually(lambda: up.seen("tasks/get"))
    await client.notify("notifications/cancelled", requestId=message["id"])
    assert await (await calling).rest() == []
    assert (await eventually(lambda: up.seen("tasks/cancel")))[0].headers["Mcp-Name"] == "t"


@pytest.mark.parametrize("era", ERAS)
async def test_a_task_is_its_principals_alone_and_expires(serve, sdk_server, clock, era):
    gateway = await serve({"up": sdk_server("modern")}, sessions={"timeout": "30d"})
    task_id = (await gateway.wire("modern", capabilities=TASKS).call("up__slow_compute", seconds=60))[
        "taskId"
    ]
    owner, other = (
        await gateway.connect(era, capabilities=TASKS),
        await gateway.connect(era, BOB, capabilities=TASKS),
    )
    for method in ("tasks/get", "tasks/cancel", "tasks/update" if era == "modern" else "tasks/result"):
        assert (await other.error(method, taskId=task_id))["code"] == -32602
    assert era == "modern" or (await other.result("tasks/list"))["tasks"] == []
    assert (await owner.result("tasks/get", taskId=task_id))["status"] == "working"
    clock.advance(86401)
    assert (await owner.error("tasks/get", taskId=task_id))["code"] == -32602


async def test_a_listen_can_follow_a_task(gateway):
    client = gateway.wire("modern", capabilities=TASKS)
    task_id = (await client.call("up__slow_compute", seconds=60))["taskId"]
    stream = await client.send(
        "subscriptions/listen", {"notifications": {"taskIds": [task_id, "task_unknown"]}}
    )
    assert (await stream.next())["params"]["notifications"] == {"taskIds": [task_id]}
    assert (await stream.next())["params"]["status"] == "working"
    await client.result("tasks/cancel", taskId=task_id)
    update = await stream.next()
    assert (update["method"], update["params"]["taskId"], update["params"]["status"]) == (
        "notifications/tasks",
        task_id,
        "cancelled",
    )


async def test_one_failed_poll_does_not_end_a_task(serve, puppet):
    up, done = (
        await puppet("modern", **TASKS),
        {"taskId": "t", "status": "completed", "result": text("Computed")},
    )
    up.on["tools/call"] = lambda turn: {"resultType": "task", "taskId": "t", "status": "working"}
    up.on["tasks/get"] = lambda turn: done if len(up.seen("tasks/get")) > 1 else web.Response(status=503)
    assert text_of(await (await (await serve({"up": up})).connect("legacy")).call("up__echo")) == "Computed"


async def test_asking_about_an_ended_sessions_task_opens_no_new_session(
    serve, legacy_server, store_url, clock
):
    async def has_no_lease():
        return not await records_in("seats", store_url, clock)

    gateway = await serve({"up": legacy_server})
    first, second = await gateway.connect("legacy"), await gateway.connect("legacy")
    await legacy_task(first, "slow_compute")
    await first.http_request("DELETE")
    await eventually(lambda: legacy_server.seen("DELETE"))
    await eventually(has_no_lease)
    opened = len(legacy_server.seen("initialize"))
    assert (await second.result("tasks/list"))["tasks"] == []
    assert len(legacy_server.seen("initialize")) == opened
