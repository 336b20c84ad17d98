"""An upstream's connections, by session key: bounded in number, and ended when unused."""

import asyncio
import operator
from collections import Counter
from collections.abc import Callable
from functools import partial

from msgspec import Raw

from gateway.upstream.adapters.connection import Connection, ConnectionContext
from gateway.upstream.adapters.legacy import LegacyConnection
from gateway.upstream.adapters.modern import ModernConnection
from gateway.upstream.errors import Unavailable
from gateway.upstream.session_keys import SessionKey

MAX_HTTP_SESSIONS = 2000
MAX_PROCESSES = 64


class Pool:
    def __init__(
        self,
        context: ConnectionContext,
        permanent: set[SessionKey],
        session_timeout: float,
        on_end: Callable[[SessionKey], None],
    ) -> None:
        self.connections: dict[SessionKey, Connection] = {}
        self._context = context
        self._permanent = permanent
        self._on_end = on_end
        self._session_timeout = session_timeout
        default = MAX_PROCESSES if context.dialer.spawns else MAX_HTTP_SESSIONS
        self._capacity = context.settings.max_sessions or default
        self._closed = False

    def get(self, key: SessionKey, client_info: Raw | None = None) -> Connection:
        connection = self.connections.get(key)
        if connection is None:
            if self._closed:
                raise Unavailable("is being disconnected, as the gateway is shutting down")
            if len(self.connections) >= self._capacity and key not in self._permanent:
                self._make_room()
            if key.era == "modern":
                connection = ModernConnection(key, self._context)
            else:  # a session that several clients share cannot bear the name of one
                connection = LegacyConnection(key, self._context, client_info if key.session else None)
            self.connections[key] = connection
        return connection

    def end(self, chosen: Callable[[Connection], bool]) -> None:
        for connection in [connection for connection in self.connections.values() if chosen(connection)]:
            del self.connections[connection.key]
            self._context.background.spawn(connection.close())
            self._on_end(connection.key)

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
        connections, self.connections = self.connections, {}
        await asyncio.gather(*(connection.close() for connection in connections.values()))

    def _can_end(self, connection: Connection) -> bool:
        return connection.idle and connection.key not in self._permanent

    def _make_room(self) -> None:
        """Whoever has the most gives up their oldest, so one principal cannot push out the rest."""
        idle = [connection for connection in self.connections.values() if self._can_end(connection)]
        if not idle:
            raise Unavailable(f"is busy on all of its {self._capacity} sessions (max_sessions)")
        held = Counter(key.principal for key in self.connections if key not in self._permanent)
        victim = min(idle, key=lambda connection: (-held[connection.key.principal], connection.last_used))
        self.end(lambda connection: connection is victim)
