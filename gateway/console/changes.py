"""The stream that keeps the inbox live."""

from aiohttp import web

from gateway.approvals.feed import DecisionChange, DecisionFeed
from gateway.base.clock import Clock
from gateway.console.sessions import ConsoleSession, ConsoleSessions
from gateway.http.reply import Reply
from gateway.http.throttle import Throttle
from gateway.protocol.classify import Accepts

RECHECK_SECONDS = 5.0  # between checks of a quiet stream's session
_STREAM_ONLY = Accepts(json=False, stream=True, names_stream=True)


class ChangeStream:
    def __init__(
        self, feed: DecisionFeed, sessions: ConsoleSessions, throttle: Throttle, clock: Clock
    ) -> None:
        self._feed = feed
        self._sessions = sessions
        self._throttle = throttle
        self._clock = clock

    async def serve(self, request: web.Request, session: ConsoleSession) -> web.StreamResponse:
        """Says only that something has changed. The page then loads itself again, with all checks."""
        with (
            self._feed.watching(None) as due,
            self._throttle.reservation(session.principal.id) as reservation,
            Reply(request, _STREAM_ONLY, reservation, self._clock) as reply,
        ):

            def listener(change: DecisionChange) -> None:
                if change.decision.is_visible_to(session.principal):
                    due.set()

            with self._feed.listening(listener):
                reply.write(b"retry: 1000\ndata: open\n\n")
                while not self._feed.stopping and await self._sessions.is_current(session):
                    await self._clock.wait(due, RECHECK_SECONDS)
                    if due.is_set():
                        due.clear()
                        reply.write(b"data: changed\n\n")
            return await reply.finish("ended")
