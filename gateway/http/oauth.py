"""The authorization server's metadata (RFC 8414), and the endpoints that clients call themselves."""

from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from gateway.auth.oauth_server.clients import AUTH_METHODS, MAX_METADATA_BYTES
from gateway.auth.oauth_server.consents import Consents
from gateway.auth.oauth_server.issuing import GRANT_TYPES, Issuing
from gateway.auth.oauth_server.requests import ClientRequest, OAuthError
from gateway.base.errors import NotFound, RequestError
from gateway.http.bodies import json_response, read_body
from gateway.http.errors import HttpError, as_http_error
from gateway.store.contract import StoreError

WELL_KNOWN = "/.well-known/oauth-authorization-server"
_HEADERS = {"Cache-Control": "no-store", "Pragma": "no-cache"}


def oauth_routes(consents: Consents, issuing: Issuing) -> list[web.RouteDef]:
    issuer = consents.resources.issuer

    def endpoint(answer: Callable[[web.Request], Awaitable[Any]], status: int = 200) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            consents.require_enabled()
            try:
                return json_response(await answer(request), status, _HEADERS)
            except (RequestError, StoreError) as error:
                return _refusal(error)

        return handle

    async def metadata(request: web.Request) -> web.Response:
        consents.require_enabled()
        if request.match_info["path"].rstrip("/") not in ("", URL(issuer).path.rstrip("/")):
            raise NotFound("There is no OAuth metadata here")
        return json_response(_metadata(issuer))

    async def register(request: web.Request) -> Any:
        return await issuing.register(await _body(request))

    async def token(request: web.Request) -> Any:
        return await issuing.tokens(await _form(request))

    async def device(request: web.Request) -> Any:
        return await issuing.start_device(await _form(request))

    async def revoke(request: web.Request) -> Any:
        await issuing.revoke(await _form(request))
        return {}

    return [
        web.get(WELL_KNOWN + "{path:.*}", metadata),
        web.post("/oauth/register", endpoint(register, 201)),
        web.post("/oauth/token", endpoint(token)),
        web.post("/oauth/device", endpoint(device)),
        web.post("/oauth/revoke", endpoint(revoke)),
    ]


def _metadata(issuer: str) -> dict[str, Any]:
    return {
        "issuer": issuer,
        "authorization_endpoint": f"{issuer}/oauth/authorize",
        "token_endpoint": f"{issuer}/oauth/token",
        "registration_endpoint": f"{issuer}/oauth/register",
        "revocation_endpoint": f"{issuer}/oauth/revoke",
        "device_authorization_endpoint": f"{issuer}/oauth/device",
        "response_types_supported": ["code"],
        "response_modes_supported": ["query"],
        "grant_types_supported": GRANT_TYPES,
        "code_challenge_methods_supported": ["S256"],
        "token_endpoint_auth_methods_supported": AUTH_METHODS,
        "revocation_endpoint_auth_methods_supported": AUTH_METHODS,
        "client_id_metadata_document_supported": True,
        "authorization_response_iss_parameter_supported": True,
    }


async def _body(request: web.Request) -> bytes:
    try:
        return await read_body(request.clone(client_max_size=MAX_METADATA_BYTES))
    except HttpError as error:
        if error.status == 503:  # the gateway is shutting down
            raise
        message = f"The body must arrive promptly, and have at most {MAX_METADATA_BYTES} bytes"
        raise OAuthError("invalid_request", message, error.status) from None


async def _form(request: web.Request) -> ClientRequest:
    if request.content_type != "application/x-www-form-urlencoded":
        raise OAuthError("invalid_request", "The Content-Type must be application/x-www-form-urlencoded")
    text = (await _body(request)).decode(errors="replace")
    return ClientRequest.parse(text, request.headers.get("Authorization", ""))


def _refusal(error: RequestError | StoreError) -> web.Response:
    fault = as_http_error(error)
    status = error.status if isinstance(error, OAuthError) else fault.status
    code = "temporarily_unavailable" if status == 503 else fault.code
    extra = {401: {"WWW-Authenticate": 'Basic realm="clients"'}, 503: {"Retry-After": "5"}}.get(status, {})
    return json_response({"error": code, "error_description": str(fault)}, status, _HEADERS | extra)
