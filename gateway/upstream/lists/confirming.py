"""Asks a process for a tool before it is called there, since it may run another version of the server."""

from gateway.protocol.call import Call, Caller, Handler
from gateway.protocol.errors import RpcError
from gateway.protocol.fields import Fields, opened, read
from gateway.upstream.errors import Redefined, Unavailable, UpstreamError
from gateway.upstream.lists.listing import TOOLS, build_listing
from gateway.upstream.lists.pages import read_pages


async def confirm_definition(send: Handler, caller: Caller, name: str, digest: str) -> None:
    """Raises Unavailable."""
    asker = Caller(caller.principal, caller.version, caller.capabilities)

    async def fetch(params: Fields) -> Fields:
        return (await send(Call(asker, TOOLS.method, params))).fields

    try:
        pages = await read_pages(TOOLS, fetch)
    except (UpstreamError, RpcError):
        raise Unavailable("has not listed its tools, to confirm that this one is unchanged") from None
    named = [each for each in pages.items if read(opened(each).get("name"), str) == name]
    item = build_listing(TOOLS, named, str, tasks=False).by_name.get(name)
    if item is None or (traits := item.with_digest().traits) is None or traits.digest != digest:
        raise Redefined("has changed this tool", advice="The request did not run. Try it once more.")
