"""Keeps a legacy session's resource subscriptions in the process that has its stream."""

from contextlib import suppress

from gateway.frontend.session import Session
from gateway.pipeline.router import Router
from gateway.principal import Principal
from gateway.protocol.call import Caller
from gateway.protocol.errors import RpcError


class SessionWatches:
    def __init__(self, router: Router) -> None:
        self._router = router

    async def add(self, session: Session, caller: Caller, uri: str) -> None:
        if uri not in session.watches:
            stop = await self._router.watch(caller, uri, session.notify)
            if session.id is None or session.ended or uri in session.watches:
                stop()
            else:
                session.watches[uri] = stop

    async def align(self, session: Session) -> None:
        """With what is stored, which another process, or one before a restart, may have written."""
        wanted = () if session.streams_elsewhere else session.state.subscriptions
        for uri in session.watches.keys() - set(wanted):
            session.watches.pop(uri)()
        for uri in wanted if session.streams_here else ():
            with suppress(RpcError):
                await self.add(session, session.caller(Principal(session.state.principal)), uri)
