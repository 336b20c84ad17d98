"""Signs clients in, as their people's personal agents."""

from dataclasses import dataclass

from gateway.auth.oauth_server.codes import Codes
from gateway.auth.oauth_server.consents import Consents
from gateway.auth.oauth_server.documents import ClientDocuments
from gateway.auth.oauth_server.issuing import Issuing
from gateway.auth.oauth_server.registrations import Registrations
from gateway.auth.oauth_server.resources import Resources
from gateway.auth.provider_tokens import ProviderTokens
from gateway.features.auth import AuthFeature
from gateway.features.core import Core
from gateway.features.feature import Feature
from gateway.http.oauth import oauth_routes
from gateway.outbound.addresses import resolve_name


@dataclass(kw_only=True)
class OAuthFeature(Feature):
    consents: Consents
    provider_tokens: ProviderTokens


async def open_oauth(core: Core, auth: AuthFeature) -> OAuthFeature:
    server, store, clock, directory = core.settings.server, core.store, core.clock, auth.directory
    resources = Resources(server.base_url, server.path, auth.resource.is_endpoint)
    registrations, codes = Registrations(store, clock), Codes(store, clock)
    documents = ClientDocuments(core.proxies, resolve_name, clock, core.background)
    provider_tokens = ProviderTokens(
        auth.authenticator, directory.confirmations, directory.grants, core.sealer, store, clock, core.calls
    )
    consents = Consents(
        resources,
        registrations,
        documents,
        codes,
        directory.people,
        directory.agents,
        directory.disabling,
        clock,
    )
    issuing = Issuing(
        resources,
        registrations,
        codes,
        directory.grants,
        directory.holders,
        directory.people,
        directory.identities,
        provider_tokens,
        clock,
    )
    return OAuthFeature(
        http_routes=oauth_routes(consents, issuing), consents=consents, provider_tokens=provider_tokens
    )
