import json

import pytest

from gateway.catalog.search import index
from tests.servers.puppet import tool
from tests.support.harness import ADMIN, ALICE, FAY
from tests.support.pins import LOOSENED, PURGE, UNCACHED, accept, changes, enforced
from tests.support.waiting import eventually
from tests.support.wire import ERAS, text_of

SEARCHING = {"toolsets": {"all": {"discovery": "search"}}}
ZIP = {"type": "object", "properties": {"postalCode": {"type": "string", "description": "Five digits"}}}
TOOLS = [
    tool("createPullRequest", description="Proposes a branch for review."),
    tool("list_commits", description="The history of a branch."),
    tool("getForecast", description="Rain, wind and temperature.", inputSchema=ZIP),
    tool("search", description="Looks through everything."),
]


async def found(client, query, **more):
    result = await client.call("tools__search", query=query, **more)
    return [hit["name"] for hit in result["structuredContent"]["items"]]


def at_all(gateway, token=ALICE):
    return gateway.wire("modern", token, "/mcp/all")


@pytest.mark.parametrize("era", ERAS)
async def test_its_list_is_small_whatever_there_is(serve_with_webhooks, puppet, era):
    many = [tool(f"tool_{number}", description="Does much. " * 50) for number in range(300)]
    servers = {"big": await puppet("legacy", many), "forge": await puppet("modern", TOOLS)}
    servers["forge"].about["capabilities"]["extensions"] = {"io.modelcontextprotocol/tasks": {}}
    gateway = await serve_with_webhooks(
        servers, [{"tools": ["big__*"], "effect": "approve"}], memory={}, **SEARCHING
    )
    await gateway.register(actions=[f"action{number}".ljust(90, "x") for number in range(50)])
    client = await gateway.connect(era, ADMIN, path="/mcp/all")
    listed = await client.result("tools/list")
    assert {each["name"].partition("__")[0] for each in listed["tools"]} == {"tools", "action"}
    assert "action__propose" in await client.tool_names()
    assert len(json.dumps(listed, separators=(",", ":"))) < 4000
    assert "The servers behind it: big, forge, " in (await client.describe())["instructions"]


async def test_it_goes_by_the_parts_of_names_the_server_and_the_parameters(serve, puppet):
    servers = {"forge": await puppet("modern", TOOLS), "wiki": await puppet("legacy", TOOLS[3:])}
    client = at_all(await serve(servers, memory={}, **SEARCHING))
    for query, best in {
        "open a pull request": "forge__createPullRequest",
        "commit": "forge__list_commits",
        "postal code": "forge__getForecast",
        "five digits": "forge__getForecast",
        "search the wiki": "wiki__search",
        "forge__search": "forge__search",
        "get_forecast": "forge__getForecast",
        "remember this": "memory__remember",
    }.items():
        assert (await found(client, query))[0] == best, query
    assert len(await found(client, "branch", limit=1)) == 1
    for query in ("xylophone", "", "\"') OR * NEAR(\0"):
        assert await found(client, query) == []
    assert "limit" in text_of(await client.call("tools__search", query="a", limit=0))


@pytest.mark.parametrize("era", ERAS)
async def test_the_official_client_calls_a_hit(serve, puppet, era):
    overrides = {"getForecast": {"name": "weather", "arguments": {"key": 1}}, "search": {"hide": True}}
    upstreams = {"forge": {"url": (await puppet("legacy", TOOLS)).url, "tools": overrides}}
    gateway = await serve(upstreams, toolsets={"all": {"discovery": "search", "always": ["*__list_commits"]}})
    async with gateway.sdk(era, path="/mcp/all") as client:
        names = [each.name for each in (await client.list_tools()).tools]
        assert names == ["forge__list_commits", "tools__search", "tools__call"]
        (hit,) = (await client.call_tool("tools__search", {"query": "rain everything"})).structured_content[
            "items"
        ]
        assert hit == TOOLS[2] | {"name": "forge__weather"}
        result = await client.call_tool(
            "tools__call", {"name": hit["name"], "arguments": {"postalCode": "1"}}
        )
        assert json.loads(result.content[0].text) == {"postalCode": "1", "key": 1}


async def test_what_a_caller_may_not_use_leaves_no_trace(serve, puppet):
    """`red` is rarer than `blue` among the open tools, and far commoner with the others."""
    open_ = [tool("a", description="red"), tool("b", description="blue"), tool("c", description="blue")]
    secret = [tool(f"secret{number}", description="red") for number in range(20)]
    servers = {"up": await puppet("modern", open_ + secret), "payroll": await puppet("modern", secret)}
    rules = [
        {"tools": ["up__secret*", "payroll__*"], "when": "!('finance' in principal.groups)", "effect": "deny"}
    ]
    toolsets = SEARCHING["toolsets"] | {"few": {"discovery": "search", "tools": ["up__?"]}}
    gateway = await serve(servers, rules, toolsets=toolsets)
    assert await found(at_all(gateway, FAY), "red blue", limit=2) == ["up__c", "up__b"]
    for client in (at_all(gateway), gateway.wire("modern", FAY, "/mcp/few")):
        assert await found(client, "red blue", limit=50) == ["up__a", "up__c", "up__b"]
        assert await found(client, "secret0 payroll") == []
        assert "payroll" not in (await client.describe())["instructions"]


async def test_it_follows_pins_and_reloads(serve, puppet):
    up = await puppet("modern", [PURGE])
    gateway = await serve(
        {"up": enforced(up)}, [{"tools": ["*"], "effect": "allow"}], **SEARCHING, **UNCACHED
    )
    client = at_all(gateway)
    assert await found(client, "erase") == ["up__purge"]
    up.tools[0] = LOOSENED
    await client.tool_names()
    assert await found(client, "erase") == []
    assert (
        "until an admin"
        in (await client.error("tools/call", name="tools__call", arguments={"name": "up__purge"}))["message"]
    )
    await accept(gateway, *await changes(gateway))
    assert await found(client, "erase") == ["up__purge"]
    await gateway.reconfigure([{"tools": ["up__purge"], "effect": "deny"}])
    assert await found(client, "erase") == []


async def test_an_index_that_made_room_for_another_is_built_again(serve, puppet, monkeypatch):
    monkeypatch.setattr(index, "MAX_BYTES", 5 * index.BYTES_PER_TOOL)
    servers = {name: await puppet("modern", TOOLS) for name in "ab"}
    toolsets = {f"of-{name}": {"discovery": "search", "tools": [f"{name}__*"]} for name in "ab"}
    gateway = await serve(servers, toolsets=toolsets | SEARCHING["toolsets"])
    assert len(await found(at_all(gateway), "rain")) == 2  # one search may need more than the limit
    for name in "abab":
        assert await found(gateway.wire("modern", path=f"/mcp/of-{name}"), "rain") == [f"{name}__getForecast"]


async def test_with_embeddings_it_finds_by_meaning(serve, puppet, model):
    memory = {"enabled": False, "embeddings": {"model": model}}
    client = at_all(await serve({"forge": await puppet("modern", TOOLS)}, memory=memory, **SEARCHING))
    assert (await eventually(lambda: found(client, "umbrella weather")))[0] == "forge__getForecast"
