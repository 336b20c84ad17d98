import asyncio
import json

import pytest

from tests.support.cli import cli
from tests.support.harness import ADMIN, ALICE, BOB, FAY, TOKENS
from tests.support.wire import ERAS, outcome_of

pytestmark = pytest.mark.every_store

FACT = "The billing service runs on PostgreSQL, its only database."


async def test_a_users_other_agent_finds_it_on_another_replica_and_after_a_restart(serve_with_memory):
    first, second = await serve_with_memory(), await serve_with_memory()
    sibling = (await first.mint(principal="carl", kind="agent", owner="alice"))["key"]
    question = "what database does billing use?"
    assert await second.memory_client(sibling, "legacy").recall(question) == []
    entry = await first.memory_client(BOB).remember(memory=FACT, tags=["infra"])
    assert (entry["owner"], entry["author"], entry["scope"], entry["version"]) == (
        "alice",
        "bob",
        "private",
        1,
    )
    assert await second.memory_client(sibling, "legacy").recall(question) == [FACT]
    await first.stop(), await second.stop()
    third = await serve_with_memory()
    assert [await third.memory_client(token).recall(question) for token in (ALICE, FAY, ADMIN)] == [
        [FACT],
        [],
        [],
    ]


@pytest.mark.parametrize("era", ERAS)
async def test_every_result_fits_its_schema_for_the_official_client(serve_with_memory, era):
    gateway = await serve_with_memory(rules=[{"tools": ["up__*"], "effect": "approve"}])
    async with gateway.sdk(era) as client:
        assert client.instructions.startswith(
            "Persistent cross-session memory is connected (the memory__* tools)."
        )
        assert "action__wait" in client.instructions and len(client.instructions) < 1000
        tools = [tool for tool in (await client.list_tools()).tools if tool.name.startswith("memory__")]
        assert len(tools) == 6 and all(tool.output_schema and tool.annotations for tool in tools)
        named = {
            "id": (await client.call_tool("memory__remember", {"memory": FACT})).structured_content["id"]
        }
        calls = {
            "search": {"query": "billing"},
            "list": {},
            "get": named,
            "update": named | {"tags": ["a"]},
            "delete": named,
        }
        for name, arguments in calls.items():
            assert not (await client.call_tool(f"memory__{name}", arguments)).is_error


async def test_anothers_private_entry_cannot_be_touched_or_detected(serve_with_memory):
    gateway = await serve_with_memory()
    alice, fay = gateway.memory_client(ALICE), gateway.memory_client(FAY)
    own = [await fay.remember(memory=text) for text in ("merger plans", "lunch plans")]
    before = await fay.search(query="merger lunch")
    secret = (await alice.remember(memory="the merger with Initech"))["id"]
    assert await fay.search(query="merger lunch") == before
    for mind in (fay, gateway.memory_client(ADMIN)):
        answers = [
            [
                await mind.get(id=name),
                await mind.update(id=name, memory="x"),
                await mind.delete(id=name),
                await mind.remember(memory="x", links=[name]),
            ]
            for name in (secret, "mem_0")
        ]
        assert str(answers[0]).replace(secret, "mem_0") == str(answers[1]) and all(
            isinstance(a, str) for a in answers[0]
        )
    assert (await fay.remember(memory="the merger with Initech"))["id"] != secret
    assert (await gateway.rest("DELETE", f"/v1/memories/{secret}", FAY))[0] == 404
    assert (await gateway.get("/v1/memories", FAY, owner="alice"))["items"] == []
    assert "cannot link to a private" in await fay.remember(memory="y", scope="shared", links=[own[0]["id"]])


@pytest.mark.parametrize(
    ("writers", "allowed"), [("admin", [ADMIN]), ("users", [ADMIN, ALICE]), ("all", [ADMIN, ALICE, BOB])]
)
async def test_who_may_write_and_change_shared_entries(serve_with_memory, writers, allowed):
    gateway = await serve_with_memory({"shared_writers": writers})
    written = {
        t: await gateway.memory_client(t).remember(memory=f"note {n}", scope="shared")
        for n, t in enumerate((ADMIN, ALICE, BOB))
    }
    assert [token for token, entry in written.items() if isinstance(entry, dict)] == allowed
    assert len(await gateway.memory_client(FAY).recall("note")) == len(allowed)
    last = written[allowed[-1]]["id"]
    assert "Only its owner" in await gateway.memory_client(FAY).delete(id=last)
    assert isinstance(await gateway.memory_client(BOB).update(id=last, memory="new"), dict) == (
        writers == "all"
    )
    assert (await gateway.memory_client(ADMIN).delete(id=last))["deleted"]


async def test_the_same_text_is_one_entry_and_a_stale_update_is_refused(serve_with_memory):
    minds = [(await serve_with_memory()).memory_client(ALICE) for _ in range(2)]
    made = await asyncio.gather(*(mind.remember(memory=FACT + " " * n) for n in range(3) for mind in minds))
    ((name, version),) = {(entry["id"], entry["version"]) for entry in made}
    updates = await asyncio.gather(
        *(mind.update(id=name, memory=f"MySQL {n}", version=version) for n, mind in enumerate(minds))
    )
    (winner,), (refusal,) = ([u for u in updates if isinstance(u, kind)] for kind in (dict, str))
    assert "now at version 2" in refusal
    assert [await minds[0].recall(word) for word in ("postgresql", "mysql")] == [[], [winner["memory"]]]
    assert (await minds[1].remember(memory=winner["memory"], tags=["db"]))["tags"] == ["db"]


async def test_limits_are_refused_clearly(serve_with_memory):
    mind = (await serve_with_memory({"max_entries": 2})).memory_client(ALICE)
    assert "limit is 32,000" in await mind.remember(memory="é" * 32_001) and "empty" in await mind.remember(
        memory=" "
    )
    results = await asyncio.gather(*(mind.remember(memory=letter * 32_000) for letter in "éabc"))
    assert sum("max_entries" in result for result in results) == 2


async def test_deleted_text_is_gone_and_was_never_in_activity(serve_with_memory, tmp_path):
    gateway = await serve_with_memory()
    mind = gateway.memory_client(ALICE)
    entry = await mind.remember(memory="zanzibar " * 2000, tags=["zanzibar"])
    await mind.remember(text="zanzibar")
    assert len(await mind.recall("zanzibar")) == 1
    assert (await gateway.rest("DELETE", f"/v1/memories/{entry['id']}"))[0] == 204
    assert await mind.recall("zanzibar") == [] and len(await gateway.events()) == 4
    await gateway.stop()
    await cli("store", "export", tmp_path / "all.jsonl", "-c", gateway.file)
    assert not any(
        b"zanzibar" in file.read_bytes() for file in tmp_path.glob("gateway.db*") if file.is_file()
    )
    assert "zanzibar" not in str(await (await serve_with_memory()).events())


async def test_lists_merge_both_scopes_newest_first_across_pages(serve_with_memory):
    mind = (await serve_with_memory()).memory_client(ALICE)
    for n in range(11):
        await mind.remember(
            memory=str(n), scope="shared" if n in (0, 1, 2, 3, 7) else "private", tags=["odd"] * (n % 2)
        )
    for query, expected in (
        ({}, range(11)),
        ({"tag": "odd"}, range(1, 11, 2)),
        ({"scope": "shared"}, (0, 1, 2, 3, 7)),
    ):
        seen, page = [], {"next_cursor": ""}
        while page["next_cursor"] is not None:
            page = await mind.list(limit=2, cursor=page["next_cursor"], **query)
            seen += [int(item["memory"]) for item in page["items"]]
        assert seen == list(expected)[::-1]


async def test_memory_follows_policy_and_is_not_for_the_anonymous(serve_with_memory):
    rules = [
        {"tools": ["memory__*"], "when": "principal.kind == 'agent'", "effect": "deny"},
        {"tools": ["memory__delete"], "effect": "approve"},
    ]
    gateway = await serve_with_memory(
        rules=rules, auth={"anonymous": True, "tokens": TOKENS}, approvals={"hold": "1ms"}
    )
    for token in (None, BOB):
        client = gateway.wire("modern", token)
        assert "memory" not in str(await client.describe()) and "memory" not in str(await client.tool_names())
        assert (await client.error("tools/call", name="memory__list"))["code"] == -32602
    client, name = gateway.wire("modern"), (await gateway.memory_client(ALICE).remember(memory=FACT))["id"]
    assert outcome_of(await client.call("memory__delete", id=name)) == "pending_approval"
    await gateway.decide(*await gateway.pending())
    assert (await client.call("memory__delete", id=name))["structuredContent"]["deleted"]


async def test_export_and_import_keep_everything(serve_with_memory, tmp_path):
    gateway, file = await serve_with_memory(), tmp_path / "memories.jsonl"
    first = await gateway.memory_client(BOB).remember(memory="naïve\u2028line", tags=["a"])
    await gateway.memory_client(ALICE).remember(memory=FACT, links=[first["id"]])
    before = await gateway.get("/v1/memories")
    assert (await gateway.cli("memory", "export", file, "--json")).json == {"exported": 2}
    await gateway.memory_client(BOB).delete(id=first["id"])
    saved = b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n")
    file.write_bytes(saved + b'{"memory": "no owner"}')
    assert "memories.jsonl:3: it names no owner" in (await gateway.cli("memory", "import", file)).err
    file.write_bytes(saved)
    assert (await cli("memory", "import", file, "-c", gateway.file, "--json")).json == {
        "imported": 1,
        "skipped": 1,
    }
    assert await gateway.get("/v1/memories") == before and await gateway.memory_client(ALICE).recall(
        "naive"
    ) == [first["memory"]]
    assert (
        json.loads((await gateway.cli("memory", "export", token=ALICE)).out.split("\n")[0])["memory"] == FACT
    )


async def test_the_same_text_at_once_keeps_every_tag(serve_with_memory):
    mind, tags = (await serve_with_memory()).memory_client(ALICE), [f"t{n}" for n in range(5)]
    await asyncio.gather(*(mind.remember(memory="Tea.", tags=[tag]) for tag in tags))
    (entry,) = (await mind.list(tag="t3"))["items"]
    assert sorted(entry["tags"]) == tags


async def test_a_misspelled_tool_name_leaves_no_text_in_activity(serve_with_memory):
    gateway = await serve_with_memory()
    await gateway.wire("modern").error("tools/call", name="memory.remember", arguments={"memory": "Tea."})
    assert (await gateway.events())[0]["arguments"] == {"memory": "[redacted]"}


async def test_a_search_by_words_goes_on_past_what_one_page_examines(serve_with_memory, monkeypatch):
    gateway = await serve_with_memory()
    for memory in (FACT, *(f"Filler {n}" for n in range(6))):
        await gateway.memory_client(BOB).remember(memory=memory)

    async def found(words, token=ALICE, **more):
        return await gateway.get("/v1/memories", token, q=words, **more)

    assert [each["memory"] for each in (await found("postgresql BILLING"))["items"]] == [FACT]
    assert not (await found("postgresql filler"))["items"] and not (await found("billing", FAY))["items"]
    monkeypatch.setattr("gateway.store.table.SLICE", 2)
    monkeypatch.setattr("gateway.store.table.MAX_EXAMINED", 4)
    first = await found("billing")
    assert not first["items"] and (await found("billing", cursor=first["next_cursor"]))["items"]
