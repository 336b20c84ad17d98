"""`/v1/upstreams`."""

import asyncio
from datetime import UTC, datetime
from itertools import dropwhile
from typing import Literal

from msgspec import Struct

from gateway.api import Listed, PageQuery, Route, bad_cursor, listed
from gateway.pipeline.catalog import Catalog, merge
from gateway.principal import Principal
from gateway.protocol.call import GATEWAY
from gateway.protocol.versions import Era
from gateway.redaction import Redactor
from gateway.upstream.health import State
from gateway.upstream.listing import EMPTY, TOOLS


class Withheld(Struct):
    name: str
    reason: str


class UpstreamStatus(Struct):
    id: str
    name: str
    transport: str
    era: Era | Literal["both"] | None
    health: State
    last_error: str | None
    last_error_at: datetime | None
    tools: list[str]  # as exposed to a client with no capabilities
    withheld: list[Withheld]


def upstream_routes(catalog: Catalog, redactor: Redactor) -> list[Route]:
    async def list_upstreams(caller: Principal, query: PageQuery) -> Listed[UpstreamStatus]:
        """Each upstream's era, health and tools."""
        upstreams = list(catalog.upstreams.values())
        found = await asyncio.gather(*(upstream.listing(TOOLS, GATEWAY, "known") for upstream in upstreams))
        listings = [cached.listing or EMPTY for cached in found]
        _, clashes = merge(upstreams, listings)
        items = []
        for upstream, listing in zip(upstreams, listings, strict=True):
            health = upstream.health
            lost = {
                name: f"'{first}' has the name"
                for (up, name), first in clashes.items()
                if up == upstream.name
            }
            withheld = listing.withheld | lost if caller.is_admin else {}
            error = health.last_error if caller.is_admin else None
            items.append(
                UpstreamStatus(
                    id=upstream.name,
                    name=upstream.name,
                    transport=upstream.dialer.kind,
                    era="both" if len(health.offers) > 1 else next(iter(health.offers), None),
                    health=health.state,
                    last_error=error and redactor.text(f"The server {error}"),
                    last_error_at=datetime.fromtimestamp(health.last_error_at or 0, UTC) if error else None,
                    tools=[entry.exposed for name, entry in listing.by_name.items() if name not in lost],
                    withheld=[Withheld(name, reason) for name, reason in withheld.items()],
                )
            )
        if (
            first := query.position() or next(iter(catalog.upstreams), None)
        ) and first not in catalog.upstreams:
            raise bad_cursor()
        rest = list(dropwhile(lambda item: item.name != first, items))
        return listed(rest[: query.limit], rest[query.limit].name if len(rest) > query.limit else None)

    return [Route("GET", "/v1/upstreams", list_upstreams)]
