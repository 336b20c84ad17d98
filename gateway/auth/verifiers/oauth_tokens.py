"""The access tokens that the gateway has issued."""

from gateway.auth.access import Access, BadCredential, Expired
from gateway.auth.keys import LAST_USE_PRECISION
from gateway.auth.oauth_server.grants import GrantRecord, Grants
from gateway.auth.oauth_server.holders import GrantPrincipals
from gateway.auth.oauth_server.tokens import ACCESS_PREFIX, GRANT_PREFIX, REFRESH_PREFIX, grant_named_in
from gateway.base.background import Background
from gateway.base.bounded_dict import BoundedDict
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.base.signals import Signal
from gateway.store.contract import Conflict, StoreError

MAX_CACHED = 10_000


class OAuthTokenVerifier:
    cache_seconds = 0.9  # as for a key
    is_stored = True

    def __init__(
        self,
        grants: Grants,
        holders: GrantPrincipals,
        changes: Signal[[]],
        clock: Clock,
        background: Background,
    ) -> None:
        self._grants = grants
        self._holders = holders
        self._changes = changes
        self._clock = clock
        self._background = background
        self._records: BoundedDict[str, GrantRecord] = BoundedDict(MAX_CACHED)  # until any credential changes
        changes.connect(self._records.clear)

    def accepts(self, secret: str, hashed: str) -> bool:
        """A refresh token too, or it would be shown to an issuer that introspects."""
        return secret.startswith((ACCESS_PREFIX, REFRESH_PREFIX))

    async def verify(self, secret: str, hashed: str) -> Access:
        if (record := await self._load(grant_named_in(secret))) is None:
            raise BadCredential("its grant is unknown, or has ended")
        if (expires := record.tokens.access.get(hashed, 0)) <= self._clock.now():
            raise Expired(f"it is not a current access token of {record.grant.id}")
        if (holder := await self._holders.of(record)) is None:
            raise BadCredential(f"{record.grant.id} does not hold now, for its person or under auth.oauth")
        if (used := record.grant.last_used_at) is None or self._clock.moment() - used >= LAST_USE_PRECISION:
            self._background.spawn(self._grants.note_use(record.grant.id), expected=(StoreError, Conflict))
        return Access(holder, expires, frozenset([record.endpoint]) if record.endpoint else None)

    def issued(self, credential: str) -> bool:
        return credential.startswith(GRANT_PREFIX)

    async def current(self, principal: Principal, *, afresh: bool) -> Principal | None:
        record = None if afresh else self._records.get(principal.credential or "")
        record = record or await self._load(principal.credential)
        holder = await self._holders.of(record, afresh=afresh) if record else None
        return principal if holder and holder.personal else holder  # which has its groups already

    async def _load(self, grant_id: str | None) -> GrantRecord | None:
        changes, (record, _) = self._changes.count, await self._grants.get(grant_id)
        if record is not None and changes == self._changes.count:
            self._records[record.grant.id] = record
        return record
