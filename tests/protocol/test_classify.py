import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.protocol import versions
from gateway.protocol.classify import Legacy, Modern, accepts, classify, mcp_headers
from gateway.protocol.errors import Rejection
from gateway.protocol.headers import from_header, to_header
from gateway.protocol.measure import holds_more_than, nests_deeper_than
from gateway.protocol.messages import parse

text = st.text(st.characters(exclude_categories=["Cs"]), max_size=12)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('"\\[]{}a', max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text('"\\[{a', max_size=3), inner, max_size=3)
    ),
)
some_version = st.sampled_from([versions.MODERN, versions.MODERN, "2025-06-18", "1999-01-01", None])
some_method = st.sampled_from(["tools/call", "tools/call", "tools/list"])


@given(some_version, some_version, some_method, some_method | st.none(), text, st.booleans(), st.booleans())
def test_a_request_is_modern_exactly_when_headers_and_body_agree(
    in_header, in_body, method, method_header, name, name_matches, has_capabilities
):
    meta = ({versions.VERSION_KEY: in_body} if in_body else {}) | (
        {versions.CAPABILITIES_KEY: {}} if has_capabilities else {}
    )
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": {"name": name, "_meta": meta}}
    sent = {
        "MCP-Protocol-Version": in_header,
        "mcp-METHOD": method_header,
        "Mcp-Name": to_header(name if name_matches else name + "x"),
    }
    try:
        route = classify(
            mcp_headers((k, v) for k, v in sent.items() if v is not None), parse(json.dumps(body).encode())
        )
    except Rejection as rejection:
        route = None
        assert rejection.status == 400

    agrees = method == method_header and (name_matches or method == "tools/list") and has_capabilities
    assert isinstance(route, Modern) == (in_header == in_body == versions.MODERN and agrees)
    assert isinstance(route, Legacy) == (in_header in (None, "2025-06-18") and in_body in (None, in_header))


@given(
    st.fixed_dictionaries(
        {"jsonrpc": st.just("2.0") | json_values},
        optional={
            "id": json_values,
            "method": some_method | json_values,
            "result": json_values,
            "params": json_values
            | st.fixed_dictionaries(
                {
                    "name": json_values,
                    "_meta": json_values
                    | st.dictionaries(
                        st.sampled_from(versions.ENVELOPE_KEYS), st.just(versions.MODERN) | json_values
                    ),
                }
            ),
        },
    ),
    st.dictionaries(
        st.sampled_from(["mcp-protocol-version", "mcp-method", "mcp-name"]), st.just(versions.MODERN) | text
    ),
)
def test_any_body_gets_a_route_or_a_rejection(body, headers):
    try:
        assert isinstance(classify(headers, parse(json.dumps(body).encode())), Modern | Legacy | None)
    except Rejection as rejection:
        assert rejection.code in (-32600, -32602, -32020, -32022)


@given(text | text.map("=?base64?{}?=".format))
def test_any_text_survives_a_header(value):
    header = to_header(value)
    assert header.isascii() and header.isprintable() and from_header(header) == value


@given(json_values, st.integers(1, 5))
def test_depth_is_measured_without_being_fooled_by_strings(value, limit):
    def depth(node):
        children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else None
        return 0 if children is None else 1 + max(map(depth, children), default=0)

    assert nests_deeper_than(json.dumps(value).encode(), limit) == (depth(value) > limit)


@given(json_values, st.integers(1, 8))
def test_values_are_counted_without_being_fooled_by_strings(value, limit):
    def count(node):
        children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else None
        return 0 if children is None else max(1, len(children)) + sum(map(count, children))

    assert holds_more_than(json.dumps(value).encode(), limit) == (count(value) > limit)


@pytest.mark.parametrize(
    ("header", "takes_json", "takes_stream"),
    [
        ("", True, True),
        ("*/*", True, True),
        ("Application/JSON; charset=utf-8", True, False),
        ("text/*", False, True),
        ("text/html", False, False),
        ("*/*, text/event-stream;q=0", True, False),
        ("application/json;q=0.0, text/event-stream;q=0.01", False, True),
    ],
)
def test_accept(header, takes_json, takes_stream):
    assert (accepts(header).json, accepts(header).stream) == (takes_json, takes_stream)
