"""An HTTP request to the MCP endpoint, once it is known who sent it."""

from aiohttp import web
from msgspec import Struct

from gateway.auth.open_requests import Bearer
from gateway.base.principal import Principal
from gateway.protocol.classify import Accepts


class Exchange(Struct, frozen=True):
    http: web.Request
    principal: Principal
    bearer: Bearer
    scope: str | None  # the upstream named in the URL, if one was
    accepts: Accepts
    size: int = 0  # of the body
