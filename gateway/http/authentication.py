"""What every protected route requires: a valid credential, for as long as the request is open."""

from collections.abc import Awaitable, Callable

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler
from cachetools import TTLCache
from multidict import CIMultiDictProxy

from gateway.auth.access import BadCredential
from gateway.auth.authenticator import Authenticator
from gateway.auth.open_requests import OpenRequest, OpenRequests, Withdrawn
from gateway.base.clock import Clock
from gateway.http.bodies import STREAM
from gateway.http.errors import HttpError
from gateway.http.resource import ProtectedResource
from gateway.outbound.oauth import ProviderError

log = structlog.get_logger()

REPORT_SECONDS = 10.0  # between log lines that give the same reason

_NOT_VALID = ("invalid_credential", "The credential is not valid")

ProtectedHandler = Callable[[web.Request, OpenRequest], Awaitable[web.StreamResponse]]


class Authentication:
    def __init__(
        self,
        authenticator: Authenticator,
        open_requests: OpenRequests,
        resource: ProtectedResource,
        clock: Clock,
    ) -> None:
        self._authenticator = authenticator
        self._open_requests = open_requests
        self._resource = resource
        self._reported: TTLCache[str, bool] = TTLCache(100, REPORT_SECONDS, clock.now)

    def require_auth(self, handler: ProtectedHandler, *, mcp: bool = False) -> Handler:
        """Only an MCP endpoint can be open to anonymous callers."""

        async def protected(request: web.Request) -> web.StreamResponse:
            open_request = await self._authenticate(request, mcp and self._authenticator.admits_anonymous)
            try:
                return await self._open_requests.run(open_request, handler(request, open_request))
            except Withdrawn:
                if STREAM in request:
                    return request[STREAM]
                raise self._resource.unauthorized(request.path, *_NOT_VALID) from None

        return protected

    async def _authenticate(self, request: web.Request, admits_anonymous: bool) -> OpenRequest:
        changes = self._authenticator.changes.count
        try:
            secrets = _presented(request.headers)
            if len(secrets) > 1:
                message = "The request carries two different credentials"
                raise self._resource.unauthorized(request.path, "conflicting_credentials", message)
            if not secrets and not admits_anonymous:
                message = "Send a key or token as 'Authorization: Bearer ...'"
                raise self._resource.unauthorized(request.path, "missing_credential", message)
            secret = secrets.pop() if secrets else None
            access = await self._authenticator.verify(secret)
            if access.only_for is not None and request.match_info.get("endpoint") not in access.only_for:
                raise BadCredential("its audience is another of the gateway's endpoints")
        except BadCredential as error:
            self._report("credential refused", str(error))
            raise self._resource.unauthorized(request.path, *_NOT_VALID) from None
        except ProviderError as error:
            self._report("cannot verify a token", f"its provider {error}")
            message = "The token cannot be checked right now"
            raise HttpError(503, "identity_provider_unavailable", message, {"Retry-After": "5"}) from None
        if access.missing_scopes:
            raise self._resource.insufficient_scope(request.path, access.missing_scopes)
        return OpenRequest(access, secret, changes)

    def _report(self, event: str, reason: str) -> None:
        if reason not in self._reported:
            self._reported[reason] = True
            log.info(event, reason=reason)


def _presented(headers: CIMultiDictProxy[str]) -> set[str]:
    secrets = {value.strip() for value in headers.getall("x-api-key", ()) if value.strip()}
    for value in headers.getall("Authorization", ()):
        scheme, _, secret = value.partition(" ")
        if scheme.lower() != "bearer":
            raise BadCredential("its Authorization header does not use the Bearer scheme")
        secrets.add(secret.strip())
    return secrets
