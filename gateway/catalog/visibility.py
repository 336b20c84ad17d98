"""What a caller's endpoint and policy leave of an upstream. If nothing, none of it is shown or started."""

import asyncio
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Literal

from cachetools import LRUCache
from msgspec.structs import replace

from gateway.base.concurrently import map_concurrently
from gateway.base.globs import matcher
from gateway.base.principal import Principal
from gateway.catalog.target import Target
from gateway.policy.current import CurrentPolicy
from gateway.policy.globs import matches_any
from gateway.protocol.call import GATEWAY, Caller
from gateway.store.contract import StoreError
from gateway.upstream.lists.listing import EMPTY, KINDS, TOOLS, Listing, ListKind
from gateway.upstream.lists.naming import SEPARATOR
from gateway.upstream.lists.views import Cached, Freshness
from gateway.upstream.server import Upstream

MAX_CACHED = 16_384
# Policy is applied to this many items at a time, so that a long list does not hold up calls.
FILTER_SLICE = 100

# How much of one list a caller may use. "empty": there is nothing in it to allow or deny.
# "unknown": only a process started with the caller's capabilities could tell.
UsableShare = Literal["some", "none", "empty", "unknown"]


class Visibility:
    def __init__(self, policy: CurrentPolicy) -> None:
        self._policy = policy
        self._judged: LRUCache[object, UsableShare] = LRUCache(MAX_CACHED)
        self._narrowed = weakref.WeakKeyDictionary[Listing, dict[tuple[str, ...], Listing]]()

    async def reached_by(self, caller: Caller, upstream: Upstream) -> Upstream:
        """Through the caller's own account, if it takes one and they may use any of it."""
        is_granted = upstream.settings.connect and self._policy.rulebook.grants_anything(
            upstream.name, caller.principal
        )
        return await upstream.for_caller(caller) if is_granted else upstream

    async def all_reached_by(self, caller: Caller, upstreams: Sequence[Upstream]) -> list[Upstream]:
        """Without those whose accounts cannot be read just now, or that a toolset has no tool of."""
        found = []
        for upstream in upstreams:
            with suppress(StoreError):
                found.append(await self.reached_by(caller, upstream))
        toolset = caller.endpoint.toolset
        if toolset is None or all(upstream.name in toolset.named for upstream in found):
            return found
        carried = await map_concurrently(partial(self.is_carried, caller), found)
        return list(compress(found, carried))

    async def is_carried(self, caller: Caller, upstream: Upstream) -> bool:
        """Whether the caller's endpoint has its resources, prompts and instructions."""
        toolset = caller.endpoint.toolset
        if toolset is None or upstream.name in toolset.named:
            return True
        return bool(((await self.listing(upstream, TOOLS, caller, "known")).listing or EMPTY).by_name)

    def _narrow(self, upstream: Upstream, tools: Listing, globs: tuple[str, ...]) -> Listing:
        """To those that match. `connect` stays, since any may be behind it."""
        if not tools.by_name or tools.needs_connection:
            return tools
        by_globs = self._narrowed.setdefault(tools, {})
        if globs not in by_globs:
            matches, prefix = matcher(globs), upstream.name + SEPARATOR
            by_globs[globs] = tools.with_only(
                item for name, item in tools.by_name.items() if matches(prefix + name)
            )
        return by_globs[globs]

    async def listings(
        self, upstreams: Sequence[Upstream], kind: ListKind, caller: Caller, freshness: Freshness
    ) -> list[Cached]:
        return await map_concurrently(lambda each: self.listing(each, kind, caller, freshness), upstreams)

    async def listing(
        self, upstream: Upstream, kind: ListKind, caller: Caller, freshness: Freshness
    ) -> Cached:
        """For a caller who may use none of it, the gateway's own, which policy then filters to nothing."""
        toolset = caller.endpoint.toolset
        if self._policy.rulebook.restricts:
            if upstream.per_principal and not self._granting(upstream, kind, caller.principal):
                caller = GATEWAY
            elif upstream.dialer.spawns:
                await upstream.health.settled()
                if upstream.lists_in_another_process(caller):
                    access = await self._access(upstream, kind, caller)
                    if access == "none" or (access == "empty" and await self.hides(upstream, caller)):
                        caller = GATEWAY
        cached = await upstream.listing(kind, caller, freshness)
        if toolset is None or kind is not TOOLS or cached.listing is None or upstream.name in toolset.whole:
            return cached
        return replace(cached, listing=self._narrow(upstream, cached.listing, toolset.tools))

    async def hides(self, upstream: Upstream, caller: Caller) -> bool:
        found = set()
        for kind in KINDS if self._policy.rulebook.restricts else ():
            if (access := await self._access(upstream, kind, caller)) == "unknown":
                access = await self._judge_own(upstream, kind, caller)
            if access == "some":
                return False
            found.add(access)
        return "none" in found

    async def _access(self, upstream: Upstream, kind: ListKind, caller: Caller) -> UsableShare:
        """Starts no process for the caller."""
        if kind.feature not in upstream.offer(caller).features:
            return "empty"
        if not (globs := self._granting(upstream, kind, caller.principal)):
            return "none"
        plain = (await upstream.listing(kind, GATEWAY, "known")).listing
        if (access := await self._judge(upstream, kind, plain, caller.principal)) == "some":
            return access
        if not upstream.lists_in_another_process(caller):
            return await self._judge_own(upstream, kind, caller)
        # A server may list more to a client with capabilities.
        prefix, names = upstream.name + SEPARATOR, plain.by_name if plain else ()
        named = [glob.removeprefix(prefix) for glob in globs if glob.startswith(prefix)]
        expects_more = (kind is TOOLS and access == "empty") or not all(
            matches_any(glob, names) for glob in named
        )
        return "unknown" if expects_more or upstream.lists.differs_by_caller(kind) else access

    async def _judge_own(self, upstream: Upstream, kind: ListKind, caller: Caller) -> UsableShare:
        own = (await upstream.listing(kind, caller, "known")).listing
        return await self._judge(upstream, kind, own, caller.principal)

    def _granting(self, upstream: Upstream, kind: ListKind, principal: Principal) -> tuple[str, ...]:
        return self._policy.rulebook.granting_globs(kind.feature, upstream.name, principal)

    async def _judge(
        self, upstream: Upstream, kind: ListKind, listing: Listing | None, principal: Principal
    ) -> UsableShare:
        if listing is None or (kind is TOOLS and upstream.settings.unlisted_tools == "forward"):
            return "some"
        rulebook = self._policy.rulebook
        key = (upstream.name, kind, weakref.ref(listing), weakref.ref(rulebook), principal.rights)
        if (access := self._judged.get(key)) is None:
            access = "none" if listing.by_name else "empty"
            for number, entry in enumerate(listing.by_name.values(), start=1):
                if rulebook.fresh_plan(Target(kind, upstream, entry.name, entry).subject, principal).usable:
                    access = "some"
                    break
                if number % FILTER_SLICE == 0:
                    await asyncio.sleep(0)
            self._judged[key] = access
        return access
