"""No route reaches the upstream without the approval, or with anything but what was approved."""

import json

from tests.servers.puppet import tool
from tests.support.wire import TASKS, receipt_of


async def test_every_route_is_held_or_refused(serve, puppet):
    upstream = await puppet("modern", [tool("pay.out")], extensions=TASKS["extensions"])
    settings = {"up": {"url": upstream.url, "prefix": "", "unlisted_tools": "forward"}}
    rules = [{"tools": ["up__pay.out"], "when": "args.n > 100", "effect": "approve"}]
    gateway = await serve(settings, rules, approvals={"hold": "1ms"})
    modern, legacy = gateway.wire("modern", capabilities=TASKS), await gateway.connect("legacy")
    old, big = gateway.wire("legacy", version="2025-03-26"), {"name": "pay.out", "arguments": {"n": 500}}
    held = receipt_of(await old.call("pay.out", n=500))

    attempts = [
        big,
        *({**big, "name": name} for name in ("PAY.OUT", "pay.out ")),
        *({**big, "arguments": {"n": odd}} for odd in ("500", [500], {"$gt": 1}, None, True, 1e308, 10**30)),
        *({**big, "arguments": odd} for odd in ({"n": 1, "N": 500}, '{"n": 500}', [500], None)),
        {"name": "other", "Name": "pay.out", "arguments": {"n": 500}},
        {"name": "pay.out", "arguments": {"n": 1}, "Arguments": {"n": 500}},
        {"name": "pay.out", "arguments": {"n": 1}, "argument\u017f": {"n": 500}},
        {**big, "task": {"ttl": 60000}},
        {**big, "inputResponses": {"approve": {"action": "accept"}}},
        {**big, "_meta": {"mcp-gateway/decision": {"decision_id": held}}},
        *(
            {**big, "requestState": state}
            for state in (held, f"{held}.", f"{held}.None", "after-visit", None)
        ),
        {"name": "action__wait", "arguments": {"decision_id": held}, "requestState": None},
    ]
    for params in attempts:
        for client in (modern, legacy):
            assert "id" in await (await client.send("tools/call", params)).last()
    receipt_of(await gateway.wire("modern", path="/mcp/up").call("pay.out", n=500))
    for answer in await (await old.post([old.message("tools/call", big) for _ in range(2)])).rest():
        assert receipt_of(answer["result"]) == held
    for method in ("tasks/get", "tasks/update"):
        await modern.result(method, taskId=held, inputResponses={})
    for method in ("Tools/call", "tools/call ", "tools/Call"):
        assert (await legacy.error(method, **big))["code"] == -32601
    repeated = json.dumps(old.message("tools/call", big)).replace('{"n": 500}', '{"n": 500, "n": 1}')
    assert "repeat the key" in (await (await old.post(repeated.encode())).last())["error"]["message"]
    assert not upstream.seen("tools/call")


async def test_the_upstream_gets_the_approved_bytes_and_nothing_else(holding):
    gateway = await holding()
    client, written = gateway.wire("legacy"), '{"n": 1.10, "id": 123456789012345678901234567890}'
    extras = {"override": {"n": 500}, "_meta": {"vendor/amount": 500}, "inputResponses": {"q": {}}}
    body = json.dumps(client.message("tools/call", {"name": "up__echo", "arguments": 0, **extras}))
    body = body.replace('"arguments": 0', f'"arguments": {written}').encode()
    await gateway.decide(receipt_of((await (await client.post(body)).last())["result"]))
    await (await client.post(body)).last()
    (turn,) = gateway.server.seen("tools/call")
    assert written.encode() in turn.body and turn.params.keys() == {"name", "arguments", "_meta"}
    assert "vendor/amount" not in turn.params["_meta"]
