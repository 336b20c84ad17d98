"""What a guard makes of one message."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from gateway.guards.inspection import Inspection
from gateway.policy.guard_model import Guard
from gateway.protocol.fields import encode, opened
from tests.servers.puppet import text
from tests.support.guards import CARD, IBAN, KEY, MASKED_CARD, SSN

KINDS = ("secrets", "card", "iban", "us_ssn", "email")
SAMPLES = (CARD, IBAN, SSN, KEY, "a@example.com", "postgres://app:hunter2@db", "password = 'hunter22'")


def inspect(message, **terms):
    encoded = message if isinstance(message, bytes) else json.dumps(message).encode()
    guard = Guard(name="g", tools=("*",), **terms or {"find": KINDS})
    inspection = Inspection("results", opened(Raw(encoded)))
    if not inspection.is_clear_at_a_glance(guard):
        inspection.apply(guard)
    return inspection


def left_of(message, **terms):
    return json.loads(encode(inspect(message, **terms).fields))


def shape_of(value):
    if isinstance(value, dict | list):
        return type(value), list(map(shape_of, value.values() if isinstance(value, dict) else value))
    return "number" if type(value) in (int, float) else type(value)


around = st.text(st.sampled_from(' \n\t"\\/é😀{,'), max_size=4)
sensitive = st.tuples(around, st.sampled_from(SAMPLES), around).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(4111111111111111) | around | sensitive,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(around | sensitive, inner, max_size=3),
    max_leaves=8,
)


@given(values, st.booleans(), st.booleans())
def test_nothing_is_left_however_it_is_escaped_and_the_shape_stays(value, as_ascii, escapes_digits):
    document = json.dumps([value], ensure_ascii=as_ascii)
    message = json.dumps(text(document, structuredContent={"v": value}), ensure_ascii=as_ascii)
    left = left_of((message.replace("4111 ", "\\u0034111 ") if escapes_digits else message).encode())
    assert not any(
        part in json.dumps(left) for part in ("1111 1111", "41111111", "5698", "6789", KEY, "a@ex", "hunter2")
    )
    assert shape_of(left["structuredContent"]["v"]) == shape_of(value)
    assert shape_of(json.loads(left["content"][0]["text"])) == shape_of([value])


def test_what_is_not_masked_keeps_its_digits():
    kept = b'"n":123456789012345678901234567890.10,"e":1e400'
    left = encode(inspect(b'{"structuredContent":{%b,"c":"%b"}}' % (kept, CARD.encode())).fields)
    assert kept in left and MASKED_CARD.encode() in left


def test_nothing_hides_under_a_repeated_key():
    message = b'{"structuredContent":{"a":"%b","a":"b"}}' % KEY.encode()
    assert KEY.encode() not in encode(inspect(message, find=("secrets",), action="block").fields)


def test_a_name_tells_what_the_value_under_it_is():
    data = {
        "password": "hunter22",
        "ssn": 123456789,
        "env": [{"name": "API_KEY", "value": "a1b2c3d4e5f6g7h8"}],
    }
    kept = {"id": 123456789, "next_page_token": "a1b2c3d4e5f6g7h8"}
    assert left_of({"structuredContent": data | kept})["structuredContent"] == kept | {
        "password": "[redacted:secrets]",
        "ssn": 0,
        "env": [{"name": "API_KEY", "value": "[redacted:secrets]"}],
    }


def test_a_name_covers_a_list_and_all_of_a_value():
    data = {"api_keys": ["a1b2c3d4e5f6g7h8"], "db_password": "a@example.com!x9Kd2Lq"}
    mask = "[redacted:secrets]"
    assert left_of({"structuredContent": data})["structuredContent"] == {
        "api_keys": [mask],
        "db_password": mask,
    }


def test_a_text_that_structured_content_repeats_is_cut_there_too():
    left = left_of(text("x" * 999, structuredContent={"content": "x" * 999}), max_bytes=500)
    assert left["structuredContent"]["content"] == left["content"][0]["text"] and len(json.dumps(left)) < 520


def test_no_pattern_changes_what_the_protocol_needs():
    image = {"type": "image", "mimeType": "image/png", "data": "abc"}
    fixed = {"requestState": "abc", "isError": False, "_meta": {"io.modelcontextprotocol/x": "abc"}}
    left = left_of({"content": [image, {"type": "text", "text": "abc"}], **fixed}, patterns=("[a-z]+",))
    assert left == {"content": [image, {"type": "text", "text": "[redacted:patterns]"}], **fixed}


@pytest.mark.parametrize(
    ("pattern", "words"),
    [(r"^EMP\d+$", "EMP12"), (r"a\sb", "a\nb"), ('say "x"', 'say "x"'), ("(?i)É+", "éé")],
)
def test_a_pattern_sees_the_decoded_text(pattern, words):
    assert left_of(text(words), patterns=(pattern,)) == text("[redacted:patterns]")


def test_what_cannot_be_inspected_is_blocked(monkeypatch):
    deep = b'{"structuredContent":%b"%b"%b}' % (b"[" * 600, KEY.encode(), b"]" * 600)
    assert "nested too deeply" in inspect(deep).block.why
    monkeypatch.setattr("gateway.guards.masking.MAX_VALUES", 10)
    assert "more than 10 values" in inspect({"structuredContent": [KEY] * 11}).block.why


@given(
    st.lists(st.text(st.sampled_from('a"\\é😀\n'), max_size=400), max_size=4),
    st.integers(600, 900),
    st.booleans(),
)
def test_cutting_keeps_the_start_of_each_text_and_says_so(texts, limit, as_ascii):
    texts = [each * 3 for each in texts]
    message = {"content": [{"type": "text", "text": each} for each in texts]}
    inspection = inspect(
        json.dumps(message, ensure_ascii=as_ascii, separators=",:").encode(), max_bytes=limit
    )
    assert inspection.block is None and len(encode(inspection.fields)) <= limit
    for whole, block in zip(texts, json.loads(encode(inspection.fields))["content"], strict=True):
        start, cut, note = block["text"].partition("\n[The gateway has cut")
        assert (
            start == whole
            if not cut
            else whole.startswith(start) and f"{len(whole.encode()):,} bytes" in note
        )


@pytest.mark.parametrize(
    "message",
    [
        text("short", structuredContent={"a": "x" * 999}),
        {"content": [{"type": "image", "mimeType": "image/png", "data": "x" * 999}]},
    ],
)
def test_what_cannot_be_cut_is_refused(message):
    assert "cannot be cut" in inspect(message, max_bytes=500).block.why
