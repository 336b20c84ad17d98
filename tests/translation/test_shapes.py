import json

import jsonschema
import pytest

from gateway.protocol.headers import to_header
from tests.servers.puppet import Failure, text, tool
from tests.support.wire import ERAS, text_of

MIRRORING = {
    "type": "object",
    "properties": {
        "region": {"type": "string", "x-mcp-header": "Region"},
        "options": {
            "properties": {
                "n": {"type": "integer", "x-mcp-header": "N"},
                "dry": {"type": "boolean", "x-mcp-header": "Dry"},
            }
        },
    },
}


def mirrored(turn):
    return {
        name.lower(): value
        for name, value in turn.headers.items()
        if name.lower().startswith(("mcp-param", "mcp-name"))
    }


async def test_headers_are_built_from_the_outgoing_body_for_a_legacy_client(serve, puppet):
    up = await puppet("modern", [tool("é.b", inputSchema=MIRRORING)])
    client = await (await serve({"up": up})).connect("legacy")
    (name,) = await client.tool_names()
    arguments = {"region": "a\r\nX-Evil: 1", "options": {"n": 42.0, "dry": False}}
    await client.send("tools/call", {"name": name, "arguments": arguments}, {"Mcp-Param-Region": "forged"})
    await client.call(name, region=None)
    assert [mirrored(turn) for turn in up.seen("tools/call")] == [
        {
            "mcp-name": to_header("é.b"),
            "mcp-param-region": "=?base64?YQ0KWC1FdmlsOiAx?=",
            "mcp-param-n": "42",
            "mcp-param-dry": "false",
        },
        {"mcp-name": to_header("é.b")},
    ]


@pytest.mark.parametrize("era", ERAS)
async def test_the_official_server_accepts_the_rebuilt_headers(serve, sdk_server, era):
    async with (await serve({"up": sdk_server("modern")})).sdk(era) as client:
        await client.list_tools()
        assert (await client.call_tool("up__in_region", {"region": " Zürich "})).content[
            0
        ].text == "In  Zürich ."


@pytest.mark.parametrize("upstream_era", ERAS)
@pytest.mark.parametrize(
    ("arguments", "headers", "status"),
    [
        ({"region": "eu"}, {"Mcp-Param-Region": "eu"}, 200),
        ({"region": "eu"}, {"mcp-param-region": "=?base64?ZXU=?="}, 200),
        ({"options": {"n": 7}}, {"Mcp-Param-N": "7.0"}, 200),
        ({"region": "eu"}, {}, 400),
        ({"region": "eu"}, {"Mcp-Param-Region": "us"}, 400),
        ({"region": "eu"}, {"Mcp-Param-Region": "=?base64?ZXU?="}, 400),
        ({"region": "7"}, {"Mcp-Param-Region": "7.0"}, 400),
        ({}, {"Mcp-Param-Region": "eu"}, 400),
    ],
)
async def test_a_modern_clients_headers_are_checked(serve, puppet, upstream_era, arguments, headers, status):
    up = await puppet(upstream_era, [tool("echo", inputSchema=MIRRORING)])
    answer = (
        await (await serve({"up": up}))
        .wire("modern")
        .send("tools/call", {"name": "up__echo", "arguments": arguments}, headers)
    )
    assert (answer.status, len(up.seen("tools/call"))) == (status, status == 200)


async def test_a_schema_that_gained_a_header_is_fetched_again(serve, puppet):
    def strict(turn):
        if "Mcp-Param-Region" not in turn.headers:
            raise Failure(-32020, status=400)
        return text("ran")

    (up := await puppet("modern")).on["tools/call"] = strict
    client = await (await serve({"up": up})).connect("legacy")
    await client.tool_names()
    up.tools = [tool("echo", inputSchema=MIRRORING)]
    assert text_of(await client.call("up__echo", region="eu")) == "ran"


@pytest.mark.parametrize(
    ("schema", "output"),
    [
        ({"type": "array", "items": {"$ref": "#/$defs/n"}, "$defs": {"n": {"type": "integer"}}}, [1, 2]),
        ({"anyOf": [{"type": "object"}, {"type": "null"}]}, {"a": 1}),
        ({"anyOf": [{"type": "object"}, {"type": "null"}]}, None),
        (None, "bare"),
    ],
)
async def test_output_that_is_no_object_is_wrapped_for_legacy_clients_only(serve, puppet, schema, output):
    up = await puppet("modern", [tool("echo", **{"outputSchema": schema} if schema else {})])
    up.on["tools/call"] = lambda turn: text(json.dumps(output), structuredContent=output)
    gateway = await serve({"up": up})
    for era, expected in (("modern", output), ("legacy", {"result": output})):
        client = await gateway.connect(era)
        listed = (await client.result("tools/list"))["tools"][0].get("outputSchema")
        assert (await client.call("up__echo"))["structuredContent"] == expected
        if era == "legacy" and schema:
            assert listed["type"] == "object"
            jsonschema.validate(expected, listed)
            assert not jsonschema.Draft202012Validator(listed).is_valid({"result": ["wrong"]})
        else:
            assert listed == schema


@pytest.mark.parametrize(
    ("version", "kinds"),
    [
        ("2025-06-18", ["audio", "resource_link"]),
        ("2025-03-26", ["audio", "text"]),
        ("2024-11-05", ["text", "text"]),
    ],
)
async def test_content_that_a_revision_lacks_becomes_text(serve, puppet, version, kinds):
    blocks = [
        {"type": "audio", "data": "AA==", "mimeType": "audio/wav"},
        {"type": "resource_link", "uri": "a://b", "name": "b"},
    ]
    up = await puppet("modern", prompts={})
    up.on["tools/call"] = lambda turn: {"content": blocks}
    up.on["prompts/list"] = lambda turn: {"prompts": [{"name": "p"}]}
    up.on["prompts/get"] = lambda turn: {"messages": [{"role": "user", "content": block} for block in blocks]}
    client = await (await serve({"up": up})).connect("legacy", version=version)
    content = (await client.call("up__echo"))["content"]
    assert [block["type"] for block in content] == kinds and "a://b" in json.dumps(content[1])
    assert [
        message["content"] for message in (await client.result("prompts/get", name="up__p"))["messages"]
    ] == content


@pytest.mark.parametrize(("era", "code"), [("modern", -32602), ("legacy", -32002)])
@pytest.mark.parametrize("upstream_era", ERAS)
async def test_a_missing_resource_has_the_code_of_the_callers_era(serve, sdk_server, era, code, upstream_era):
    error = await (await (await serve({"up": sdk_server(upstream_era)})).connect(era)).error(
        "resources/read", uri="test://nothing"
    )
    assert (error["code"], error["data"]) == (code, {"uri": "test://nothing"})
