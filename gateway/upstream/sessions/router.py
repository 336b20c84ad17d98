"""Runs a call where its seat is: here, or in the gateway process that holds that session or child."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from gateway.base.background import Background
from gateway.base.principal import Principal
from gateway.cluster.relay import Relay
from gateway.protocol.call import Call, Notify, Result
from gateway.protocol.errors import INVALID_PARAMS, RpcError
from gateway.protocol.fields import fields_of
from gateway.protocol.messages import Notification
from gateway.protocol.tools import ToolTraits
from gateway.protocol.versions import Era
from gateway.store.contract import Store, StoreError
from gateway.upstream.adapters.connection import Link, LinkContext, backoff
from gateway.upstream.adapters.legacy import LegacyLink
from gateway.upstream.adapters.legacy_as_modern import StatelessView
from gateway.upstream.adapters.suspended import Parking, parked_on
from gateway.upstream.errors import OutcomeUnknown, Unavailable, UpstreamError
from gateway.upstream.session_keys import Seat, Seating
from gateway.upstream.sessions.leases import Holding, Owners
from gateway.upstream.sessions.pool import Pool
from gateway.upstream.sessions.remote import Moved, Remote

# A seat that keeps moving is looked for again after each of these pauses.
SEARCH_SECONDS = (0, 0.05, 0.2, 0.5, 1)


class Placement:
    def __init__(
        self, context: LinkContext, seating: Seating, session_timeout: float, store: Store, relay: Relay
    ) -> None:
        self._context = context
        self._seating = seating
        self._relay = relay
        self._chores = Background()
        permanent = {seating.for_lists("modern"), seating.for_lists("legacy")}
        self.pool = Pool(context, permanent, session_timeout, self._link_ended)
        life = 2 * max(session_timeout, context.settings.idle_timeout)
        self._owners = Owners(
            context.name,
            context.settings.url,
            life,
            store,
            relay,
            context.clock,
            context.background,
            self._gained,
            self._lost,
        )
        self._remote = Remote(context.name, context.destination, relay, self)
        self.parking = Parking(relay.node, context.clock, self._chores)
        self._stateless = StatelessView(self.parking)
        self._diverged: set[Seat] = set()
        self._departures: dict[Seat, asyncio.Event] = {}  # set when a seat stops being this process's
        self._leaving = False

    def start(self) -> None:
        self._chores.spawn(self._owners.renew_forever())

    def leave(self) -> None:
        """Leave the servers' sessions to the other processes, and send subscribers to look there."""
        self._leaving = True
        for seat, link in self.pool.links.items():
            if self._can_hand_over(seat):
                link.disown()
        for seat in list(self._departures):
            self._departures.pop(seat).set()

    def retire(self) -> None:
        """Give up every seat, so that callers start afresh on a successor. Running calls go on."""
        self._owners.release_all()
        for seat in list(self._departures):
            self._departures.pop(seat).set()

    async def close(self) -> None:
        await self._chores.close()
        for seat, link in self.pool.links.items():
            if self._can_hand_over(seat):
                link.disown()
            elif not link.disowned:
                self._owners.release(seat)
        await self.pool.close()

    def scout(self, era: Era) -> Link:
        """The gateway's own link, from which it learns what the server offers."""
        return self.pool.get(self._seating.for_lists(era))

    def holds(self, seat: Seat) -> bool:
        """Whether callers' state is on this process's link for the seat."""
        return self._owners.is_mine(seat) or (seat.principal is not None and not self._has_state(seat))

    def is_vacant(self, seat: Seat) -> bool:
        """Whether using it would start a process or a session."""
        return self._has_state(seat) and self._owners.known(seat) is None

    def has_diverged(self, seat: Seat) -> bool:
        """Whether a list has changed on this seat, so that the shared ones may not hold for it."""
        holding = self._owners.known(seat) if self._has_state(seat) else None
        return seat in self._diverged or (holding is not None and holding.diverged)

    def diverge(self, seat: Seat) -> None:
        self._diverged.add(seat)

    async def save(self, seat: Seat) -> None:
        """Bring the store up to date with this process's link, for other processes and for a successor."""
        holding, link = self._owners.known(seat), self.pool.links.get(seat)
        if holding and link and self._owners.is_mine(seat):
            current = Holding(holding.node, link.resumable, holding.diverged or seat in self._diverged)
            if current != holding:
                await self._owners.amend(seat, current)

    async def learn_of(self, seat: Seat, *, afresh: bool = False) -> None:
        """Bring `has_diverged` up to date for a seat that another process may hold."""
        if self._relay.peers and self._has_state(seat):
            if afresh:
                self._owners.forget(seat)
            await self._owners.look_up(seat)

    async def call(self, seat: Seat, call: Call, tool: ToolTraits | None) -> Result:
        if seat.era == "legacy" and "requestState" in call.params and (node := parked_on(call)):
            return await self._resume(node, seat, call)
        if not self._has_state(seat) or self._owners.is_mine(seat):
            return await self.call_here(seat, call, tool)
        if call.method.startswith("tasks/"):
            self._owners.forget(seat)
            if await self._owners.look_up(seat) is None:
                raise RpcError(INVALID_PARAMS, "The task has ended with the session that it ran in")
        for pause in SEARCH_SECONDS:
            if (node := await self._owners.holder(seat)) == self._relay.node:
                return await self.call_here(seat, call, tool)
            with suppress(Moved):
                return await self._remote.call(node, seat, call, tool)
            self._owners.forget(seat)
            await asyncio.sleep(pause)
        raise Unavailable("is held by a gateway process that does not take calls for it")

    def call_here(self, seat: Seat, call: Call, tool: ToolTraits | None) -> Awaitable[Result]:
        if seat.era == "modern":
            return self.pool.get(seat).call(call, tool)
        return self._stateless.call(lambda: self.pool.get(seat, call.caller.info), call, tool)

    async def call_held(self, seat: Seat, call: Call, tool: ToolTraits | None) -> Result:
        if not self._owners.is_mine(seat) and (seat.era == "modern" or parked_on(call) != self._relay.node):
            await self._reclaim(seat)
        return await self.call_here(seat, call, tool)

    async def watch(self, seat: Seat, principal: Principal, uri: str, notify: Notify) -> Callable[[], object]:
        """Subscribe to a resource. Returns, once the server has agreed, the function that undoes it."""
        if not self._has_state(seat):
            return await self.pool.get(seat).watch(principal, uri, notify)
        agreed = asyncio.get_running_loop().create_future()
        following = self._chores.spawn(self._follow(seat, principal, uri, notify, agreed))
        try:
            await agreed
        except BaseException:
            following.cancel()
            raise
        return following.cancel

    async def watch_held(
        self, seat: Seat, principal: Principal, uri: str, notify: Notify, agreed: Callable[[], None]
    ) -> None:
        if not self._owners.is_mine(seat):
            await self._reclaim(seat)
        departure = self._departures.setdefault(seat, asyncio.Event())
        stop = await self.pool.get(seat).watch(principal, uri, notify)
        try:
            agreed()
            await departure.wait()
        finally:
            stop()
        raise Moved

    async def end_orphan(self, seat: Seat, principal: Principal) -> None:
        """End the server's session for a client's, if the process that held it is not there to do so."""
        self._owners.forget(seat)
        holding = await self._owners.look_up(seat) if self._has_state(seat) else None
        if holding is None or holding.resumable is None or holding.node == self._relay.node:
            return
        if (
            not await self._relay.is_alive(holding.node)
            and await self._owners.holder(seat) == self._relay.node
        ):
            self.pool.get(seat).act_for(principal)
            await self.pool.get(seat).open()
            self.pool.end(lambda link: link.seat == seat)

    def _can_hand_over(self, seat: Seat) -> bool:
        return (
            bool(self._relay.peers) and self._owners.is_mine(seat) and bool(self.pool.links[seat].resumable)
        )

    def _has_state(self, seat: Seat) -> bool:
        if self._context.dialer.kind != "http":
            return True
        scout = self.pool.links.get(self._seating.for_lists("legacy")) if seat.era == "legacy" else None
        return scout is not None and (scout.resumable is not None or scout.offer.tasks)

    async def _resume(self, node: str, seat: Seat, call: Call) -> Result:
        if node == self._relay.node:
            return await self.call_here(seat, call, None)
        try:
            return await self._remote.call(node, seat, call, None)
        except Moved:
            raise OutcomeUnknown("was being called by a gateway process that has since stopped") from None

    async def _reclaim(self, seat: Seat) -> None:
        """Another process thinks that the seat is here."""
        with suppress(StoreError):
            if await self._owners.holder(seat) == self._relay.node:
                return
        raise Moved

    async def _follow(
        self, seat: Seat, principal: Principal, uri: str, notify: Notify, first: asyncio.Future[None]
    ) -> None:
        failures = 0

        def agreed() -> None:
            nonlocal failures
            failures = 0
            if first.done():  # after a move, during which it may have changed
                notify(Notification("notifications/resources/updated", fields_of(uri=uri)))
            else:
                first.set_result(None)

        while True:
            try:
                if self._leaving:
                    raise Unavailable("is being disconnected, as the gateway is shutting down")
                if (node := await self._owners.holder(seat)) == self._relay.node:
                    await self.watch_held(seat, principal, uri, notify, agreed)
                await self._remote.watch(node, seat, principal, uri, notify, agreed)
            except (Moved, UpstreamError, RpcError, StoreError) as error:
                self._owners.forget(seat)
                failures += 1
                if not first.done() and (not isinstance(error, Moved) or failures > len(SEARCH_SECONDS)):
                    first.set_exception(Unavailable("cannot be found") if isinstance(error, Moved) else error)
                    return
            await self._context.clock.sleep(backoff(failures))

    def _gained(self, seat: Seat, holding: Holding) -> None:
        if seat.principal is None:  # a shared child, which every process has already
            return
        self.pool.end(lambda link: link.seat == seat)  # left from an earlier time here
        if holding.resumable is not None and isinstance(link := self.pool.get(seat), LegacyLink):
            link.inherit(holding.resumable, self.scout("legacy").offer)

    def _lost(self, seat: Seat) -> None:
        if seat.principal is not None and (link := self.pool.links.get(seat)):
            link.disown()
        self._depart(seat)

    def _link_ended(self, seat: Seat) -> None:
        self._diverged.discard(seat)
        self._owners.release(seat)
        self._depart(seat)

    def _depart(self, seat: Seat) -> None:
        if departure := self._departures.pop(seat, None):
            departure.set()
