"""What an upstream lists to a caller who has no working account there."""

from collections.abc import Callable

from msgspec.structs import replace

from gateway.protocol.capabilities import CacheHints
from gateway.protocol.fields import fields_of, raw
from gateway.upstream.lists.listing import KINDS, TOOLS, Listing, ListKind, build_listing
from gateway.upstream.lists.views import Cached

CONNECT = "connect"


def unconnected_lists(upstream: str, rename: Callable[[str], str]) -> dict[ListKind, Cached]:
    definition = fields_of(
        name=CONNECT,
        title=f"Connect {upstream}",
        description=f"The tools of {upstream} need a connected account. Call this to have the user connect "
        "one; the tools then appear.",
        inputSchema={"type": "object", "properties": {}},
        annotations={"readOnlyHint": True, "openWorldHint": False},
    )
    tool = replace(
        build_listing(TOOLS, [raw(definition)], rename, tasks=False).by_name[CONNECT], governed=False
    )
    tools = Listing(needs_connection=True).with_only([tool])
    hints = CacheHints(ttl_ms=0, private=True)  # for a client that does not listen for changes
    return {kind: Cached(tools if kind is TOOLS else Listing(needs_connection=True), hints) for kind in KINDS}
