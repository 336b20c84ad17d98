"""Connects an account by the authorization code flow. It needs a browser, so no route starts one."""

import hmac
import secrets
from collections.abc import Mapping
from functools import partial

import msgspec
import structlog
from msgspec import Struct, field
from msgspec.structs import replace

from gateway.auth.keys import digest
from gateway.base.clock import Clock
from gateway.base.errors import Busy, InvalidRequest, RequestError, WrongState
from gateway.base.principal import Principal
from gateway.base.sealing import Sealer
from gateway.connections.account import Authorizer, ConnectedAccount, Secrets
from gateway.connections.clients import Clients, NotRegistered
from gateway.connections.discovery import Discovered, SetupFault, discover, fault_of
from gateway.connections.provider import Providers, UpstreamProvider, same_origin
from gateway.connections.refresh import BAD_CLIENT, Refresher
from gateway.connections.service import Connections
from gateway.connections.step_up import given_up
from gateway.outbound.challenges import usable_scopes
from gateway.outbound.oauth import OFFLINE, ProviderError, code_request_url
from gateway.settings.auth import ENTRA_ISSUERS
from gateway.store.contract import Put, Store
from gateway.store.retry import retry_on_conflict
from gateway.store.table import Table
from gateway.upstream.connectable import ConnectableUpstream
from gateway.upstream.errors import Declined, UpstreamError

log = structlog.get_logger()

FLOW_SECONDS = 900.0
MAX_OPEN = 4  # for one upstream in one browser, which may have several tabs


class _Flow(Struct, frozen=True):
    principal: str | None  # as an admin named it
    binding: str
    authorizer: Authorizer
    authorize_url: str
    promises_iss: bool
    scopes: tuple[str, ...]
    expires: float
    state: str = field(default_factory=secrets.token_urlsafe)
    verifier: str = field(default_factory=secrets.token_urlsafe)


class Flows:
    """`session` is the cookie of a console session. It names both the browser and the person, and a flow
    can be found only with it."""

    def __init__(
        self,
        connections: Connections,
        providers: Providers,
        clients: Clients,
        refresher: Refresher,
        store: Store,
        clock: Clock,
    ) -> None:
        self._connections = connections
        self._providers = providers
        self._clients = clients
        self._refresher = refresher
        self._store = store
        self._table = Table(store, "connection-flows", str)
        self._clock = clock

    async def check(self, upstream: ConnectableUpstream) -> Discovered:
        """All of the beginning that changes nothing. Raises SetupFault."""
        async with self._providers.of(upstream.name, upstream.settings) as provider:
            found = await _discover(upstream, provider)
        self._clients.require_a_way(upstream.name, provider.settings, found.server)
        return found

    async def begin(self, caller: Principal, session: str, name: str, principal: str | None) -> str:
        """Returns where to send the browser."""
        connections = self._connections
        holder = await connections.holder(caller, name, principal)
        upstream = connections.upstream(caller, name)
        account, earlier = await connections.new_account(caller, upstream, holder, "oauth")
        try:
            async with self._providers.of(name, upstream.settings) as provider:
                found = await _discover(upstream, provider)
                scopes, doubted = _scopes(found, earlier), bool((await self._open_flows(session, name))[0])
                client = await self._clients.client(name, provider, found, scopes, doubted=doubted)
        except (SetupFault, ProviderError) as error:
            if isinstance(error, NotRegistered) and not error.is_transient:
                await self._drop_added_scopes(earlier)
            raise _failure(name, error) from None
        server = found.server
        authorizer = Authorizer(
            server.issuer or None, found.token_url, server.revocation_endpoint, found.resource, client
        )
        promises_iss = bool(server.authorization_response_iss_parameter_supported)
        expires = self._clock.now() + FLOW_SECONDS
        flow = _Flow(
            principal, account.binding, authorizer, found.authorize_url, promises_iss, scopes, expires
        )
        await self._keep(session, name, flow)
        more = {"resource": found.resource} if found.resource else {}
        # OpenID Connect wants the prompt with that scope. Entra does not, and would then ask for an admin.
        if OFFLINE in scopes and not found.authorize_url.startswith(ENTRA_ISSUERS):
            more["prompt"] = "consent"
        callback = self._clients.callback(name)
        return code_request_url(
            found.authorize_url, client.client_id, callback, scopes, flow.state, flow.verifier, **more
        )

    async def finish(
        self, caller: Principal, session: str, name: str, answer: Mapping[str, str]
    ) -> ConnectedAccount:
        """`answer` is the callback's query."""
        flow, connections = await self._take(session, name, answer.get("state", "")), self._connections
        _require_issuer(flow, answer)
        holder = await connections.holder(caller, name, flow.principal)
        upstream = connections.upstream(caller, name)
        account, earlier = await connections.new_account(caller, upstream, holder, "oauth")
        if "code" not in answer:
            raise await self._refused(name, earlier, answer.get("error", "nothing")[:60])
        if account.binding != flow.binding:
            raise WrongState("changed", "The upstream's settings have changed meanwhile. Connect again")
        authorizer, asked_at = flow.authorizer, self._clock.now()
        form = {
            "grant_type": "authorization_code",
            "code": answer["code"],
            "redirect_uri": self._clients.callback(name),
            "code_verifier": flow.verifier,
        }
        try:
            async with self._providers.of(name, upstream.settings) as provider:
                tokens = await provider.tokens(authorizer, form)
        except ProviderError as error:
            if error.code in BAD_CLIENT:
                await self._clients.forget(name, authorizer.issuer, authorizer.client.client_id)
            raise _failure(name, error) from None
        account = replace(account, issuer=authorizer.issuer, scopes=flow.scopes, requested=flow.scopes)
        account = self._refresher.with_tokens(account, Secrets("", None, authorizer), tokens, asked_at)
        await connections.accounts.add(account)
        return account

    async def _refused(self, name: str, earlier: ConnectedAccount | None, error: str) -> InvalidRequest:
        if error == "access_denied":
            return InvalidRequest("Access was not granted, so nothing was connected")
        if error == "invalid_scope":
            await self._drop_added_scopes(earlier)
        log.warning("cannot connect an account", upstream=name, reason=f"its provider said {error!r}")
        return InvalidRequest(f"The authorization server said {error!r}, so nothing was connected")

    async def _drop_added_scopes(self, account: ConnectedAccount | None) -> None:
        if account is not None:
            change = partial(given_up, now=self._clock.now())
            await self._connections.accounts.update(account, change, even_if_expired=True)

    @retry_on_conflict
    async def _keep(self, session: str, name: str, flow: _Flow) -> None:
        flows, version = await self._open_flows(session, name)
        await self._write(session, name, [*flows, flow][-MAX_OPEN:], version)

    @retry_on_conflict
    async def _take(self, session: str, name: str, state: str) -> _Flow:
        flows, version = await self._open_flows(session, name)
        for flow in flows:
            if hmac.compare_digest(digest(flow.state), digest(state)):
                await self._write(session, name, [each for each in flows if each is not flow], version)
                return flow
        raise InvalidRequest(
            "That took too long, or began in another browser or under another sign-in. Connect again"
        )

    async def _open_flows(self, session: str, name: str) -> tuple[list[_Flow], str]:
        sealed, version = await self._table.get(digest(f"{name} {session}"))
        opened = Sealer(session.encode(), self._clock).open(sealed or "", (self._table.name, name))
        flows = msgspec.json.decode(opened or "[]", type=list[_Flow])
        return [flow for flow in flows if self._clock.now() < flow.expires], version

    async def _write(self, session: str, name: str, flows: list[_Flow], version: str) -> None:
        text = msgspec.json.encode(flows).decode()
        sealed = Sealer(session.encode(), self._clock).seal(text, (self._table.name, name), FLOW_SECONDS)
        key, expires = digest(f"{name} {session}"), self._clock.now() + FLOW_SECONDS
        await self._store.commit([Put(self._table.name, key, msgspec.json.encode(sealed), version, expires)])


async def _discover(upstream: ConnectableUpstream, provider: UpstreamProvider) -> Discovered:
    try:
        challenge = await upstream.health.challenge()
    except UpstreamError as error:
        if not (isinstance(error, Declined) and provider.settings.token_url):  # some hide behind a 404
            raise SetupFault(f"The server {error}", is_transient=error.advice is None) from None
        challenge = None
    return await discover(provider, upstream.settings.url or "", challenge)


def _scopes(found: Discovered, earlier: ConnectedAccount | None) -> tuple[str, ...]:
    """Those from before are kept, so that a step-up for one tool loses no other."""
    is_same_server = earlier is not None and (earlier.issuer or "") == found.server.issuer
    more = (*earlier.requested, *(earlier.wanted or ())) if earlier and is_same_server else ()
    scopes = usable_scopes(found.scopes, more)
    # On its own, it would take the place of the provider's default scopes.
    has_offline = scopes and OFFLINE in (found.server.scopes_supported or ())
    return usable_scopes(scopes, [OFFLINE] if has_offline else ())


def _require_issuer(flow: _Flow, answer: Mapping[str, str]) -> None:
    """RFC 9207, before anything else in the answer is believed."""
    iss, authorizer = answer.get("iss"), flow.authorizer
    if iss is None:
        is_genuine = not flow.promises_iss
    elif authorizer.issuer is None:
        is_genuine = same_origin(iss, flow.authorize_url) or same_origin(iss, authorizer.token_url)
    else:
        is_genuine = iss == authorizer.issuer
    if not is_genuine:
        raise InvalidRequest(
            "That answer is not from the authorization server that was asked, so it was not used"
        )


def _failure(upstream: str, error: SetupFault | ProviderError) -> RequestError:
    fault = fault_of(error) if isinstance(error, ProviderError) else error
    log.warning("cannot connect an account", upstream=upstream, reason=str(fault))
    if fault.is_transient:
        return Busy("provider_unavailable", f"{fault}. Try again shortly")
    return WrongState("cannot_connect", f"Tell the gateway's operator: {fault}".removesuffix("?"))
