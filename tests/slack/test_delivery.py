import asyncio

import pytest
from aiohttp import web

from tests.servers.slack import APP_TOKEN, BOT_TOKEN, CHANNEL, OTHER_CHANNEL
from tests.support.harness import ALICE, BOB, FAY
from tests.support.slack import RULE, is_sent
from tests.support.waiting import eventually
from tests.support.wire import receipt_of, value_of

POST, UPDATE = "chat.postMessage", "chat.update"


def failures(logs):
    return [line for line in logs if line["event"] == "cannot send a message to Slack"]


async def with_time_passing(clock, check):
    """Several times as fast, and so too slowly to time a request out."""

    async def step():
        clock.advance(0.05)
        return await found if asyncio.iscoroutine(found := check()) else found

    return await eventually(step)


@pytest.mark.every_store
async def test_a_message_outlasts_an_outage_and_a_restart(serve_with_slack, serve, slack, clock, logs):
    gateway = await serve_with_slack(mode="signed")
    await slack.stop()
    waiting, settled = await gateway.hold(n=1), await gateway.hold(n=2)
    await eventually(lambda: len(failures(logs)) == 2)
    await gateway.decide(settled)
    assert value_of(await gateway.agent.collect(settled)) == {"n": 2}
    await gateway.stop()
    await slack.start()
    gateway = await serve(**gateway.config)
    await with_time_passing(clock, lambda: is_sent(gateway))
    assert [waiting in each.shown for each in slack.messages] == [True]
    assert BOT_TOKEN not in str(logs)


async def test_a_slack_that_hangs_blocks_no_decision_and_gets_the_last_word_later(serve_with_slack, slack):
    gateway, freed = await serve_with_slack(), asyncio.Event()

    async def hang():
        await freed.wait()

    slack.before[POST] = hang
    held = await gateway.hold(n=1)
    await eventually(lambda: slack.count(POST))
    await gateway.decide(held)
    assert value_of(await gateway.agent.collect(held)) == {"n": 1}
    freed.set()
    assert [await slack.message_with("succeeded")] == slack.messages


@pytest.mark.parametrize("effect", ["approve", "confirm"])
@pytest.mark.parametrize("lost", [{"status": 504}, {"text": "<html>"}])
async def test_a_post_whose_answer_is_lost_is_not_repeated(
    serve_with_slack, slack, link, clock, effect, lost
):
    gateway = await serve_with_slack([RULE | {"effect": effect}])
    await link(gateway, ALICE, "UALICE")
    slack.after[POST] = lambda: web.Response(**lost)
    slack.before["conversations.history"] = [
        None,
        None,
        web.Response(status=408 if "text" in lost else 429, headers={"Retry-After": "1"}),
    ].pop
    held = await gateway.hold()
    await slack.message_with(held)
    await gateway.decide(held, "deny", FAY if effect == "approve" else ALICE)
    await with_time_passing(clock, lambda: is_sent(gateway))
    assert ["Denied" in each.shown for each in slack.messages] == [True]


async def test_another_apps_message_is_not_taken_for_it(serve_with_slack, slack, clock):
    gateway = await serve_with_slack()

    def as_anothers():
        slack.messages[0].bot_id = "BOTHER"
        del slack.after[POST]
        return web.json_response({"ok": False, "error": "internal_error"})

    slack.after[POST] = as_anothers
    await gateway.hold()
    await with_time_passing(clock, lambda: is_sent(gateway))
    assert len(slack.messages) == 2 and not slack.count(UPDATE)


@pytest.mark.parametrize(("error", "looks"), [("missing_scope", 1), ("access_denied", 4)])
async def test_an_app_that_may_not_look_posts_again(serve_with_slack, slack, clock, error, looks):
    gateway = await serve_with_slack()
    slack.before["conversations.history"] = lambda: web.json_response({"ok": False, "error": error})
    slack.before[POST] = [None, web.Response(status=503)].pop
    await gateway.hold()
    await with_time_passing(clock, lambda: slack.messages)
    assert slack.count("conversations.history") == looks


@pytest.mark.every_store
async def test_a_429_holds_back_every_post_to_that_channel(serve_with_slack, slack, clock):
    gateway = await serve_with_slack(
        [RULE | {"name": "other", "when": "args.n == 3", "channel": OTHER_CHANNEL}, RULE]
    )
    limited = web.json_response(
        {"ok": False, "error": "ratelimited"}, status=429, headers={"Retry-After": "90"}
    )
    slack.before[POST] = [None, None, None, limited].pop
    first = await gateway.hold(n=1)
    await eventually(lambda: slack.count(POST))
    await slack.message_with(await gateway.hold(n=3))
    second = await gateway.hold(n=2)
    clock.advance(60)
    await gateway.decide(receipt_of(await gateway.agent.call("up__echo", n=3)), "deny")
    await slack.message_with("Denied")
    assert slack.count(POST) == 2
    clock.advance(31)
    assert [(await slack.message_with(held)).channel for held in (first, second)] == [CHANNEL] * 2


async def test_a_channel_that_is_put_right_gets_its_message_and_a_deleted_one_stays_deleted(
    serve_with_slack, slack, clock, logs
):
    gateway = await serve_with_slack()
    slack.channels[CHANNEL]["is_member"] = False
    held = await gateway.hold()
    assert (await eventually(lambda: failures(logs)))[0]["reason"] == "not_in_channel"
    slack.channels[CHANNEL]["is_member"] = True
    await with_time_passing(clock, lambda: is_sent(gateway))
    slack.messages.pop()
    await gateway.decide(held)
    await eventually(lambda: is_sent(gateway))
    assert not slack.messages and failures(logs)[-1]["retrying"] is False


async def test_the_socket_comes_back(serve_with_slack, slack, clock, logs):
    gateway = await serve_with_slack()

    async def replaced(old):
        return (await with_time_passing(clock, lambda: [each for each in slack.sockets if each is not old]))[
            0
        ]

    first = await replaced(None)
    open_meanwhile = []
    slack.before["apps.connections.open"] = lambda: open_meanwhile.extend(slack.sockets)
    await first.send_json({"type": "disconnect", "reason": "warning"})
    second = await replaced(first)
    await eventually(lambda: slack.sockets == [second])
    assert open_meanwhile == [first]
    used = web.json_response(
        {"ok": True, "url": slack.url.replace("http", "ws").replace("api/", "link?ticket=x")}
    )
    slack.before["apps.connections.open"] = [*[None] * 9, used, web.Response(status=500)].pop
    await slack.drop_sockets()
    await replaced(second)
    assert "/console/slack" in await slack.command("UNEW", "/mcp-gateway")
    assert "ticket" not in str(logs) and APP_TOKEN not in str(logs)
    await gateway.stop()
    await eventually(lambda: not slack.sockets)


async def test_one_connection_too_many_is_logged(serve_with_slack, slack, logs):
    await serve_with_slack()
    (socket,) = await eventually(lambda: slack.sockets)
    await socket.send_json({"type": "disconnect", "reason": "too_many_websockets"})
    await eventually(lambda: "too_many_websockets" in str(logs))
    assert await eventually(lambda: [each for each in slack.sockets if each is not socket])


async def test_a_confirmation_does_not_go_to_an_account_that_was_unlinked_meanwhile(
    serve_with_slack, slack, link, clock
):
    gateway = await serve_with_slack([RULE | {"effect": "confirm"}])
    alice = await link(gateway, ALICE, "UALICE")
    slack.before[POST] = lambda: web.Response(status=503)
    await gateway.hold()
    await eventually(lambda: slack.count(POST))
    await alice.post("/slack", do="unlink")
    del slack.before[POST]
    await with_time_passing(clock, lambda: is_sent(gateway))
    assert not slack.messages


@pytest.mark.parametrize("setting", ["none", "url"])
async def test_it_follows_the_gateways_proxy_setting(serve_with_slack, slack, proxy, monkeypatch, setting):
    monkeypatch.setenv("HTTPS_PROXY", proxy.url)
    gateway = await serve_with_slack(proxy="none" if setting == "none" else proxy.url)
    await slack.message_with(await gateway.hold())
    if setting == "none":
        await slack.command("UNEW", "/mcp-gateway")
        assert not proxy.requests
    else:
        await eventually(lambda: all(part in str(proxy.requests) for part in (POST, "/link?ticket")))


@pytest.mark.slow
@pytest.mark.every_store
async def test_replicas_send_one_message_and_count_a_vote_once(replicas, slack, puppet, link):
    config = {"slack": slack.settings(), "approvals": {"hold": "1ms"}}
    cluster = await replicas({"up": {"url": (await puppet("modern")).url}}, rules=[RULE], **config)
    await eventually(lambda: len(slack.sockets) == 2)
    await link(cluster.processes[0], FAY, "UFAY")
    freed, agent = asyncio.Event(), cluster.wire("modern", BOB)

    async def hang():
        await freed.wait()

    slack.before[POST] = hang
    slow = receipt_of(await cluster.nodes[0].wire("modern", BOB).call("up__echo", n=-1))
    await eventually(lambda: slack.count(POST))
    await cluster.nodes[1].decide(slow, "deny")  # which makes its job due there
    del slack.before[POST]
    held = [receipt_of(await agent.call("up__echo", n=n)) for n in range(10)]
    for each in held:
        press = slack.press_of("UFAY", await slack.message_with(each), "Approve")
        await asyncio.gather(slack.send(press), slack.send(press))
    for each in held:
        await slack.message_with(each, "Approved by fay")
    freed.set()
    await slack.message_with(slow, "Denied")
    assert len(slack.messages) == 11 and not slack.private
