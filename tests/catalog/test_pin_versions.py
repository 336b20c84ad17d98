"""One pin, through any sequence of sightings and acceptances."""

from datetime import UTC, datetime

from hypothesis import given
from hypothesis import strategies as st

from gateway.base.principal import Principal
from gateway.catalog.pins.detection import Detection
from gateway.catalog.pins.pin import Pin
from gateway.protocol.fields import raw
from gateway.upstream.lists.pinning import Sighting, Viewer
from tests.servers.puppet import tool

VIEWERS = [
    Viewer("modern"),
    Viewer("legacy"),
    Viewer("modern", b'{"roots":{}}'),
    *(Viewer("modern", principal=Principal(name)) for name in "ab"),
]
viewers, versions = st.sampled_from(VIEWERS), st.sampled_from("0123")
histories = st.lists(st.tuples(viewers, versions, st.booleans()), max_size=25)


def see(pin, viewer, version, is_first=False):
    sighting = Sighting("up", "tool", viewer, {"t": raw(tool("t", description=version))}, None, {})
    detection = Detection(sighting, datetime(2026, 1, 1, tzinfo=UTC), "", is_first=is_first)
    detection.listed("t", pin)
    return detection


def accept(pin, version):
    pin.accept(next(each for each in pin.pending if f'"{version}"'.encode() in bytes(each.definition)))


def after(history):
    see(pin := Pin(), VIEWERS[0], "0", is_first=True)
    accepted = {"0"}
    for viewer, version, accepts in history:
        if not see(pin, viewer, version).unaccepted:
            assert version in accepted
        elif accepts:
            accept(pin, version)
            accepted.add(version)
            assert not see(pin, viewer, version).unaccepted
    return pin


@given(histories)
def test_a_version_is_served_only_if_it_was_accepted_and_then_at_once(history):
    pin = after(history)
    assert len({each.digest for each in pin.pending}) == len(pin.pending) <= len(VIEWERS)


@given(histories, st.fixed_dictionaries(dict.fromkeys(VIEWERS, versions)), st.permutations(VIEWERS))
def test_a_server_that_stays_the_same_for_each_viewer_comes_to_rest(history, offered, order):
    pin = after(history)
    for viewer in order * 3:
        if see(pin, viewer, offered[viewer]).unaccepted:
            accept(pin, offered[viewer])
    for viewer in order * 2:
        detection = see(pin, viewer, offered[viewer])
        assert not detection.changes and not detection.unaccepted
