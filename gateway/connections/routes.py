"""`/v1/connections`. No route gives a token."""

import re
from datetime import datetime
from typing import Literal

from msgspec import Struct

from gateway.api.paging import Listed, PageQuery, bad_cursor, listed
from gateway.api.routes import ADMINS, Route
from gateway.base.clock import Clock
from gateway.base.errors import InvalidRequest
from gateway.base.principal import Principal
from gateway.base.redaction import Redactor
from gateway.connections.account import MAX_TOKEN_LENGTH, ConnectedAccount, Method
from gateway.connections.clients import Clients
from gateway.connections.refresh import Revocation
from gateway.connections.service import Connections
from gateway.connections.store import of_holder, of_upstream
from gateway.upstream.auth.accounts import EVERYONE
from gateway.upstream.connectable import ConnectableUpstream

# expired: its provider has ended it. rejected: the server answers it with 401. needs_scopes: or with 403.
# obsolete: it was made for other settings, and is not used.
Status = Literal["not_connected", "connected", "needs_scopes", "rejected", "expired", "obsolete"]

MAX_CURSOR_DIGITS = 9


class ConnectionStatus(Struct, kw_only=True):
    id: str  # the upstream's name
    upstream: str
    principal: str | None  # whose it is; null if it is for everyone
    status: Status
    connected: bool  # whether calls are sent with it
    by: Literal["user", "admin"] | None  # null if the upstream no longer takes connections
    methods: list[Method]  # by which it can be connected
    help: str | None
    url: str | None  # of the page that connects it
    may_change: bool
    method: Method | None = None
    issuer: str | None = None
    scopes: tuple[str, ...] = ()
    wanted_scopes: tuple[str, ...] = ()  # which the next sign-in asks for too
    connected_at: datetime | None = None
    connected_by: str | None = None
    error: str | None = None  # why the server cannot be used with it, if this gateway process has found that


class Disconnected(Struct):
    revocation: Revocation  # at the provider


class Whose(Struct, forbid_unknown_fields=True):
    principal: str | None = None


class ConnectionsQuery(PageQuery):
    principal: str | None = None


class PastedToken(Struct, forbid_unknown_fields=True):
    token: str
    principal: str | None = None


def connection_routes(
    connections: Connections, clients: Clients, redactor: Redactor, clock: Clock
) -> list[Route]:
    accounts = connections.accounts

    def shown(
        caller: Principal, name: str, holder: str, account: ConnectedAccount | None
    ) -> ConnectionStatus:
        upstream = connections.upstreams.by_name.get(name)
        settings = upstream.settings if upstream else None
        connect = settings.connect if settings else None
        status = _status(account, account is not None and accounts.fits(account, settings), clock.now())
        ways: dict[Method, object] = {"oauth": connect and connect.oauth, "token": connect and connect.token}
        connection = ConnectionStatus(
            id=name,
            upstream=name,
            principal=None if holder == EVERYONE else holder,
            status=status,
            connected=status in ("connected", "needs_scopes", "rejected"),
            by=connect.by if connect else None,
            methods=[method for method, way in ways.items() if way],
            help=(connect.token.help or None) if connect and connect.token else None,
            url=clients.link(name) if connect else None,
            may_change=caller.is_admin or (caller.kind == "user" and holder == caller.id),
        )
        if account is not None:
            connection.method, connection.issuer = account.method, account.issuer
            connection.scopes, connection.wanted_scopes = account.scopes, account.wanted or ()
            connection.connected_at, connection.connected_by = account.connected_at, account.connected_by
            failure = upstream.failure_of(holder) if isinstance(upstream, ConnectableUpstream) else None
            if upstream and failure and status == "connected":
                # A child's last words are for the person whose token it has, and not for their agents.
                may_read = caller.is_admin or (
                    upstream.dialer.spawns and caller.kind == "user" and holder == caller.id
                )
                connection.error = redactor.text(failure.explanation if may_read else f"The server {failure}")
        return connection

    async def list_connections(caller: Principal, query: ConnectionsQuery) -> Listed[ConnectionStatus]:
        """What you can connect, and what you have. An admin may name another `principal`."""
        holder, offered = await connections.named(caller, query.principal), connections.offered_to(caller)
        found = {
            (name, EVERYONE if up.connect.by == "admin" else holder): None for name, up in offered.items()
        }
        stored: dict[tuple[str, str], ConnectedAccount | None] = {**found}
        for whose in (holder, EVERYONE):
            async for account in accounts.records.every(of_holder(whose)):
                is_theirs = whose == holder or caller.is_admin or (account.upstream, whose) in found
                if is_theirs and not accounts.is_void(account):
                    stored[account.upstream, whose] = account
        if not (position := query.position() or "0").isdecimal() or len(position) > MAX_CURSOR_DIGITS:
            raise bad_cursor()
        start = int(position)
        page = list(stored.items())[start : start + query.limit]
        following = str(start + len(page)) if start + len(page) < len(stored) else None
        return listed([shown(caller, *key, account) for key, account in page], following)

    async def list_holders(caller: Principal, id: str, query: PageQuery) -> Listed[ConnectionStatus]:
        """Everyone's connections to one upstream."""
        found, position = await accounts.records.newest(
            of_upstream(id), query.limit, query.position(), lambda account: not accounts.is_void(account)
        )
        return listed([shown(caller, id, account.holder, account) for account in found], position)

    async def put_connection(caller: Principal, id: str, body: PastedToken) -> ConnectionStatus:
        """Save a token in place of any earlier connection, and try it. An admin may name a `principal`."""
        token = body.token.removeprefix("\ufeff").strip()
        if len(token) > MAX_TOKEN_LENGTH or not re.fullmatch("[ -~]+", token):
            raise InvalidRequest(f"The token must be one line of 1 to {MAX_TOKEN_LENGTH:,} ASCII characters")
        account = await connections.paste(caller, id, body.principal, token)
        return shown(caller, id, account.holder, account)

    async def delete_connection(caller: Principal, id: str, query: Whose) -> None:
        """Delete its tokens, and revoke them at the provider where that can be done."""
        await connections.disconnect(caller, id, query.principal)

    async def disconnect(caller: Principal, id: str, body: Whose) -> Disconnected:
        """The same as DELETE, and it says whether the tokens were revoked."""
        return Disconnected(await connections.disconnect(caller, id, body.principal))

    return [
        Route("GET", "/v1/connections", list_connections),
        Route("GET", "/v1/connections/{id}", list_holders, roles=ADMINS),
        Route("PUT", "/v1/connections/{id}", put_connection),
        Route("DELETE", "/v1/connections/{id}", delete_connection),
        Route("POST", "/v1/connections/{id}/disconnect", disconnect),
    ]


def _status(account: ConnectedAccount | None, fits: bool, now: float) -> Status:
    if account is None:
        return "not_connected"
    if not fits:
        return "obsolete"
    if account.sealed is None or (not account.refreshable and account.expires and now >= account.expires):
        return "expired"
    return "rejected" if account.rejected else "connected" if account.wanted is None else "needs_scopes"
