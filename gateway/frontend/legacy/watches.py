"""Keeps a legacy session's resource subscriptions in the process that has its stream."""

from contextlib import suppress

from gateway.base.principal import Principal
from gateway.frontend.legacy.session import Session, Watch
from gateway.pipeline.router import Router
from gateway.protocol.errors import RpcError


class SessionWatches:
    def __init__(self, router: Router) -> None:
        self._router = router

    async def add(self, session: Session, principal: Principal, uri: str) -> None:
        """Raises RpcError if policy or the server refuses. One that it already has is judged again."""
        stop = await self._router.watch(session.caller(principal), uri, session.notify)
        if session.id is None or session.ended:
            stop()
            return
        if earlier := session.watches.get(uri):
            earlier.stop()
        session.watches[uri] = Watch(principal.rights, stop)

    async def align(self, session: Session) -> None:
        """With what is stored, which another process, or one before a restart, may have written."""
        wanted = () if session.streams_elsewhere else session.state.subscriptions
        for uri, watch in list(session.watches.items()):
            if uri not in wanted or (session.streams_here and watch.rights != session.principal.rights):
                session.watches.pop(uri).stop()
        for uri in wanted:
            if session.streams_here and uri in session.state.subscriptions and uri not in session.watches:
                with suppress(RpcError):  # it stays stored, and is tried again
                    await self.add(session, session.principal, uri)
