"""API keys and agent keys. A key is shown once; only its hash is stored."""

import hashlib
import math
import secrets
from collections.abc import Callable
from datetime import datetime, timedelta

import msgspec
import structlog
from msgspec import Struct
from msgspec.structs import asdict, replace

from gateway.audit.log import ITSELF, AuditLog
from gateway.auth.access import BadCredential, Expired
from gateway.auth.changes import CredentialChanges
from gateway.auth.identities import Identities
from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.errors import WrongState, not_found
from gateway.base.principal import Kind, Principal, Role
from gateway.store.contract import ABSENT, Conflict, Delete, Put, Store, StoreError, Write, time_rank
from gateway.store.retry import retry_on_conflict
from gateway.store.table import Table

log = structlog.get_logger()

PREFIXES: dict[Kind, str] = {"user": "sk-cs-", "agent": "sk-csa-"}
ID_PREFIX = "key_"
FIRST_USER = Principal("admin", roles=("admin", "approver"))
FIRST_AGENT = Principal("agent", kind="agent", owner=FIRST_USER.id)
LAST_USE_PRECISION = timedelta(minutes=1)
MAX_SUCCESSORS = 100  # that are followed from a rotated key
MAX_OF_PERSON = 100  # that are taken into account
SERVICE_AGENT_NOTE = (
    "{agent} is a service agent, so it does not take the groups of {owner}, and rules about those do not "
    "apply to it. For an agent with a person's own rights, use a personal key."
)

_TURNS = "key-turns"


class Key(Struct, frozen=True, kw_only=True):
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
    last_used_at: datetime | None
    replaced_by: str | None
    personal: bool = False  # if so, its groups are those of its owner

    def has_expired(self, now: datetime) -> bool:
        return self.expires_at is not None and self.expires_at <= now

    def as_principal(self) -> Principal:
        return Principal(
            self.principal, self.kind, self.owner, self.groups, self.roles, self.id, personal=self.personal
        )


class MintedKey(Key, frozen=True, kw_only=True):
    key: str


class FirstKeys(Struct, frozen=True):
    user: str
    agent: str


class _KeyRecord(Struct, frozen=True):
    key: Key
    digest: str
    life: float | None  # as it was minted


def digest(secret: str) -> str:
    """Keys are long and random, so a fast hash is as safe as a slow one."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class Keys:
    def __init__(
        self,
        identities: Identities,
        changes: CredentialChanges,
        audit: AuditLog,
        store: Store,
        clock: Clock,
        background: Background,
    ) -> None:
        self._identities = identities
        self._changes = changes
        self._audit = audit
        self._store = store
        self._table = Table(store, "keys", _KeyRecord)
        self._clock = clock
        self._background = background

    @retry_on_conflict
    async def mint(self, principal: Principal, *, by: str, life: float | None = None) -> MintedKey:
        key, writes = self._new(principal, by, life)
        # A person's key bears on the groups of their personal agents.
        commit = self._changes.commit if principal.kind == "user" else self._store.commit
        await commit([*await self._identities.register(principal), *writes])
        log.info("key created", key=key.id, principal=key.principal, roles=key.roles, by=by)
        return key

    @retry_on_conflict
    async def mint_personal(self, agent: Principal, life: float, most: int) -> MintedKey:
        """Refuses if the person has `most` valid keys. Of their expired ones, it keeps the newest `most`."""
        person = agent.charged_to
        turn = await self._store.get(_TURNS, person)  # so that two cannot both take the last place
        own, _ = await self.newest(2 * MAX_OF_PERSON, index=personal_keys_of(person))
        expired = [key for key in own if key.has_expired(self._clock.moment())]
        if len(own) - len(expired) >= most:
            raise WrongState("too_many_keys", f"You have {most} keys (auth.personal_keys.max). Revoke one")
        key, writes = self._new(agent, person, life)
        await self._store.commit(
            [
                Put(_TURNS, person, b"", turn.version if turn else ABSENT),
                *(Delete(self._table.name, old.id) for old in expired[most:]),
                *await self._identities.register(agent),
                *writes,
            ]
        )
        log.info("key created", key=key.id, principal=key.principal, by=person)
        return key

    async def mint_first(self) -> FirstKeys | None:
        """Keys for a store that has never had a credential. Only one process gets them."""
        if await self._store.get("gateway", "has-credentials"):
            return None
        user, user_writes = self._new(FIRST_USER, None, None)
        agent, agent_writes = self._new(FIRST_AGENT, None, None)
        marker = Put("gateway", "has-credentials", b"", expect=ABSENT)
        try:
            if await self._table.count("all"):
                await self._store.commit([marker])
                return None
            await self._identities.enrol(FIRST_USER)
            await self._store.commit(
                [marker, *await self._identities.register(FIRST_AGENT), *user_writes, *agent_writes]
            )
        except Conflict:
            return None
        return FirstKeys(user.key, agent.key)

    async def use(self, hashed: str) -> Key:
        found, _ = await self._table.newest(f"digest:{hashed}", 1)
        if not found or self._changes.was_revoked(found[0].key.id):
            raise BadCredential("it is an unknown or revoked key")
        key, now = found[0].key, self._clock.moment()
        if key.has_expired(now):
            raise Expired(f"the key {key.id} has expired")
        if key.last_used_at is None or now - key.last_used_at >= LAST_USE_PRECISION:
            self._background.spawn(self._note_use(key.id, now), expected=(StoreError, Conflict))
        return key

    async def withdrawn_at(self, key_id: str) -> float:
        """When its work has to stop, which is infinity unless a key has been revoked.
        Once a rotated key has run out, its work is its successor's, and stops if that one is revoked."""
        handed_over = -math.inf
        for _ in range(MAX_SUCCESSORS):
            stored, _version = await self._table.get(key_id)
            if stored is None or self._changes.was_revoked(key_id):
                return handed_over
            if stored.key.replaced_by is None or stored.key.expires_at is None:
                break
            key_id, handed_over = stored.key.replaced_by, max(handed_over, stored.key.expires_at.timestamp())
        return math.inf

    async def has_expired(self, principal: Principal) -> bool:
        """Whether it came with a key that has run out since."""
        name = principal.credential or ""
        stored = (await self._table.get(name))[0] if name.startswith(ID_PREFIX) else None
        return stored is not None and stored.key.has_expired(self._clock.moment())

    async def valid_of(self, user: str) -> list[Key]:
        now = self._clock.moment()
        keys, _ = await self.newest(MAX_OF_PERSON, None, lambda key: not key.has_expired(now), _of(user))
        return keys

    async def find(self, key_id: str) -> Key | None:
        stored, _ = await self._table.get(key_id)
        return stored.key if stored else None

    @retry_on_conflict
    async def restore_ends(self) -> None:
        """Make the recent changes again, where the store no longer has them."""
        for key_id, end in self._changes.recent_ends(ID_PREFIX).items():
            stored, version = await self._table.get(key_id)
            if stored is None:
                continue
            if end is None:
                writes: list[Write] = [Delete(self._table.name, key_id)]
            elif stored.key.expires_at is None or end < stored.key.expires_at:
                writes = [self._put(replace(stored, key=replace(stored.key, expires_at=end)), version)]
            else:
                continue
            writes.append(
                self._audited(ITSELF, "key.expiry_set" if end else "key.revoked", stored.key, restored=True)
            )
            await self._changes.commit_ends({key_id: end}, writes)
            log.warning("the store had lost a key's revocation or expiry; it is back in force", key=key_id)

    async def newest(
        self, limit: int, after: str | None = None, keep: Callable[[Key], bool] = bool, index: str = "all"
    ) -> tuple[list[Key], str | None]:
        found, position = await self._table.newest(index, limit, after, lambda stored: keep(stored.key))
        return [stored.key for stored in found], position

    @retry_on_conflict
    async def revoke(self, key_id: str, *, by: str) -> None:
        stored, _ = await self._load(key_id)
        writes: list[Write] = [Delete(self._table.name, key_id), self._audited(by, "key.revoked", stored.key)]
        await self._changes.commit_ends({key_id: None}, writes)
        log.info("key revoked", key=key_id, principal=stored.key.principal, by=by)

    @retry_on_conflict
    async def expire(self, key_id: str, life: float, *, by: str) -> Key:
        stored, version = await self._load(key_id)
        end = self._clock.moment(life)
        if stored.key.replaced_by and stored.key.expires_at and stored.key.expires_at < end:
            raise WrongState("already_rotated", "A key that has been replaced cannot be extended")
        key = replace(stored.key, expires_at=end)
        noted = self._audited(by, "key.expiry_set", key, expires_at=end)
        await self._changes.commit_ends({key_id: end}, [self._put(replace(stored, key=key), version), noted])
        log.info("key expiry set", key=key_id, principal=key.principal, seconds=life, by=by)
        return key

    @retry_on_conflict
    async def rotate(self, key_id: str, overlap: float, life: float | None, *, by: str) -> MintedKey:
        """The new key lasts as long as the old one was meant to, unless `life` is given."""
        stored, version = await self._load(key_id)
        old, end = stored.key, self._clock.moment(overlap)
        if old.replaced_by is not None:
            raise WrongState("already_rotated", f"The key has been replaced by {old.replaced_by}")
        new, writes = self._new(old.as_principal(), by, life or stored.life)
        old = replace(old, expires_at=min(old.expires_at or end, end), replaced_by=new.id)
        noted = self._audited(by, "key.rotated", old, replaced_by=new.id, expires_at=old.expires_at)
        writes += [self._put(replace(stored, key=old), version), noted]
        await self._changes.commit_ends({key_id: old.expires_at}, writes)
        log.info("key rotated", key=key_id, new_key=new.id, principal=new.principal, by=by)
        return new

    async def _load(self, key_id: str) -> tuple[_KeyRecord, str]:
        stored, version = await self._table.get(key_id)
        if stored is None:
            raise not_found("key")
        return stored, version

    async def _note_use(self, key_id: str, now: datetime) -> None:
        stored, version = await self._table.get(key_id)
        if stored is not None:
            used = replace(stored, key=replace(stored.key, last_used_at=now))
            await self._store.commit([self._put(used, version)])

    def _new(self, principal: Principal, by: str | None, life: float | None) -> tuple[MintedKey, list[Put]]:
        secret = PREFIXES[principal.kind] + secrets.token_hex(24)
        key = Key(
            id=ID_PREFIX + secrets.token_hex(8),
            principal=principal.id,
            kind=principal.kind,
            owner=principal.owner,
            groups=principal.groups,
            roles=principal.roles,
            last_four=secret[-4:],
            created_at=self._clock.moment(),
            created_by=by,
            expires_at=None if life is None else self._clock.moment(life),
            last_used_at=None,
            replaced_by=None,
            personal=principal.personal,
        )
        rights = {name: getattr(key, name) for name in ("kind", "owner", "groups", "roles", "expires_at")}
        noted = self._audited(by or ITSELF, "key.created", key, **rights)
        return MintedKey(**asdict(key), key=secret), [
            self._put(_KeyRecord(key, digest(secret), life), None),
            noted,
        ]

    def _audited(self, by: str, action: str, key: Key, **details: object) -> Put:
        return self._audit.record(by, action, key.id, principal=key.principal, **details)

    def _put(self, stored: _KeyRecord, expect: str | None) -> Put:
        key, names = stored.key, ["all"]
        if key.kind == "user":
            names.append(_of(key.principal))
        if key.personal and key.owner:
            names.append(personal_keys_of(key.owner))
        indexes = dict.fromkeys(names, time_rank(key.created_at.timestamp())) | {
            f"digest:{stored.digest}": ""
        }
        return Put(self._table.name, stored.key.id, msgspec.json.encode(stored), expect, indexes=indexes)


def personal_keys_of(person: str) -> str:
    """The name of an index."""
    return f"personal:{person}"


def _of(user: str) -> str:
    return f"user:{user}"
