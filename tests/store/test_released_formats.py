"""Data that a release has stored opens, whole.

format_1/ is one store, made by commit 0927304: as its `store export`, and as a dump of its SQLite file.
facts.json has what that gateway answered, its policy, and the key and ids that its caller was given.
with_an_agent.jsonl is the export of another store of that commit, in which all is done by alice's agent bob.
"""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from gateway.store import formats
from gateway.store.engines import open_store
from tests.servers.puppet import tool
from tests.support.cli import cli
from tests.support.harness import ADMIN, ALICE, BOB, FAY
from tests.support.oauth import OAUTH, personal_key
from tests.support.ports import free_port
from tests.support.waiting import eventually
from tests.support.wire import TASKS, outcome_of, receipt_of, text_of

RELEASED = Path(__file__).with_name("format_1")
FACTS = json.loads((RELEASED / "facts.json").read_text())
TABLES = {json.loads(line).get("table") for line in (RELEASED / "export.jsonl").read_text().splitlines()}


@pytest.fixture(params=["as it is", "through one more migration"])
def expected_format(request, monkeypatch):
    if request.param != "as it is":
        keeping = dict.fromkeys(TABLES - {None, "gateway"}, lambda record: [record])
        monkeypatch.setitem(formats.MIGRATIONS, formats.latest_format() + 1, keeping)
    return formats.latest_format()


async def import_export(file, store_url, tmp_path, clock, monkeypatch):
    monkeypatch.setattr("gateway.cli.actions.store.Clock", lambda: clock)
    (tmp_path / "import.yaml").write_text(json.dumps({"store": store_url, "upstreams": {}}))
    imported = await cli("store", "import", file, "-c", tmp_path / "import.yaml")
    assert imported.status == 0, imported.err


@pytest.fixture
async def upgraded(request, serve, puppet, clock, monkeypatch, tmp_path, store_url, expected_format):
    """A gateway on that store, a minute after it was made."""
    clock.advance(FACTS["time"] + 60 - clock.now())
    if request.param == "file":
        with closing(sqlite3.connect(tmp_path / "gateway.db")) as db:
            db.executescript((RELEASED / "store.sql").read_text())
    else:
        await import_export(RELEASED / "export.jsonl", store_url, tmp_path, clock, monkeypatch)
    tools = [tool("echo", description="Echoes."), tool("job")]
    upstream = await puppet("modern", tools, extensions=TASKS["extensions"])
    upstream.on["tasks/get"] = lambda turn: {
        "taskId": "t1",
        "status": "working",
        "asked": turn.params["taskId"],
    }
    # Its handler's address is that of a server which is long gone.
    monkeypatch.setattr("gateway.webhooks.dispatcher.Dispatcher.start", lambda _: None)
    return await serve({"up": upstream}, FACTS["policy"], memory={}, approvals={"hold": "1ms"})


every_way = pytest.mark.parametrize(
    ("upgraded", "store_url"),
    [("file", "sqlite"), ("export", "sqlite"), ("export", "redis"), ("export", "postgresql")],
    indirect=True,
)


@every_way
async def test_every_list_has_what_it_had(upgraded, store_url, clock, expected_format):
    for route, before in FACTS["answers"].items():
        now = (await upgraded.get(route))["items"]
        assert before and [{key: item[key] for key in before[0]} for item in now] == before, route
    store = await open_store(store_url, clock)
    assert await store.format() == expected_format
    await store.close()


@every_way
async def test_its_work_goes_on(upgraded):
    client, held = upgraded.wire("modern", FACTS["key"]), FACTS["decisions"]
    assert await upgraded.decide(held["pending_approval"]) == 200
    for status, number in (("pending_approval", 1), ("approved", 2), ("completed", 11)):
        assert json.loads(text_of(await client.collect(held[status]))) == {"n": number}
    assert outcome_of(await client.collect(held["denied"])) == "denied"
    assert json.loads(text_of(await client.call("up__echo", n=12))) == {"n": 12}  # by earned trust
    assert outcome_of(await client.call("up__job")) == "rate_limited"
    assert await upgraded.decide(FACTS["proposal"]) == 200
    assert await upgraded.status(FACTS["proposal"]) == "completed"

    found = await client.call("memory__search", query="When do deploys go out?")
    assert [hit["memory"] for hit in found["structuredContent"]["items"]] == ["Deploys go out on Tuesdays."]
    polling = upgraded.wire("modern", FACTS["key"], capabilities=TASKS)
    assert (await polling.result("tasks/get", taskId=FACTS["task"]))["asked"] == "t1"
    session = upgraded.wire("legacy", FACTS["key"], path="/mcp/up")
    session.session = FACTS["session"]
    assert json.loads(text_of(await session.call("echo", n=0))) == {"n": 0}


@every_way
async def test_its_users_are_people_whose_keys_count(upgraded):
    await upgraded.reconfigure(auth=OAUTH)
    (carol,) = (await upgraded.get("/v1/people", q="carol"))["items"]
    assert (carol["groups"], carol["has_credential"]) == (["finance"], True)
    key = (await personal_key(upgraded, FACTS["key"]))["key"]
    assert (await upgraded.get("/v1/whoami", key))["groups"] == ["finance"]


@every_way
async def test_the_newer_filters_find_its_data(upgraded):
    async def found(route, token=ADMIN, **query):
        return [item["id"] for item in (await upgraded.get(route, token, **query))["items"]]

    def before(route, **fields):
        return [each["id"] for each in FACTS["answers"][route] if fields.items() <= each.items()] or None

    assert await found("/v1/decisions", FAY) == before("/v1/decisions")
    assert await found("/v1/trust", FAY) == before("/v1/trust")
    for memory in FACTS["answers"]["/v1/memories"]:
        assert memory["id"] in await found("/v1/memories", scope=memory["scope"])
        for tag in memory["tags"]:
            assert memory["id"] in await found("/v1/memories", scope=memory["scope"], tag=tag)
    summary = await upgraded.get("/v1/activity/summary")  # which also has them indexed
    assert summary["events"] == len(before("/v1/activity"))
    assert await found("/v1/activity", tool="up__e*") == before("/v1/activity", tool="up__echo")


@pytest.mark.every_store
async def test_a_user_finds_what_their_agent_did_in_it(
    serve, puppet, store_url, tmp_path, clock, monkeypatch
):
    file = RELEASED / "with_an_agent.jsonl"
    clock.advance(json.loads(file.read_text().splitlines()[-2])["time"] + 60 - clock.now())
    await import_export(file, store_url, tmp_path, clock, monkeypatch)
    rule = {"name": "all", "tools": ["up__echo"], "effect": "approve", "earn_trust": {"after": 3}}
    gateway = await serve({"up": await puppet("modern")}, [rule])

    async def counts():
        routes = ("decisions", "trust", "handlers", "triggers", "principals")
        return [len((await gateway.get(f"/v1/{route}", ALICE))["items"]) for route in routes]

    async def are_found():
        return await counts() == [2, 1, 1, 1, 1]

    await eventually(are_found)
    assert len(await gateway.events(ALICE, owner="alice")) == 4  # its `execution` names no owner
    assert (await gateway.get("/v1/trust", ALICE))["items"][0]["void"] is None


@pytest.mark.parametrize("step", sorted(formats.MIGRATIONS))
async def test_migrated_records_are_in_the_indexes_that_new_ones_are(serve, puppet, store_url, clock, step):
    rule = {"tools": ["up__echo"], "effect": "approve", "approvers": ["finance"], "earn_trust": {"after": 2}}
    webhooks = {"allow_networks": ["127.0.0.0/8"], "register": "users"}
    gateway = await serve(
        {"up": await puppet("modern")}, [rule], memory={}, approvals={"hold": "1ms"}, webhooks=webhooks
    )
    handler = {"url": f"http://127.0.0.1:{free_port()}", "events": ["decision.created"]}
    assert (await gateway.rest("POST", "/v1/handlers", ALICE, json=handler))[0] == 201
    client = gateway.wire("modern")
    await gateway.mint(principal="alice")
    await gateway.mint(principal="bot", kind="agent", owner="alice")
    for token in (ALICE, BOB):
        await gateway.decide(receipt_of(await gateway.wire("modern", token).call("up__echo")))
    for scope in ("private", "shared"):
        await client.call("memory__remember", memory="Tea.", scope=scope, tags=["a", "é"])
    store, seen = await open_store(store_url, clock), set()
    async for record in store.dump():
        if rewrite := formats.MIGRATIONS[step].get(getattr(record, "table", None)):
            (again,) = rewrite(record)
            for later in (each for number, each in formats.MIGRATIONS.items() if number > step):
                (again,) = later[record.table](again) if record.table in later else [again]
            assert again.indexes == record.indexes
            seen.add(record.table)
    await store.close()
    assert seen == set(formats.MIGRATIONS[step])
