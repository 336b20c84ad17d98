"""API keys and agent keys. A key is shown once; only its hash is stored."""

import hashlib
import secrets
from collections.abc import Callable
from datetime import datetime, timedelta

import msgspec
import structlog
from msgspec import Struct
from msgspec.structs import asdict, replace

from gateway.auth.grant import BadCredential, Expired
from gateway.auth.identities import Identities
from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.errors import WrongState, not_found
from gateway.base.principal import Kind, Principal, Role
from gateway.base.signals import Signal
from gateway.store.contract import ABSENT, Conflict, Delete, Put, Record, Store, StoreError, Write, time_rank
from gateway.store.retry import retry_on_conflict
from gateway.store.table import Table

log = structlog.get_logger()

PREFIXES: dict[Kind, str] = {"user": "sk-cs-", "agent": "sk-csa-"}
ID_PREFIX = "key_"
FIRST_USER = Principal("admin", roles=("admin", "approver"))
FIRST_AGENT = Principal("agent", kind="agent", owner=FIRST_USER.id)
LAST_USE_PRECISION = timedelta(minutes=1)
MAX_SUCCESSORS = 100  # that are followed from a rotated key
MAX_RECENT_ENDS = 200

_CHANGED = ("gateway", "keys-changed")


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
    last_used_at: datetime | None
    replaced_by: str | None

    def has_expired(self, now: datetime) -> bool:
        return self.expires_at is not None and self.expires_at <= now

    def as_principal(self) -> Principal:
        return Principal(self.principal, self.kind, self.owner, self.groups, self.roles, self.id)


class MintedKey(Key, frozen=True):
    key: str


class FirstKeys(Struct, frozen=True):
    user: str
    agent: str


class _KeyRecord(Struct, frozen=True):
    key: Key
    digest: str
    life: float | None  # as it was minted


class _End(Struct, frozen=True, array_like=True):
    """A change to when a key ends."""

    made_at: float
    expires_at: datetime | None  # None: it is revoked


_Ends = dict[str, _End]  # by key id


def digest(secret: str) -> str:
    """Keys are long and random, so a fast hash is as safe as a slow one."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class Keys:
    def __init__(self, store: Store, clock: Clock, background: Background) -> None:
        self.changes: Signal[[]] = Signal()  # after which what was verified may no longer hold
        self.identities = Identities(store)
        self._store = store
        self._table = Table(store, "keys", _KeyRecord)
        self._clock = clock
        self._background = background
        self._version: str | None = None
        self._recent: _Ends = {}  # as made by any process, in case the store should lose them

    @retry_on_conflict
    async def mint(self, principal: Principal, *, by: str, life: float | None = None) -> MintedKey:
        key, write = self._new(principal, by, life)
        await self._store.commit([*await self.identities.register(principal), write])
        log.info("key created", key=key.id, principal=key.principal, roles=key.roles, by=by)
        return key

    async def mint_first(self) -> FirstKeys | None:
        """Keys for a store that has never had a credential. Only one process gets them."""
        if await self._store.get("gateway", "has-credentials"):
            return None
        user, user_write = self._new(FIRST_USER, None, None)
        agent, agent_write = self._new(FIRST_AGENT, None, None)
        marker = Put("gateway", "has-credentials", b"", expect=ABSENT)
        try:
            if await self._table.count("all"):
                await self._store.commit([marker])
                return None
            await self.identities.enrol(FIRST_USER)
            await self._store.commit(
                [marker, *await self.identities.register(FIRST_AGENT), user_write, agent_write]
            )
        except Conflict:
            return None
        return FirstKeys(user.key, agent.key)

    async def use(self, hashed: str) -> Key:
        found, _ = await self._table.newest(f"digest:{hashed}", 1)
        if not found or self._was_revoked(found[0].key.id):
            raise BadCredential("it is an unknown or revoked key")
        key, now = found[0].key, self._clock.moment()
        if key.has_expired(now):
            raise Expired(f"the key {key.id} has expired")
        if key.last_used_at is None or now - key.last_used_at >= LAST_USE_PRECISION:
            self._background.spawn(self._note_use(key.id, now), expected=(StoreError, Conflict))
        return key

    async def is_revoked(self, key_id: str) -> bool:
        """Once a rotated key has run out, its work is its successor's, and stops when that one is revoked."""
        for _ in range(MAX_SUCCESSORS):
            stored, _version = await self._table.get(key_id)
            if stored is None or self._was_revoked(key_id):
                return True
            if stored.key.replaced_by is None or not stored.key.has_expired(self._clock.moment()):
                break
            key_id = stored.key.replaced_by
        return False

    async def has_expired(self, principal: Principal) -> bool:
        """Whether it came with a key that has run out since."""
        name = principal.credential or ""
        stored = (await self._table.get(name))[0] if name.startswith(ID_PREFIX) else None
        return stored is not None and stored.key.has_expired(self._clock.moment())

    async def poll(self) -> None:
        """Learn of each revocation, rotation or change of expiry that another process has made."""
        record = await self._store.get(*_CHANGED)
        if self._version != (version := record.version if record else ABSENT):
            self._version, self._recent = version, _latest(self._recent, _ends_in(record))
            self.changes.send()

    @retry_on_conflict
    async def restore_ends(self) -> None:
        """Make the recent changes again, where the store no longer has them."""
        for key_id, end in [(key_id, each.expires_at) for key_id, each in self._recent.items()]:
            stored, version = await self._table.get(key_id)
            if stored is None:
                continue
            if end is None:
                await self._change(key_id, None, Delete(self._table.name, key_id))
            elif stored.key.expires_at is None or end < stored.key.expires_at:
                await self._change(
                    key_id, end, self._put(replace(stored, key=replace(stored.key, expires_at=end)), version)
                )
            else:
                continue
            log.warning("the store had lost a key's revocation or expiry; it is back in force", key=key_id)

    async def newest(
        self, limit: int, after: str | None, keep: Callable[[Key], bool]
    ) -> tuple[list[Key], str | None]:
        found, position = await self._table.newest("all", limit, after, lambda stored: keep(stored.key))
        return [stored.key for stored in found], position

    @retry_on_conflict
    async def revoke(self, key_id: str, *, by: str) -> None:
        stored, _ = await self._load(key_id)
        await self._change(key_id, None, Delete(self._table.name, key_id))
        log.info("key revoked", key=key_id, principal=stored.key.principal, by=by)

    @retry_on_conflict
    async def expire(self, key_id: str, life: float, *, by: str) -> Key:
        stored, version = await self._load(key_id)
        end = self._clock.moment(life)
        if stored.key.replaced_by and stored.key.expires_at and stored.key.expires_at < end:
            raise WrongState("already_rotated", "A key that has been replaced cannot be extended")
        key = replace(stored.key, expires_at=end)
        await self._change(key_id, end, self._put(replace(stored, key=key), version))
        log.info("key expiry set", key=key_id, principal=key.principal, seconds=life, by=by)
        return key

    @retry_on_conflict
    async def rotate(self, key_id: str, overlap: float, life: float | None, *, by: str) -> MintedKey:
        """The new key lasts as long as the old one was meant to, unless `life` is given."""
        stored, version = await self._load(key_id)
        old, end = stored.key, self._clock.moment(overlap)
        if old.replaced_by is not None:
            raise WrongState("already_rotated", f"The key has been replaced by {old.replaced_by}")
        new, write = self._new(old.as_principal(), by, life or stored.life)
        old = replace(old, expires_at=min(old.expires_at or end, end), replaced_by=new.id)
        await self._change(key_id, old.expires_at, self._put(replace(stored, key=old), version), write)
        log.info("key rotated", key=key_id, new_key=new.id, principal=new.principal, by=by)
        return new

    def _was_revoked(self, key_id: str) -> bool:
        return key_id in self._recent and self._recent[key_id].expires_at is None

    async def _load(self, key_id: str) -> tuple[_KeyRecord, str]:
        stored, version = await self._table.get(key_id)
        if stored is None:
            raise not_found("key")
        return stored, version

    async def _change(self, key_id: str, end: datetime | None, *writes: Write) -> None:
        record = await self._store.get(*_CHANGED)
        ends = _latest(_ends_in(record), self._recent)
        earlier = ends[key_id].made_at if key_id in ends else 0  # perhaps by a clock that is ahead
        ends = _latest(ends, {key_id: _End(max(self._clock.now(), earlier + 0.001), end)})
        noted = Put(*_CHANGED, msgspec.json.encode(ends), record.version if record else ABSENT)
        await self._store.commit([*writes, noted])
        self._recent = _latest(self._recent, ends)
        self.changes.send()

    async def _note_use(self, key_id: str, now: datetime) -> None:
        stored, version = await self._table.get(key_id)
        if stored is not None:
            used = replace(stored, key=replace(stored.key, last_used_at=now))
            await self._store.commit([self._put(used, version)])

    def _new(self, principal: Principal, by: str | None, life: float | None) -> tuple[MintedKey, Put]:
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
        )
        return MintedKey(**asdict(key), key=secret), self._put(_KeyRecord(key, digest(secret), life), None)

    def _put(self, stored: _KeyRecord, expect: str | None) -> Put:
        indexes = {"all": time_rank(stored.key.created_at.timestamp()), f"digest:{stored.digest}": ""}
        return Put(self._table.name, stored.key.id, msgspec.json.encode(stored), expect, indexes=indexes)


def _ends_in(record: Record | None) -> _Ends:
    return msgspec.json.decode(record.value, type=_Ends) if record and record.value else {}


def _latest(known: _Ends, news: _Ends) -> _Ends:
    """By when each change was made, since news can come from a store that has gone back."""
    ends = dict(sorted([*known.items(), *news.items()], key=lambda item: item[1].made_at))
    return dict(sorted(ends.items(), key=lambda item: item[1].made_at)[-MAX_RECENT_ENDS:])
