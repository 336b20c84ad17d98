"""`tools__search`, over exactly the tools that its caller's endpoint would otherwise list."""

import weakref
from collections import defaultdict
from typing import Annotated

from cachetools import LRUCache
from msgspec import Meta, Struct

from gateway.activity.recorder import CallRecord
from gateway.catalog.builtin import READS, BuiltinTool, BuiltinTools, structured_result
from gateway.catalog.merging import judged_as, merge, usable
from gateway.catalog.search.call import CALL
from gateway.catalog.search.index import Group, IndexedTool, ToolIndex
from gateway.catalog.visibility import Visibility
from gateway.policy.current import CurrentPolicy
from gateway.protocol.call import Call, Caller, Result
from gateway.upstream.lists.listing import EMPTY, TOOLS
from gateway.upstream.lists.naming import SEPARATOR
from gateway.upstream.registry import UpstreamRegistry

SEARCH = "tools__search"
_NOTHING_FOUND = "No tool has these words. Try others, or the name of a server."
MAX_CACHED = 1024
MAX_NAMED_CHARACTERS = 2000  # of the servers' names, in the instructions


class ToolQuery(Struct):
    query: Annotated[
        str, Meta(max_length=2000, description="One thing that you want done, or a tool's name.")
    ]
    limit: Annotated[int, Meta(ge=1, le=50)] = 5


class ToolSearch:
    def __init__(
        self,
        index: ToolIndex,
        upstreams: UpstreamRegistry,
        builtins: BuiltinTools,
        visibility: Visibility,
        policy: CurrentPolicy,
    ) -> None:
        self._index = index
        self._upstreams = upstreams
        self._builtins = builtins
        self._visibility = visibility
        self._policy = policy
        self._groups: LRUCache[object, dict[str, Group]] = LRUCache(MAX_CACHED)
        self.tool = BuiltinTool(SEARCH, self._search, READS, governed=False, for_search=True)

    async def _search(self, call: Call, asked: ToolQuery, record: CallRecord) -> Result:
        """Find tools that are not listed here. Returns the best matches, each with the name, description
        and inputSchema that tools__call needs. Search once for each step of a task, in a few plain words."""
        groups = await self._groups_of(call.caller)
        items = await self._index.search(list(groups.values()), asked.query, asked.limit)
        return structured_result({"items": items} if items else {"items": [], "note": _NOTHING_FOUND})

    async def guidance(self, caller: Caller) -> str | None:
        """It also begins to index the caller's tools."""
        if not caller.endpoint.searches:
            return None
        advice = (
            f"Most tools here are not listed. Find them with {SEARCH}, and call them with {CALL}. "
            "Search before you conclude that something cannot be done."
        )
        servers = ", ".join(await self._groups_of(caller))
        if len(servers) > MAX_NAMED_CHARACTERS:
            servers = servers[:MAX_NAMED_CHARACTERS].rpartition(",")[0] + " and more"
        return f"{advice} The servers behind it: {servers}." if servers else advice

    async def _groups_of(self, caller: Caller) -> dict[str, Group]:
        """By their servers."""
        visibility = self._visibility
        upstreams = await visibility.all_reached_by(caller, self._upstreams.serving(caller.endpoint))
        found = await visibility.listings(upstreams, TOOLS, caller, "known")
        listings, rulebook = [cached.listing or EMPTY for cached in found], self._policy.rulebook
        builtins = {
            tool.name: tool.shown_to(caller)
            for tool in self._builtins.served_at(caller.endpoint)
            if tool.governed and tool.is_listed(caller, rulebook)
        }
        key = (
            *map(weakref.ref, (rulebook, *listings)),
            *map(bytes, builtins.values()),
            judged_as(caller.principal, rulebook),
        )
        groups = self._groups.get(key)
        if groups is None or any(group.is_dropped for group in groups.values()):
            tools = defaultdict[str, list[IndexedTool]](list)
            for upstream, item in await usable(
                TOOLS, merge(upstreams, listings)[0], rulebook, caller.principal, {}
            ):
                if (
                    item.for_models
                    and item.exposed not in (SEARCH, CALL)
                    and not self._builtins.find(caller, item.exposed)
                ):
                    tools[upstream.name].append(IndexedTool(item.unprefixed, item.definitions["modern"]))
            for name, definition in builtins.items():
                server, _, own = name.partition(SEPARATOR)
                tools[server].append(IndexedTool(own, definition))
            groups = self._groups[key] = self._index.groups(tools)
        return groups
