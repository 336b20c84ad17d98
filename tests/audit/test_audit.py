"""Who changed what."""

import csv
import io
import json

import pytest

from gateway.store.contract import Put, StoreError
from tests.support.cli import cli
from tests.support.harness import ADMIN, ALICE, BOB, FAY, TOKENS
from tests.support.oauth import OAUTH, audit, personal_key, signed_in_client
from tests.support.wire import receipt_of

AUDITOR = "auditor-token-for-tests"
AUTH = OAUTH | {"tokens": [*TOKENS, {"token": AUDITOR, "principal": "ida", "roles": ["auditor"]}]}
HOLD = {"tools": ["up__echo"], "effect": "approve", "earn_trust": {"after": 2}}


async def change_everything(gateway, visit, receiver):
    """Returns the secrets that were made."""
    key, own = await gateway.mint(principal="carol", roles=["approver"]), await personal_key(gateway, ALICE)
    await gateway.rest("POST", f"/v1/keys/{key['id']}/expire", json={"expires_in": "1d"})
    _, rotated = await gateway.rest("POST", f"/v1/keys/{key['id']}/rotate")
    await gateway.rest("DELETE", f"/v1/me/keys/{own['id']}", ALICE)
    client = await signed_in_client(gateway, await visit(gateway, FAY))
    await client.post("revoke", token=client.token)
    for verdict in ("approve", "deny", "approve", "approve"):
        held = receipt_of(await gateway.wire("modern", BOB).call("up__echo", n=len(await audit(gateway))))
        await gateway.decide(held, verdict, reason="=1+1")
    await gateway.rest("DELETE", f"/v1/trust/{(await gateway.get('/v1/trust'))['items'][0]['id']}")
    handler, receiver.answer = await gateway.register(path="/secret-path", actions=["deploy"]), lambda _: 410
    await gateway.reaches(await gateway.propose(), status="dead")
    for action in ("enable", "rotate"):
        await gateway.rest("POST", f"/v1/handlers/{handler['id']}/{action}")
    await gateway.rest("DELETE", f"/v1/handlers/{handler['id']}")
    for action in ("disable", "enable"):
        await gateway.rest("POST", f"/v1/people/carol/{action}")
    await gateway.reconfigure(instructions="Be brief.")
    return [key["key"], own["key"], rotated["key"], client.token, handler["webhook_secret"], "secret-path"]


@pytest.mark.every_store
async def test_every_change_is_recorded_in_its_own_commit(
    serve_with_webhooks, puppet, visit, receiver, store_class, monkeypatch
):
    commits, commit = [], store_class.commit

    async def noting(store, writes, **options):
        await commit(store, writes, **options)
        commits.append(writes)

    monkeypatch.setattr(store_class, "commit", noting)
    gateway = await serve_with_webhooks({"up": await puppet("modern")}, [HOLD], auth=AUTH)
    secrets, records = await change_everything(gateway, visit, receiver), await audit(gateway)
    assert [f"{record['actor']} {record['action']}" for record in records] == [
        *("gateway config.loaded", "root key.created", "alice key.created", "root key.expiry_set"),
        *("root key.created", "root key.rotated", "alice key.revoked"),
        *("fay grant.created", "fay/test-client grant.revoked"),
        *("fay vote.cast", "fay trust.counted", "fay vote.cast", "fay trust.reset"),
        *("fay vote.cast", "fay trust.counted", "fay vote.cast", "fay trust.earned", "root trust.reset"),
        *("root handler.created", "gateway handler.disabled", "root handler.enabled", "root handler.rotated"),
        *("root handler.removed", "root person.disabled", "root person.enabled", "gateway config.reloaded"),
    ]
    assert records[1].keys() == {"id", "time", "actor", "action", "target", "details"}
    assert records[1]["details"]["roles"] == ["approver"] and records[-1]["details"]["changed"] == [
        "instructions"
    ]
    assert not any(secret in json.dumps(records) for secret in secrets)
    tables = {"key": "keys", "grant": "grants", "vote": "decisions", "trust": "trust", "handler": "handlers"}
    for writes in commits:
        changed = {(write.table, write.key) for write in writes if hasattr(write, "table")}
        for record in (json.loads(write.value) for write in writes if getattr(write, "table", "") == "audit"):
            kind = record["action"].partition(".")[0]
            assert (
                (tables | {"person": "disabling", "config": "gateway"})[kind],
                record["target"],
            ) in changed


async def test_a_change_that_cannot_be_recorded_is_not_made(serve, store_class, monkeypatch):
    gateway, commit = await serve(), store_class.commit

    async def refusing(store, writes, **options):
        if any(isinstance(write, Put) and write.table == "audit" for write in writes):
            raise StoreError("it is down")
        await commit(store, writes, **options)

    monkeypatch.setattr(store_class, "commit", refusing)
    assert (await gateway.rest("POST", "/v1/keys", json={"principal": "carol"}))[0] == 503
    with pytest.raises(StoreError):
        await gateway.reconfigure(auth={"tokens": TOKENS[:1]})
    assert (await gateway.get("/v1/keys"))["items"] == [] and (await gateway.get("/v1/whoami", ALICE))


async def test_a_configuration_is_recorded_once_and_also_if_it_changed_during_a_restart(serve, puppet):
    up, other = await puppet("modern"), await puppet("modern")
    replicas = [await serve({"up": up}) for _ in range(2)]
    for replica in replicas:
        await replica.reconfigure(upstreams={"up": {"url": up.url}, "other": {"url": other.url}})
    later = await serve({"up": up, "other": other}, [HOLD], approvals={"hold": "1s"})
    assert [(each["action"], each["details"]) for each in (await audit(later))[1:]] == [
        ("config.reloaded", {"changed": ["upstreams"], "upstreams": ["other"]}),
        ("config.loaded", {"changed": ["approvals", "policy"], "upstreams": []}),
    ]


@pytest.mark.every_store
async def test_filters_pages_and_retention(serve, clock):
    gateway, times = await serve(auth=AUTH, audit={"retention": "10d"}), []
    for name in "abcd":
        clock.advance(86400)
        times.append(str(clock.now() - 1))
        await (personal_key(gateway, ALICE, name) if name in "ab" else gateway.mint(principal=name))

    async def found(**query):
        names, page = [], {"next_cursor": ""}
        while page["next_cursor"] is not None:
            page = await gateway.get("/v1/audit", AUDITOR, limit=1, cursor=page["next_cursor"], **query)
            names += [each["details"].get("principal", "-")[-1] for each in page["items"]]
        return "".join(names)

    assert await found() == "dcba-"
    assert (
        await found(action="key.*")
        == await found(action="key")
        == await found(action="key.created")
        == "dcba"
    )
    assert (await found(actor="alice"), await found(actor="alice", action="key.revoked")) == ("ba", "")
    assert (await found(since=times[1], until=times[3]), await found(since="36h")) == ("cb", "dc")
    assert (await gateway.rest("GET", "/v1/audit?since=yesterday"))[0] == 400
    listed = await cli("audit", "--actor", "root", "-c", gateway.file, "--json")
    assert [each["details"]["principal"] for each in listed.json["items"]] == ["d", "c"]
    clock.advance(8.5 * 86400)
    assert await found() == "dc"


async def test_an_auditor_reads_everything_and_changes_nothing(serve_with_webhooks, puppet, visit):
    gateway = await serve_with_webhooks({"up": await puppet("modern")}, [HOLD], auth=AUTH)
    key, handler = await gateway.mint(principal="carol"), await gateway.register(actions=["deploy"])
    await gateway.decide(receipt_of(await gateway.wire("modern", BOB).call("up__echo", n=1)))
    held, before = receipt_of(await gateway.wire("modern", BOB).call("up__echo")), await audit(gateway)
    event = (await gateway.events())[0]["id"]
    for path in ("activity", f"activity/{event}", "decisions", f"decisions/{held}", "audit"):
        assert await gateway.get(f"/v1/{path}", AUDITOR) == await gateway.get(f"/v1/{path}", ADMIN)
    assert (await gateway.get("/v1/activity/summary", AUDITOR))["events"] == 2
    assert (await gateway.rest("GET", "/v1/audit", FAY))[0] == 403

    trust = (await gateway.get("/v1/trust"))["items"][0]["id"]
    ids = {"keys": key["id"], "handlers": handler["id"], "decisions": held, "people": "alice", "trust": trust}
    for route in gateway.routes:
        if route.method != "GET" and (kind := route.path.split("/")[2]) in ids:
            body = {"/v1/keys": {"principal": "a"}, "/v1/handlers": {"url": handler["url"]}}.get(
                route.path, {}
            )
            status, _ = await gateway.rest(route.method, route.path.format(id=ids[kind]), AUDITOR, json=body)
            assert status in (403, 404), route.path
    assert await audit(gateway) == before
    ida = await visit(gateway, AUDITOR)
    assert held in (await ida.get()).text and "up__echo" in (await ida.get("/activity")).text
    assert 'value="approve"' not in (await ida.get(f"/decisions/{held}")).text


async def test_the_page_and_its_exports(serve, visit):
    gateway = await serve(auth=AUTH)
    key = await gateway.mint(principal="=cmd<b>", roles=["admin"])
    await gateway.rest("POST", "/v1/people/alice/disable", key["key"])
    ida = await visit(gateway, AUDITOR)
    page = await ida.get("/audit", action="person.*")
    assert "=cmd&lt;b&gt;" in page.text and "key.created" not in page.text
    rows = list(csv.DictReader(io.StringIO((await ida.get("/audit/csv")).text.removeprefix("\ufeff"))))
    assert [row["actor"] for row in rows] == ["'=cmd<b>", "root", "gateway"]
    assert json.loads(rows[1]["details"])["roles"] == ["admin"]
    lines = (await ida.get("/audit/jsonl", actor="root")).text.splitlines()
    assert list(map(json.loads, lines)) == await audit(gateway, actor="root")
    assert (await ida.get("/audit", since="never")).status == 400
    assert (await (await visit(gateway, FAY)).get("/audit/csv")).status == 403
