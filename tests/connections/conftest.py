import pytest

from tests.servers.hosted import AuthorizationServer, HostedServer
from tests.support.connections import TOKEN_OF, by_oauth, by_token, sign_in_there
from tests.support.harness import ALICE
from tests.support.oauth import OAUTH


@pytest.fixture
async def authorizer(aiohttp_server, clock):
    return await AuthorizationServer(aiohttp_server, clock).start()


@pytest.fixture
def hosted(aiohttp_server, authorizer):
    return lambda era="modern", **options: HostedServer(aiohttp_server, era, authorizer, **options).start()


@pytest.fixture
def serve_connected(serve, hosted, authorizer, visit):
    """A gateway at which Alice has connected to `up`, as ada. It has `server`, and `alice` at her browser."""

    async def start(era="modern", rules=None, oauth=None, **config):
        server = await hosted(era)
        gateway = await serve({"up": by_oauth(server, **oauth or {})}, rules, **{"auth": OAUTH} | config)
        gateway.server, gateway.alice = server, await visit(gateway, ALICE)
        assert "is connected" in await sign_in_there(gateway.alice, authorizer, "ada")
        return gateway

    return start


@pytest.fixture
def pasting(serve, hosted):
    async def start(era="modern", rules=None, by="user", **capabilities):
        """A gateway whose `up` takes pasted tokens, and that server."""
        server = await hosted(era, **capabilities)
        server.pasted = {f"Bearer {token}": name for name, token in TOKEN_OF.items()}
        gateway = await serve({"up": by_token(server, by)}, rules, auth=OAUTH)
        return gateway, server

    return start
