"""Connecting and disconnecting while clients are listening and calls are running."""

import asyncio
import json

import pytest

from tests.servers.hosted import NAME
from tests.servers.puppet import text
from tests.support.connections import (
    TOKEN_OF,
    by_token,
    child,
    paste,
)
from tests.support.harness import ALICE, BOB
from tests.support.oauth import audit, personal_key
from tests.support.waiting import eventually
from tests.support.wire import ASKABLE, ERAS, TASKS, outcome_of, text_of, value_of


@pytest.mark.parametrize("era", ERAS)
async def test_only_the_holders_clients_hear_of_connecting_and_disconnecting(pasting, era):
    gateway, _ = await pasting()
    agent = await gateway.connect(era, (await personal_key(gateway, ALICE))["key"])
    own, others = await agent.listen(), await (await gateway.connect(era, BOB)).listen()

    async def heard():
        while (await own.next())["method"] != "notifications/tools/list_changed":
            pass
        return await agent.tool_names()

    await paste(gateway, ALICE, TOKEN_OF["ada"])
    assert "up__whoami" in await heard()
    assert (await gateway.rest("DELETE", "/v1/connections/up", ALICE))[0] == 204
    assert await heard() == ["up__connect"]
    await gateway.stop()
    assert "list_changed" not in json.dumps(await others.rest())


async def test_a_subscription_goes_on_under_the_next_account(pasting):
    gateway, server = await pasting("legacy", resources={"subscribe": True})
    await paste(gateway, ALICE, TOKEN_OF["ada"])
    stream = await (await gateway.connect("modern")).listen("file:///a")
    await paste(gateway, ALICE, TOKEN_OF["fern"])
    assert await stream.next_update() == "file:///a"
    assert server.names("resources/subscribe") == ["ada", "fern"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["legacy", "stdio"])
async def test_every_replica_knows_of_a_change_by_the_time_it_is_answered(replicas, hosted, kind):
    server = await hosted("legacy")
    server.pasted = {f"Bearer t{number}": f"t{number}" for number in range(3)}
    cluster = await replicas({"up": by_token(server) if kind == "legacy" else child()})
    streams = [await (await node.connect("modern")).listen() for node in cluster.nodes]
    client = await cluster.connect("legacy")

    async def account():
        result = await client.call("up__whoami" if kind == "legacy" else "up__env")
        return (
            outcome_of(result)
            if "isError" in result
            else text_of(result)
            if kind == "legacy"
            else value_of(result)["TICKETS"]
        )

    for number in range(3):
        await paste(cluster, ALICE, f"t{number}")
        assert [await account() for _ in range(4)] == [f"t{number}"] * 4
    await cluster.rest("DELETE", "/v1/connections/up", ALICE)
    assert [await account() for _ in range(2)] == ["connection_required"] * 2
    heard = await asyncio.gather(*(stream.next() for stream in streams))
    assert {each["method"] for each in heard} == {"notifications/tools/list_changed"}
    assert len({turn.session for turn in server.seen("tools/call")}) == (3 if kind == "legacy" else 0)


async def test_what_is_running_is_seen_to_its_end_with_the_account_that_began_it(pasting):
    gateway, server = await pasting("legacy")

    async def ask_first(turn):
        await turn.ask("elicitation/create", message="Sure?", requestedSchema={"type": "object"})
        return text(turn.request[NAME])

    server.on["tools/call"] = ask_first
    await paste(gateway, ALICE, TOKEN_OF["ada"])
    client = await gateway.connect("legacy", capabilities=ASKABLE)
    question = await (stream := await client.send("tools/call", {"name": "up__whoami"})).next()
    await gateway.rest("DELETE", "/v1/connections/up", ALICE)
    await client.respond(question, result={"action": "decline"})
    assert text_of((await stream.last())["result"]) == "ada"
    await eventually(lambda: not server.sessions)


@pytest.mark.every_store
async def test_a_disabled_persons_task_is_cancelled_before_their_connection_goes(pasting):
    gateway, server = await pasting(**TASKS)
    times = dict.fromkeys(("createdAt", "lastUpdatedAt"), "2026-01-01T00:00:00Z")
    server.on["tools/call"] = lambda turn: {"resultType": "task", "taskId": "t", "status": "working", **times}
    server.on["tasks/cancel"] = lambda turn: {}
    await paste(gateway, ALICE, TOKEN_OF["ada"])
    assert "taskId" in await (await gateway.connect("modern", capabilities=TASKS)).call("up__whoami")
    await gateway.cli("people", "disable", "alice")
    await eventually(lambda: audit(gateway, action="connection.deleted"))
    assert server.names("tasks/cancel") == ["ada"]
