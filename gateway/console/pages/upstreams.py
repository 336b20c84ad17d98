"""The servers, and one server's tools."""

from gateway.console.pages.page import ConsolePage, Values
from gateway.console.visit import Visit


async def _upstreams(visit: Visit) -> Values:
    return {
        "upstreams": await visit.listed("GET /v1/upstreams"),
        "toolsets": await visit.call("GET /v1/toolsets"),
    }


async def _upstream(visit: Visit) -> Values:
    return {"upstream": await visit.call("GET /v1/upstreams/{id}", visit.id)}


PAGES = (
    ConsolePage("/upstreams", "upstreams", "GET /v1/upstreams", _upstreams, title="Upstreams"),
    ConsolePage("/upstreams/{id}", "upstream", "GET /v1/upstreams", _upstream, section="Upstreams"),
)
