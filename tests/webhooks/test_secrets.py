"""What webhooks and held calls must not give away."""

from gateway.store import table
from gateway.store.engines import open_store
from tests.support.harness import ADMIN, ALICE
from tests.support.wire import outcome_of, receipt_of


async def test_an_admins_roleless_key_can_call_back_and_no_more(serve_with_webhooks, receiver):
    gateway = await serve_with_webhooks()
    handler, key = (
        await gateway.register(events=["tool_call.completed"]),
        await gateway.mint(principal="root"),
    )
    await gateway.wire("modern", ALICE).call("action__pending")
    place = f"/v1/triggers/{(await receiver.nth(1)).json['trigger_id']}"
    assert (await gateway.get("/v1/triggers", key["key"]))["items"] == []
    assert (await gateway.rest("GET", place, key["key"]))[0] == 404
    assert (await gateway.rest("POST", f"/v1/handlers/{handler['id']}/rotate", key["key"]))[0] == 403
    assert (await gateway.rest("POST", f"{place}/complete", key["key"], {"Idempotency-Key": "a"}))[0] == 200


async def test_a_held_registration_keeps_its_url_and_secret_to_itself(
    serve_with_webhooks, receiver, clock, store_url
):
    gateway = await serve_with_webhooks(rules=[{"tools": ["handler__register"], "effect": "approve"}])
    await gateway.register(events=["decision.created"])
    client = gateway.wire("modern", ADMIN)
    held = receipt_of(await client.call("handler__register", url=f"{receiver.url}/private", actions=["a"]))
    assert b"private" not in (await receiver.nth(1)).body
    await gateway.decide(held)
    secret = (await client.collect(held))["structuredContent"]["webhook_secret"]
    assert (await client.collect(held))["structuredContent"]["webhook_secret"] == secret
    store = await open_store(store_url, clock)
    stored = b"".join([getattr(write, "value", b"") async for write in store.dump()])
    await store.close()
    assert held.encode() in stored and secret.encode() not in stored
    clock.advance(61)
    assert outcome_of(await client.collect(held)) == "expired"


async def test_trust_does_not_pass_to_another_handler(serve_with_webhooks):
    gateway = await serve_with_webhooks(
        rules=[{"tools": ["action__propose"], "effect": "approve", "earn_trust": {"after": 1}}]
    )
    first, client = await gateway.register(actions=["deploy"]), gateway.wire("modern")
    await gateway.decide(receipt_of(await client.call("action__propose", action="deploy")))
    await gateway.propose(n=1)
    await gateway.rest("DELETE", f"/v1/handlers/{first['id']}")
    await gateway.register(path="/other", actions=["deploy"])
    receipt_of(await client.call("action__propose", action="deploy", payload={"n": 2}))


async def test_a_page_of_large_triggers_is_cut_short(serve_with_webhooks, monkeypatch):
    monkeypatch.setattr(table, "MAX_PAGE_BYTES", 25_000)
    gateway = await serve_with_webhooks()
    await gateway.register(actions=["deploy"])
    made = [await gateway.propose(text="x" * 10_000) for _ in range(5)]
    first = await gateway.get("/v1/triggers")
    second = await gateway.get("/v1/triggers", cursor=first["next_cursor"])
    assert (
        len(first["items"]) == 3 and [each["id"] for each in first["items"] + second["items"]] == made[::-1]
    )
