"""What the console's page for Slack calls. These routes are not served over HTTP."""

from msgspec import Struct

from gateway.api.routes import Route
from gateway.base.principal import Principal
from gateway.slack.links import Link, LinkRequest, Links

COMMAND = "/mcp-gateway"  # as in the manifest


class OwnLink(Struct):
    link: Link | None
    is_valid: bool
    request: LinkRequest | None
    command: str = COMMAND


class AcceptedLink(Struct):
    account: str


def link_routes(links: Links) -> list[Route]:
    async def own_link(caller: Principal) -> OwnLink:
        link = await links.of(caller.id)
        is_valid = link is not None and await links.rights(link) is not None
        return OwnLink(link, is_valid, await links.request_of(caller.id))

    async def begin(caller: Principal) -> None:
        await links.begin(caller.id)

    async def accept(caller: Principal, body: AcceptedLink) -> None:
        await links.accept(caller, body.account)

    async def unlink(caller: Principal) -> None:
        await links.remove(caller.id)

    return [
        Route("GET", "/slack/link", own_link),
        Route("POST", "/slack/link", begin),
        Route("PUT", "/slack/link", accept),
        Route("DELETE", "/slack/link", unlink),
    ]
