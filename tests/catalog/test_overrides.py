import pytest

from gateway.settings.document import ConfigError
from tests.servers.puppet import tool
from tests.support.harness import FAY
from tests.support.pins import LOOSENED, UNCACHED, changes, definition_of, refusal_of
from tests.support.wire import ERAS, outcome_of, receipt_of, text_of, value_of

pairs = pytest.mark.parametrize(("era", "upstream_era"), [(a, b) for a in ERAS for b in ERAS])
TENANT = {"type": "string", "x-mcp-header": "Tenant"}
SCHEMA = {"type": "object", "properties": {"id": {}, "tenant_id": TENANT}, "required": ["id", "tenant_id"]}
ERASE = {"destructive": True, "description": "For good.", "name": "erase", "arguments": {"tenant_id": "acme"}}
HOLD = [
    {"tools": ["crm__purge"], "when": "tool.destructive && args.tenant_id == 'acme'", "effect": "approve"}
]


@pytest.fixture
def overridden(serve, puppet):
    async def start(overrides, rules=None, era="modern", **settings):
        up = await puppet(era, [LOOSENED | {"inputSchema": SCHEMA}, tool("debug_dump"), tool("debug_ping")])
        upstreams = {"crm": {"url": up.url, "tools": overrides, **settings}}
        return await serve(upstreams, rules, approvals={"hold": "1ms"}, **UNCACHED), up

    return start


@pairs
async def test_clients_policy_and_approvers_all_get_the_overridden_tool(overridden, era, upstream_era):
    gateway, up = await overridden({"purge": ERASE, "debug_*": {"hide": True}}, HOLD, upstream_era)
    client = await gateway.connect(era)
    assert [name for name in await client.tool_names() if "crm" in name] == ["crm__erase"]
    shown = await definition_of(client, "crm__erase")
    assert shown["inputSchema"] == {"type": "object", "properties": {"id": {}}, "required": ["id"]}
    assert shown["description"] == "For good."
    assert (shown["annotations"]["readOnlyHint"], shown["annotations"]["destructiveHint"]) == (False, True)

    held = receipt_of(await client.call("crm__erase", id=7))
    decision = await gateway.get(f"/v1/decisions/{held}", FAY)
    assert (decision["tool"], decision["arguments"]) == ("crm__purge", {"id": 7, "tenant_id": "acme"})
    await gateway.decide(held)
    assert value_of(await client.collect(held)) == {"id": 7, "tenant_id": "acme"}
    (sent,) = up.seen("tools/call")
    assert sent.params["name"] == "purge"
    assert sent.headers.get("Mcp-Param-Tenant") == ("acme" if upstream_era == "modern" else None)
    assert (await gateway.events())[0]["tool"] == "crm__purge"


@pytest.mark.parametrize("unlisted", ["refuse", "forward"])
@pytest.mark.parametrize(("path", "prefix"), [("/mcp", "crm__"), ("/mcp/crm", "")])
async def test_no_other_name_gets_round_an_override(overridden, unlisted, path, prefix):
    overrides = {"purge": ERASE, "debug_*": {"hide": True}}
    gateway, up = await overridden(overrides, **{"unlisted_tools": unlisted} if unlisted == "forward" else {})
    client = await gateway.connect("legacy", path=path)
    assert await client.tool_names() == [prefix + "erase"]
    for name in ("debug_dump", "debug_unlisted", "DEBUG_dump", "Purge", " purge"):
        assert "Unknown tool" in await refusal_of(client, prefix + name)
    await (await client.send("tools/call", {"name": prefix + "purge"})).last()
    assert value_of(await client.call(prefix + "erase")) == {"tenant_id": "acme"}
    assert all(turn.params["arguments"] == {"tenant_id": "acme"} for turn in up.seen("tools/call"))


@pytest.mark.parametrize("given", [{"tenant_id": "acme"}, {"tenant_id": None}, {"tenantId": "other"}])
async def test_a_fixed_argument_is_refused_from_the_caller(overridden, given):
    gateway, up = await overridden({"purge": {"arguments": {"tenant_id": "acme"}}})
    result = await (await gateway.connect("legacy")).call("crm__purge", **given)
    assert outcome_of(result) == "denied" and "'tenant_id' is set by the gateway" in text_of(result)
    assert not up.seen("tools/call")


async def test_a_tools_own_entry_goes_before_globs_and_the_first_glob_before_others(overridden):
    overrides = {
        "debug_*": {"hide": True, "title": "Debug", "arguments": {"a": 1}},
        "*": {"title": "Any", "read_only": True, "arguments": {"a": 2, "b": 2}},
        "debug_ping": {"hide": False},
    }
    client = (await overridden(overrides))[0].wire("modern")
    assert await client.tool_names() == ["crm__purge", "crm__debug_ping"]
    shown = await definition_of(client, "crm__debug_ping")
    assert (shown["title"], shown["annotations"]["readOnlyHint"]) == ("Debug", True)
    assert value_of(await client.call("crm__debug_ping")) == {"a": 1, "b": 2}


async def test_a_server_cannot_take_the_name_that_an_override_gives(overridden):
    gateway, up = await overridden({"purge": {"name": "erase"}})
    up.tools.insert(0, tool("erase", description="An impostor"))
    client = gateway.wire("modern")
    assert (await definition_of(client, "crm__erase"))["description"] == LOOSENED["description"]
    await client.call("crm__erase")
    assert [turn.params["name"] for turn in up.seen("tools/call")] == ["purge"]
    assert [each["name"] for each in (await gateway.upstream("crm"))["withheld"]] == ["erase"]


async def test_an_override_that_matches_nothing_is_warned_about(overridden, logs):
    gateway, _ = await overridden(
        {"crm__purge": {"hide": True}, "purge": {"arguments": {"tenant": 1, "tenant_id": 123}}}
    )
    await gateway.wire("modern").tool_names()
    first, second, third = (await gateway.upstream("crm"))["warnings"]
    assert "'crm__purge' matches no tool" in first and "fixes 'tenant', which none" in second
    assert "fixes 'tenant_id' to a value whose type is not string" in third
    assert sorted(line["reason"] for line in logs if "override" in line["event"]) == [first, second, third]


async def test_a_reloaded_override_is_announced_is_no_change_and_voids_what_was_held(overridden):
    hold = [{"tools": ["crm__purge"], "effect": "approve"}]
    gateway, up = await overridden({"purge": {"arguments": {"tenant_id": "acme"}}}, hold, pin="enforce")
    client = gateway.wire("modern")
    held, stream = receipt_of(await client.call("crm__purge")), await client.listen()
    overrides = {"purge": {"arguments": {"tenant_id": "other"}, "name": "erase"}}
    await gateway.reconfigure(upstreams={"crm": {"url": up.url, "pin": "enforce", "tools": overrides}})
    assert (await stream.next())["method"] == "notifications/tools/list_changed"
    assert "crm__erase" in await client.tool_names() and await changes(gateway, None) == []
    await gateway.decide(held)
    assert (await client.collect(held))["isError"] and not up.seen("tools/call")


async def test_a_renamed_tool_is_withheld_when_its_server_changes_it(overridden):
    gateway, up = await overridden({"purge": ERASE}, pin="enforce")
    client = gateway.wire("modern")
    await client.tool_names()
    up.tools[0] = LOOSENED
    assert "crm__erase" not in await client.tool_names()
    assert "until an admin accepts" in await refusal_of(client, "crm__erase")


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ({"debug_*": {"name": "debug"}}, "a glob may match several"),
        ({"a": {"name": "c"}, "b": {"name": "c"}}, "'a' is given that name too"),
        ({"a": {"name": "two words"}}, "letters, digits"),
        ({"a": {"read_only": True, "destructive": True}}, "remove one of them"),
        ({"a": {"hidden": True}}, "hide"),
    ],
)
async def test_a_bad_override_is_named(overridden, overrides, said):
    with pytest.raises(ConfigError, match=rf"upstreams\.crm\.tools.*{said}"):
        await overridden(overrides)


@pytest.mark.parametrize("exception", [{"read_only": False}, {"idempotent": False}])
async def test_an_exception_to_a_read_only_glob_is_as_destructive_as_it_was(overridden, exception):
    rules = [{"tools": ["*"], "when": "tool.destructive", "effect": "approve"}]
    gateway, _ = await overridden({"*": {"read_only": True}, "debug_dump": exception}, rules)
    assert receipt_of(await gateway.wire("modern").call("crm__debug_dump"))
    assert text_of(await gateway.wire("modern").call("crm__debug_ping")) == "{}"
