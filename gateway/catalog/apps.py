"""MCP Apps on an endpoint that several servers share.

An app is written for one server: it has a `ui://` page there, and calls its tools by their own names.
"""

import asyncio
from collections.abc import Iterable, Sequence

from gateway.catalog.target import Target
from gateway.catalog.visibility import Visibility
from gateway.policy.current import CurrentPolicy
from gateway.policy.plan import Subject
from gateway.protocol.call import Caller
from gateway.protocol.errors import INVALID_PARAMS, RpcError, quoted
from gateway.protocol.uris import APP_SCHEME
from gateway.upstream.lists.listing import EMPTY, RESOURCES, TOOLS, Listing, ListKind
from gateway.upstream.lists.naming import SEPARATOR
from gateway.upstream.lists.views import Freshness
from gateway.upstream.registry import UpstreamRegistry
from gateway.upstream.server import Upstream

Listings = Sequence[tuple[Upstream, Listing]]


def qualified(upstream: Upstream, uri: str) -> str:
    rest = uri.removeprefix(APP_SCHEME)
    return uri if rest == uri else APP_SCHEME + upstream.name + SEPARATOR + rest


class PageUris:
    """The first upstream that has a page's URI keeps it. Any other's is `ui://<upstream>__<the rest>`."""

    def __init__(self, listings: Listings = ()) -> None:
        self._upstreams = {upstream.name: upstream for upstream, _ in listings}
        self._owners = {uri: upstream for upstream, listing in reversed(listings) for uri in listing.pages}
        self.changed = frozenset(
            (upstream.name, uri)
            for upstream, listing in listings
            for uri in listing.pages
            if self.exposed(upstream, uri) != uri
        )

    def exposed(self, upstream: Upstream, uri: str) -> str:
        return uri if self.find(uri) in (None, Target(RESOURCES, upstream, uri)) else qualified(upstream, uri)

    def find(self, exposed: str) -> Target | None:
        name, separated, rest = exposed.removeprefix(APP_SCHEME).partition(SEPARATOR)
        if exposed.startswith(APP_SCHEME) and separated and name in self._upstreams:
            return Target(RESOURCES, self._upstreams[name], APP_SCHEME + rest)
        return Target(RESOURCES, self._owners[exposed], exposed) if exposed in self._owners else None


class Apps:
    def __init__(self, upstreams: UpstreamRegistry, visibility: Visibility, policy: CurrentPolicy) -> None:
        self._upstreams = upstreams
        self._visibility = visibility
        self._policy = policy

    async def listings(self, kind: ListKind, caller: Caller, freshness: Freshness = "known") -> Listings:
        upstreams = await self._visibility.all_reached_by(caller, self._upstreams.serving(caller.endpoint))
        found = await self._visibility.listings(upstreams, kind, caller, freshness)
        return [
            (upstream, cached.listing or EMPTY) for upstream, cached in zip(upstreams, found, strict=True)
        ]

    async def page_uris(self, caller: Caller, freshness: Freshness = "known") -> PageUris:
        """A server need not list a page that one of its tools names."""
        if len(self._upstreams.serving(caller.endpoint)) == 1:
            return PageUris()
        listed, named = await asyncio.gather(
            *(self.listings(k, caller, freshness) for k in (RESOURCES, TOOLS))
        )
        return PageUris([*listed, *named])

    async def allowed_pages(self, caller: Caller, upstream: Upstream) -> frozenset[str]:
        """Those of the tools that the caller may use, which `policy.default: deny` leaves readable."""
        rulebook = self._policy.rulebook
        if rulebook.default != "deny":
            return frozenset()
        tools = (await self._visibility.listing(upstream, TOOLS, caller, "known")).listing or EMPTY
        return frozenset(
            uri
            for uri, items in tools.pages.items()
            if any(self._is_usable(caller, Target(TOOLS, upstream, item.name, item)) for item in items)
        )

    async def tools_showing(self, caller: Caller, resource: Target) -> tuple[Subject, ...]:
        """Those whose page it is."""
        if not resource.name.startswith(APP_SCHEME):
            return ()
        tools = (await self._visibility.listing(resource.upstream, TOOLS, caller, "known")).listing or EMPTY
        items = tools.pages.get(resource.name, ())
        return tuple(Target(TOOLS, resource.upstream, item.name, item).subject for item in items)

    async def find_tool(self, caller: Caller, name: str) -> Target | None:
        """By the name that an app knows it by. Nothing in a call says which app made it, so a name that two
        of the caller's apps could mean goes to neither, even if policy allows only one of the two tools."""
        listings = dict(await self.listings(TOOLS, caller))
        if len(found := app_tools(listings.items(), name)) > 1:
            found = [
                tool for tool in found if self._can_open_app(caller, tool.upstream, listings[tool.upstream])
            ]
        if len(found) > 1 and any(self._is_usable(caller, target) for target in found):
            raise RpcError(
                INVALID_PARAMS,
                f"More than one server with an app has a tool {quoted(name)}. Call it by its listed name, "
                "or connect to the endpoint of that server alone",
            )
        return found[0] if len(found) == 1 else None

    def _can_open_app(self, caller: Caller, upstream: Upstream, tools: Listing) -> bool:
        items = (item for items in tools.pages.values() for item in items)
        return any(self._is_usable(caller, Target(TOOLS, upstream, item.name, item)) for item in items)

    def _is_usable(self, caller: Caller, tool: Target) -> bool:
        return tool.plan(self._policy.rulebook, caller.principal).usable


def app_tools(listings: Iterable[tuple[Upstream, Listing]], name: str) -> list[Target]:
    """The tools that an app might mean by this name."""
    return [
        Target(TOOLS, upstream, name, item)
        for upstream, tools in listings
        if tools.pages and (item := tools.by_name.get(name)) and item.for_apps
    ]
