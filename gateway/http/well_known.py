"""The documents under `/.well-known`, which need no credential."""

from typing import Any

from aiohttp import web
from yarl import URL

from gateway.base.errors import NotFound
from gateway.http.bodies import json_response
from gateway.http.resource import WELL_KNOWN, ProtectedResource


def resource_metadata_route(base_url: str, resource: ProtectedResource) -> web.RouteDef:
    # A client that derives the address itself puts the whole of the public path after the well-known name.
    base_path = URL(base_url).path.rstrip("/")

    async def protected_resource(request: web.Request) -> web.Response:
        path = request.match_info["path"]
        if metadata := resource.metadata(path) or resource.metadata(path.removeprefix(base_path)):
            return json_response(metadata)
        raise NotFound("There is no OAuth metadata here")

    return web.get(WELL_KNOWN + "{path:.*}", protected_resource)


def signing_keys_route(jwks: Any) -> web.RouteDef:
    async def signing_keys(_request: web.Request) -> web.Response:
        return json_response(jwks, headers={"Cache-Control": "max-age=300"})

    return web.get("/.well-known/jwks.json", signing_keys)
