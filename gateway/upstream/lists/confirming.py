"""Asks a process for a tool before it is called there, since it may run another version of the server."""

from gateway.protocol.call import Caller, Handler
from gateway.protocol.errors import RpcError
from gateway.protocol.fields import opened, read
from gateway.upstream.errors import Redefined, Unavailable, UpstreamError
from gateway.upstream.lists.listing import TOOLS, build_listing
from gateway.upstream.lists.pages import read_pages

UNCONFIRMED = "has not listed its tools, to confirm that this one is unchanged"


async def confirm_definition(send: Handler, caller: Caller, name: str, digest: str) -> None:
    """Raises Unavailable."""
    try:
        pages = await read_pages(TOOLS, send, caller)
    except (UpstreamError, RpcError):
        raise Unavailable(UNCONFIRMED) from None
    named = [each for each in pages.items if read(opened(each).get("name"), str) == name]
    item = build_listing(TOOLS, named, str, tasks=False).by_name.get(name)
    if item is None or (traits := item.with_digest().traits) is None or traits.digest != digest:
        raise Redefined("has changed this tool", advice="The request did not run. Try it once more.")
