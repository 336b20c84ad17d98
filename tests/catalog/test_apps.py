"""MCP Apps on the endpoint that all servers share."""

import pytest

from gateway.store.contract import StoreError
from tests.servers.puppet import text, tool
from tests.support.harness import BOB
from tests.support.processes import node_package, unruly
from tests.support.wire import ERAS, receipt_of, text_of

PAGE = "ui://widget/main.html"
HOST = {"extensions": {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html;profile=mcp-app"]}}}
SHOWS = {"ui": {"resourceUri": PAGE}, "ui/resourceUri": PAGE, "openai/outputTemplate": PAGE}


@pytest.fixture
def app_server(puppet):
    async def start(name, era="modern", *, lists_page=True):
        tools = [
            tool("show", _meta=SHOWS),
            tool(f"poll_{name}", _meta={"ui": {"visibility": ["app"]}}),
            tool(f"plan_{name}", _meta={"ui": {"visibility": ["model"]}}),
        ]
        up = await puppet(era, tools, resources={"subscribe": True})
        link = {"type": "resource_link", "name": "page", "uri": PAGE}
        up.on["tools/call"] = lambda turn: {"content": [*text(name)["content"], link], "_meta": SHOWS}
        up.on["resources/list"] = lambda turn: {"resources": [{"uri": PAGE, "name": name}] * lists_page}
        up.on["resources/read"] = lambda turn: {
            "contents": [{"uri": turn.params["uri"], "text": f"{name} {turn.params['uri']}"}],
            "cacheScope": "public",
        }
        return up

    return start


async def pages_of(client):
    return {each["name"]: each.get("_meta", {}) for each in (await client.result("tools/list"))["tools"]}


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("listed", [(True, True), (False, False), (False, True)])
async def test_two_servers_with_one_uri_each_show_their_own_page(serve, app_server, era, listed):
    servers = {
        name: await app_server(name, lists_page=lists) for name, lists in zip("ab", listed, strict=True)
    }
    gateway = await serve(servers)
    client = await gateway.connect(era, capabilities=HOST)
    metas, resources = await pages_of(client), (await client.result("resources/list"))["resources"]
    for name, lists in zip("ab", listed, strict=True):
        uri = (meta := metas[f"{name}__show"])["ui"]["resourceUri"]
        assert uri == meta["ui/resourceUri"] == meta["openai/outputTemplate"]
        assert (await client.result("resources/read", uri=uri))["contents"] == [
            {"uri": uri, "text": f"{name} {PAGE}"}
        ]
        result = await client.call(f"{name}__show")
        assert result["content"][1]["uri"] == result["_meta"]["ui"]["resourceUri"] == uri
        assert ({"uri": uri, "name": name} in resources) == lists
    assert (await pages_of(gateway.wire("modern", path="/mcp/b")))["show"] == SHOWS


async def test_a_result_is_not_lost_if_the_store_fails_while_its_page_is_named(
    serve, app_server, monkeypatch
):
    async def fails(*_):
        raise StoreError("it is down")

    client = (await serve({"a": await app_server("a"), "b": await app_server("b")})).wire("modern")
    with monkeypatch.context() as patch:
        patch.setattr("gateway.catalog.apps.Apps.page_uris", fails)
        uri = (await client.call("b__show"))["content"][1]["uri"]
    assert (await client.result("resources/read", uri=uri))["contents"][0]["text"] == f"b {PAGE}"


async def test_a_server_cannot_take_the_uri_that_anothers_page_is_given(serve, app_server):
    a, b = await app_server("a"), await app_server("b")
    a.tools.append(tool("squat", _meta={"ui": {"resourceUri": "ui://b__widget/main.html"}}))
    client = (await serve({"a": a, "b": b})).wire("modern")
    metas = await pages_of(client)
    for name, page in (("b__show", f"b {PAGE}"), ("a__squat", "a ui://b__widget/main.html")):
        read = await client.result("resources/read", uri=metas[name]["ui"]["resourceUri"])
        assert read["contents"][0]["text"] == page


async def test_an_update_of_a_page_comes_under_the_uri_that_the_client_knows(serve, app_server):
    b = await app_server("b")
    client = (await serve({"a": await app_server("a"), "b": b})).wire("modern")
    stream = await client.listen("ui://b__widget/main.html")
    await b.push("notifications/resources/updated", uri=PAGE)
    assert await stream.next_update() == "ui://b__widget/main.html"


@pytest.mark.parametrize("era", ERAS)
async def test_an_app_calls_its_servers_tools_by_their_own_names_under_the_same_rules(
    serve, app_server, puppet, era
):
    servers = {"a": await app_server("a", era), "b": await app_server("b"), "c": await app_server("c")}
    rules = [{"tools": ["b__poll_b"], "effect": "approve"}, {"tools": ["c__*"], "effect": "deny"}]
    gateway = await serve(servers | {"plain": await puppet("modern")}, rules, approvals={"hold": "1ms"})
    client = await gateway.connect(era, BOB, capabilities=HOST)
    assert text_of(await client.call("poll_a")) == "a" and receipt_of(await client.call("poll_b"))
    assert [event["tool"] for event in await gateway.events()] == ["a__poll_a", "b__poll_b"]
    for name in ("poll_c", "plan_a", "echo"):
        assert (await client.error("tools/call", name=name))["message"] == f"Unknown tool: '{name}'"


async def test_a_mistyped_name_with_a_prefix_starts_no_other_server(serve, app_server, tmp_path):
    child = unruly(env={"STARTS": str(tmp_path / "starts")})
    gateway = await serve({"a": await app_server("a"), "child": child})
    await gateway.until_health("child", "healthy")
    error = await gateway.wire("modern", capabilities=HOST).error("tools/call", name="a__typo")
    assert "Unknown tool" in error["message"] and len((tmp_path / "starts").read_text().split()) == 1


async def test_a_name_that_two_apps_could_mean_goes_to_neither(serve, app_server):
    a, b = await app_server("a"), await app_server("b")
    for server in (a, b):
        server.tools.append(tool("save"))
    rules = [
        {"tools": ["b__save"], "effect": "deny"},
        {"tools": ["b__show"], "when": "principal.id == 'bob'", "effect": "deny"},
    ]
    gateway = await serve({"a": a, "b": b}, rules)
    assert (
        "More than one server" in (await gateway.wire("modern").error("tools/call", name="save"))["message"]
    )
    assert not a.seen("tools/call") and not b.seen("tools/call")
    assert text_of(await gateway.wire("modern", BOB).call("save")) == "a"  # he cannot have opened b's
    assert "a also has show and a also has save" in (await gateway.upstream("b"))["warnings"][0]


@pytest.mark.parametrize("path", ["/mcp", "/mcp/a"])
async def test_under_default_deny_an_allowed_tools_page_can_be_read(serve, app_server, path):
    rules = [{"tools": ["a__show"], "when": "principal.id == 'alice'", "effect": "allow"}]
    gateway = await serve(
        {"a": await app_server("a"), "b": await app_server("b")}, rules, policy={"default": "deny"}
    )
    alice, bob = gateway.wire("modern", path=path), gateway.wire("modern", BOB, path=path)
    assert (await alice.result("resources/read", uri=PAGE))["cacheScope"] == "private"
    assert (await alice.result("resources/list"))["resources"] == [{"uri": PAGE, "name": "a"}]
    assert (await bob.result("resources/list"))["resources"] == []
    for client, uri in ((bob, PAGE), (alice, "ui://b__widget/main.html"), (alice, "ui://a__other.html")):
        assert "not found" in (await client.error("resources/read", uri=uri))["message"]
    explained = await gateway.cli("policy", "explain", PAGE, "--principal", "alice", "-c", gateway.file)
    assert explained.out.startswith("allow") and "page of a__show" in explained.out
    await gateway.reconfigure([{"resources": ["ui://widget/*"], "effect": "deny"}, *rules])
    assert "not found" in (await alice.error("resources/read", uri=PAGE))["message"]


async def test_the_official_example_apps(serve):
    def example(name):
        return {
            "command": "node",
            "args": [str(node_package(name) / "dist" / "index.js"), "--stdio"],
            "isolation": "shared",
        }

    upstreams = {"one": example("server-basic-vanillajs"), "two": example("server-basic-vanillajs")}
    rules = [{"tools": ["*"], "effect": "allow"}]
    gateway = await serve(
        upstreams | {"monitor": example("server-system-monitor")}, rules, policy={"default": "deny"}
    )
    async with gateway.sdk("legacy") as client:
        tools = (await client.list_tools()).tools
        uris = {
            each.meta["ui"]["resourceUri"]
            for each in tools
            if "resourceUri" in (each.meta or {}).get("ui", {})
        }
        assert len(uris) == 3
        for uri in uris:
            (page,) = (await client.read_resource(uri)).contents
            assert (page.uri, page.mime_type) == (uri, "text/html;profile=mcp-app")
        assert "memory" in (await client.call_tool("poll-system-stats")).structured_content
