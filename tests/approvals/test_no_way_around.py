"""No route reaches the upstream without the approval, or with anything but what was approved."""

import json

import pytest

from tests.servers.puppet import tool
from tests.support.wire import ERAS, TASKS, receipt_of

LARGE = {"name": "pay.out", "arguments": {"n": 500}}
HELD = "<the id of the decision that holds LARGE>"


@pytest.fixture
async def gateway(serve, puppet):
    """It holds LARGE. `calls()` are those that its upstream has seen."""
    upstream = await puppet("modern", [tool("pay.out")], extensions=TASKS["extensions"])
    settings = {"up": {"url": upstream.url, "prefix": "", "unlisted_tools": "forward"}}
    rules = [{"tools": ["up__pay.out"], "when": "args.n > 100", "effect": "approve"}]
    gateway = await serve(settings, rules, approvals={"hold": "1ms"})
    gateway.held = receipt_of(await gateway.wire("modern").call("pay.out", n=500))
    gateway.calls = lambda: upstream.seen("tools/call")
    return gateway


@pytest.fixture
def calls_after(gateway):
    """Sends a `tools/call` in each era."""

    async def attempt(params):
        params = json.loads(json.dumps(params).replace(HELD, gateway.held))
        for era in ERAS:
            client = await gateway.connect(era, capabilities=TASKS)
            assert "id" in await (await client.send("tools/call", params)).last()
        return gateway.calls()

    return attempt


@pytest.mark.parametrize("name", ["pay.out", "PAY.OUT", "pay.out "])
async def test_by_the_spelling_of_the_name(calls_after, name):
    assert not await calls_after(LARGE | {"name": name})


@pytest.mark.parametrize("value", ["500", [500], {"$gt": 1}, None, True, 1e308, 10**30], ids=repr)
async def test_by_the_type_of_a_value(calls_after, value):
    assert not await calls_after(LARGE | {"arguments": {"n": value}})


@pytest.mark.parametrize("arguments", [{"n": 1, "N": 500}, '{"n": 500}', [500], None], ids=repr)
async def test_by_the_shape_of_the_arguments(calls_after, arguments):
    assert not await calls_after(LARGE | {"arguments": arguments})


@pytest.mark.parametrize(
    "params",
    [
        {"name": "other", "Name": "pay.out"},
        {"arguments": {"n": 1}, "Arguments": {"n": 500}},
        {"arguments": {"n": 1}, "argument\u017f": {"n": 500}},
    ],
    ids=ascii,
)
async def test_by_a_second_key_that_a_server_might_take_for_the_first(calls_after, params):
    assert not await calls_after(LARGE | params)


@pytest.mark.parametrize(
    "params",
    [
        {"task": {"ttl": 60000}},
        {"inputResponses": {"approve": {"action": "accept"}}},
        {"_meta": {"mcp-gateway/decision": {"decision_id": HELD}}},
        *({"requestState": state} for state in (HELD, f"{HELD}.", f"{HELD}.None", "after-visit", None)),
        {"name": "action__wait", "arguments": {"decision_id": HELD}, "requestState": None},
    ],
    ids=repr,
)
async def test_by_posing_as_a_call_that_is_under_way(calls_after, params):
    assert not await calls_after(LARGE | params)


async def test_by_the_upstreams_own_endpoint(gateway):
    assert receipt_of(await gateway.wire("modern", path="/mcp/up").call("pay.out", n=500)) == gateway.held
    assert not gateway.calls()


async def test_by_a_batch(gateway):
    client = gateway.wire("legacy", version="2025-03-26")
    answers = await (await client.post([client.message("tools/call", LARGE) for _ in range(2)])).rest()
    assert [receipt_of(answer["result"]) for answer in answers] == [gateway.held] * 2
    assert not gateway.calls()


@pytest.mark.parametrize("method", ["tasks/get", "tasks/update"])
async def test_by_the_decisions_task(gateway, method):
    await gateway.wire("modern", capabilities=TASKS).result(method, taskId=gateway.held, inputResponses={})
    assert not gateway.calls()


@pytest.mark.parametrize("method", ["Tools/call", "tools/call ", "tools/Call"])
async def test_by_the_spelling_of_the_method(gateway, method):
    assert (await (await gateway.connect("legacy")).error(method, **LARGE))["code"] == -32601
    assert not gateway.calls()


async def test_by_a_repeated_key(gateway):
    client = gateway.wire("legacy", version="2025-03-26")
    body = json.dumps(client.message("tools/call", LARGE)).replace('{"n": 500}', '{"n": 500, "n": 1}')
    assert "repeat the key" in (await (await client.post(body.encode())).last())["error"]["message"]
    assert not gateway.calls()


async def test_the_upstream_gets_the_approved_bytes_and_nothing_else(serve_with_approval):
    gateway = await serve_with_approval()
    client, written = gateway.wire("legacy"), '{"n": 1.10, "id": 123456789012345678901234567890}'
    extras = {"override": {"n": 500}, "_meta": {"vendor/amount": 500}, "inputResponses": {"q": {}}}
    body = json.dumps(client.message("tools/call", {"name": "up__echo", "arguments": 0, **extras}))
    body = body.replace('"arguments": 0', f'"arguments": {written}').encode()
    await gateway.decide(receipt_of((await (await client.post(body)).last())["result"]))
    await (await client.post(body)).last()
    (turn,) = gateway.server.seen("tools/call")
    assert written.encode() in turn.body and turn.params.keys() == {"name", "arguments", "_meta"}
    assert "vendor/amount" not in turn.params["_meta"]
