"""A filtered list reads only what it shows, so nothing is out of reach behind what it does not."""

import pytest

from tests.support.harness import ALICE, BOB, FAY, GUS
from tests.support.ports import free_port
from tests.support.wire import receipt_of

pytestmark = pytest.mark.every_store

OTHERS = 12


@pytest.fixture
def shown_and_read(store_class, monkeypatch):
    scan, read = store_class.scan, []

    async def counted(self, table, *arguments, **options):
        page = await scan(self, table, *arguments, **options)
        if options.get("descending"):  # as lists do, and sweeps do not
            read.extend((table, record.key) for record in page.records)
        return page

    async def list_of(gateway, table, *token, **query):
        read.clear()
        shown = [item["id"] for item in (await gateway.get(f"/v1/{table}", *token, **query))["items"]]
        assert {key for name, key in read if name == table} == set(shown)
        return shown

    monkeypatch.setattr(store_class, "scan", counted)
    return list_of


async def test_an_approver_finds_their_groups_call_and_trust_behind_another_groups(
    serve, puppet, shown_and_read
):
    rule = {"tools": ["up__echo"], "effect": "approve", "earn_trust": {"after": 5}}
    rules = [
        rule | {"name": group, "when": f"args.group == '{group}'", "approvers": [group]}
        for group in ("finance", "legal")
    ]
    gateway = await serve({"up": await puppet("modern")}, [*rules, rule], approvals={"hold": "1ms"})
    client, legal = (
        gateway.wire("modern"),
        await gateway.mint(principal="lee", roles=["approver"], groups=["legal"]),
    )
    finance, anyones = [receipt_of(await client.call("up__echo", group=group)) for group in ("finance", "")]
    others = [receipt_of(await client.call("up__echo", group="legal", n=n)) for n in range(OTHERS)]
    assert await shown_and_read(gateway, "decisions", FAY, status="pending_approval") == [anyones, finance]
    assert await shown_and_read(gateway, "decisions", GUS) == [anyones]
    assert (await gateway.decide(finance), await gateway.decide(others[0], token=legal["key"])) == (200, 200)
    assert await shown_and_read(gateway, "decisions", FAY, status="approved") == [finance]
    assert [len(await shown_and_read(gateway, "trust", token)) for token in (FAY, GUS, ALICE)] == [1, 0, 2]


async def test_memories_are_found_by_any_mix_of_owner_scope_and_tag(serve, shown_and_read):
    gateway, entries = await serve(memory={}), []
    for owner in ("alice", "fay"):
        for scope in ("private", "shared"):
            for tags in ([], ["x"]):
                number = len(entries)
                entries.append(
                    {"id": f"m{number}", "memory": str(number), "owner": owner, "scope": scope, "tags": tags}
                )
    await gateway.rest("POST", "/v1/memories/import", json={"items": entries})
    for owner in ("", "alice", "fay"):
        for scope in ("", "private", "shared"):
            for tag in ("", "x"):
                query = {"owner": owner, "scope": scope, "tag": tag}
                fitting = [
                    e
                    for e in entries
                    if owner in ("", e["owner"]) and scope in ("", e["scope"]) and tag in ("", *e["tags"])
                ]
                visible = [e for e in fitting if e["scope"] == "shared" or e["owner"] == "alice"]
                assert set(await shown_and_read(gateway, "memories", **query)) == {e["id"] for e in fitting}
                assert set(await shown_and_read(gateway, "memories", BOB, **query)) == {
                    e["id"] for e in visible
                }


async def test_a_user_finds_one_handlers_triggers_behind_anothers(serve, shown_and_read, monkeypatch):
    monkeypatch.setattr("gateway.webhooks.dispatcher.Dispatcher.start", lambda _: None)
    gateway, handlers = await serve(webhooks={"allow_networks": ["127.0.0.0/8"], "register": "users"}), []
    for action, times in (("rare", 1), ("common", OTHERS)):
        handler = {"url": f"http://127.0.0.1:{free_port()}", "actions": [action]}
        handlers.append((await gateway.rest("POST", "/v1/handlers", ALICE, json=handler))[1]["id"])
        for n in range(times):
            await gateway.wire("modern").call("action__propose", action=action, payload={"n": n})
    assert [len(await shown_and_read(gateway, "triggers", ALICE, handler_id=h)) for h in handlers] == [
        1,
        OTHERS,
    ]
    assert await shown_and_read(gateway, "triggers", FAY, handler_id=handlers[0]) == []
