"""The half of each flow that a person sees: what a client asks for, and their answer."""

import secrets
from urllib.parse import urlencode

from msgspec import Struct
from msgspec.structs import replace

from gateway.auth.disabling import Disabling
from gateway.auth.oauth_server.clients import COMMAND_LINE, Client, is_document
from gateway.auth.oauth_server.codes import CODE_SECONDS, Code, Codes, Consent, DeviceCode
from gateway.auth.oauth_server.documents import ClientDocuments
from gateway.auth.oauth_server.redirects import is_allowed
from gateway.auth.oauth_server.registrations import Registrations
from gateway.auth.oauth_server.requests import ClientRequest, OAuthError
from gateway.auth.oauth_server.resources import Resources
from gateway.auth.people import People, source_of
from gateway.auth.personal_agents import PersonalAgents
from gateway.base.clock import Clock
from gateway.base.errors import NotFound, WrongState
from gateway.base.principal import Principal
from gateway.store.retry import retry_on_conflict

MAX_QUERY_LENGTH = 2400  # it has to fit in a cookie while the person signs in
_CARRIED = (
    *("response_type", "client_id", "redirect_uri", "state", "resource"),
    *("code_challenge", "code_challenge_method"),
)


class Authorization(Struct, frozen=True):
    """A valid request for a person's consent."""

    request: ClientRequest
    client: Client
    redirect_uri: str
    resource: str | None

    @property
    def origin(self) -> str:
        return self.client.origin(self.redirect_uri)

    @property
    def query(self) -> str:
        """All of the request that matters."""
        return urlencode({name: self.request.get(name) for name in _CARRIED if self.request.get(name)})


class Consents:
    def __init__(
        self,
        resources: Resources,
        registrations: Registrations,
        documents: ClientDocuments,
        codes: Codes,
        people: People,
        agents: PersonalAgents,
        disabling: Disabling,
        clock: Clock,
    ) -> None:
        self.resources = resources
        self._registrations = registrations
        self._documents = documents
        self._codes = codes
        self._people = people
        self._agents = agents
        self._disabling = disabling
        self._clock = clock

    def require_enabled(self) -> None:
        if not self._people.settings.oauth.enabled:
            raise NotFound("This gateway does not sign clients in (auth.oauth.enabled)")

    async def authorization(self, request: ClientRequest) -> Authorization:
        """Raises RequestError. Only an OAuthError with a `redirect_uri` may be sent on to the client."""
        from gateway.auth.oauth_server.validation import check_authorization  # it takes a while to import

        client = await self._client(request.client_id)
        redirect_uri = check_authorization(request, client)
        resource = self.resources.canonical(request.get("resource"), redirect_uri)
        asked = Authorization(request, client, redirect_uri, resource)
        if len(asked.query) > MAX_QUERY_LENGTH:
            raise OAuthError("invalid_request", f"The request is longer than {MAX_QUERY_LENGTH} characters")
        return asked

    async def is_confirmed(self, person: Principal) -> bool:
        """If not, they have to sign in again before a token would work."""
        return bool((await self._people.credentials(person.id, afresh=True)).by_source)

    async def agent_for(self, person: Principal, asked: Authorization) -> Principal:
        return await self._agents.of_client(person, asked.client.agent_name, asked.origin)

    async def allow(self, asked: Authorization, person: Principal) -> str:
        """Returns where to send the browser."""
        consent = replace(
            self._consent(person, (await self.agent_for(person, asked)).id, asked.client),
            redirect_uri=asked.redirect_uri,
            resource=asked.resource,
            origin=asked.origin,
        )
        secret, request, expires = secrets.token_urlsafe(32), asked.request, self._clock.now() + CODE_SECONDS
        code = Code(consent, request.get("code_challenge"), expires)
        await self._codes.add(secret, code)
        return self.answer_url(asked.redirect_uri, request, code=secret)

    def answer_url(self, redirect_uri: str, request: ClientRequest, **answer: str) -> str:
        """`iss` lets a client tell which server is answering (RFC 9207)."""
        stated = {**answer, "state": request.get("state"), "iss": self.resources.issuer}
        query = urlencode({name: value for name, value in stated.items() if value})
        return f"{redirect_uri}{'&' if '?' in redirect_uri else '?'}{query}"

    async def waiting_device(self, user_code: str) -> DeviceCode:
        return (await self._waiting_device(user_code))[0]

    @retry_on_conflict
    async def answer_device(self, user_code: str, person: Principal, *, allowed: bool) -> None:
        device, version = await self._waiting_device(user_code)
        if not allowed:
            await self._codes.save_device(replace(device, denied=True), version)
            return
        if source_of(person) not in (await self._people.credentials(person.id, afresh=True)).by_source:
            message = "Sign out, and then sign in through your identity provider or with a key"
            raise WrongState("sign_in_again", message)
        consent = self._consent(person, person.id, COMMAND_LINE)
        await self._codes.save_device(replace(device, consent=consent), version)

    async def _waiting_device(self, user_code: str) -> tuple[DeviceCode, str]:
        device, version = await self._codes.find_typed(user_code)
        if device is None or device.consent or device.denied or device.expires <= self._clock.now():
            raise NotFound("That code is not waiting for an answer. Check it, or log in again")
        return device, version

    def _consent(self, person: Principal, principal: str, client: Client) -> Consent:
        return Consent(person, self._disabling.generation(person.id), principal, client.id, client.name)

    async def _client(self, client_id: str) -> Client:
        settings = self._people.settings.oauth
        if is_document(client_id):
            return await self._documents.find(client_id, settings)
        if (client := await self._registrations.find(client_id)) is None:
            message = (
                "The gateway does not know this client. Clear its sign-in there, so that it registers again"
            )
            raise OAuthError("invalid_client", message)
        usable = (uri for uri in client.redirect_uris if is_allowed(uri, settings.allow_redirects))
        return replace(client, redirect_uris=tuple(usable))
