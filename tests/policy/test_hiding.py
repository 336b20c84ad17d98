"""What policy hides stays hidden."""

import jwt
import pytest

from tests.servers.puppet import tool
from tests.support.harness import ALICE, FAY
from tests.support.ports import free_port
from tests.support.processes import unruly
from tests.support.wire import ASKABLE, ERAS

FINANCE, OTHERS = "'finance' in principal.groups", "!('finance' in principal.groups)"
EVERYTHING = {"tools": ["*"], "prompts": ["*"], "resources": ["*"]}
# Ways to keep the upstream `up` for finance, each with its default.
POLICIES = {
    "denied by name": ([{"tools": ["up__*"], "when": OTHERS, "effect": "deny"}], "allow"),
    "denied by upstream": (
        [EVERYTHING | {"when": f"upstream == 'up' && {OTHERS}", "effect": "deny"}],
        "allow",
    ),
    "denied one by one": (
        [{"tools": ["up__[a-m]*", "up__[n-z]*"], "when": OTHERS, "effect": "deny"}],
        "allow",
    ),
    "not allowed": ([{"tools": ["up__*"], "when": FINANCE, "effect": "allow"}], "deny"),
    "by annotation": ([{"tools": ["*"], "when": f"tool.read_only || {FINANCE}", "effect": "allow"}], "deny"),
}
every_policy = pytest.mark.parametrize(("rules", "default"), POLICIES.values(), ids=POLICIES)


@every_policy
@pytest.mark.parametrize("era", ERAS)
async def test_instructions_and_extensions_are_only_for_those_who_may_use_something(
    serve, puppet, era, rules, default
):
    upstream = await puppet(
        "modern", instructions="The ledger is at db-7.", prompts={}, extensions={"x/y": {}}
    )
    upstream.on |= {"prompts/list": lambda turn: {"prompts": []}, "x/run": lambda turn: {}}
    gateway = await serve({"up": upstream}, rules, policy={"default": default})
    for path in ("/mcp", "/mcp/up"):
        for token, shown in ((FAY, True), (ALICE, False)):
            described = await (await gateway.connect(era, token, path=path)).describe()
            assert ("db-7" in str(described), "x/y" in str(described)) == (shown, shown)
            assert described.get("cacheScope", "private") == "private"
    assert (await gateway.wire("modern").error("x/run"))["code"] == -32601


async def test_one_usable_prompt_or_one_tool_of_ones_own_is_enough_for_the_instructions(serve, puppet):
    prompting, personal = [await puppet("modern", instructions=f"For {n}.", prompts={}) for n in "ab"]
    prompting.on["prompts/list"] = lambda turn: {"prompts": [{"name": "greet"}]}
    personal.on["tools/list"] = lambda turn: {
        "tools": [tool("echo"), *[tool("mine")] * (who(turn) == "alice")]
    }
    upstreams = {"a": prompting, "b": {"url": personal.url, "forward_identity": True}}
    gateway = await serve(upstreams, [{"tools": ["*__echo"], "effect": "deny"}])
    told = [(await gateway.wire("modern", token).describe())["instructions"] for token in (ALICE, FAY)]
    assert told == ["## a\nFor a.\n\n## b\nFor b.", "## a\nFor a."]


@every_policy
async def test_no_process_is_started_for_a_caller_who_may_use_nothing(serve, tmp_path, rules, default):
    starts = tmp_path / "starts"
    gateway = await serve({"up": unruly(env={"STARTS": str(starts)})}, rules, policy={"default": default})
    for era in ERAS:
        client = await gateway.connect(era, ALICE, capabilities=ASKABLE)
        assert await client.tool_names() == []
        for name in ("up__pid", "up__unheard_of"):
            assert "Unknown tool" in (await client.error("tools/call", name=name))["message"]
    assert len(starts.read_text().split()) == 1
    assert "up__pid" in await gateway.wire("modern", FAY, capabilities=ASKABLE).tool_names()
    assert len(starts.read_text().split()) == 2


async def test_a_rule_for_a_tool_that_only_a_callers_own_process_might_list_lets_it_start(serve, tmp_path):
    starts, rules = tmp_path / "starts", [{"tools": ["up__only_with_roots"], "effect": "allow"}]
    gateway = await serve({"up": unruly(env={"STARTS": str(starts)})}, rules, policy={"default": "deny"})
    await gateway.wire("modern", capabilities=ASKABLE).tool_names()
    assert len(starts.read_text().split()) == 2


async def test_instructions_stay_hidden_when_a_commands_lists_differ_by_caller(serve):
    rules, default = POLICIES["by annotation"]
    gateway = await serve(
        {"up": unruly(env={"INSTRUCTIONS": "At db-7."})}, rules, policy={"default": default}
    )
    fay, alice = [gateway.wire("modern", token, capabilities=ASKABLE) for token in (FAY, ALICE)]
    assert "up__extra" in await fay.tool_names()
    assert ["db-7" in str(await client.describe()) for client in (fay, alice)] == [True, False]


def who(turn):
    return jwt.decode(turn.headers["X-Gateway-Identity"], options={"verify_signature": False})["sub"]


async def test_a_server_does_not_hear_of_a_caller_who_is_barred_from_it(serve, puppet):
    upstream, (rules, _) = await puppet("legacy"), POLICIES["denied by name"]
    gateway = await serve({"up": {"url": upstream.url, "forward_identity": True}}, rules)
    assert [await gateway.wire("modern", token).tool_names() for token in (ALICE, FAY)] == [[], ["up__echo"]]
    assert {who(turn) for turn in upstream.turns} & {"alice", "fay"} == {"fay"}


async def test_nor_does_that_caller_hear_that_it_is_down(serve):
    gateway = await serve(
        {"up": {"url": f"http://127.0.0.1:{free_port()}/mcp"}}, POLICIES["denied by name"][0]
    )
    assert "Unknown tool" in (await gateway.wire("modern").error("tools/call", name="up__echo"))["message"]
    assert (await gateway.wire("modern", FAY).call("up__echo"))["isError"]


async def test_a_resource_is_public_only_if_every_caller_may_read_it(serve, puppet):
    upstream = await puppet("modern", resources={})
    upstream.on["resources/read"] = lambda turn: {"contents": [], "cacheScope": "public", "ttlMs": 5000}
    rules = [
        {"resources": ["*"], "when": f"upstream == 'other' && {OTHERS}", "effect": "deny"},
        {"resources": ["doc://open/*"], "effect": "allow"},
        {"resources": ["doc://*"], "when": OTHERS, "effect": "deny"},
    ]
    upstreams = {"up": upstream, "personal": {"url": upstream.url, "forward_identity": True}}
    gateway = await serve(upstreams, rules)
    for name, uri, scope in [
        ("up", "doc://open/a", "public"),
        ("up", "web://a", "public"),
        ("up", "doc://pay/a", "private"),
        ("personal", "web://a", "private"),
    ]:
        result = await gateway.wire("modern", FAY, f"/mcp/{name}").result("resources/read", uri=uri)
        assert (result["cacheScope"], result["ttlMs"]) == (scope, 5000), uri


@pytest.mark.parametrize("era", ERAS)
async def test_a_subscription_tells_nothing_of_what_policy_has_come_to_deny(serve, puppet, era):
    upstream = await puppet("legacy", resources={"subscribe": True})
    gateway = await serve({"up": upstream}, [{"resources": ["doc://a/secret"], "effect": "deny"}])
    stream = await (await gateway.connect(era)).listen("doc://a", "doc://b")
    await gateway.reconfigure([{"resources": ["doc://a/secret", "doc://b"], "effect": "deny"}])
    for uri in ("doc://a/secret", "doc://b", "doc://a/open"):
        await upstream.push("notifications/resources/updated", uri=uri)
    assert await stream.next_update() == "doc://a/open"
