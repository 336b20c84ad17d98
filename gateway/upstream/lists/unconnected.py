"""What an upstream lists to a caller who has no working connection to it."""

from collections.abc import Callable

from msgspec.structs import replace

from gateway.protocol.fields import fields_of, raw
from gateway.upstream.lists.listing import KINDS, TOOLS, Listing, ListKind, build_listing

CONNECT = "connect"


def unconnected_listings(upstream: str, rename: Callable[[str], str]) -> dict[ListKind, Listing]:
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
    tools = Listing({CONNECT: tool}, {tool.exposed: tool}, needs_connection=True)
    return dict.fromkeys(KINDS, Listing(needs_connection=True)) | {TOOLS: tools}
