import asyncio
import base64
import json
import os
import signal
from datetime import UTC, datetime

import pytest
from standardwebhooks import Webhook

from gateway.server.reload import POLL_SECONDS
from tests.servers.puppet import text
from tests.support.harness import ADMIN, ALICE, BOB, TOKENS, Harness, policy_with
from tests.support.processes import GatewayProcess, is_running, unruly
from tests.support.waiting import eventually
from tests.support.webhooks import LOOPBACK
from tests.support.wire import ERAS, outcome_of, text_of, value_of

FAILED = "reload failed; the earlier configuration stays in force"
DENY = [{"tools": ["up__echo"], "when": "args.n > 1", "effect": "deny"}]


@pytest.fixture
async def reloading(serve, clock, logs):
    tasks = []

    async def start(*arguments, **config):
        gateway = await serve(*arguments, **config)
        tasks.append(asyncio.create_task(gateway.reloader.run()))

        async def noticed():
            """What the gateway says of the files as they now are."""
            logs.clear()
            return await eventually(
                lambda: (
                    clock.advance(POLL_SECONDS / 5)
                    or next(
                        (line for line in logs if "reload" in line["event"] or "restart" in line["event"]),
                        None,
                    )
                )
            )

        async def change(**sections):
            gateway.file.write_text(json.dumps(gateway.config | sections))
            return await noticed()

        gateway.change, gateway.noticed = change, noticed
        return gateway

    yield start
    for task in tasks:
        task.cancel()


@pytest.mark.parametrize("era", ERAS)
async def test_upstreams_come_and_go_while_sessions_and_running_calls_stay(reloading, puppet, clock, era):
    old, new, release = await puppet("legacy"), await puppet("legacy"), asyncio.Event()

    async def slow(turn):
        await release.wait()
        return text("finished")

    old.on["tools/call"] = slow
    gateway = await reloading({"kept": unruly(), "moved": old, "dropped": unruly()})
    client, scoped = await gateway.connect(era), await gateway.connect(era, path="/mcp/moved")
    streams = [await client.listen(), await scoped.listen()]
    assert value_of(await client.call("kept__count")) == 1
    child, running = (
        value_of(await client.call("dropped__pid")),
        asyncio.create_task(client.call("moved__echo")),
    )
    await eventually(lambda: old.seen("tools/call"))

    said = await gateway.change(
        upstreams={"kept": unruly(), "moved": {"url": new.url}, "added": {"url": new.url}}
    )
    assert said["changed"] == ["upstreams"]
    for stream in streams:
        while (await stream.next())["method"] != "notifications/tools/list_changed":
            pass
    assert {name.partition("__")[0] for name in await client.tool_names()} - {"action"} == {
        "kept",
        "moved",
        "added",
    }
    assert value_of(await client.call("kept__count")) == 2
    assert value_of(await scoped.call("echo", n=1)) == {"n": 1}
    assert not old.sessions & {turn.session for turn in new.turns}
    await eventually(lambda: clock.advance(0.1) or not is_running(child))
    release.set()
    assert text_of(await running) == "finished"
    await eventually(lambda: clock.advance(0.1) or not old.sessions)


@pytest.mark.parametrize("era", ERAS)
async def test_a_subscription_follows_its_upstream(reloading, puppet, era):
    old, new = [await puppet("legacy", resources={"subscribe": True}) for _ in range(2)]
    gateway = await reloading({"up": old})
    stream = await (await gateway.connect(era)).listen("a://b")
    await gateway.change(upstreams={"up": {"url": new.url}})
    await eventually(lambda: new.seen("resources/subscribe"))
    await new.push("notifications/resources/updated", uri="a://b", fresh=True)
    while "fresh" not in (await stream.next()).get("params", {}):
        pass


async def test_policy_and_tokens_change_and_a_bad_file_changes_nothing(reloading, puppet, tmp_path, http):
    async def metrics():
        async with http.get(f"{gateway.url}/metrics", headers={"Authorization": f"Bearer {ADMIN}"}) as got:
            return await got.text()

    gateway = await reloading({"up": await puppet("modern")}, [{"tools": ["*"], "effect": "allow"}])
    client, leaving = await gateway.connect("legacy"), await (await gateway.connect("legacy", BOB)).listen()
    policy_with(tmp_path, DENY)
    assert (await gateway.noticed())["changed"] == ["policy"]

    fewer = {"tokens": [token for token in TOKENS if token["token"] != BOB]}
    unusable = {"up": {"url": "https://localhost/mcp", "tls": {"ca": "missing.pem"}}}
    conflicting = {"tokens": [{"token": "x", "principal": "alice", "kind": "agent"}]}
    for cause, sections in {
        "did you mean 'upstreams'": {"auth": fewer, "upstream": {}},
        "missing.pem": {"auth": fewer, "upstreams": unusable},
        "missing.yaml": {"auth": fewer, "policy": {"files": ["missing.yaml"]}},
        "alice": {"auth": conflicting, "policy": {}, "upstreams": {}},
    }.items():
        said = await gateway.change(**sections)
        assert said["event"] == FAILED and cause in said["reason"]
        assert outcome_of(await gateway.wire("modern", BOB).call("up__echo", n=2)) == "denied"
    assert "config_last_reload_successful 0" in await metrics()

    assert (await gateway.change(auth=fewer))["changed"] == ["auth"]
    assert "config_last_reload_successful 1" in await metrics()
    await leaving.rest()
    assert (await gateway.rest("GET", "/v1/whoami", BOB))[0] == 401
    assert value_of(await client.call("up__echo", n=1)) == {"n": 1}
    assert (await gateway.change(auth=fewer, limits={"batch": 1}))["settings"] == ["limits.batch"]


@pytest.mark.slow
async def test_sighup_reaches_every_worker_and_a_new_one_has_the_new_file(tmp_path, http, store_url):
    config = {"store": store_url, "server": {"workers": 2}, "auth": {"tokens": TOKENS}, "upstreams": {}}
    with GatewayProcess(tmp_path, config).running() as gateway:
        await eventually(lambda: len(gateway.logged("listening")) == 2)
        gateway.process.send_signal(signal.SIGHUP)
        await eventually(lambda: len(gateway.logged("configuration reloaded")) == 2)
        gateway.file.write_text(gateway.file.read_text().replace(ALICE, "a-new-token"))
        for worker in gateway.logged("listening"):
            os.kill(worker["pid"], signal.SIGKILL)
        statuses = [
            (await Harness(http, gateway.url).rest("GET", "/v1/whoami", t))[0] for t in (ALICE, "a-new-token")
        ]
    assert statuses == [401, 200]


async def test_a_mounted_secret_rotates_without_a_restart(reloading, puppet, receiver, tmp_path):
    def mount(version):
        """As Kubernetes does it: a link to a folder is swapped."""
        (folder := tmp_path / version).mkdir()
        (folder / "token").write_text(f"token-of-{version}\n")
        (folder / "signing").write_text(signing[version])
        (tmp_path / "next").symlink_to(folder)
        (tmp_path / "next").rename(tmp_path / "secrets")

    signing = {name: "whsec_" + base64.b64encode(name.encode() * 16).decode() for name in ("one", "two")}
    mount("one")
    up, bearer = await puppet("modern"), {"Authorization": "Bearer ${file:secrets/token}"}
    handler = {"url": receiver.url, "secret": "${file:secrets/signing}", "events": ["tool_call.completed"]}
    gateway = await reloading(
        {"up": {"url": up.url, "headers": bearer}},
        auth={"tokens": [{"token": "${file:secrets/token}", "principal": "ops"}]},
        webhooks=LOOPBACK | {"handlers": [handler]},
    )
    for number, version in enumerate(signing, start=1):
        await gateway.wire("modern", f"token-of-{version}").call("up__echo")
        assert up.seen("tools/call")[-1].headers["Authorization"] == f"Bearer token-of-{version}"
        delivery = await receiver.nth(number)
        sent = datetime.fromtimestamp(int(delivery.headers["webhook-timestamp"]), UTC)
        signature = Webhook(signing[version]).sign(
            delivery.headers["webhook-id"], sent, delivery.body.decode()
        )
        assert delivery.headers["webhook-signature"] == signature
        if version == "one":
            mount("two")
            assert (await gateway.noticed())["changed"] == ["upstreams", "auth", "webhooks"]
    assert (await gateway.rest("GET", "/v1/whoami", "token-of-one"))[0] == 401

    (tmp_path / "two" / "token").unlink()
    assert "'secrets/token' cannot be read" in (await gateway.noticed())["reason"]
    (tmp_path / "two" / "token").write_text("token-of-three")
    assert "auth" in (await gateway.noticed())["changed"]


async def test_a_reload_that_crashes_is_not_the_last(serve, puppet, monkeypatch, logs):
    def crash(*_):
        raise RuntimeError("a bug")

    gateway = await serve()
    reloading = asyncio.create_task(gateway.reloader.run())
    with monkeypatch.context() as broken:
        broken.setattr("gateway.server.reload.load_settings", crash)
        gateway.reloader.asked.set()
        await eventually(lambda: any(line["event"].startswith("reload failed") for line in logs))
    gateway.file.write_text(
        json.dumps(gateway.config | {"upstreams": {"up": {"url": (await puppet("modern")).url}}})
    )
    gateway.reloader.asked.set()
    await eventually(gateway.wire("modern").tool_names)
    reloading.cancel()
