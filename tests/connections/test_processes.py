"""Pasted tokens for a stdio server, which each account runs for itself."""

from tests.support.connections import (
    child,
    paste,
    whoami,
)
from tests.support.harness import ALICE, FAY
from tests.support.oauth import OAUTH, personal_key
from tests.support.processes import is_running
from tests.support.waiting import eventually
from tests.support.wire import text_of, value_of


async def test_each_person_has_their_own_process_with_their_own_token(serve, tmp_path, clock):
    starts = tmp_path / "starts"
    gateway = await serve({"up": child(env={"STARTS": str(starts)})})
    await gateway.until_health("up", "healthy")
    alice, fay = await gateway.connect("legacy"), await gateway.connect("modern", FAY)
    assert await whoami(alice, "up__pid") == "connection_required" and not starts.exists()
    assert (await gateway.get("/v1/connections", ALICE))["items"][0]["help"] == "Make one under Settings"
    await paste(gateway, ALICE, "short-a")
    await paste(gateway, FAY, "short-f")
    assert [value_of(await each.call("up__env"))["TICKETS"] for each in (alice, fay)] == [
        "short-a",
        "short-f",
    ]
    own = {value_of(await each.call("up__pid")) for each in (alice, fay)}
    await eventually(lambda: {pid for pid in map(int, starts.read_text().split()) if is_running(pid)} == own)
    pid = value_of(await fay.call("up__pid"))
    await gateway.rest("DELETE", "/v1/connections/up", FAY)
    assert await whoami(fay, "up__pid") == "connection_required"
    await eventually(lambda: not is_running(pid))


async def test_max_sessions_counts_the_processes_of_all_accounts(serve, tmp_path):
    starts = tmp_path / "starts"
    gateway = await serve({"up": child(env={"STARTS": str(starts)}, max_sessions=4, protocol="legacy")})
    for number in range(6):
        key = (await gateway.mint(principal=f"person-{number}"))["key"]
        await paste(gateway, key, f"t-{number}")
        assert (
            value_of(await (await gateway.connect("modern", key)).call("up__env"))["TICKETS"] == f"t-{number}"
        )
        assert sum(is_running(int(pid)) for pid in starts.read_text().split()) <= 4


async def test_a_child_that_exits_on_a_token_says_why_to_its_person_alone(serve):
    gateway = await serve(
        {"up": child() | {"args": ["-c", "raise SystemExit('Invalid API token')"]}}, auth=OAUTH
    )
    assert "It last said: Invalid API token" in (await paste(gateway, ALICE, "abc"))["error"]
    (shown,) = (await gateway.get("/v1/connections", (await personal_key(gateway, ALICE))["key"]))["items"]
    assert "exited" in shown["error"] and "Invalid" not in shown["error"]
    assert "check their token" in text_of(await (await gateway.connect("modern")).call("up__pid"))
    assert (await gateway.upstream("up"))["health"] == "healthy"
