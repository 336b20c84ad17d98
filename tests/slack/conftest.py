import re

import pytest

from tests.servers.slack import Slack
from tests.support.harness import BOB
from tests.support.slack import RULE
from tests.support.wire import receipt_of


@pytest.fixture
async def slack(aiohttp_server, clock, http):
    return await Slack(aiohttp_server, clock, http).start()


@pytest.fixture
def link(slack, visit):
    async def link_account(gateway, who, user):
        """`who` is a key, or a visitor who has signed in."""
        visitor = await visit(gateway, who) if isinstance(who, str) else who
        command = re.search(
            r'id="command">(.*)<', (await visitor.post("/slack", do="begin", once=user)).text
        )[1]
        assert "press Link" in await slack.command(user, command)
        account = re.search(r'name="id" value="(.*?)"', (await visitor.get("/slack")).text)[1]
        assert "was linked" in (await visitor.post("/slack", do="accept", id=account)).text
        return visitor

    return link_account


@pytest.fixture
def serve_with_slack(serve, slack, puppet):
    """Its `hold()` makes a call that is held, as bob, who is alice's agent."""

    async def start(rules=None, mode="socket", **config):
        upstream = await puppet("modern")
        config = {"slack": slack.settings(mode), "approvals": {"hold": "1ms"}, **config}
        gateway = await serve({"up": upstream}, rules or [RULE], **config)
        slack.request_url = None if mode == "socket" else f"{gateway.url}/slack/interactions"
        gateway.server, gateway.agent = upstream, gateway.wire("modern", BOB)

        async def hold(**arguments):
            return receipt_of(await gateway.agent.call("up__echo", **arguments))

        gateway.hold = hold
        return gateway

    return start
