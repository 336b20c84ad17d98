"""One configured upstream, as the pipeline sees it."""

import itertools
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, nullcontext, suppress
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from gateway.base.background import Background
from gateway.base.lockstep import in_lockstep
from gateway.base.principal import Principal
from gateway.protocol.call import ANSWER_SECONDS, GATEWAY, Call, Caller, Notify, Result
from gateway.protocol.capabilities import Offer
from gateway.protocol.errors import HEADER_MISMATCH, PeerError, Refusal, RefusalCode, RpcError
from gateway.protocol.fields import Fields, fields_of, read
from gateway.protocol.messages import Notification
from gateway.protocol.tools import ToolTraits
from gateway.protocol.versions import Era
from gateway.settings.upstream import UpstreamSettings
from gateway.store.contract import StoreError
from gateway.upstream.account_health import OnDemandHealth
from gateway.upstream.adapters.backoff import backoff
from gateway.upstream.adapters.context import ConnectionContext, ConnectionEvents
from gateway.upstream.adapters.legacy import LegacyConnection
from gateway.upstream.auth.accounts import EVERYONE, connection_required
from gateway.upstream.context import UpstreamContext, UpstreamParts
from gateway.upstream.errors import (
    CONNECT_AGAIN,
    NEEDS_OPERATOR,
    Unavailable,
    UpstreamError,
    connection_needed,
)
from gateway.upstream.health import Health
from gateway.upstream.lists.cache import Lists
from gateway.upstream.lists.confirming import confirm_definition
from gateway.upstream.lists.instructions import ServedInstructions
from gateway.upstream.lists.listing import EMPTY, KINDS, TOOLS, Listing, ListKind
from gateway.upstream.lists.pinning import PinsChanged
from gateway.upstream.lists.reader import ListReader
from gateway.upstream.lists.views import Cached, Freshness
from gateway.upstream.notifier import ChangeNotifier
from gateway.upstream.session_keys import SessionKey, SessionKeys
from gateway.upstream.sessions.router import SessionRouter

CLOSE_SECONDS = 5.0
IDLE_POLL_SECONDS = 1.0
CONNECTABLE_FEATURES = frozenset({"tools", "prompts", "resources", "completions"})  # an account may bring any
MAX_WARNINGS = 100
_UNKNOWN = Cached()
_NOTHING = Cached(EMPTY)


class Subscription(Struct, eq=False):
    """A client's subscription to a resource, which outlasts a change to its upstream's settings."""

    caller: Caller
    uri: str
    notify: Notify
    stop: Callable[[], object]
    among: set["Subscription"]

    def end(self) -> None:
        if self in self.among:
            self.among.remove(self)
            self.stop()


class Upstream:
    def __init__(
        self,
        name: str,
        settings: UpstreamSettings,
        shared: UpstreamContext,
        parts: UpstreamParts | None = None,
    ) -> None:
        """With an account's `parts`, it is the configured upstream as that account reaches it."""
        self.name = name
        self.settings = settings
        self.prefix = settings.prefix_for(name)
        self.destination = shared.fingerprints.of(settings.destination)
        self._relay = shared.relay
        self._clock = shared.clock
        self._redactor = shared.redactor
        self._watches: set[Subscription] = set()
        self._calls = 0
        self.call = shared.traced(self._call, name)
        parts = self._parts = parts or UpstreamParts.of(name, settings, shared)
        self.exposed_name = parts.rename
        self._background, self._supervisor, self._on_close = parts.background, Background(), ExitStack()
        self._link = shared.connect_link(name)
        self.credentials, self.dialer, self.definitions = parts.credentials, parts.dialer, parts.definitions
        account = self.account = self.credentials.account
        self.per_principal = self.credentials.per_principal
        self._on_demand = account is not None and account.holder != EVERYONE
        context = ConnectionContext(
            name=name,
            topic=f"{name} {account.id}" if account else name,
            settings=settings,
            destination=self.destination,
            per_principal=self.per_principal,
            on_demand=self._on_demand,
            dialer=self.dialer,
            events=ConnectionEvents(),
            gateway_info=shared.gateway_info,
            clock=shared.clock,
            background=self._background,
            confirm_definition=confirm_definition,
            on_close=self._on_close,
        )
        context.events.full.connect(partial(shared.on_full, name))
        self._keys = SessionKeys(settings, context.per_principal)
        router = self._router = SessionRouter(
            context, self._keys, shared.session_timeout, shared.store, shared.relay, parts.pools
        )
        self._route = in_lockstep(router.call, and_after=True)
        self.health = self._health_of(context)
        self.lists = Lists(
            context,
            router,
            self._keys,
            ListReader(context, router, parts.rename, parts.listings),
            shared.list_ttl,
            shared.on_tools_fetched,
            parts.definitions,
            lambda: self.health.offers,
        )
        holder = Principal(account.holder) if account and self._on_demand else None
        self._instructions = ServedInstructions(parts.definitions, holder, self._background)
        for seen in (self.health.came_up, self.health.checked):
            seen.connect(lambda *_: self._instructions.compare_all(self.health.offers))
        self._notifier = ChangeNotifier(
            context, self.lists, self.health, router, shared.announce, shared.relay
        )

    def _health_of(self, context: ConnectionContext) -> Health:
        kind = OnDemandHealth if context.on_demand else Health
        return kind(context, self._router.pool, self._router.probe_connection)

    async def for_caller(self, caller: Caller, *, to_cancel: bool = False) -> "Upstream":
        """The one that serves this caller, which differs only under `connect`.
        `to_cancel` also finds the account of a person who has just been disabled."""
        return self

    def as_last_used_by(self, caller: Caller) -> "Upstream":
        """The same, without asking the store."""
        return self

    @property
    def is_unused(self) -> bool:
        return not (self._calls or self._watches or self._router.pool.connections)

    def start(self) -> None:
        self._supervisor.spawn(self.health.run())
        self._router.start()

    def use(self, settings: UpstreamSettings) -> None:
        """Other `pin` and `tools` settings. Its sessions go on."""
        self.settings = settings
        if self.account is None:
            self.definitions.use(settings)
        self.lists.serve_anew()
        self._instructions.compare_all(self.health.offers)

    def pins_changed(self, change: PinsChanged) -> None:
        if self.definitions.is_enforced:
            self.lists.pins_changed(change)

    def leave(self) -> None:
        self._router.leave()

    def retire(self, successor: "Upstream | None") -> None:
        for watch in list(self._watches):
            watch.end()
            if successor is not None:
                successor._take_over(watch)
        self._router.retire()

    async def finish_calls(self) -> None:
        """Waits at least once, for a call that has found this upstream and not yet reached it."""
        with suppress(TimeoutError):
            async with self._clock.timeout(self.settings.timeout + ANSWER_SECONDS):
                await self._clock.sleep(IDLE_POLL_SECONDS)
                while self._calls or any(
                    connection.has_calls for connection in self._router.pool.connections.values()
                ):
                    await self._clock.sleep(IDLE_POLL_SECONDS)
        self.cut_off()

    def cut_off(self) -> None:
        for connection in self._router.pool.connections.values():
            connection.cut_off()

    async def cancel_suspended(self, is_withdrawn: Callable[[Principal], Awaitable[bool]]) -> None:
        await self._router.suspended_calls.abandon_all(is_withdrawn)

    async def close(self) -> None:
        await self._supervisor.close()
        await self._router.close()
        self._notifier.close()
        await self._background.close(grace=CLOSE_SECONDS)
        self._on_close.close()
        if self.account is None:
            await self.dialer.close()
            await self.credentials.close()

    def era_for(self, caller: Caller) -> Era | None:
        """The caller's own if the server speaks it. None until the server has been reached."""
        offers = self.health.offers
        return era if (era := caller.era) in offers else next(iter(offers), None)

    def offer(self, caller: Caller) -> Offer:
        era = self.era_for(caller)
        return self.health.offers[era] if era else Offer()

    async def instructions(self, caller: Caller) -> str:
        era = self.era_for(caller)
        return await self._instructions.get(era, self.health.offers) if era else ""

    def possible_features(self, caller: Caller) -> frozenset[str]:
        """A legacy client learns of them only once, and may connect an account after that."""
        return self.offer(caller).features | (CONNECTABLE_FEATURES if self.settings.connect else set())

    def known_tools(self) -> Listing:
        era = self.era_for(GATEWAY)
        return (era and self.lists.plain(TOOLS, era).listing) or EMPTY

    def warnings(self) -> list[str]:
        """What is amiss with its lists, short of its being down."""
        found = []
        for era, kind in itertools.product(self.health.offers, KINDS):
            cached = self.lists.plain(kind, era)
            if cached.failure and kind is not TOOLS and self.health.is_reachable:
                found.append(cached.failure.explanation)
            elif cached.listing and cached.listing.warning:
                found.append(cached.listing.warning)
            if cached.listing and kind is not TOOLS:
                found += [f"{name} is withheld: {why}" for name, why in cached.listing.withheld.items()]
        return list(dict.fromkeys(found))[:MAX_WARNINGS]

    def lists_in_another_process(self, caller: Caller) -> bool:
        era = self.era_for(caller)
        return era is not None and self.lists.needs_another_process(self._as_shown(caller), era)

    def has_own_tools(self, caller: Caller) -> bool:
        era = self.era_for(caller)
        return era is not None and self.lists.has_own_tools(self._as_shown(caller), era)

    async def listing(self, kind: ListKind, caller: Caller, freshness: Freshness) -> Cached:
        if self._on_demand and caller is GATEWAY:
            return _NOTHING
        failure: UpstreamError | None
        if (era := await self._era_for_lists(caller)) is None:
            cached, failure = _UNKNOWN, self.health.unreachable
        elif kind.feature not in self.health.offers[era].features:
            return _NOTHING
        else:
            cached = await self.lists.get(kind, self._as_shown(caller), era, freshness)
            failure = cached.failure
            if self.lists.first_sight:
                await self.lists.finish_first_sight()
        if cached.listing is None and failure and failure.needs_connection and caller is not GATEWAY:
            return self._parts.unconnected[kind]
        return cached

    async def why_unlisted(self, kind: ListKind, caller: Caller) -> Unavailable:
        """For a caller whose list could not be had."""
        era = self.era_for(caller)
        own = (
            era
            and self.account
            and (await self.lists.get(kind, self._as_shown(caller), era, "known")).failure
        )
        return own or self.health.unavailable(kind.field)

    async def tools_since(self, caller: Caller, since: float, *, own: bool) -> Listing | None:
        if not self.health.is_reachable or (era := await self._era_for_lists(caller)) is None:
            return None
        return await self.lists.tools_since(self._as_shown(caller), era, since, own=own)

    async def tools_for_call(self, caller: Caller) -> Listing:
        if (era := await self._era_for_lists(caller)) is None:
            raise self.health.unavailable()
        return await self.lists.tools_for_call(self._as_shown(caller), era)

    async def _era_for_lists(self, caller: Caller) -> Era | None:
        """Also learns whether another process has seen the caller's lists diverge."""
        await self.health.settled()
        if (era := self.era_for(caller)) is not None and self._relay.peers:
            # The gateway's own view of an upstream, as for its health, must outlast the store.
            with suppress(StoreError) if caller is GATEWAY else nullcontext():
                await self._router.learn_of(self._keys.for_calls(self._as_shown(caller), era))
            return self.era_for(caller)  # the server may have been detected anew meanwhile
        return era

    async def _call(self, call: Call, /, tool: ToolTraits | None = None) -> Result:
        """Raises the server's own error as PeerError, and Refusal if it gave no answer."""
        if (caller := self._as_shown(call.caller)) is not call.caller:
            call = replace(call, caller=caller)
        self._calls += 1
        try:
            if self.account is not None and self.account.has_ended:
                raise connection_needed(CONNECT_AGAIN)
            key = self._key(caller)
            try:
                result = await self._route(key, call, tool)
                self.health.answered()
                return result
            except PeerError as error:
                self.health.answered()
                stale = error.code == HEADER_MISMATCH and key.era == "modern"
                if not stale or (newer := await self._newer_traits(call)) in (None, tool):
                    raise
            return await self._route(key, call, newer)  # refused unrun, for an old schema's headers
        except UpstreamError as error:
            raise self.refusal(error, caller.principal) from None
        finally:
            self._calls -= 1

    async def ask_itself(self, method: str) -> Fields:
        """On the gateway's own connection. A failure counts for nothing."""
        return (
            await self._router.probe_connection(self._key(GATEWAY).era).call(Call(GATEWAY, method))
        ).fields

    async def watch(self, caller: Caller, uri: str, notify: Notify) -> Callable[[], object]:
        watch = Subscription(caller, uri, notify, await self._subscribe(caller, uri, notify), self._watches)
        self._watches.add(watch)
        return watch.end

    async def _subscribe(self, caller: Caller, uri: str, notify: Notify) -> Callable[[], object]:
        try:
            return await self._router.watch(self._key(self._as_shown(caller)), caller.principal, uri, notify)
        except UpstreamError as error:
            raise self.refusal(error, caller.principal) from None

    def _take_over(self, watch: Subscription) -> None:
        async def keep() -> None:
            for failures in itertools.count(2):
                with suppress(Refusal, RpcError, StoreError):
                    upstream = await self.for_caller(watch.caller)
                    await upstream.health.settled()
                    watch.stop = await upstream._subscribe(watch.caller, watch.uri, watch.notify)
                    self._watches.remove(watch)
                    upstream._watches.add(watch)
                    watch.among = upstream._watches
                    watch.notify(Notification("notifications/resources/updated", fields_of(uri=watch.uri)))
                    return
                await self._clock.sleep(backoff(failures))

        watch.stop, watch.among = self._supervisor.spawn(keep()).cancel, self._watches
        self._watches.add(watch)

    def end_session(self, caller: Caller) -> None:
        self._router.pool.end_session(caller.session)
        if self.era_for(caller) and (key := self._key(self._as_shown(caller))).session is not None:
            self._background.spawn(
                self._router.end_orphan(key, caller.principal), expected=(StoreError, UpstreamError)
            )

    def roots_changed(self, caller: Caller) -> None:
        connection = self._router.pool.connections.get(self._keys.for_calls(caller, "legacy"))
        if isinstance(connection, LegacyConnection):
            connection.roots_changed()

    def refusal(self, error: UpstreamError, principal: Principal) -> Refusal:
        if not (error.needs_connection and self.per_principal):  # which is one holder's own affair
            self.health.failed(error)
            self.health.suspect()
        return self.worded(error, principal)

    def worded(self, error: UpstreamError, principal: Principal) -> Refusal:
        """It may quote what the server said of the gateway's own credential."""
        cause, advice = self._redactor.text(f"The server '{self.name}' {error}"), error.advice
        if error.needs_connection and self.settings.connect:
            return connection_required(self.name, self.settings.connect, self._link, principal, cause)
        if self._on_demand and self.dialer.spawns and advice == NEEDS_OPERATOR:
            advice = f"The request did not run. Tell the user to check their token, at {self._link} ."
        code: RefusalCode = "upstream_unavailable" if isinstance(error, Unavailable) else "outcome_unknown"
        return Refusal(code, cause, advice)

    def _as_shown(self, caller: Caller) -> Caller:
        if self.settings.roots == "never" and caller.capabilities.roots:
            return replace(caller, capabilities=caller.capabilities.without_roots())
        return caller

    def _key(self, caller: Caller) -> SessionKey:
        era = self.era_for(caller)
        if era is None:
            raise self.health.unavailable()
        return self._keys.for_calls(caller, era)

    async def _newer_traits(self, call: Call) -> ToolTraits | None:
        self.lists.outdate(TOOLS.feature)
        listing = (await self.listing(TOOLS, call.caller, "current")).listing or EMPTY
        entry = listing.by_name.get(read(call.params.get("name"), str) or "")
        return entry.traits if entry and call.method == "tools/call" else None
