"""`/v1/toolsets`, and what is amiss with a toolset."""

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Raw, Struct
from msgspec.structs import replace

from gateway.api.paging import Listed, listed
from gateway.api.routes import Route
from gateway.base.globs import matcher
from gateway.base.principal import Principal
from gateway.catalog.endpoints import Endpoints, spellings
from gateway.catalog.lists import Catalog
from gateway.policy.globs import may_reach
from gateway.protocol.call import GATEWAY
from gateway.protocol.endpoint import MAIN_ENDPOINT, Endpoint
from gateway.protocol.fields import read
from gateway.settings.model import Settings
from gateway.upstream.lists.listing import TOOLS

BYTES_PER_TOKEN = 4  # a rule of thumb; each model has its own tokenizer


class ToolsetStatus(Struct):
    id: str | None  # null for /mcp itself
    url: str
    discovery: Literal["list", "search"]
    tools: int  # that it lists to you
    tokens: int  # roughly what that list costs a model
    warnings: list[str]  # for admins


def tokens_in(definitions: Raw) -> int:
    return -(-len(definitions) // BYTES_PER_TOKEN)


class Toolsets:
    def __init__(self, settings: Settings, endpoints: Endpoints, catalog: Catalog) -> None:
        self._settings = settings
        self._endpoints = endpoints
        self._catalog = catalog

    def use(self, settings: Settings) -> None:
        self._settings = settings
        self._endpoints.use(settings)

    def route(self) -> Route:
        return Route("GET", "/v1/toolsets", self.list_toolsets)

    async def list_toolsets(self, caller: Principal) -> Listed[ToolsetStatus]:
        """/mcp and each toolset, with the size of its list."""
        endpoints = [MAIN_ENDPOINT, *(self._endpoints.by_name[name] for name in self._settings.toolsets)]
        warnings = await self.warnings() if caller.is_admin else {}
        return listed(
            [await self._status(caller, each, warnings.get(each.name or "", [])) for each in endpoints]
        )

    async def warnings(self) -> dict[str, list[str]]:
        """By toolset."""
        if not self._settings.toolsets:
            return {}
        tools, silent = await self._catalog.tool_names()
        return {name: list(self._warnings(name, tools, silent)) for name in self._settings.toolsets}

    def _warnings(self, name: str, tools: Sequence[str], silent: Sequence[str]) -> Iterator[str]:
        toolset, upstreams = self._settings.toolsets[name], self._settings.upstreams
        own = list(
            filter(
                matcher(tuple(each for glob in toolset.tools for each in spellings(glob, upstreams))), tools
            )
        )
        for globs, among, what in (
            (toolset.tools, tools, "no tool"),
            (toolset.always, own, "none of its own tools"),
        ):
            for glob in globs:
                meant = tuple(spellings(glob, upstreams))
                if not any(map(matcher(meant), among)) and not any(
                    may_reach(each, up) for each in meant for up in silent
                ):
                    yield f"'{glob}' matches {what}"
        if toolset.always and toolset.discovery != "search":
            yield "`always` has no effect without `discovery: search`"

    async def _status(self, principal: Principal, endpoint: Endpoint, warnings: list[str]) -> ToolsetStatus:
        caller, server = replace(GATEWAY, principal=principal, endpoint=endpoint), self._settings.server
        tools = (await self._catalog.merged(TOOLS, caller, "known")).fields[TOOLS.field]
        return ToolsetStatus(
            endpoint.name,
            server.base_url + server.path + (f"/{endpoint.name}" if endpoint.name else ""),
            "search" if endpoint.searches else "list",
            len(read(tools, list[Raw]) or ()),
            tokens_in(tools),
            warnings,
        )
