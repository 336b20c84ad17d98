import pytest

from gateway.catalog.resources import template_fit
from tests.servers.puppet import text, tool
from tests.support.harness import BOB
from tests.support.wire import ERAS


@pytest.fixture
async def two(puppet):
    servers = {"first": await puppet("legacy", resources={}), "second": await puppet("modern", resources={})}
    for name, server in servers.items():
        server.on["resources/read"] = lambda turn, name=name: {
            "contents": [{"uri": turn.params["uri"], "text": name}]
        }
    return servers


async def read(client, uri):
    (content,) = (await client.result("resources/read", uri=uri))["contents"]
    assert content["uri"] == uri
    return content["text"]


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize(
    "result",
    [
        {"content": [{"type": "resource_link", "uri": "ui://x/a.html", "name": "a"}]},
        {"content": [{"type": "resource", "resource": {"uri": "ui://x/a.html", "text": ""}}]},
        text("see the widget", _meta={"ui": {"resourceUri": "ui://x/a.html"}}),
    ],
)
async def test_a_uri_that_a_result_handed_out_leads_back_for_that_principal(serve, two, era, result):
    two["second"].on["tools/call"] = lambda turn: result
    gateway = await serve(two)
    client = await gateway.connect(era)
    error = await client.error("resources/read", uri="ui://x/a.html")
    assert (error["code"], error["data"]) == (-32602 if era == "modern" else -32002, {"uri": "ui://x/a.html"})
    await client.call("second__echo")
    assert await read(client, "ui://x/a.html") == "second"
    assert await gateway.wire(era, BOB).error("resources/read", uri="ui://x/a.html")
    await gateway.stop()
    assert await read((await serve(two)).wire(era), "ui://x/a.html") == "second"


async def test_a_uri_named_in_a_tools_definition_leads_to_its_upstream(serve, two):
    two["second"].tools = [tool("chart", _meta={"ui": {"resourceUri": "ui://chart"}})]
    assert await read((await serve(two)).wire("modern"), "ui://chart") == "second"


async def test_a_listing_beats_a_template_and_the_closer_template_wins(serve, two):
    two["first"].on["resources/templates/list"] = lambda turn: {
        "resourceTemplates": [{"uriTemplate": "doc://{+path}", "name": "any"}]
    }
    two["second"].on["resources/templates/list"] = lambda turn: {
        "resourceTemplates": [{"uriTemplate": "doc://users/{id}", "name": "user"}]
    }
    two["second"].on["resources/list"] = lambda turn: {
        "resources": [{"uri": "doc://readme", "name": "readme"}]
    }
    client = (await serve(two)).wire("modern")
    assert [await read(client, f"doc://{path}") for path in ("readme", "users/7", "other")] == [
        "second",
        "second",
        "first",
    ]


async def test_a_read_keeps_the_upstreams_hints_or_gets_the_safest(serve, two):
    two["second"].on["resources/read"] = lambda turn: {"contents": [], "ttlMs": 7, "cacheScope": "public"}
    gateway = await serve(two)
    results = [
        await gateway.wire("modern", path=f"/mcp/{name}").result("resources/read", uri="a://b")
        for name in two
    ]
    assert [(result["ttlMs"], result["cacheScope"]) for result in results] == [(0, "private"), (7, "public")]


@pytest.mark.parametrize(
    ("template", "uri", "fits"),
    [
        ("a://{x}/b/{y}", "a://1/b/2", True),
        ("a://{x}/b/{y}", "a://1/c/2", False),
        ("ab{x}ba", "aba", False),
        ("a://s{?q}", "a://s", True),
    ],
)
def test_template_matching(template, uri, fits):
    assert (template_fit(template, uri) >= 0) == fits
