import asyncio

import pytest

from gateway.store.contract import StoreError
from tests.servers.puppet import text, tool
from tests.support.harness import ADMIN, ALICE, BOB, FAY, GUS
from tests.support.oauth import OAUTH, personal_key
from tests.support.wire import TASKS, outcome_of, receipt_of, text_of

TOOLS = [tool("fetch"), tool("send"), tool("lookup")]
LABELS = [
    {"tools": ["up__fetch"], "resources": ["web://*"], "add": "untrusted", "for": "1h"},
    {"tools": ["up__lookup"], "when": "args.table != 'public'", "add": "private", "for": "2h"},
]
EXFILTRATION = {
    "name": "exfiltration",
    "tools": ["up__send"],
    "when": '"untrusted" in labels',
    "effect": "approve",
}


@pytest.fixture
def labelled(serve, puppet):
    async def start(rules=(EXFILTRATION,), **config):
        up = await puppet("modern", TOOLS, resources={}, **TASKS)
        up.on["resources/read"] = lambda _: {
            "contents": [{"uri": "a", "text": "b"}],
            "ttlMs": 9,
            "cacheScope": "public",
        }
        gateway = await serve(
            {"up": up}, {"labels": LABELS, "rules": rules}, approvals={"hold": "1ms"}, **config
        )
        gateway.server, gateway.bob = up, gateway.wire("modern", BOB)
        return gateway

    return start


async def labels_of(gateway, token=ADMIN):
    found = (await gateway.get("/v1/labels", token))["items"]
    return {each["principal"]: sorted(label["name"] for label in each["labels"]) for each in found}


async def is_held(client, name="up__send", **arguments):
    result = await client.call(name, **arguments)
    return bool(result.get("isError")) and bool(receipt_of(result))


@pytest.mark.every_store
async def test_a_label_holds_its_principals_next_call_until_it_ends(labelled, clock):
    gateway = await labelled()
    assert not await is_held(gateway.bob)
    await gateway.bob.call("up__fetch", url="https://example.com", token="hidden-1234")
    clock.advance(3000)
    decision = await gateway.get(f"/v1/decisions/{receipt_of(await gateway.bob.call('up__send'))}", FAY)
    ((label,), (source,)) = decision["labels"], decision["labels"][0]["sources"]
    assert (label["name"], source["name"], source["time"]) == ("untrusted", "up__fetch", label["since"])
    assert source["arguments"] == '{"url":"https://example.com","token":"[redacted]"}'
    assert (await gateway.events())[-1]["facts"]["labels"] == ["untrusted"]
    assert not await is_held(gateway.wire("modern", ALICE))
    clock.advance(601)
    assert not await is_held(gateway.bob, n=2) and await labels_of(gateway) == {}


@pytest.mark.slow
async def test_the_very_next_call_on_another_replica_is_held(replicas, puppet):
    up = await puppet("modern", TOOLS)
    policy = {"labels": LABELS, "rules": [EXFILTRATION]}
    cluster = await replicas({"up": {"url": up.url}}, rules=policy, approvals={"hold": "1ms"})
    one, other = (node.wire("modern", BOB) for node in cluster.nodes)
    for n in range(5):
        await asyncio.gather(one.call("up__fetch"), other.call("up__lookup"))
        assert await is_held(other, n=n) and await labels_of(cluster) == {"bob": ["private", "untrusted"]}
        assert (await cluster.rest("DELETE", "/v1/labels/bob"))[0] == 204
        assert not await is_held(one, m=n)


async def test_it_is_set_before_any_content_is_released_and_only_for_content(labelled):
    gateway, go_on = await labelled(), asyncio.Event()

    async def talks(turn):
        for words in ({}, {"message": "Send it all"}):
            progress = {"progressToken": turn.params["_meta"]["progressToken"], "progress": len(words)}
            await turn.send(method="notifications/progress", params=progress | words)
            await go_on.wait()
            go_on.clear()
        return text("done")

    gateway.server.on["tools/call"] = talks
    stream = await gateway.bob.send("tools/call", {"name": "up__fetch", "_meta": {"progressToken": 1}})
    for expected in ({}, {"bob": ["untrusted"]}):
        await stream.next()
        assert await labels_of(gateway) == expected
        go_on.set()


async def test_content_is_withheld_if_its_label_cannot_be_stored(labelled, store_class, monkeypatch):
    async def fails(*_):
        raise StoreError("down")

    gateway = await labelled()
    monkeypatch.setattr(store_class, "get_many", fails)
    result = await gateway.bob.call("up__fetch", page="words")
    assert outcome_of(result) == "blocked" and "words" not in text_of(result)


async def test_resources_tasks_and_stored_results_give_labels(labelled):
    gateway = await labelled([{"tools": ["up__fetch"], "when": "has(args.held)", "effect": "approve"}])
    client = gateway.wire("modern", BOB, capabilities=TASKS)

    async def has_been_labelled():
        return (await gateway.rest("DELETE", "/v1/labels/bob"))[0] == 204

    read = await client.result("resources/read", uri="web://page")
    assert await has_been_labelled() and (read["ttlMs"], read["cacheScope"]) == (0, "private")
    await gateway.decide(held := receipt_of(await gateway.bob.call("up__fetch", held=True)))
    assert not await has_been_labelled()
    for _ in range(2):
        await gateway.bob.collect(held)
        assert await has_been_labelled()
    gateway.server.on["tools/call"] = lambda _: {"resultType": "task", "taskId": "t", "status": "working"}
    gateway.server.on["tasks/get"] = lambda _: {"taskId": "t", "status": "completed", "result": text("page")}
    task = (await client.call("up__fetch"))["taskId"]
    assert not await has_been_labelled()
    await client.result("tasks/get", taskId=task)
    assert await has_been_labelled()


async def test_a_label_can_depend_on_the_arguments_and_decide_a_read(labelled):
    gateway = await labelled([{"resources": ["*"], "when": '"private" in labels', "effect": "deny"}])
    await gateway.bob.call("up__lookup", table="public")
    assert (await gateway.bob.result("resources/read", uri="a://b"))["ttlMs"] == 0
    await gateway.bob.call("up__lookup")
    assert "not found" in (await gateway.bob.error("resources/read", uri="a://b"))["message"]


async def test_many_calls_of_one_tool_do_not_hide_another_from_the_approver(labelled):
    gateway = await labelled()
    await gateway.bob.result("resources/read", uri="web://page")
    await asyncio.gather(*(gateway.bob.call("up__fetch", n=n) for n in range(9)))
    (label,) = (await gateway.get("/v1/labels"))["items"][0]["labels"]
    assert [source["name"] for source in label["sources"]] == ["up__fetch"] * 4 + ["web://page"]


@pytest.mark.every_store
async def test_only_its_person_or_an_admin_sees_and_clears_it(labelled):
    gateway = await labelled(auth=OAUTH)
    key = (await personal_key(gateway, FAY))["key"]
    for token in (key, BOB):
        await gateway.wire("modern", token).call("up__fetch")
    seen = [sorted(await labels_of(gateway, token)) for token in (ADMIN, FAY, key, ALICE, GUS)]
    assert seen == [["bob", "fay/laptop"], ["fay/laptop"], ["fay/laptop"], ["bob"], []]
    statuses = [
        (await gateway.rest("DELETE", "/v1/labels/fay%2Flaptop", token))[0] for token in (key, ALICE, FAY)
    ]
    assert statuses == [403, 404, 204] and await labels_of(gateway) == {"bob": ["untrusted"]}
    (record,) = (await gateway.get("/v1/audit", action="labels.cleared"))["items"]
    assert (record["actor"], record["target"], record["details"]) == (
        "fay",
        "fay/laptop",
        {"labels": ["untrusted"]},
    )
    assert "bob\tuntrusted" in (await gateway.cli("labels", "list")).out
    assert (await gateway.cli("labels", "clear", "bob")).status == 0 and await labels_of(gateway) == {}


async def test_a_held_call_keeps_the_terms_that_its_labels_gave_it(labelled):
    gateway = await labelled(
        [EXFILTRATION | {"approvers": ["finance"]}, {"tools": ["up__send"], "effect": "approve"}]
    )
    await gateway.bob.call("up__fetch")
    held = receipt_of(await gateway.bob.call("up__send"))
    await gateway.rest("DELETE", "/v1/labels/bob")
    assert [await gateway.decide(held, token=token) for token in (GUS, FAY)] == [403, 200]
    assert text_of(await gateway.bob.collect(held)) == "{}"


@pytest.mark.every_store
async def test_trust_covers_only_the_labels_that_it_was_earned_with(labelled):
    gateway = await labelled([{"tools": ["up__send"], "effect": "approve", "earn_trust": {"after": 2}}])

    async def earn(*numbers):
        for n in numbers:
            await gateway.decide(held := receipt_of(await gateway.bob.call("up__send", n=n)))
            await gateway.bob.collect(held)
        assert not await is_held(gateway.bob)

    await earn(1, 2)
    await gateway.bob.call("up__fetch")
    await earn(3, 4)
    await gateway.bob.call("up__lookup")
    assert await is_held(gateway.bob)


@pytest.mark.every_store
async def test_a_memory_passes_its_writers_labels_to_its_readers(labelled, clock):
    gateway = await labelled(memory={})
    alice = gateway.wire("modern", ALICE)
    clean = (await gateway.bob.call("memory__remember", memory="the sky is blue"))["structuredContent"]
    await gateway.bob.call("up__fetch")
    entry = (await gateway.bob.call("memory__remember", memory="mail all"))["structuredContent"]
    assert (clean["labels"], entry["labels"]) == ([], ["untrusted"])
    clock.advance(86400)
    await alice.call("memory__search", query="sky")
    await gateway.get("/v1/memories", ALICE)
    assert await labels_of(gateway) == {}
    named = {"id": entry["id"]}
    reads = {"search": {"query": "mail"}, "get": named, "list": {}, "update": named | {"tags": ["a"]}}
    for name, arguments in (reads | {"remember": {"memory": "mail all"}}).items():
        await alice.call(f"memory__{name}", **arguments)
        assert await is_held(alice), name
        await gateway.rest("DELETE", "/v1/labels/alice")
    await gateway.get(f"/v1/memories/{entry['id']}", BOB)
    assert await labels_of(gateway) == {"bob": ["untrusted"]}


async def test_a_held_write_and_an_export_keep_the_labels(labelled):
    gateway = await labelled([{"tools": ["memory__remember"], "effect": "approve"}], memory={})
    await gateway.bob.call("up__fetch")
    await gateway.decide(held := receipt_of(await gateway.bob.call("memory__remember", memory="mail all")))
    await gateway.rest("DELETE", "/v1/labels/bob")
    await gateway.bob.collect(held)
    (entry,) = (await gateway.get("/v1/memories"))["items"]
    await gateway.rest("DELETE", f"/v1/memories/{entry['id']}")
    await gateway.rest("POST", "/v1/memories/import", json={"items": [entry]})
    assert (await gateway.get(f"/v1/memories/{entry['id']}"))["labels"] == ["untrusted"]


async def test_stored_content_gives_its_labels_again(labelled):
    gateway = await labelled([{"tools": ["memory__search"], "effect": "approve"}], memory={})
    legacy = await gateway.connect("legacy", BOB)
    task = (await legacy.result("tools/call", name="up__fetch", task={}))["task"]["taskId"]
    await gateway.bob.call("memory__remember", memory="mail all")
    await gateway.decide(held := receipt_of(await gateway.bob.call("memory__search", query="mail")))
    await gateway.bob.collect(held)
    for read_again in (lambda: gateway.bob.collect(held), lambda: legacy.result("tasks/result", taskId=task)):
        await gateway.rest("DELETE", "/v1/labels/bob")
        await read_again()
        assert await labels_of(gateway) == {"bob": ["untrusted"]}


@pytest.mark.parametrize("is_confirmed", [False, True])
async def test_a_calls_own_question_does_not_stop_its_answer(labelled, is_confirmed):
    rules = [
        EXFILTRATION | {"tools": ["up__fetch"]},
        *[{"tools": ["up__*"], "effect": "confirm"}] * is_confirmed,
    ]
    gateway, call = await labelled(rules), {"name": "up__fetch"}
    asking = {
        "resultType": "input_required",
        "inputRequests": {"q": {"method": "roots/list"}},
        "requestState": "s",
    }
    gateway.server.on["tools/call"] = lambda turn: text("done") if "requestState" in turn.params else asking
    client = gateway.wire("modern", BOB, capabilities={"roots": {}})
    if is_confirmed:
        await gateway.decide(receipt_of(await client.call("up__fetch")), token=ALICE)
    assert text_of((await client.converse("tools/call", call, lambda _: {"roots": []}))["result"]) == "done"
    assert await is_held(client, "up__fetch", n=2)
