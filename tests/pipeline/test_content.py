"""Whatever an upstream sends towards a client passes the content filters, by every route and in every era."""

import asyncio
import json

import msgspec
import pytest
from aiohttp import web
from msgspec.structs import replace

from gateway import app
from gateway.protocol.call import Question, Result
from gateway.protocol.errors import PeerError, Refusal
from gateway.protocol.messages import Notification
from tests.servers.puppet import Failure, text, tool
from tests.support.waiting import eventually
from tests.support.wire import ASKABLE, ERAS, META, TASKS, outcome_of, receipt_of

CALL = {"name": "up__echo"}
FORM = {"message": "MARKED", "requestedSchema": {"type": "object", "properties": {}}}

pairs = pytest.mark.parametrize(("era", "upstream_era"), [(a, b) for a in ERAS for b in ERAS])


class Marking:
    """Turns MARKED into MARKED+, so that the result shows how often it has been here."""

    def __init__(self):
        self.origins, self.withholds = [], False

    def is_configured(self):
        return True

    def applies(self, origin):
        return origin.upstream == "up"

    async def content(self, origin, content):
        self.origins.append(origin)
        if self.withholds and "MARKED" in repr(bytes(msgspec.json.encode(content))):
            raise Refusal("outcome_unknown", "Withheld")
        match content:
            case Result():
                return replace(content, fields=marked(content.fields))
            case Question():
                return replace(content, params=marked(content.params))
            case Notification():
                return Notification(content.method, marked(content.params))
            case PeerError():
                return PeerError(content.code, content.message.replace("MARKED", "MARKED+"))
        return Refusal(content.code, content.cause.replace("MARKED", "MARKED+"))


def marked(fields):
    return {key: msgspec.Raw(bytes(value).replace(b"MARKED", b"MARKED+")) for key, value in fields.items()}


def fails(turn):
    raise Failure(-32000, "MARKED")


def passed_once(value):
    encoded = json.dumps(value)
    return encoded.count("MARKED") == encoded.count("MARKED+") > 0 and "++" not in encoded


@pytest.fixture
def filtered(serve, puppet, monkeypatch):
    marking, open_upstreams = Marking(), app.open_upstreams
    monkeypatch.setattr(
        app, "open_upstreams", lambda *parts, filters: open_upstreams(*parts, [*filters, marking])
    )

    async def start(upstream_era, rules=None, name="up", on=()):
        features = {"prompts": {}, "resources": {"subscribe": True}, "completions": {}, "logging": {}}
        up = await puppet(
            upstream_era, [tool("echo")], extensions=TASKS["extensions"], experimental={"x": {}}, **features
        )
        up.on["prompts/list"] = lambda turn: {"prompts": [{"name": "echo"}]}
        up.on.update(on)
        gateway = await serve({name: up}, rules, approvals={"hold": "1ms"})
        gateway.server, gateway.filter = up, marking
        return gateway

    return start


@pairs
@pytest.mark.parametrize(
    ("method", "params", "subject"),
    [
        ("tools/call", CALL, "up__echo"),
        ("prompts/get", CALL, "up__echo"),
        ("resources/read", {"uri": "a://b"}, "a://b"),
        ("completion/complete", {"ref": {"type": "ref/prompt", **CALL}, "argument": {}}, "up__echo"),
        ("vendor/anything", {}, None),
    ],
)
async def test_results_and_errors(filtered, era, upstream_era, method, params, subject):
    gateway = await filtered(upstream_era)
    client = await gateway.connect(era)
    gateway.server.on[method] = lambda turn: text("MARKED")
    assert passed_once(await client.result(method, **params))
    gateway.server.on[method] = fails
    assert passed_once(await client.error(method, **params))
    told = {(each.principal.id, each.subject and each.subject.name) for each in gateway.filter.origins}
    assert told == {("alice", subject)}


async def test_a_refusal_that_quotes_the_server(filtered):
    gateway, error = await filtered("modern"), {"code": -32000, "message": "MARKED"}
    gateway.server.on["tools/call"] = lambda turn: web.json_response(
        {"jsonrpc": "2.0", "id": None, "error": error}, status=500
    )
    assert passed_once(await gateway.wire("modern").call("up__echo"))


async def test_the_reason_why_a_server_is_down(filtered):
    client = (await filtered("legacy", on={"initialize": fails})).wire("modern")
    assert passed_once(await client.call("up__echo"))
    assert passed_once(await client.error("prompts/get", **CALL))


async def test_the_reason_why_an_approved_call_cannot_be_sent(filtered, clock):
    gateway = await filtered("legacy", [{"tools": ["up__*"], "effect": "approve"}])
    client = gateway.wire("modern")
    await gateway.decide(held := receipt_of(await client.call("up__echo")))
    gateway.server.on.update({"initialize": fails, "ping": lambda turn: web.Response(status=404)})

    async def is_down_with_that_reason():
        clock.advance(30)
        return "MARKED" in json.dumps(await gateway.get("/v1/upstreams"))

    await eventually(is_down_with_that_reason)
    assert passed_once(await client.collect(held))


async def test_a_refused_subscription(filtered):
    gateway = await filtered("legacy", on={"resources/subscribe": fails})
    assert passed_once(await (await gateway.connect("legacy")).error("resources/subscribe", uri="a://b"))


@pairs
async def test_progress_and_logs(filtered, era, upstream_era):
    async def talks(turn):
        token = turn.params["_meta"]["progressToken"]
        await turn.send(
            method="notifications/progress",
            params={"progressToken": token, "progress": 1, "message": "MARKED"},
        )
        await turn.send(method="notifications/message", params={"level": "error", "data": "MARKED"})
        return text("done")

    (gateway := await filtered(upstream_era)).server.on["tools/call"] = talks
    client, params = (
        await gateway.connect(era),
        CALL | {"_meta": {"progressToken": 1, f"{META}logLevel": "info"}},
    )
    *said, _ = await (await client.send("tools/call", params)).rest()
    assert list(map(passed_once, said)) == [True, True]
    gateway.filter.withholds = True
    assert len(await (await client.send("tools/call", params)).rest()) == 1


@pairs
@pytest.mark.parametrize("withholds", [False, True])
async def test_questions(filtered, era, upstream_era, withholds):
    async def asks(turn):
        if upstream_era == "legacy":
            await turn.ask("elicitation/create", **FORM)
        elif "inputResponses" not in turn.params:
            return {
                "resultType": "input_required",
                "inputRequests": {"q": {"method": "elicitation/create", "params": FORM}},
            }
        return text("done")

    (gateway := await filtered(upstream_era)).server.on["tools/call"] = asks
    gateway.filter.withholds = withholds
    client, asked = await gateway.connect(era, capabilities=ASKABLE), []
    await client.converse(
        "tools/call", CALL, lambda question: asked.append(question) or {"action": "decline"}
    )
    assert list(map(passed_once, asked)) == ([] if withholds else [True])


@pytest.mark.parametrize("takes_tasks", [True, False])
async def test_a_tasks_result(filtered, takes_tasks):
    gateway = await filtered("modern")
    gateway.server.on["tools/call"] = lambda turn: {"resultType": "task", "taskId": "t", "status": "working"}
    gateway.server.on["tasks/get"] = lambda turn: {
        "taskId": "t",
        "status": "completed",
        "result": text("MARKED"),
    }
    client = gateway.wire("modern", capabilities=TASKS if takes_tasks else {})
    result = await client.call("up__echo")
    assert passed_once(await client.result("tasks/get", taskId=result["taskId"]) if takes_tasks else result)
    assert {origin.subject.name for origin in gateway.filter.origins} == {"up__echo"}


async def test_an_approved_calls_result_before_it_is_stored_and_when_it_is_read_back(filtered):
    gateway = await filtered("modern", [{"tools": ["up__*"], "effect": "approve"}])
    client = gateway.wire("modern")
    await gateway.decide(held := receipt_of(await client.call("up__echo", say="MARKED")))
    assert passed_once(await client.collect(held))
    assert "MARKED++" in json.dumps(await client.collect(held))


@pairs
async def test_a_resources_update(filtered, era, upstream_era):
    gateway = await filtered(upstream_era)
    stream = await (await gateway.connect(era)).listen("a://b")
    await gateway.server.push("notifications/resources/updated", uri="a://b/MARKED")
    assert passed_once(await stream.next_update())


async def test_what_a_server_says_outside_any_call(filtered):
    gateway = await filtered("legacy")
    client = await gateway.connect("legacy")
    await client.call("up__echo")
    stream, session = await client.listen(), gateway.server.seen("tools/call")[0].session
    await eventually(lambda: session in [turn.session for turn in gateway.server.listeners])
    await gateway.server.push("notifications/message", session, level="error", data="MARKED")
    assert passed_once(await asyncio.wait_for(stream.next(), 20))


@pytest.mark.parametrize(("name", "outcome"), [("up", "outcome_unknown"), ("other", None)])
async def test_a_filter_withholds_a_result_only_where_it_applies(filtered, name, outcome):
    gateway = await filtered("modern", name=name)
    gateway.filter.withholds = True
    result = await gateway.wire("modern").call(f"{name}__echo", say="MARKED")
    assert (outcome_of(result) if outcome else None, "MARKED" in json.dumps(result)) == (outcome, not outcome)
