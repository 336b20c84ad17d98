"""What every protected route stands behind: a valid credential, for as long as the request is open."""

from collections.abc import Awaitable, Callable

from aiohttp import web

from gateway.auth.authenticator import NOT_VALID, Authenticator
from gateway.auth.open_requests import Bearer, OpenRequests, Withdrawn
from gateway.frontend.reply import STREAM


class Door:
    def __init__(self, authenticator: Authenticator, open_requests: OpenRequests) -> None:
        self._authenticator = authenticator
        self._open_requests = open_requests

    def before(
        self, handler: Callable[[web.Request, Bearer], Awaitable[web.StreamResponse]], *, mcp: bool
    ) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
        async def admit(request: web.Request) -> web.StreamResponse:
            changes = self._authenticator.changes
            bearer = Bearer(*await self._authenticator.authenticate(request, mcp=mcp), changes)
            try:
                return await self._open_requests.run(bearer, handler(request, bearer))
            except Withdrawn:
                if STREAM in request:
                    return request[STREAM]
                raise self._authenticator.resource.unauthorized(request.path, *NOT_VALID) from None

        return admit
