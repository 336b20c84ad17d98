"""The half of each flow that a client sees: it gets, refreshes and gives up its tokens."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gateway.audit.log import ITSELF
from gateway.auth.identities import Identities, IdentityConflict
from gateway.auth.keys import digest
from gateway.auth.oauth_server.clients import COMMAND_LINE, Client, is_document
from gateway.auth.oauth_server.codes import DEVICE_SECONDS, Code, Codes, Consent, DeviceCode
from gateway.auth.oauth_server.grants import Grant, GrantRecord, Grants
from gateway.auth.oauth_server.holders import GrantPrincipals
from gateway.auth.oauth_server.registrations import Registrations
from gateway.auth.oauth_server.requests import ClientRequest, OAuthError
from gateway.auth.oauth_server.resources import Resources
from gateway.auth.oauth_server.tokens import Pair, first_tokens, grant_named_in
from gateway.auth.people import People
from gateway.auth.provider_tokens import ProviderTokens
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.store.contract import Write
from gateway.store.retry import retry_on_conflict

DEVICE_GRANT = "urn:ietf:params:oauth:grant-type:device_code"
GRANT_TYPES = ("authorization_code", "refresh_token", DEVICE_GRANT)
POLL_SECONDS = 1


class IssuedTokens(Struct, frozen=True):
    access_token: str
    refresh_token: str
    expires_in: int
    token_type: str = "Bearer"


class Issuing:
    """Each method raises OAuthError."""

    def __init__(
        self,
        resources: Resources,
        registrations: Registrations,
        codes: Codes,
        grants: Grants,
        holders: GrantPrincipals,
        people: People,
        identities: Identities,
        provider_tokens: ProviderTokens,
        clock: Clock,
    ) -> None:
        self._resources = resources
        self._registrations = registrations
        self._codes = codes
        self._grants = grants
        self._holders = holders
        self._people = people
        self._identities = identities
        self._provider_tokens = provider_tokens
        self._clock = clock

    async def register(self, metadata: bytes) -> dict[str, Any]:
        return await self._registrations.register(metadata, self._people.settings.oauth.allow_redirects)

    async def tokens(self, request: ClientRequest) -> IssuedTokens:
        client = await self._client(request)
        if request.get("grant_type") == "refresh_token":
            return await self._refresh(request, client)
        if request.get("grant_type") == DEVICE_GRANT:
            return await self._for_device(request, client)
        return await self._for_code(request, client)

    @retry_on_conflict
    async def start_device(self, request: ClientRequest) -> dict[str, Any]:
        from gateway.auth.oauth_server.validation import new_user_code  # it takes a while to import

        if request.client_id != COMMAND_LINE.id:
            raise OAuthError("unauthorized_client", "The device flow is only for `mcp-gateway login`")
        user_code, page = new_user_code(), f"{self._resources.issuer}/oauth/device"
        return {
            "device_code": await self._codes.add_device(user_code),
            "user_code": user_code,
            "verification_uri": page,
            "verification_uri_complete": f"{page}?user_code={user_code}",
            "expires_in": DEVICE_SECONDS,
            "interval": POLL_SECONDS,
        }

    @retry_on_conflict
    async def revoke(self, request: ClientRequest) -> None:
        """Either token ends the whole grant. One that is unknown is no error (RFC 7009)."""
        from gateway.auth.oauth_server.validation import authenticate

        authenticate(request, await self._client(request))
        if not (token := request.get("token")):
            raise OAuthError("invalid_request", "There is no token to revoke")
        record, _ = await self._grants.get(grant_named_in(token))
        if record and (
            digest(token) in record.tokens.access or record.tokens.state_of(token, 0) != "unknown"
        ):
            if record.grant.client_id != request.client_id:
                raise OAuthError("invalid_grant", "The token is another client's")
            await self._grants.revoke([record.grant], record.grant.principal, "its client gave it up")

    @retry_on_conflict
    async def _for_code(self, request: ClientRequest, client: Client | None) -> IssuedTokens:
        code, version = await self._codes.find(request.get("code"))
        self._check(request, client, code)
        assert code is not None
        if code.grant_id is not None:
            if (record := (await self._grants.get(code.grant_id))[0]) is not None:
                await self._grants.revoke([record.grant], ITSELF, "its code was used twice")
            raise OAuthError("invalid_grant", "The code has been used")
        if code.expires <= self._clock.now():
            raise OAuthError("invalid_grant", "The code has expired")
        record, pair = self._new(code.consent, self._resource(request, code.consent.resource))
        spent = self._codes.put(request.get("code"), replace(code, grant_id=record.grant.id), version)
        return await self._create(record, pair, [spent], code.consent.origin)

    @retry_on_conflict
    async def _for_device(self, request: ClientRequest, client: Client | None) -> IssuedTokens:
        device, version = await self._codes.find_device(request.get("device_code"))
        self._check(request, client, device)
        assert device is not None and device.consent is not None
        record, pair = self._new(device.consent, self._resources.main)
        return await self._create(record, pair, [self._codes.device_removal(device, version)])

    async def _refresh(self, request: ClientRequest, client: Client | None) -> IssuedTokens:
        arrived = self._clock.now()  # the grace must not run out while the provider is asked
        record, _ = await self._presented(request, client, arrived)
        is_new = record.tokens.state_of(request.get("refresh_token"), arrived) == "current"
        reached = not is_new or await self._provider_tokens.confirm(record.grant.person)
        return await self._rotate(request, client, arrived, provider_is_down=not reached)

    @retry_on_conflict
    async def _rotate(
        self, request: ClientRequest, client: Client | None, arrived: float, *, provider_is_down: bool
    ) -> IssuedTokens:
        record, version = await self._presented(request, client, arrived)
        if await self._holder(record) is None:
            if provider_is_down:
                raise OAuthError("temporarily_unavailable", "The identity provider cannot be reached", 503)
            raise _sign_in_again()
        settings, token, now = self._people.settings.oauth, request.get("refresh_token"), self._clock.now()
        if record.tokens.state_of(token, arrived) == "current":
            record = replace(
                record,
                grant=replace(record.grant, expires_at=self._expiry()),
                tokens=record.tokens.rotated(token, now, settings.token_life),
            )
            await self._grants.save(
                record, version, await self._registrations.renewal(record.grant.client_id)
            )
        return self._issued(record, record.tokens.pair_after(token))

    @retry_on_conflict
    async def _presented(
        self, request: ClientRequest, client: Client | None, arrived: float
    ) -> tuple[GrantRecord, str]:
        token = request.get("refresh_token")
        record, version = await self._grants.get(grant_named_in(token))
        state = record.tokens.state_of(token, arrived) if record else "unknown"
        self._check(request, client, record.grant if record and state != "unknown" else None)
        assert record is not None
        if state == "reused":  # so two parties have it, and there is no telling which is the client
            await self._grants.revoke([record.grant], ITSELF, "a refresh token was used twice")
            raise _sign_in_again()
        if record.tokens.rotated_at + self._people.settings.oauth.refresh_life <= arrived:
            raise _sign_in_again()
        self._resource(request, record.grant.resource)
        return record, version

    async def _holder(self, record: GrantRecord) -> Principal | None:
        holder = await self._holders.of(record, afresh=True)
        return holder and await self._people.current(holder, afresh=True)

    def _check(
        self, request: ClientRequest, client: Client | None, found: Code | Grant | DeviceCode | None
    ) -> None:
        from gateway.auth.oauth_server.validation import check_token_request

        check_token_request(request, client, found, self._clock.now())

    def _resource(self, request: ClientRequest, allowed: str | None) -> str:
        asked = self._resources.canonical(request.get("resource"))
        if allowed and asked and asked != allowed:
            raise OAuthError("invalid_target", f"The person allowed only {allowed}")
        return allowed or asked or self._resources.main

    def _new(self, consent: Consent, resource: str) -> tuple[GrantRecord, Pair]:
        grant_id, tokens, pair = first_tokens(self._clock.now(), self._people.settings.oauth.token_life)
        grant = Grant(
            id=grant_id,
            person=consent.signed_in.id,
            principal=consent.principal,
            client_id=consent.client_id,
            client_name=consent.client_name,
            redirect_uri=consent.redirect_uri,
            resource=resource,
            created_at=self._clock.moment(),
            last_used_at=None,
            expires_at=self._expiry(),
        )
        endpoint = self._resources.endpoint_of(resource)
        return GrantRecord(grant, consent.signed_in, consent.generation, endpoint, tokens), pair

    async def _create(
        self, record: GrantRecord, pair: Pair, along: Sequence[Write], origin: str | None = None
    ) -> IssuedTokens:
        try:
            if (holder := await self._holder(record)) is None:
                raise _sign_in_again()
            known = await self._identities.register(holder, client=origin)
        except IdentityConflict:
            raise _sign_in_again() from None
        await self._grants.create(
            record, [*along, *known, *await self._registrations.renewal(record.grant.client_id)]
        )
        return self._issued(record, pair)

    def _issued(self, record: GrantRecord, pair: Pair) -> IssuedTokens:
        left = record.tokens.access[digest(pair.access)] - self._clock.now()
        return IssuedTokens(pair.access, pair.refresh, max(round(left), 0))

    def _expiry(self) -> datetime:
        settings = self._people.settings.oauth
        return self._clock.moment(max(settings.refresh_life, settings.token_life))

    async def _client(self, request: ClientRequest) -> Client | None:
        """One with a document has no secret to check, so an outage of its site signs nobody out."""
        if request.client_id == COMMAND_LINE.id:
            return COMMAND_LINE
        if is_document(request.client_id):
            return Client(request.client_id, "")
        return await self._registrations.find(request.client_id)


def _sign_in_again() -> OAuthError:
    return OAuthError("invalid_grant", "The grant has ended. Sign in again")
