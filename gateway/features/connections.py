"""People's own accounts at upstreams. The upstreams need the stored accounts, and the rest needs them."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web

from gateway.base.background import Background
from gateway.base.errors import NotFound
from gateway.connections.clients import DOCUMENTS, Clients
from gateway.connections.credentials import AccountContext
from gateway.connections.flows import Flows
from gateway.connections.provider import PATIENCE_SECONDS, Providers
from gateway.connections.refresh import Refresher
from gateway.connections.routes import connection_routes
from gateway.connections.service import Connections
from gateway.connections.store import AccountStore
from gateway.features.auth import AuthFeature
from gateway.features.core import Core
from gateway.features.feature import Feature
from gateway.features.policy import PolicyFeature
from gateway.http.bodies import json_response
from gateway.outbound.addresses import resolve_name
from gateway.store.reconciler import Reconciler
from gateway.upstream.registry import UpstreamRegistry


@dataclass(kw_only=True)
class AccountsFeature(Feature):
    context: AccountContext
    providers: Providers
    clients: Clients


@dataclass(kw_only=True)
class ConnectionsFeature(Feature):
    flows: Flows
    remove_those_of_the_disabled: Callable[[], Awaitable[None]]


async def open_accounts(core: Core, auth: AuthFeature) -> AccountsFeature:
    server, store, clock = core.settings.server, core.store, core.clock
    accounts = AccountStore(
        store, core.relay, core.sealer, core.fingerprints, auth.directory.disabling, core.audit
    )
    providers, background = Providers(core.proxies, resolve_name), Background()
    core.stack.push_async_callback(background.close, PATIENCE_SECONDS)
    clients = Clients(server.name, server.base_url, store, core.sealer, core.fingerprints, clock)
    return AccountsFeature(
        jobs=[Reconciler(accounts.remove_again, clock, core.rollbacks.noticed).run],
        context=AccountContext(accounts, Refresher(accounts, providers, clients, clock), clock, background),
        providers=providers,
        clients=clients,
    )


async def open_connections(
    core: Core, auth: AuthFeature, policy: PolicyFeature, stored: AccountsFeature, upstreams: UpstreamRegistry
) -> ConnectionsFeature:
    context, clients, people = stored.context, stored.clients, auth.directory
    connections = Connections(
        context.accounts,
        context.refresher,
        upstreams,
        policy.current,
        people.identities,
        people.disabling,
        core.clock,
        context.background,
    )

    async def client_document(request: web.Request) -> web.Response:
        upstream = upstreams.by_name.get(request.match_info["name"])
        if upstream and upstream.settings.connect and (oauth := upstream.settings.connect.oauth):
            return json_response(
                clients.document(upstream.name, oauth), headers={"Cache-Control": "max-age=300"}
            )
        raise NotFound("There is no client metadata here")

    return ConnectionsFeature(
        routes=connection_routes(connections, clients, core.redactor, core.clock),
        http_routes=[web.get(DOCUMENTS + "/{name}", client_document)],
        remove_those_of_the_disabled=connections.remove_those_of_the_disabled,
        flows=Flows(connections, stored.providers, clients, context.refresher, core.store, core.clock),
    )
