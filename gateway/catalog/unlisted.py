"""What a name leads to when the upstream that it points to does not list it."""

from gateway.catalog.target import Target
from gateway.protocol.call import Caller
from gateway.upstream.errors import Unavailable
from gateway.upstream.lists.listing import EMPTY, TOOLS, Listing, ListKind
from gateway.upstream.lists.naming import SEPARATOR
from gateway.upstream.lists.unconnected import CONNECT
from gateway.upstream.server import Upstream


async def unlisted(
    kind: ListKind, caller: Caller, upstream: Upstream, listing: Listing | None, name: str
) -> Target | None:
    """`listing` is None if the upstream has given none."""
    endpoint, known = caller.endpoint, listing or EMPTY
    own = name.partition(SEPARATOR)[2] if endpoint.prefixed and upstream.prefix else name
    if known.needs_connection:
        return Target(kind, upstream, own, status="unknown")
    if listing is not None and kind is TOOLS and own == CONNECT and upstream.account is not None:
        return Target(kind, upstream, own, status="connected")
    own = known.withheld_exposed.get(name if endpoint.prefixed else upstream.exposed_name(name), own)
    if kind is TOOLS and not endpoint.has_tool(upstream.name, upstream.name + SEPARATOR + own):
        return None
    if own in known.withheld:
        return Target(kind, upstream, own, status="unaccepted" if own in known.unaccepted else "withheld")
    if kind is TOOLS and (item := known.by_name.get(own)):  # under a name that it no longer has
        is_apps = bool(known.pages) and item.for_apps and not endpoint.prefixed
        return (
            Target(kind, upstream, own, item)
            if is_apps or upstream.settings.unlisted_tools == "forward"
            else None
        )
    if kind is TOOLS and upstream.definitions.forwards(own, known):
        return (
            await _unless_pinned(caller, upstream, own)
            if upstream.definitions.is_enforced
            else Target(kind, upstream, own)
        )
    return Target(kind, upstream, own, status="unknown") if listing is None else None


async def _unless_pinned(caller: Caller, upstream: Upstream, name: str) -> Target:
    """A tool that is listed by now, or to others, or ever was, must not get round its pin."""
    try:
        tools = await upstream.tools_for_call(caller)
    except Unavailable:
        return Target(TOOLS, upstream, name, status="unknown")
    if item := tools.by_name.get(name):
        return Target(TOOLS, upstream, name, item)
    if upstream.definitions.forwards(name, tools) and not await upstream.definitions.was_ever_listed(name):
        return Target(TOOLS, upstream, name)
    return Target(TOOLS, upstream, name, status="unaccepted" if name in tools.unaccepted else "withheld")
