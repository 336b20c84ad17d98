"""An upstream's links, by seat: bounded in number, and ended when unused."""

import asyncio
import operator
from collections import Counter
from collections.abc import Callable
from functools import partial

from msgspec import Raw

from gateway.upstream.adapters.connection import Link, LinkContext
from gateway.upstream.adapters.legacy import LegacyLink
from gateway.upstream.adapters.modern import ModernLink
from gateway.upstream.errors import Unavailable
from gateway.upstream.session_keys import Seat

MAX_HTTP_SESSIONS = 2000
MAX_PROCESSES = 64


class Pool:
    def __init__(
        self,
        context: LinkContext,
        permanent: set[Seat],
        session_timeout: float,
        on_end: Callable[[Seat], None],
    ) -> None:
        self.links: dict[Seat, Link] = {}
        self._context = context
        self._permanent = permanent
        self._on_end = on_end
        self._session_timeout = session_timeout
        default = MAX_PROCESSES if context.dialer.spawns else MAX_HTTP_SESSIONS
        self._capacity = context.settings.max_sessions or default
        self._closed = False

    def get(self, seat: Seat, client_info: Raw | None = None) -> Link:
        link = self.links.get(seat)
        if link is None:
            if self._closed:
                raise Unavailable("is being disconnected, as the gateway is shutting down")
            if len(self.links) >= self._capacity and seat not in self._permanent:
                self._make_room()
            if seat.era == "modern":
                link = ModernLink(seat, self._context)
            else:  # a session that several clients share cannot bear the name of one
                link = LegacyLink(seat, self._context, client_info if seat.session else None)
            self.links[seat] = link
        return link

    def end(self, chosen: Callable[[Link], bool]) -> None:
        for link in [link for link in self.links.values() if chosen(link)]:
            del self.links[link.seat]
            self._context.background.spawn(link.close())
            self._on_end(link.seat)

    def end_session(self, session: str | None) -> None:
        """Its own calls have been cancelled by now, but an approved one runs to its end."""
        for link in [link for link in self.links.values() if link.seat.session == session]:
            link.after_calls(partial(self.end, partial(operator.is_, link)))

    def end_unused(self) -> None:
        now, limit = self._context.clock.now(), self._context.settings.idle_timeout

        def unused(link: Link) -> bool:
            # A client's session keeps its upstream state for as long as it could itself sit idle.
            allowed = max(limit, self._session_timeout) if link.seat.session else limit
            return self._can_end(link) and now - link.last_used > allowed

        self.end(unused)

    async def close(self) -> None:
        self._closed = True
        links, self.links = self.links, {}
        await asyncio.gather(*(link.close() for link in links.values()))

    def _can_end(self, link: Link) -> bool:
        return link.idle and link.seat not in self._permanent

    def _make_room(self) -> None:
        """Whoever holds the most links gives up their oldest, so one principal cannot push out the rest."""
        idle = [link for link in self.links.values() if self._can_end(link)]
        if not idle:
            raise Unavailable(f"is busy on all of its {self._capacity} sessions (max_sessions)")
        held = Counter(seat.principal for seat in self.links if seat not in self._permanent)
        victim = min(idle, key=lambda link: (-held[link.seat.principal], link.last_used))
        self.end(lambda link: link is victim)
