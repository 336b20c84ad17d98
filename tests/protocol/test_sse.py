import json
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from gateway.protocol import sse
from gateway.protocol.lines import Oversized

words = st.text(st.characters(exclude_characters="\r\n\0", exclude_categories=["Cs"]), max_size=12)
events = st.lists(
    st.tuples(st.none() | words, st.lists(words, min_size=1, max_size=3), st.none() | words), max_size=6
)
cuts = st.lists(st.integers(0, 400), max_size=12)


def parse(stream, cut_at=(), limit=1000):
    parser, edges = sse.EventParser(limit), sorted({0, *cut_at, len(stream) + 400})
    found = [event for start, end in pairwise(edges) for event in parser.feed(stream[start:end])]
    return [(e.name, "too large" if isinstance(e.data, Oversized) else bytes(e.data)) for e in found], parser


@given(events, st.sampled_from(["\n", "\r\n", "\r"]), st.booleans(), cuts)
def test_events_come_back_however_the_stream_is_cut(sent, newline, bom, cut_at):
    lines = []
    for name, data, event_id in sent:
        lines += [": comment", *([] if name is None else [f"event: {name}"]), *(f"data: {d}" for d in data)]
        lines += [*([] if event_id is None else [f"id: {event_id}"]), ""]
    stream = ("\ufeff" if bom else "") + "".join(line + newline for line in lines)

    found, parser = parse(stream.encode(), cut_at)

    assert found == [
        (name or "message", "\n".join(data).encode()) for name, data, _ in sent if "\n".join(data)
    ]
    assert parser.last_id == (
        [None, *(event_id for *_, event_id in sent if event_id is not None)][-1] or None
    )


@given(
    st.lists(st.sampled_from([b"data", b":", b" ", b"\r", b"\n", b"id", b"retry", b"7", b"\xff", b"x" * 9])),
    cuts,
)
def test_cutting_never_changes_what_any_bytes_mean(pieces, cut_at):
    stream = b"".join(pieces)
    assert parse(stream, cut_at, limit=20)[0] == parse(stream, limit=20)[0]


def test_an_event_past_the_limit_does_not_spoil_the_next():
    stream = b"data: " + b"x" * 101 + b"\n\ndata: " + b"y" * 100 + b"\n\n"
    assert parse(stream, limit=100)[0] == [("message", "too large"), ("message", b"y" * 100)]


def test_an_unfinished_event_is_not_delivered_and_does_not_move_the_resume_point():
    found, parser = parse(b"id: 1\nretry: 1500\ndata:\n\nid: 2\ndata: half")
    assert (found, parser.last_id, parser.retry) == ([], "1", 1.5)


def test_a_pretty_printed_payload_is_framed_as_one_event():
    ((_, data),), _ = parse(sse.frame({"result": Raw(b'{\r\n  "a": "x\\ny"\n}')}))
    assert json.loads(data) == {"result": {"a": "x\ny"}}
