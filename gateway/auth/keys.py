"""API keys and agent keys. A key is shown once; only its hash is stored."""

import hashlib
import secrets
from contextlib import suppress
from datetime import UTC, datetime

import msgspec
import structlog
from msgspec import Struct

from gateway.auth.identities import register
from gateway.clock import Clock
from gateway.principal import Kind, Principal, Role
from gateway.store.contract import ABSENT, Conflict, Delete, Put, Store, time_rank

log = structlog.get_logger()

PREFIXES: dict[Kind, str] = {"user": "sk-cs-", "agent": "sk-csa-"}
FIRST_USER = Principal("admin", roles=("admin", "approver"))
FIRST_AGENT = Principal("agent", kind="agent", owner=FIRST_USER.id)
_TABLE = "keys"


class Key(Struct, frozen=True):
    id: str
    principal: str
    kind: Kind
    owner: str | None
    groups: tuple[str, ...]
    roles: tuple[Role, ...]
    last_four: str
    created_at: datetime
    created_by: str | None
    expires_at: datetime | None

    def as_principal(self) -> Principal:
        return Principal(self.principal, self.kind, self.owner, self.groups, self.roles, self.id)


class FirstKeys(Struct, frozen=True):
    user: str
    agent: str


def digest(secret: str) -> str:
    """Keys are long and random, so a fast hash is as safe as a slow one."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class Keys:
    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._clock = clock

    async def mint(self, principal: Principal, *, by: str, life: float | None = None) -> tuple[Key, str]:
        key, secret, write = self._new(principal, by, life)
        while True:  # a conflict means that the principal now exists, so the next round settles it
            with suppress(Conflict):
                await self._store.commit([*await register(self._store, principal), write])
                log.info("key created", key=key.id, principal=key.principal, by=by)
                return key, secret

    async def mint_first(self) -> FirstKeys | None:
        """Keys for a store that has never had a credential. Only one process gets them."""
        if await self._store.get("gateway", "has-credentials"):
            return None
        _, user, user_write = self._new(FIRST_USER, None, None)
        _, agent, agent_write = self._new(FIRST_AGENT, None, None)
        marker = Put("gateway", "has-credentials", b"", expect=ABSENT)
        try:
            if await self._store.count(_TABLE, "all"):
                await self._store.commit([marker])
                return None
            await self._store.commit(
                [marker, *await register(self._store, FIRST_AGENT), user_write, agent_write]
            )
        except Conflict:
            return None
        return FirstKeys(user, agent)

    async def find(self, hashed: str) -> Key | None:
        page = await self._store.scan(_TABLE, f"digest:{hashed}", limit=1)
        return msgspec.json.decode(page.records[0].value, type=Key) if page.records else None

    async def newest(self, limit: int, after: str | None) -> tuple[list[Key], str | None]:
        page = await self._store.scan(_TABLE, "all", limit=limit, after=after, descending=True)
        return [msgspec.json.decode(record.value, type=Key) for record in page.records], page.cursor

    async def revoke(self, key_id: str, *, by: str) -> bool:
        if await self._store.get(_TABLE, key_id) is None:
            return False
        await self._store.commit([Delete(_TABLE, key_id)])
        log.info("key revoked", key=key_id, by=by)
        return True

    def _new(self, principal: Principal, by: str | None, life: float | None) -> tuple[Key, str, Put]:
        now = self._clock.now()
        secret = PREFIXES[principal.kind] + secrets.token_hex(24)
        key = Key(
            id=f"key_{secrets.token_hex(8)}",
            principal=principal.id,
            kind=principal.kind,
            owner=principal.owner,
            groups=principal.groups,
            roles=principal.roles,
            last_four=secret[-4:],
            created_at=datetime.fromtimestamp(now, UTC),
            created_by=by,
            expires_at=None if life is None else datetime.fromtimestamp(now + life, UTC),
        )
        indexes = {"all": time_rank(now), f"digest:{digest(secret)}": ""}
        return key, secret, Put(_TABLE, key.id, msgspec.json.encode(key), indexes=indexes)
