"""`/v1/whoami` and `/v1/keys`."""

from typing import Annotated

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from gateway.api import ApiError, PageQuery, Route, json_response, page_response, parse_body, parse_query
from gateway.auth.authenticator import Authenticator
from gateway.auth.identities import IdentityConflict
from gateway.auth.keys import Keys
from gateway.principal import MAX_ID_LENGTH, Kind, Principal, Role
from gateway.settings.document import parse_duration

Group = Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)]


class NewKey(Struct, forbid_unknown_fields=True):
    principal: str
    kind: Kind = "user"
    owner: str | None = None
    groups: Annotated[tuple[Group, ...], Meta(max_length=256)] = ()
    roles: Annotated[tuple[Role, ...], Meta(max_length=8)] = ()
    expires_in: float | str | None = None  # seconds, or a duration such as "30d"


def auth_routes(keys: Keys, authenticator: Authenticator) -> list[Route]:
    async def whoami(_request: web.Request, caller: Principal) -> web.Response:
        return json_response(caller)

    async def create(request: web.Request, caller: Principal) -> web.Response:
        wanted = await parse_body(request, NewKey)
        principal = Principal(wanted.principal, wanted.kind, wanted.owner, wanted.groups, wanted.roles)
        if flaw := principal.flaw():
            raise ApiError(400, "invalid_request", f"{flaw[0]}: {flaw[1]}")
        life = None
        if wanted.expires_in is not None and (life := parse_duration(str(wanted.expires_in))) is None:
            raise ApiError(
                400, "invalid_request", 'expires_in: expected seconds, or a duration such as "30d"'
            )
        try:
            key, secret = await keys.mint(principal, by=caller.id, life=life)
        except IdentityConflict as error:
            raise ApiError(409, "principal_conflict", str(error)) from None
        return json_response({**msgspec.structs.asdict(key), "key": secret}, 201)

    async def newest(request: web.Request, _caller: Principal) -> web.Response:
        query = parse_query(request, PageQuery)
        return page_response(*await keys.newest(query.limit, query.position()))

    async def revoke(request: web.Request, caller: Principal) -> web.Response:
        if not await keys.revoke(request.match_info["id"], by=caller.id):
            raise ApiError(404, "not_found", "There is no key with that id")
        authenticator.forget_verified()
        return web.Response(status=204)

    return [
        Route("GET", "/v1/whoami", whoami),
        Route("POST", "/v1/keys", create, admin_only=True),
        Route("GET", "/v1/keys", newest, admin_only=True),
        Route("DELETE", "/v1/keys/{id:[A-Za-z0-9_-]+}", revoke, admin_only=True),
    ]
