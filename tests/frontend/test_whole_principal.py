"""Work that goes on between requests is done as the whole principal, never as its id alone."""

import jwt
import pytest

from tests.support.harness import TOKENS
from tests.support.waiting import eventually
from tests.support.wire import ERAS

UPDATED = "notifications/resources/updated"
AGENT = {"token": "bots-token", "principal": "bot", "kind": "agent", "owner": "alice", "groups": ["staff"]}
FOR_STAFF = [{"resources": ["*"], "when": "!('staff' in principal.groups)", "effect": "deny"}]


@pytest.fixture
def start(serve):
    def start(upstream, agent=AGENT):
        upstreams = {"up": {"url": upstream.url, "forward_identity": True}}
        return serve(upstreams, FOR_STAFF, auth={"tokens": [*TOKENS, agent]})

    return start


def identities(upstream):
    """Each way in which the agent has been named to the server."""
    signed = [turn.headers["X-Gateway-Identity"] for turn in upstream.turns]
    claims = [jwt.decode(token, options={"verify_signature": False}) for token in signed]
    return {(each["kind"], each["owner"], *each["groups"]) for each in claims if each["sub"] == "bot"}


async def is_updated(upstream, stream):
    await eventually(lambda: upstream.seen("resources/subscribe"))
    await upstream.push(UPDATED, uri="a://b")
    return await stream.next_update() == "a://b"


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("upstream_era", ERAS)
async def test_a_subscription_as_first_use_forwards_the_whole_identity(start, puppet, era, upstream_era):
    upstream = await puppet(upstream_era, resources={"subscribe": True})
    await (await (await start(upstream)).connect(era, AGENT["token"])).listen("a://b")
    assert identities(upstream) == {("agent", "alice", "staff")}


async def test_so_does_one_that_another_replica_makes_for_it(start, puppet):
    upstream = await puppet("legacy", resources={"subscribe": True})
    holder = await start(upstream, AGENT | {"groups": ["staff", "earlier"]})
    await holder.wire("modern", AGENT["token"]).call("up__echo")
    other = await start(upstream)
    upstream.turns.clear()
    await other.wire("modern", AGENT["token"]).listen("a://b")
    upstream.turns[:] = upstream.seen("resources/subscribe")
    assert identities(upstream) == {("agent", "alice", "staff")}


@pytest.fixture
async def restarted(start, puppet):
    """A legacy session with a subscription that its group allowed, on a gateway that has stopped."""
    upstream = await puppet("legacy", resources={"subscribe": True})
    gateway = await start(upstream)
    client = await gateway.connect("legacy", AGENT["token"])
    await client.listen("a://b")
    await gateway.stop()
    upstream.turns.clear()

    async def restart(agent=AGENT):
        client.url = f"{(await start(upstream, agent)).url}/mcp"
        return client

    return upstream, restart


async def test_a_subscription_that_a_group_allowed_survives_a_restart(restarted):
    upstream, restart = restarted
    assert await is_updated(upstream, await (await restart()).listen())
    assert identities(upstream) == {("agent", "alice", "staff")}


async def test_even_if_its_server_is_still_down_then(restarted):
    upstream, restart = restarted
    await upstream.stop()
    stream = await (await restart()).listen()
    await upstream.start()
    assert await is_updated(upstream, stream)


async def test_without_the_group_it_stays_off_and_subscribing_again_says_so(restarted):
    upstream, restart = restarted
    client = await restart(AGENT | {"groups": []})
    await client.listen()
    assert (await client.error("resources/subscribe", uri="a://b"))["code"] == -32002
    assert not upstream.seen("resources/subscribe")
