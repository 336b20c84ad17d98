"""Runs a call where its session is: here, or in the gateway process that holds that session or child."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from cachetools import LRUCache

from gateway.base.background import Background
from gateway.base.principal import Principal
from gateway.cluster.relay import Relay
from gateway.protocol.call import Call, Notify, Result
from gateway.protocol.capabilities import Offer
from gateway.protocol.errors import INVALID_PARAMS, RpcError
from gateway.protocol.fields import fields_of
from gateway.protocol.messages import Notification
from gateway.protocol.tools import ToolTraits
from gateway.protocol.versions import Era
from gateway.store.contract import Store, StoreError
from gateway.upstream.adapters.backoff import backoff
from gateway.upstream.adapters.connection import Connection
from gateway.upstream.adapters.context import ConnectionContext
from gateway.upstream.adapters.legacy import LegacyConnection
from gateway.upstream.adapters.legacy_as_modern import LegacyAsModern
from gateway.upstream.adapters.suspended import SuspendedCalls, suspended_on
from gateway.upstream.errors import OutcomeUnknown, Redefined, Unavailable, UpstreamError
from gateway.upstream.session_keys import SessionKey, SessionKeys
from gateway.upstream.sessions.leases import NOBODY, Lease, SessionLeases
from gateway.upstream.sessions.pool import SessionPool
from gateway.upstream.sessions.remote import Moved, RemoteCalls

# A session that keeps moving is looked for again after each of these pauses.
SEARCH_SECONDS = (0, 0.05, 0.2, 0.5, 1)
MAX_RESET_NOTES = 10_000


class SessionRouter:
    def __init__(
        self,
        context: ConnectionContext,
        keys: SessionKeys,
        session_timeout: float,
        store: Store,
        relay: Relay,
        pools: set[SessionPool],
    ) -> None:
        self._context = context
        self._keys = keys
        self._relay = relay
        self._tasks = Background()
        self._legacy_probe = keys.for_lists("legacy")
        permanent = {keys.for_lists("modern"), self._legacy_probe}
        self.pool = SessionPool(context, permanent, session_timeout, self._connection_ended, pools)
        life = 2 * max(session_timeout, context.settings.idle_timeout)
        self._leases = SessionLeases(context, life, store, relay, self._gained, self._lost)
        self._remote = RemoteCalls(context, relay, self)
        self.suspended_calls = SuspendedCalls(relay.node, context.clock, self._tasks)
        self._as_modern = LegacyAsModern(self.suspended_calls)
        self._diverged: set[SessionKey] = set()
        self._departures: dict[
            SessionKey, asyncio.Event
        ] = {}  # set when a session stops being this process's
        self._lost_state = LRUCache[SessionKey, bool](MAX_RESET_NOTES)  # until its connection is open
        self._leaving = False
        context.events.opened.append(self._opened)

    def start(self) -> None:
        self._tasks.spawn(self._leases.renew_forever())

    def leave(self) -> None:
        """Leave the servers' sessions to the other processes, and send subscribers to look there."""
        self._leaving = True
        for key, connection in self.pool.connections.items():
            if self._can_hand_over(key):
                connection.disown()
        for key in list(self._departures):
            self._departures.pop(key).set()

    def retire(self) -> None:
        """Give up every lease, so that callers start afresh on a successor. Running calls go on."""
        self._leases.release_all()
        for key in list(self._departures):
            self._departures.pop(key).set()

    async def close(self) -> None:
        await self._tasks.close()
        for key, connection in self.pool.connections.items():
            if self._can_hand_over(key):
                connection.disown()
            elif not connection.disowned:
                self._leases.release(key)
        await self.pool.close()

    def probe_connection(self, era: Era) -> Connection:
        """The gateway's own connection, from which it learns what the server offers."""
        return self.pool.get(self._keys.for_lists(era))

    def probed_offer(self, era: Era) -> Offer:
        probed = self.pool.probed(self._keys.for_lists(era))
        return probed.offer if probed else Offer()

    def holds(self, key: SessionKey) -> bool:
        """Whether callers' state is on this process's connection for the session key."""
        return self._leases.is_mine(key) or (key.principal is not None and not self._has_state(key))

    def is_vacant(self, key: SessionKey) -> bool:
        """Whether using it would start a process or a session."""
        if not self._has_state(key):
            return False
        if self._leases.is_mine(key):
            return key not in self.pool.connections  # as when it was refused at `max_sessions`
        return (lease := self._leases.known(key)) is None or lease.node not in self._relay.peers

    def has_diverged(self, key: SessionKey) -> bool:
        """Whether a list has changed in this session, so that the shared ones may not hold for it."""
        lease = self._leases.known(key)
        return key in self._diverged or (lease is not None and lease.diverged and self._has_state(key))

    def diverge(self, key: SessionKey) -> None:
        self._diverged.add(key)

    async def save(self, key: SessionKey) -> None:
        """Store the state of this process's connection, for other processes and for a successor."""
        lease, connection = self._leases.known(key), self.pool.connections.get(key)
        if lease and connection and self._leases.is_mine(key):
            current = Lease(lease.node, connection.resumable, lease.diverged or key in self._diverged)
            if current != lease:
                await self._leases.amend(key, current)

    async def learn_of(self, key: SessionKey, *, afresh: bool = False) -> None:
        """Bring `has_diverged` up to date for a session that another process may hold."""
        if self._relay.peers and self._has_state(key):
            if afresh:
                self._leases.forget(key)
            await self._leases.look_up(key)

    def call(self, key: SessionKey, call: Call, tool: ToolTraits | None) -> Awaitable[Result]:
        if key.era == "legacy" and "requestState" in call.params and (node := suspended_on(call)):
            return self._resume(node, key, call)
        if self._leases.is_mine(key) or not self._has_state(key):
            return self.call_here(key, call, tool)
        return self._call_holder(key, call, tool)

    async def _call_holder(self, key: SessionKey, call: Call, tool: ToolTraits | None) -> Result:
        if call.method.startswith("tasks/"):
            self._leases.forget(key)
            if (lease := await self._leases.look_up(key)) is None or lease.node == NOBODY:
                raise RpcError(INVALID_PARAMS, "The task has ended with the session that it ran in")
        for pause in SEARCH_SECONDS:
            if (node := await self._leases.holder(key)) == self._relay.node:
                return await self.call_here(key, call, tool)
            with suppress(Moved):
                return await self._remote.call(node, key, call, tool)
            self._leases.forget(key)
            await asyncio.sleep(pause)
        raise Unavailable("is held by a gateway process that does not take calls for it")

    def call_here(self, key: SessionKey, call: Call, tool: ToolTraits | None) -> Awaitable[Result]:
        return self._call_as_defined(key, call, tool) if tool and tool.digest else self._send(key, call, tool)

    async def _call_as_defined(self, key: SessionKey, call: Call, tool: ToolTraits) -> Result:
        """If the caller's process and the gateway's own differ on the tool, the older is restarted."""
        try:
            return await self._send(key, call, tool)
        except Redefined:
            own, probe = self.pool.get(key), self.probe_connection(key.era)
            older = own if own.opened_at < probe.opened_at else probe
            if own is not probe and not older.has_calls and not self.has_diverged(key):
                older.reset()
                if older is own:
                    return await self._call_as_defined(key, call, tool)
            self._context.events.list_changed.send(own, "tools")  # so a retry is judged by its own list
            raise

    def _send(self, key: SessionKey, call: Call, tool: ToolTraits | None) -> Awaitable[Result]:
        if key.era == "modern":
            return self.pool.get(key).call(call, tool)
        return self._as_modern.call(lambda: self.pool.get(key, call.caller.info), call, tool)

    async def call_for_peer(self, key: SessionKey, call: Call, tool: ToolTraits | None) -> Result:
        if not self._leases.is_mine(key) and (key.era == "modern" or suspended_on(call) != self._relay.node):
            await self._reclaim(key)
        return await self.call_here(key, call, tool)

    async def watch(
        self, key: SessionKey, principal: Principal, uri: str, notify: Notify
    ) -> Callable[[], object]:
        """Subscribe to a resource. Returns, once the server has agreed, the function that undoes it."""
        if not self._has_state(key):
            return await self.pool.get(key).watch(principal, uri, notify)
        agreed = asyncio.get_running_loop().create_future()
        following = self._tasks.spawn(self._follow(key, principal, uri, notify, agreed))
        try:
            await asyncio.wait([agreed, following], return_when=asyncio.FIRST_COMPLETED)
            if not agreed.done():
                raise Unavailable("was disconnected")
            agreed.result()
        except BaseException:
            following.cancel()
            raise
        return following.cancel

    async def watch_for_peer(
        self, key: SessionKey, principal: Principal, uri: str, notify: Notify, agreed: Callable[[], None]
    ) -> None:
        if not self._leases.is_mine(key):
            await self._reclaim(key)
        departure = self._departures.setdefault(key, asyncio.Event())
        stop = await self.pool.get(key).watch(principal, uri, notify)
        try:
            agreed()
            await departure.wait()
        finally:
            stop()
        raise Moved

    async def end_orphan(self, key: SessionKey, principal: Principal) -> None:
        """End the server's session for a client's, if the process that held it is not there to do so."""
        self._leases.forget(key)
        lease = await self._leases.look_up(key) if self._has_state(key) else None
        if lease is None or lease.resumable is None or lease.node == self._relay.node:
            return
        if not await self._relay.is_alive(lease.node) and await self._leases.holder(key) == self._relay.node:
            self.pool.get(key).act_for(principal)
            await self.pool.get(key).open()
            self.pool.end(lambda connection: connection.key == key)

    def _can_hand_over(self, key: SessionKey) -> bool:
        return (
            bool(self._relay.peers)
            and self._leases.is_mine(key)
            and bool(self.pool.connections[key].resumable)
        )

    def _has_state(self, key: SessionKey) -> bool:
        if self._context.dialer.kind != "http":
            return True
        probe_connection = self.pool.probed(self._legacy_probe) if key.era == "legacy" else None
        return probe_connection is not None and (
            probe_connection.resumable is not None or probe_connection.offer.tasks
        )

    async def _resume(self, node: str, key: SessionKey, call: Call) -> Result:
        if node == self._relay.node:
            return await self.call_here(key, call, None)
        try:
            return await self._remote.call(node, key, call, None)
        except Moved:
            raise OutcomeUnknown("was being called by a gateway process that has since stopped") from None

    async def _reclaim(self, key: SessionKey) -> None:
        """Another process thinks that the session is here."""
        with suppress(StoreError):
            if await self._leases.holder(key) == self._relay.node:
                return
        raise Moved

    async def _follow(
        self, key: SessionKey, principal: Principal, uri: str, notify: Notify, first: asyncio.Future[None]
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
                if (node := await self._leases.holder(key)) == self._relay.node:
                    await self.watch_for_peer(key, principal, uri, notify, agreed)
                await self._remote.watch(node, key, principal, uri, notify, agreed)
            except (Moved, UpstreamError, RpcError, StoreError) as error:
                self._leases.forget(key)
                failures += 1
                if not first.done() and (not isinstance(error, Moved) or failures > len(SEARCH_SECONDS)):
                    first.set_exception(Unavailable("cannot be found") if isinstance(error, Moved) else error)
                    return
            await self._context.clock.sleep(backoff(failures))

    async def _opened(self, connection: Connection) -> None:
        connection.was_reset |= self._lost_state.pop(connection.key, False)
        await self.save(connection.key)

    def _gained(self, key: SessionKey, lease: Lease, lost_state: bool) -> None:
        if key.principal is None:  # a shared child, which every process has already
            return
        self.pool.end(lambda connection: connection.key == key)  # left from an earlier time here
        if lost_state:
            self._lost_state[key] = True
        if lease.resumable is not None and isinstance(connection := self.pool.get(key), LegacyConnection):
            connection.inherit(lease.resumable, self.probed_offer("legacy"))

    def _lost(self, key: SessionKey) -> None:
        if key.principal is not None and (connection := self.pool.connections.get(key)):
            connection.disown()
        self._depart(key)

    def _connection_ended(self, key: SessionKey, lost_state: bool) -> None:
        self._diverged.discard(key)
        self._leases.release(key, lost_state=lost_state)
        self._depart(key)

    def _depart(self, key: SessionKey) -> None:
        if departure := self._departures.pop(key, None):
            departure.set()
