"""The documents under `/.well-known`, which need no credential."""

from typing import Any

from aiohttp import web
from yarl import URL

from gateway.api.routes import ApiError, json_response
from gateway.auth.authenticator import Authenticator
from gateway.http.resource import WELL_KNOWN


def well_known_routes(base_url: str, authenticator: Authenticator, jwks: Any) -> list[web.RouteDef]:
    # A client that derives the address itself puts the whole of the public path after the well-known name.
    base_path = URL(base_url).path.rstrip("/")

    async def protected_resource(request: web.Request) -> web.Response:
        path, resource = request.match_info["path"], authenticator.resource
        if metadata := resource.metadata(path) or resource.metadata(path.removeprefix(base_path)):
            return json_response(metadata)
        raise ApiError(404, "not_found", "There is no OAuth metadata here")

    async def signing_keys(_request: web.Request) -> web.Response:
        return json_response(jwks, headers={"Cache-Control": "max-age=300"})

    return [
        web.get(WELL_KNOWN + "{path:.*}", protected_resource),
        web.get("/.well-known/jwks.json", signing_keys),
    ]
