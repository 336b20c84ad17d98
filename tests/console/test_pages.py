import csv
import io
import json
import re

from gateway.console import export
from tests.servers.puppet import tool
from tests.support.harness import ADMIN, ALICE, BOB, FAY, GUS
from tests.support.waiting import eventually
from tests.support.wire import receipt_of

HOLD = {"tools": ["up__echo"], "effect": "approve", "approvers": ["finance"], "earn_trust": {"after": 3}}


async def test_pages_and_forms_have_the_rest_apis_permissions(serve, puppet, visit):
    upstream = await puppet("modern", [tool("echo"), tool("forbidden")])
    rules = [HOLD, {"tools": ["up__forbidden"], "effect": "deny"}]
    gateway = await serve({"up": upstream}, rules, approvals={"hold": "1ms"})
    held = receipt_of(await gateway.wire("modern", BOB).call("up__echo", word="private"))
    admin, fay, gus = [await visit(gateway, token) for token in (ADMIN, FAY, GUS)]
    place = f"/decisions/{held}"

    assert [(await each.get(place)).status for each in (admin, fay, gus)] == [200, 200, 404]
    assert [(await each.post(place, do="approve")).status for each in (admin, gus)] == [403, 404]
    assert "private" not in (await gus.get()).text + (await gus.get("/activity/jsonl")).text
    assert ["forbidden" in (await each.get("/upstreams/up")).text for each in (admin, gus)] == [True, False]
    assert (
        (await gus.get("/keys")).status == (await gus.post("/keys", do="create", principal="x")).status == 403
    )
    assert await gateway.status(held) == "pending_approval"

    assert "Your vote is recorded" in (await fay.post(place, do="approve")).text
    late = await fay.post(place, do="deny")
    assert late.status == 409 and "already approved" in late.text
    (trust,) = (await gateway.get("/v1/trust"))["items"]
    assert (await fay.post("/trust", do="reset", id=trust["id"])).status == 403
    assert "No trust yet" in (await admin.post("/trust", do="reset", id=trust["id"])).text


async def test_a_key_is_shown_once_and_a_mistake_loses_nothing_typed(serve, visit):
    gateway = await serve()
    admin = await visit(gateway, ADMIN)
    form = {"do": "create", "principal": "carol", "groups": "a, b", "approver": "on"}
    refused = await admin.post("/keys", **form, expires_in="soon")
    assert refused.status == 400 and "expires_in: expected" in refused.text and 'value="a, b"' in refused.text
    key = re.search(r"sk-cs-\w+", (await admin.post("/keys", **form)).text)[0]
    caller = await gateway.get("/v1/whoami", key)
    assert (caller["groups"], caller["roles"]) == (["a", "b"], ["approver"])
    assert key not in (await admin.get("/keys")).text
    await admin.post("/keys", do="revoke", id=caller["credential"])
    assert (await gateway.rest("GET", "/v1/whoami", key))[0] == 401


async def test_dead_letters_are_replayed_and_memories_erased(serve, puppet, visit):
    hook, hooks = await puppet("modern"), {"allow_networks": ["127.0.0.0/8"], "retry_schedule": ["1ms"]}
    await hook.stop()
    gateway = await serve(memory={}, webhooks=hooks)
    await gateway.rest("POST", "/v1/handlers", json={"url": hook.url, "events": ["tool_call.completed"]})
    entry = (await gateway.wire("modern", BOB).call("memory__remember", memory="Tea."))["structuredContent"]
    admin, alice, fay = [await visit(gateway, token) for token in (ADMIN, ALICE, FAY)]

    async def died(attempts):
        found = (await gateway.get("/v1/triggers", status="dead"))["items"]
        return found and len(found[0]["attempts"]) == attempts and found[0]["id"]

    await admin.post(f"/triggers/{await eventually(lambda: died(1))}", do="replay")
    await eventually(lambda: died(2))
    (chosen,) = re.findall(r'name="(handler \w+)" checked', (await admin.get("/webhooks/replay")).text)
    assert "1 replayed" in (await admin.post("/webhooks", do="replay-all", **{chosen: "on"})).text
    assert (await fay.post("/memories", do="delete", id=entry["id"])).status == 404
    assert "Tea." in (await alice.get("/memories")).text
    assert "Tea." not in (await alice.post("/memories", do="delete", id=entry["id"])).text


async def test_exports_are_whole_filtered_and_safe_in_a_spreadsheet(serve, puppet, visit, monkeypatch):
    monkeypatch.setattr(export, "SLICE", 2)
    gateway = await serve({"up": await puppet("modern")}, activity={"arguments": "full"})
    client, names = await gateway.connect("legacy"), ["=1+1", "+x", "-x", "@x", "\t=x", 'é,"\n']
    for name in names:
        await client.error("tools/call", name=name)
    message = client.message("tools/call", {"name": "up__echo", "arguments": {"n": [1]}})
    await (await client.post(json.dumps(message, indent=2).encode())).last()
    admin = await visit(gateway, ADMIN)
    rows = csv.DictReader(
        io.StringIO((await admin.get("/activity/csv", outcome="invalid")).text[1:], newline="")
    )
    assert [row["tool"] for row in rows][::-1] == [f"'{name}" for name in names[:-1]] + names[-1:]
    lines = (await admin.get("/activity/jsonl")).text.splitlines()
    assert list(map(json.loads, lines))[::-1] == await gateway.events()
    assert (await admin.get("/activity/csv", since="whenever")).status == 400


async def test_the_summary_counts_by_time(serve, puppet, clock):
    gateway = await serve({"up": await puppet("modern")})
    client = gateway.wire("modern")
    await client.error("tools/call", name="up__unknown")
    clock.advance(7200)
    for _ in range(3):
        await client.call("up__echo")
    summary = await gateway.get("/v1/activity/summary")
    assert summary["complete"] and summary["outcomes"] == {"ok": 3, "invalid": 1}
    assert next(bucket["outcomes"] for bucket in summary["buckets"] if bucket["outcomes"]) == {"invalid": 1}
    durations = sorted(event["duration_ms"] for event in await gateway.events(outcome="ok"))
    assert [(each["calls"], each["median_ms"], each["max_ms"]) for each in summary["latency"]] == [
        (3, *durations[1:])
    ]
    assert (await gateway.get("/v1/activity/summary", FAY))["events"] == 0
    assert (await gateway.get("/v1/activity/summary", since="9999-01-01"))["events"] == 0
