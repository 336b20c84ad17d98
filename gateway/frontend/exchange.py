"""An HTTP request to the MCP endpoint, once it is known who sent it."""

from aiohttp import web
from msgspec import Struct

from gateway.auth.open_requests import OpenRequest
from gateway.base.in_flight import Reservation
from gateway.base.principal import Principal
from gateway.protocol.classify import Accepts
from gateway.protocol.endpoint import Endpoint


class Exchange(Struct, frozen=True):
    http: web.Request
    principal: Principal
    open_request: OpenRequest
    endpoint: Endpoint
    accepts: Accepts
    reservation: Reservation
    size: int = 0  # of the body
