"""Pins, where a `command` is upgraded while some of its processes run."""

import sys

import pytest

from tests.servers import versioned
from tests.support.harness import ALICE, FAY, GUS
from tests.support.pins import UNCACHED, accept, changes, refusal_of, until_changes, until_listed
from tests.support.waiting import eventually
from tests.support.wire import ASKABLE, ERAS, outcome_of, text_of


@pytest.fixture
def version(tmp_path):
    (tmp_path / "version").write_text("old")
    return tmp_path / "version"


@pytest.fixture
def upstreams(version):
    return {"up": {"command": sys.executable, "args": [versioned.__file__, str(version)], "pin": "enforce"}}


@pytest.mark.parametrize("era", ERAS)
async def test_a_newer_process_is_not_called_until_its_change_is_accepted(serve, upstreams, version, era):
    gateway = await serve(upstreams)
    early, late, last = [await gateway.connect(era, token) for token in (ALICE, FAY, GUS)]
    assert text_of(await early.call("up__run")) == "old"
    version.write_text("new")
    assert outcome_of(await late.call("up__run")) == "upstream_unavailable"
    assert "until an admin" in await refusal_of(late, "up__run")
    await until_listed(last)  # the gateway's own process is now the newer too
    await accept(gateway, *await changes(gateway, None))

    results = [await each.call("up__run") for each in (early, late, last)]
    assert [text_of(each) for each in results] == ["new"] * 3 and len(await changes(gateway, None)) == 1
    assert ["mcp-gateway/state-reset" in each.get("_meta", {}) for each in results] == [True, False, False]


@pytest.mark.parametrize("next_version", ["new", "mute"])
async def test_nor_is_one_that_replaces_a_crashed_one(serve, upstreams, version, next_version):
    client = (await serve(upstreams)).wire("modern", capabilities=ASKABLE)
    assert text_of(await client.call("up__run")) == "old"
    version.write_text(next_version)
    assert outcome_of(await client.call("up__run", exit=True)) == "outcome_unknown"
    for _ in range(3):
        answer = await (await client.send("tools/call", {"name": "up__run"})).last()
        assert "error" in answer or outcome_of(answer["result"]) == "upstream_unavailable"


@pytest.mark.slow
@pytest.mark.every_store
async def test_nor_through_another_replica(replicas, upstreams, version):
    cluster = await replicas(upstreams)
    holder, other = (node.wire("modern") for node in cluster.nodes)
    for client in (holder, other):
        await until_listed(client, "up__run")
        assert text_of(await client.call("up__run")) == "old"
    version.write_text("new")
    await holder.call("up__run", exit=True)
    assert outcome_of(await other.call("up__run")) == "upstream_unavailable"
    await accept(cluster, *await until_changes(cluster, 1))

    async def runs():
        return "new" in str(
            (await (await other.send("tools/call", {"name": "up__run"})).last()).get("result")
        )

    await eventually(runs)


async def test_two_gateways_with_different_versions_make_one_change(serve, upstreams, version):
    old = await serve(upstreams, **UNCACHED)
    await until_listed(old.wire("modern"), "up__run")
    version.write_text("new")
    new = await serve(upstreams, **UNCACHED)
    await accept(new, *await until_changes(new, 1))
    for gateway in (old, new) * 2:
        await until_listed(gateway.wire("modern"), "up__run")
    assert len(await changes(new, None)) == 1


@pytest.mark.slow
async def test_a_task_of_a_confirmed_process_is_followed_to_its_end(serve, sdk_server):
    gateway = await serve({"up": sdk_server("modern", "stdio") | {"pin": "enforce"}})
    assert (await (await gateway.connect("legacy")).call("up__failing_job"))["isError"] is True
    assert await gateway.outcomes() == ["tool_error"]
