"""An upstream's tool as it is now, for a call that was held a while ago."""

from msgspec import Struct

from gateway.catalog.target import Target
from gateway.protocol.call import Caller
from gateway.upstream.connectable import ConnectableUpstream
from gateway.upstream.errors import Unavailable, connection_needed
from gateway.upstream.lists.listing import EMPTY, TOOLS, Listing
from gateway.upstream.lists.naming import SEPARATOR
from gateway.upstream.registry import UpstreamRegistry
from gateway.upstream.server import Upstream


class UpstreamTool(Struct, frozen=True):
    """A Target from here is "withheld" if the upstream no longer offers the tool."""

    upstream: Upstream
    name: str  # the upstream's own

    @property
    def destination(self) -> str:
        return self.upstream.destination

    async def reached_by(self, caller: Caller) -> "UpstreamTool":
        """Through the caller's own account, if it takes one. Raises Refusal if it is down."""
        upstream = await self.upstream.for_caller(caller)
        if isinstance(upstream, ConnectableUpstream):
            raise upstream.worded(connection_needed(), caller.principal)
        await upstream.health.settled()
        if upstream.health.unreachable:
            raise upstream.worded(upstream.health.unavailable(), caller.principal)
        return UpstreamTool(upstream, self.name)

    async def listed_since(self, caller: Caller, since: float, *, own: bool) -> Target | None:
        """By a list from that time or later. None unless one is to be had promptly, and starts no process."""
        listing = await self.upstream.as_last_used_by(caller).tools_since(caller, since, own=own)
        return None if listing is None else self._in(listing)

    async def last_listed(self, caller: Caller) -> Target:
        listing = (await self.upstream.listing(TOOLS, caller, "known")).listing or EMPTY
        if listing.needs_connection:
            raise self.upstream.worded(await self.upstream.why_unlisted(TOOLS, caller), caller.principal)
        return self._in(listing)

    async def listed_now(self, caller: Caller) -> Target:
        """By the process that would take the caller's call. Raises Refusal if that gives no list."""
        try:
            return self._in(await self.upstream.tools_for_call(caller))
        except Unavailable as error:
            raise self.upstream.worded(error, caller.principal) from None

    def unlisted(self) -> Target:
        return self._in(EMPTY)

    def _in(self, listing: Listing) -> Target:
        if (item := listing.by_name.get(self.name)) or self.upstream.definitions.forwards(self.name, listing):
            return Target(TOOLS, self.upstream, self.name, item)
        return Target(
            TOOLS,
            self.upstream,
            self.name,
            status="unaccepted" if self.name in listing.unaccepted else "withheld",
        )


class UpstreamTools:
    def __init__(self, upstreams: UpstreamRegistry) -> None:
        self._upstreams = upstreams

    def find(self, upstream: str, tool: str) -> UpstreamTool | None:
        """`tool` is `<upstream>__<original name>`. None if there is no such upstream."""
        found = self._upstreams.by_name.get(upstream)
        return UpstreamTool(found, tool.removeprefix(upstream + SEPARATOR)) if found else None

    def named(self, tool: str) -> UpstreamTool | None:
        return self.find(tool.partition(SEPARATOR)[0], tool)

    def destination_of(self, tool: str) -> str | None:
        found = self.named(tool)
        return found.destination if found else None
