"""Everything a frontend can ask of the gateway, with no regard to the era it speaks."""

import asyncio
import re
from collections.abc import Callable

import structlog
from msgspec.structs import replace

from gateway.catalog.instructions import Instructions
from gateway.catalog.lists import Catalog
from gateway.catalog.resources import ResourceRoutes, resource_not_found
from gateway.catalog.search.call import unwrapped
from gateway.catalog.search.tool import ToolSearch
from gateway.catalog.target import Target
from gateway.pipeline.connect_requests import ConnectRequests
from gateway.pipeline.content import ContentFilters
from gateway.pipeline.forwarding import Forwarder
from gateway.pipeline.other_requests import OtherRequests
from gateway.pipeline.resource_access import AppPage, ReadableUpdates
from gateway.pipeline.task_methods import TaskMethods
from gateway.policy.current import CurrentPolicy
from gateway.protocol.call import (
    Call,
    Caller,
    Handler,
    Notify,
    Result,
    Traced,
    refusal_error,
    require_plain_keys,
)
from gateway.protocol.capabilities import CacheHints, Offer
from gateway.protocol.errors import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    STORE_UNAVAILABLE,
    Denied,
    NoAnswer,
    PeerError,
    Refusal,
    RpcError,
    method_not_found,
)
from gateway.protocol.fields import Fields, fields_of, raw, read, require
from gateway.protocol.tasks import TASK_METHODS
from gateway.protocol.uris import APP_SCHEME
from gateway.store.contract import StoreError
from gateway.upstream.lists.listing import KINDS, PROMPTS
from gateway.upstream.server import CONNECTABLE_FEATURES, Upstream

log = structlog.get_logger()

_LISTS = {kind.method: kind for kind in KINDS}
_NO_COMPLETIONS = Result(fields_of(completion={"values": []}))
# No method of these families is ever taken for an extension's, however it is spelled.
_CORE = re.compile(
    r"(initialize|ping|server|tools|prompts|resources|completion|logging|subscriptions|tasks|notifications"
    r"|sampling|elicitation|roots)(/|$)"
)


class Router:
    def __init__(
        self,
        catalog: Catalog,
        policy: CurrentPolicy,
        call_tool: Handler,
        others: OtherRequests,
        forwarder: Forwarder,
        content: ContentFilters,
        resources: ResourceRoutes,
        tasks: TaskMethods,
        instructions: Instructions,
        search: ToolSearch,
        connect: ConnectRequests,
        traced: Traced,
    ) -> None:
        self.handle = traced(self._handle)
        self._catalog = catalog
        self._policy = policy
        self._others = others
        self._forwarder = forwarder
        self._content = content
        self._resources = resources
        self._instructions = instructions
        self._search = search
        call_tool = connect.around(call_tool)
        self._handlers: dict[str, Handler] = {
            "tools/call": lambda call: call_tool(unwrapped(call)),
            "prompts/get": connect.around(self._get_prompt),
            "resources/read": connect.around(self._read),
            "completion/complete": self._complete,
            **dict.fromkeys(_LISTS, self._list),
            **dict.fromkeys(TASK_METHODS, tasks.handle),
        }

    async def _handle(self, call: Call, /) -> Result:
        """Fails only with RpcError."""
        try:
            return await self._handlers.get(call.method, self._extension)(call)
        except Exception as error:
            raise as_rpc_error(error) from None

    async def offer(self, caller: Caller) -> Offer:
        """What the visible upstreams provide between them."""
        offers = {upstream.name: offer for upstream, offer in (await self._offers(caller)).items()}
        every = list(offers.values())
        connects = any(upstream.settings.connect for upstream in self._catalog.visible(caller))
        # Not by its offer, since an upstream whose accounts cannot be read just now has none.
        features = (CONNECTABLE_FEATURES if connects else frozenset({"tools"})).union(
            *(o.features for o in every)
        )
        personal = CacheHints(private=self._policy.differs_by_caller or connects or caller.endpoint.searches)
        return Offer(
            features=features,
            announces=features & {kind.feature for kind in KINDS},  # an upstream can always come or go
            subscribe=connects or any(offer.subscribe for offer in every),
            tasks=any(offer.tasks for offer in every)
            or (caller.era == "modern" and self._policy.can_hold(caller)),
            extensions={name: value for offer in reversed(every) for name, value in offer.extensions.items()},
            experimental={
                name: value for offer in reversed(every) for name, value in offer.experimental.items()
            },
            instructions=self._instructions.compose(
                caller,
                {n: offer.instructions for n, offer in offers.items()},
                await self._search.guidance(caller),
            ),
            hints=self._catalog.hints([personal, *(offer.hints for offer in every)]),
        )

    async def _offers(self, caller: Caller) -> dict[Upstream, Offer]:
        """An upstream that policy hides keeps its features, for the day that a reload reveals it."""

        async def offer_of(upstream: Upstream) -> Offer:
            await upstream.health.settled()
            features, instructions = upstream.possible_features(caller), await upstream.instructions(caller)
            offer = replace(upstream.offer(caller), features=features, instructions=instructions)
            bare = replace(offer, instructions="", extensions={}, experimental={})
            return bare if bare == offer or await self._catalog.visibility.hides(upstream, caller) else offer

        upstreams = await self._catalog.reached_by(caller)
        return dict(zip(upstreams, await asyncio.gather(*map(offer_of, upstreams)), strict=True))

    def offers_tasks(self, caller: Caller) -> bool:
        return any(upstream.offer(caller).tasks for upstream in self._catalog.visible(caller))

    async def watch(self, caller: Caller, uri: str, notify: Notify) -> Callable[[], object]:
        """Subscribe to a resource. Returns, once its upstream has agreed, the function that undoes it."""
        try:
            target = await self._resource(caller, uri)
            upstream, page = target.upstream, None
            if uri.startswith(APP_SCHEME):
                page = AppPage(target.name, uri, await self._catalog.apps.tools_showing(caller, target))
            if upstream.era_for(caller) and not upstream.offer(caller).subscribe:
                raise RpcError(INVALID_PARAMS, f"The server '{upstream.name}' offers no subscriptions")
            updates = ReadableUpdates(
                self._policy, caller.endpoint, upstream.name, caller.principal, notify, page
            )
            return await self._content.watch(upstream, caller, target.name, updates)
        except Exception as error:
            raise as_rpc_error(error) from None

    def roots_changed(self, caller: Caller) -> None:
        for upstream in self._catalog.visible(caller):
            upstream.roots_changed(caller)

    def end_session(self, caller: Caller) -> None:
        for upstream in self._catalog.upstreams.by_name.values():
            upstream.as_last_used_by(caller).end_session(caller)

    async def _require(self, call: Call, feature: str) -> None:
        """A feature that is not advertised has no methods, unless an upstream that may have it is away."""
        for upstream in self._catalog.visible(call.caller):
            await upstream.health.settled()
            if upstream.era_for(call.caller) is None or feature in upstream.possible_features(call.caller):
                return
        raise method_not_found(call.method)

    async def _list(self, call: Call) -> Result:
        kind = _LISTS[call.method]
        if kind.feature != "tools":
            await self._require(call, kind.feature)
        if read(call.params.get("cursor"), str):
            raise RpcError(INVALID_PARAMS, "Invalid cursor: the gateway gives each list in one page")
        return await self._catalog.merged(kind, call.caller)

    async def _prompt(self, caller: Caller, name: str) -> Target:
        target = await self._catalog.find(PROMPTS, caller, name)
        async with self._content.errors(caller, target.subject):
            await target.require_callable(name, self._policy.rulebook, caller)
        if not self._policy.rulebook.plan(target.subject, caller.principal).usable:
            raise Denied(INVALID_PARAMS, PROMPTS.unknown(name))
        return target

    async def _resource(self, caller: Caller, uri: str) -> Target:
        target = await self._resources.find(caller, uri)
        shown_by = await self._catalog.apps.tools_showing(caller, target)
        is_allowed = await self._others.may_read(caller.principal, target.subject, shown_by)
        if not is_allowed or not await self._catalog.visibility.is_carried(caller, target.upstream):
            raise resource_not_found(caller, uri)
        await self._others.guard_uri(caller, target.subject)
        return target

    async def _get_prompt(self, call: Call) -> Result:
        await self._require(call, "prompts")
        require_plain_keys(call.params)
        target = await self._prompt(call.caller, require(call.params, "name", str))
        call = await self._others.admit_prompt(call, target.subject)
        return await self._forwarder.forward(call, target, target.subject)

    async def _read(self, call: Call) -> Result:
        require_plain_keys(call.params)
        target = await self._resource(call.caller, require(call.params, "uri", str))
        result = await self._forwarder.forward(call, target, target.subject)
        if result.kind != "complete":
            return result
        fields = CacheHints(private=True).as_fields() | result.fields
        if not self._policy.rulebook.is_cacheable(target.subject):
            return Result(fields | CacheHints(0, private=True).as_fields())
        # A cache may give what is "public" to anyone (2026-07-28 caching, "Security Considerations").
        if not CacheHints.of(fields).private and (
            target.upstream.per_principal
            or self._policy.rulebook.differs_by_principal(target.subject)
            or (target.name.startswith(APP_SCHEME) and self._policy.rulebook.default == "deny")
        ):
            fields["cacheScope"] = raw("private")
        return Result(fields)

    async def _complete(self, call: Call) -> Result:
        await self._require(call, "completions")
        reference = require(call.params, "ref", Fields)
        require_plain_keys(call.params | reference)
        call = replace(call, params=call.params | fields_of(ref=reference))  # without any repeated key
        kind = read(reference.get("type"), str)
        if kind == "ref/prompt":
            target = await self._prompt(call.caller, require(reference, "name", str))
            call = replace(call, params=call.params | fields_of(ref=reference | fields_of(name=target.name)))
        elif kind == "ref/resource":
            target = await self._resource(call.caller, require(reference, "uri", str))
        else:
            raise RpcError(INVALID_PARAMS, "The type of 'ref' must be ref/prompt or ref/resource")
        if "completions" not in target.upstream.offer(call.caller).features:
            return _NO_COMPLETIONS  # another upstream is why it was advertised
        call = await self._others.guard_completion(call, target.subject)
        try:
            return await self._content.call(target.upstream, call, target.subject)
        except PeerError as error:
            if error.code != METHOD_NOT_FOUND:
                raise
            return _NO_COMPLETIONS  # it is of a revision in which a server could not say

    async def _extension(self, call: Call) -> Result:
        """An extension's own method can only be routed where a single upstream declares extensions.
        No rule can name it, so it is left to `policy.default`."""
        method, allowed = call.method, self._policy.rulebook.default == "allow"
        if allowed and method.isascii() and method.isprintable() and not _CORE.match(method.strip().lower()):
            offers = await self._offers(call.caller)
            extended = [
                upstream for upstream, offer in offers.items() if offer.extensions or offer.experimental
            ]
            if len(extended) == 1:
                return await self._content.call(extended[0], call)
        raise method_not_found(method)


def as_rpc_error(error: Exception) -> RpcError:
    if isinstance(error, RpcError):
        return error
    if isinstance(error, Refusal):
        return refusal_error(error)
    if isinstance(error, StoreError):
        return NoAnswer(STORE_UNAVAILABLE, "The gateway's store is unavailable; try again shortly")
    log.error("request failed", exc_info=error)
    return RpcError(INTERNAL_ERROR, "The gateway failed on this request; its log has the cause")
