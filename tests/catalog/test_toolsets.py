import pytest

from gateway.settings.document import ConfigError
from tests.servers.puppet import text, tool
from tests.support.cli import cli
from tests.support.harness import ADMIN, ALICE
from tests.support.oauth import OAUTH, OAuthClient
from tests.support.pins import refusal_of
from tests.support.waiting import eventually
from tests.support.wire import ERAS, receipt_of, text_of

eras = pytest.mark.parametrize("era", ERAS)
CHANGED = "notifications/tools/list_changed"
BACKEND = {"tools": ["git__*", "crm__find", "memory__search"], "instructions": "Work on the backend."}


@pytest.fixture
def company(serve, puppet):
    """Three servers, each with tools, a prompt, a resource and instructions."""

    async def server(name, era, *tools):
        up = await puppet(
            era, list(map(tool, tools)), instructions=f"About {name}.", prompts={}, resources={}
        )
        up.on |= {
            "prompts/list": lambda turn: {"prompts": [{"name": "help"}]},
            "prompts/get": lambda turn: {"messages": []},
            "resources/list": lambda turn: {"resources": [{"name": name, "uri": f"{name}://home"}]},
            "resources/templates/list": lambda turn: {"resourceTemplates": []},
            "resources/read": lambda turn: {"contents": [{"uri": turn.params["uri"], "text": name}]},
            "tools/call": lambda turn: text(f"{name} {turn.params['name']}"),
        }
        return up

    async def start(backend=BACKEND, rules=None, **config):
        servers = {
            "git": await server("git", "legacy", "log", "push"),
            "crm": await server("crm", "modern", "find", "purge"),
            "mail": await server("mail", "modern", "send"),
        }
        config = {"memory": {}, "approvals": {"hold": "1ms"}, "toolsets": {"backend": backend}} | config
        gateway = await serve(servers, rules, **config)
        gateway.servers = servers
        return gateway

    return start


@eras
@pytest.mark.parametrize("globs", [BACKEND["tools"], ["*__log", "*__push", "*__find", "mem*__search"]])
async def test_it_has_its_tools_and_the_rest_of_their_servers_and_nothing_else(company, era, globs):
    gateway = await company(BACKEND | {"tools": globs})
    async with gateway.sdk(era, path="/mcp/backend") as client:
        names = [each.name for each in (await client.list_tools()).tools]
        assert names == ["git__log", "git__push", "crm__find", "memory__search"]
        assert [each.name for each in (await client.list_prompts()).prompts] == ["git__help", "crm__help"]
        assert [each.name for each in (await client.list_resources()).resources] == ["git", "crm"]
        assert (await client.call_tool("git__log")).content[0].text == "git log"
        assert (await client.read_resource("crm://home")).contents[0].text == "crm"
        said = client.instructions
    assert all(words in said for words in ("Work on the backend.", "About git.", "About crm."))
    assert "mail" not in said and "memory__remember" not in said

    client = await gateway.connect(era, path="/mcp/backend")
    for name in ("crm__purge", "mail__send", "memory__remember", "tools__search", "tools__call"):
        assert await refusal_of(client, name) == f"Unknown tool: '{name}'"
    assert await client.error("prompts/get", name="mail__help")
    assert await client.error("resources/read", uri="mail://home")
    reference = {"type": "ref/prompt", "name": "mail__help"}
    assert await client.error("completion/complete", ref=reference, argument={"name": "a", "value": ""})
    asked = {turn.method for turn in gateway.servers["mail"].turns}
    assert asked.isdisjoint({"tools/call", "prompts/get", "resources/read", "completion/complete"})


@eras
async def test_policy_holds_there_as_at_the_main_endpoint(company, era):
    rules = [
        {"tools": ["git__push", "mail__send"], "effect": "approve"},
        {"tools": ["crm__*"], "effect": "deny"},
    ]
    gateway = await company(rules=rules)
    client, main = await gateway.connect(era, path="/mcp/backend"), await gateway.connect(era)
    assert "crm__find" not in await client.tool_names() and "Unknown" in await refusal_of(client, "crm__find")
    inside, outside = receipt_of(await client.call("git__push")), receipt_of(await main.call("mail__send"))
    for held in (inside, outside):
        await gateway.decide(held)
    assert text_of(await client.collect(inside)) == "git push"
    assert (await client.collect(outside))["isError"] and text_of(await main.collect(outside)) == "mail send"


async def test_unlisted_tools_is_no_way_out_of_it(serve, puppet):
    up = await puppet("modern", [tool("find"), tool("purge")])
    upstreams = {"crm": {"url": up.url, "unlisted_tools": "forward"}}
    gateway = await serve(upstreams, toolsets={"some": {"tools": ["crm__find*"]}})
    client = gateway.wire("modern", path="/mcp/some")
    assert text_of(await client.call("crm__find_more")) == "{}"
    assert "Unknown" in await refusal_of(client, "crm__purge") + await refusal_of(client, "crm__other")
    assert len(up.seen("tools/call")) == 1


async def test_its_globs_may_use_the_names_that_clients_see(serve, puppet):
    up = await puppet("modern", [tool("find"), tool("purge"), tool("list")])
    upstreams = {"crm": {"url": up.url, "prefix": "c", "tools": {"purge": {"name": "erase"}}}}
    gateway = await serve(upstreams, toolsets={"some": {"tools": ["c__erase", "crm__find"]}})
    assert await gateway.wire("modern", path="/mcp/some").tool_names() == ["c__find", "c__erase"]


async def test_a_session_belongs_to_its_toolset(company):
    gateway = await company()
    main = gateway.wire("legacy")
    main.session = (await gateway.connect("legacy", path="/mcp/backend")).session
    assert (await main.send("tools/list")).status == 404


@eras
async def test_open_sessions_follow_a_reload_and_their_servers(company, era):
    gateway = await company()
    client, crm = await gateway.connect(era, path="/mcp/backend"), gateway.servers["crm"]
    await client.tool_names()
    stream = await client.listen()
    await eventually(lambda: crm.listeners)
    await crm.push(CHANGED)
    assert (await stream.next())["method"] == CHANGED

    stream.close()
    stream = await client.listen()
    await gateway.reconfigure(toolsets={"backend": {"tools": ["mail__*"]}, "new": {"tools": ["git__log"]}})
    while (await stream.next())["method"] != CHANGED:
        pass
    assert await client.tool_names() == ["mail__send"] and "Unknown" in await refusal_of(client, "git__log")
    assert await gateway.wire("modern", path="/mcp/new").tool_names() == ["git__log"]

    await gateway.reconfigure(toolsets={})
    assert (await client.send("tools/list")).status == 404


async def test_a_token_for_a_toolset_works_only_there(company, visit):
    gateway = await company(auth=OAUTH)
    challenge = (await gateway.wire("modern", None, "/mcp/backend").send("tools/list")).headers
    path = "/.well-known/oauth-protected-resource/mcp/backend"
    assert path in challenge["WWW-Authenticate"]
    resource = (await gateway.get(path, None))["resource"]
    client = await OAuthClient(gateway).register()
    await client.sign_in(await visit(gateway, ALICE), resource=resource)
    answers = [
        await gateway.wire("modern", client.token, path).send("tools/list")
        for path in ("/mcp/backend", "/mcp", "/mcp/mail")
    ]
    assert [answer.status for answer in answers] == [200, 401, 401]


async def test_sizes_uncalled_tools_and_idle_globs_are_reported(company):
    gateway = await company({"tools": ["git__*", "crm__fnid"], "always": ["mail__send"]})
    await gateway.wire("modern").call("git__log")
    main, backend = (await gateway.get("/v1/toolsets"))["items"]
    assert backend["url"].endswith("/mcp/backend") and backend["tools"] == 2
    assert 20 < backend["tokens"] < main["tokens"]
    assert [warning[:22] for warning in backend["warnings"]] == [
        "'crm__fnid' matches no",
        "'mail__send' matches n",
        "`always` has no effect",
    ]
    git = await gateway.upstream("git")
    assert git["uncalled"] == ["git__push"] and abs(git["tokens"] - backend["tokens"]) <= 2
    for token, expected in ((ADMIN, ["git__push"]), (ALICE, None)):  # others' calls are not a user's to know
        assert (await gateway.get("/v1/upstreams/git", token))["uncalled"] == expected


async def test_connect_prints_its_url(tmp_path):
    (tmp_path / "gateway.yaml").write_text("toolsets: {backend: {}}")
    found = (await cli("connect", "cursor", "--toolset", "backend", cwd=tmp_path)).json
    assert found["mcpServers"]["backend"]["url"].endswith("/mcp/backend")
    ran = await cli("connect", "cursor", "--toolset", "frontend", cwd=tmp_path)
    assert ran.status == 1 and "which has: backend" in ran.err


@pytest.mark.parametrize(
    ("toolsets", "said"),
    [({"git": {}}, "upstream"), ({"Back End": {}}, "lower case"), ({"a": {"tools": None}}, "is empty")],
)
async def test_a_bad_toolset_is_refused(company, toolsets, said):
    with pytest.raises(ConfigError, match=rf"toolsets.*{said}"):
        await company(toolsets=toolsets)
