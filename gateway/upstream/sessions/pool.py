"""An upstream's connections, by session key: bounded in number, and ended when unused."""

import asyncio
import operator
from collections import Counter
from collections.abc import Callable
from functools import partial

import structlog
from msgspec import Raw

from gateway.upstream.adapters.connection import Connection
from gateway.upstream.adapters.context import ConnectionContext, WhenFull
from gateway.upstream.adapters.legacy import LegacyConnection
from gateway.upstream.adapters.modern import ModernConnection
from gateway.upstream.errors import Unavailable
from gateway.upstream.session_keys import SessionKey

log = structlog.get_logger()

LISTER_IDLE_SECONDS = 10.0


class SessionPool:
    def __init__(
        self,
        context: ConnectionContext,
        permanent: set[SessionKey],
        session_timeout: float,
        on_end: Callable[[SessionKey, bool], None],
        pools: set["SessionPool"],
    ) -> None:
        """`on_end` is also told whether a caller has lost state that they may still count on.
        It joins `pools`, which share one capacity: an upstream has one for each connected account."""
        self.connections: dict[SessionKey, Connection] = {}
        self._context = context
        self._permanent = permanent
        self._on_end = on_end
        self._session_timeout = session_timeout
        self._capacity = context.dialer.capacity
        self._closed = False
        self._ended_probes: dict[SessionKey, Connection] = {}
        self._pools = pools
        pools.add(self)

    def get(self, key: SessionKey, client_info: Raw | None = None) -> Connection:
        connection = self.connections.get(key)
        if connection is None:
            if self._closed:
                raise Unavailable("is being disconnected, as the gateway is shutting down")
            if sum(len(pool.connections) for pool in self._pools) >= self._capacity:
                self._make_room(key)
            if key.era == "modern":
                connection = ModernConnection(key, self._context)
            else:  # a session that several clients share cannot bear the name of one
                connection = LegacyConnection(key, self._context, client_info if key.session else None)
            self.connections[key] = connection
            if self.is_lister(key):
                self._end_lister_when_idle(connection)
        return connection

    def probed(self, key: SessionKey) -> Connection | None:
        """The gateway's own connection, only for what it has found out."""
        return self._ended_probes.get(key) or self.connections.get(key)

    def end_probes(self) -> None:
        probes = {key: each for key, each in self.connections.items() if key in self._permanent}
        self._ended_probes |= {key: each for key, each in probes.items() if each.is_open}
        self.end(lambda each: each.key in probes)

    def is_lister(self, key: SessionKey) -> bool:
        """Whether it is a child that is started only to list for clients with certain capabilities."""
        return self._context.dialer.spawns and key.principal is None and key not in self._permanent

    def end(self, chosen: Callable[[Connection], bool], *, untimely: bool = False) -> None:
        for connection in [connection for connection in self.connections.values() if chosen(connection)]:
            del self.connections[connection.key]
            self._context.background.spawn(connection.close())
            self._on_end(connection.key, untimely and (connection.has_state or connection.was_reset))

    def end_session(self, session: str | None) -> None:
        """Its own calls have been cancelled by now, but an approved one runs to its end."""
        for connection in [
            connection for connection in self.connections.values() if connection.key.session == session
        ]:
            connection.after_calls(partial(self.end, partial(operator.is_, connection)))

    def end_unused(self) -> None:
        now, limit = self._context.clock.now(), self._context.settings.idle_timeout

        def unused(connection: Connection) -> bool:
            # A client's session keeps its upstream state for as long as it could itself sit idle.
            allowed = max(limit, self._session_timeout) if connection.key.session else limit
            return self._can_end(connection) and now - connection.last_used > allowed

        self.end(unused)

    async def close(self) -> None:
        self._closed = True
        self._pools.discard(self)
        connections, self.connections = self.connections, {}
        await asyncio.gather(*(connection.close() for connection in connections.values()))

    def _can_end(self, connection: Connection) -> bool:
        return connection.idle and connection.key not in self._permanent

    def _end_lister_when_idle(self, lister: Connection) -> None:
        clock = self._context.clock
        if self.connections.get(lister.key) is not lister:
            return
        left = lister.last_used + LISTER_IDLE_SECONDS - clock.now() if lister.idle else LISTER_IDLE_SECONDS
        if left > 0:
            clock.call_later(left, partial(self._end_lister_when_idle, lister))
        else:
            self.end(partial(operator.is_, lister))

    def _make_room(self, key: SessionKey) -> None:
        """What is open only for lists goes first. Then whoever has the most gives up their oldest, so one
        principal cannot push out the rest. A list pushes out nobody."""
        is_needed = key.principal is not None or key in self._permanent
        pool_of = {c: pool for pool in self._pools for c in pool.connections.values()}
        idle = [c for c in pool_of if self._can_end(c) and (is_needed or not c.key.principal)]
        held = Counter(each.key.principal for each in pool_of)
        victim = min(
            idle, key=lambda c: (bool(c.key.principal), -held[c.key.principal], c.last_used), default=None
        )
        if victim is not None:
            if victim.key.principal is not None:
                self._report("evicted", victim.key.principal)
            pool_of[victim].end(partial(operator.is_, victim), untimely=True)
        elif key not in self._permanent:
            self._report("refused", key.principal)
            raise Unavailable(f"is busy on all of its {self._capacity} sessions (max_sessions)")

    def _report(self, outcome: WhenFull, principal: str | None) -> None:
        name = self._context.name
        log.warning(f"session {outcome}", upstream=name, principal=principal, max_sessions=self._capacity)
        self._context.events.full.send(outcome)
