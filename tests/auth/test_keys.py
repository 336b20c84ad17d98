"""The life of a key."""

import asyncio
import os
import sys

import pytest

from tests.support.cli import cli
from tests.support.harness import ADMIN
from tests.support.waiting import eventually
from tests.support.wire import ERAS

pytestmark = pytest.mark.every_store


async def statuses(gateway, *keys):
    return [(await gateway.rest("GET", "/v1/whoami", key["key"]))[0] for key in keys]


async def test_a_key_stops_at_expiry_and_at_revocation(serve, clock, logs):
    gateway = await serve()
    keys = brief, revoked, cut = [
        await gateway.mint(principal="a", expires_in=life) for life in ("1h", None, None)
    ]
    assert await statuses(gateway, *keys) == [200, 200, 200]
    assert (await gateway.rest("DELETE", f"/v1/keys/{revoked['id']}"))[0] == 204
    assert (await gateway.rest("POST", f"/v1/keys/{cut['id']}/expire"))[0] == 200
    assert await statuses(gateway, *keys) == [200, 401, 401]
    clock.advance(3601)
    assert await statuses(gateway, brief) == [401]
    assert (await gateway.rest("DELETE", f"/v1/keys/{revoked['id']}"))[0] == 404
    changes = [(line["event"], line["by"]) for line in logs if line["event"].startswith("key ")]
    assert changes == [*[("key created", "root")] * 3, ("key revoked", "root"), ("key expiry set", "root")]


async def test_rotation_overlaps_and_keeps_the_principal(serve, clock):
    gateway = await serve()
    old = await gateway.mint(principal="carol", groups=["finance"], roles=["approver"], expires_in="30d")
    rotate = ("POST", f"/v1/keys/{old['id']}/rotate")
    status, new = await gateway.rest(*rotate, json={"overlap": "10m"})
    assert (status, new["groups"], new["roles"]) == (201, ["finance"], ["approver"])
    assert await statuses(gateway, old, new) == [200, 200]
    assert (await gateway.rest(*rotate))[0] == 409
    clock.advance(601)
    assert await statuses(gateway, old, new) == [401, 200]
    clock.advance(30 * 86400)
    assert await statuses(gateway, new) == [401]


async def test_the_list_shows_last_four_and_last_use(serve):
    gateway = await serve()
    key = await gateway.mint(principal="carol")

    async def listed():
        return (await gateway.get("/v1/keys"))["items"][0]

    async def last_use():
        return (await listed())["last_used_at"]

    assert ((await listed())["last_four"], await last_use()) == (key["key"][-4:], None)
    await statuses(gateway, key)
    assert await eventually(last_use) >= key["created_at"]


@pytest.mark.parametrize("era", ERAS)
async def test_revocation_on_one_replica_ends_that_keys_streams_on_another(serve, puppet, clock, era):
    upstream = await puppet("modern")
    upstream.on["tools/call"] = lambda turn: asyncio.Future()
    here, there = await serve({"up": upstream}), await serve({"up": upstream})
    revoked, kept = [await here.mint(principal="carol") for _ in range(2)]
    doomed, spared = [await (await there.connect(era, key["key"])).listen() for key in (revoked, kept)]
    call = asyncio.ensure_future(
        (await there.connect(era, revoked["key"])).send("tools/call", {"name": "up__echo"})
    )
    await eventually(lambda: upstream.seen("tools/call"))
    await here.rest("DELETE", f"/v1/keys/{revoked['id']}")
    clock.advance(1)
    assert await statuses(there, revoked, kept) == [401, 200]
    assert await doomed.rest() == [] and (await call).status == 401
    await upstream.push("notifications/tools/list_changed")
    assert (await spared.next())["method"] == "notifications/tools/list_changed"


async def test_the_command_line_works_by_rest_and_on_the_store(serve):
    gateway = await serve()
    admin = (await cli("keys", "create", "rescue", "--role", "Admin", "-c", gateway.file, "--json")).json
    assert admin["created_by"].startswith("cli:")
    new = (
        await gateway.cli("keys", "rotate", admin["id"], "--overlap", "0", "--json", token=admin["key"])
    ).json
    assert await statuses(gateway, admin, new) == [401, 200]
    listed = await gateway.cli("keys", "list")
    assert [line.split("\t")[0] for line in listed.out.splitlines()] == ["id", new["id"], admin["id"]]
    stream = await (await gateway.connect("modern", new["key"])).listen()
    assert (await cli("keys", "revoke", new["id"], "-c", gateway.file)).status == 0
    assert await stream.rest() == []
    again = await gateway.cli("keys", "revoke", new["id"])
    assert (again.status, again.err) == (1, "error: There is no key with that id\n")


async def test_a_call_outlasts_its_keys_expiry_but_not_its_revocation(serve, puppet, clock):
    upstream = await puppet("modern")
    upstream.on["tools/call"] = lambda turn: asyncio.Future()
    gateway = await serve({"up": upstream})
    key = await gateway.mint(principal="carol", expires_in=60)
    client = gateway.wire("modern", key["key"])
    stream, call = (
        await client.listen(),
        asyncio.ensure_future(client.send("tools/call", {"name": "up__echo"})),
    )
    await eventually(lambda: upstream.seen("tools/call"))
    clock.advance(61)
    assert await stream.rest() == [] and not upstream.seen("tools/call")[0].hung_up
    await gateway.rest("DELETE", f"/v1/keys/{key['id']}")
    assert await (await call).rest() == []
    await eventually(lambda: upstream.seen("tools/call")[0].hung_up)


async def test_keys_are_found_by_what_is_known_of_them(serve):
    gateway = await serve()
    wanted = await gateway.mint(principal="deploy-bot", kind="agent", owner="alice", groups=["Platform"])
    await gateway.mint(principal="carol")
    for words in (wanted["id"], "DEPLOY", "alice platform", f"{wanted['key'][-4:]} bot"):
        found = await gateway.cli("keys", "list", "--search", words, "--json")
        assert [each["id"] for each in found.json["items"]] == [wanted["id"]], words


async def test_the_command_warns_of_an_owner_that_nobody_is(serve):
    gateway = await serve()
    for owner, is_warned in (("alice", False), ("alcie", True)):
        made = await gateway.cli("keys", "create", f"bot-{owner}", "--kind", "agent", "--owner", owner)
        assert (made.status, "nobody has had a key or token" in made.err) == (0, is_warned), made.err


@pytest.mark.parametrize(("answer", "made"), [("n", 0), ("y", 1)])
async def test_on_a_terminal_it_asks_first(serve, answer, made):
    gateway, (keyboard, terminal) = await serve(), os.openpty()
    os.write(keyboard, f"{answer}\n".encode())
    command = ("keys", "create", "bot", "--owner", "alcie", "--url", gateway.url, "--key", ADMIN)
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-m",
        "gateway",
        *command,
        stdin=terminal,
        stdout=terminal,
        stderr=asyncio.subprocess.PIPE,
    )
    _, said = await process.communicate()
    os.close(keyboard), os.close(terminal)
    assert b"all the same?" in said and b"Traceback" not in said
    assert (process.returncode, len((await gateway.get("/v1/keys"))["items"])) == (1 - made, made)
