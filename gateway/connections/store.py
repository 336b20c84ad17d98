"""Keeps connected accounts, with their tokens encrypted, and tells every process when one comes or goes."""

from collections.abc import Callable

import msgspec
from cachetools import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from gateway.audit.log import ITSELF, AuditLog
from gateway.auth.disabling import Disabling
from gateway.base.sealing import Fingerprints, Sealer
from gateway.base.signals import Signal
from gateway.cluster.relay import Relay, Serving
from gateway.connections.account import ConnectedAccount, Method, Secrets
from gateway.settings.upstream import UpstreamSettings
from gateway.store.contract import EVEN_IF_FULL, Delete, Put, Store, Write
from gateway.store.retry import retry_on_conflict
from gateway.store.table import Table
from gateway.upstream.auth.accounts import EVERYONE

FOREVER_SECONDS = 100 * 365 * 86400.0
MAX_REMEMBERED_ENDS = 1000
_TOPIC = "connection changed"


class AccountChange(Struct, frozen=True):
    upstream: str
    holder: str
    account: str | None  # the id of the one that the holder now has
    ended: str | None  # and of the one that they had


class AccountStore:
    def __init__(
        self,
        store: Store,
        relay: Relay,
        sealer: Sealer,
        fingerprints: Fingerprints,
        disabling: Disabling,
        audit: AuditLog,
    ) -> None:
        self.records = Table(store, "connections", ConnectedAccount)
        self.changed: Signal[[AccountChange]] = Signal()
        self._store = store
        self._relay = relay
        self._sealer = sealer
        self._fingerprints = fingerprints
        self._disabling = disabling
        self._audit = audit
        self._ended: LRUCache[str, AccountChange] = LRUCache(
            MAX_REMEMBERED_ENDS
        )  # in case the store loses that
        relay.serve(_TOPIC, AccountChange, self._changed_elsewhere)

    def binding(self, settings: UpstreamSettings, method: Method) -> str | None:
        """None if the upstream is not connected in that way."""
        connect = settings.connect
        if connect and connect.oauth and method == "oauth":
            client = connect.oauth.client_id, connect.oauth.issuer, connect.oauth.token_url
            return self._fingerprints.of((settings.token_recipient, client))
        if connect and connect.token and method == "token":
            return self._fingerprints.of(settings.token_recipient)
        return None

    def fits(self, account: ConnectedAccount, settings: UpstreamSettings | None) -> bool:
        """Whether it was made for the upstream as that is now."""
        if settings is None or settings.connect is None:
            return False
        is_shared = settings.connect.by == "admin"
        return is_shared == (account.holder == EVERYONE) and account.binding == self.binding(
            settings, account.method
        )

    def is_void(self, account: ConnectedAccount) -> bool:
        """It is only waiting to be removed."""
        return account.id in self._ended or account.generation < self._disabling.generation(account.holder)

    async def get(self, upstream: str, holder: str, *, even_if_void: bool = False) -> ConnectedAccount | None:
        account, _ = await self.records.get(_key(upstream, holder))
        return None if account is None or (self.is_void(account) and not even_if_void) else account

    def with_secrets(self, account: ConnectedAccount, secrets: Secrets) -> ConnectedAccount:
        sealed = self._sealer.seal(msgspec.json.encode(secrets).decode(), _purpose(account), FOREVER_SECONDS)
        return replace(account, sealed=sealed, refreshable=secrets.refresh_token is not None)

    def secrets_of(self, account: ConnectedAccount) -> Secrets | None:
        opened = self._sealer.open(account.sealed or "", _purpose(account))
        return msgspec.json.decode(opened, type=Secrets) if opened else None

    @retry_on_conflict
    async def add(self, account: ConnectedAccount) -> None:
        """In place of any that its holder had. That one's tokens are not revoked, since a provider may have
        given both under one grant."""
        earlier, version = await self.records.get(_key(account.upstream, account.holder))
        details = {"method": account.method, "issuer": account.issuer, "scopes": account.scopes}
        record = self._audited(account.connected_by, "connection.created", account, **details)
        await self._store.commit([self._put(account, version), record])
        await self._announce(
            AccountChange(account.upstream, account.holder, account.id, earlier.id if earlier else None)
        )

    @retry_on_conflict
    async def update(
        self,
        account: ConnectedAccount,
        change: Callable[[ConnectedAccount], ConnectedAccount],
        *,
        even_if_expired: bool = False,
    ) -> ConnectedAccount | None:
        """Changes it as it is now. None if it is gone, or has expired."""
        stored, version = await self.records.get(_key(account.upstream, account.holder))
        if stored is None or stored.id != account.id or stored.id in self._ended:
            return None
        if stored.sealed is None and not even_if_expired:
            return None
        if (changed := change(stored)) == stored:
            return stored
        if changed.sealed is not None or stored.sealed is None:
            await self._store.commit([self._put(changed, version), EVEN_IF_FULL])
            return changed
        await self._store.commit(
            [self._put(changed, version), self._audited(ITSELF, "connection.expired", stored)]
        )
        await self._announce(AccountChange(account.upstream, account.holder, None, None))
        return None

    @retry_on_conflict
    async def remove(
        self, upstream: str, holder: str, *, by: str, only: str | None = None, **details: object
    ) -> ConnectedAccount | None:
        """Returns the one that this call has removed. `only` is the id that it must have."""
        stored, version = await self.records.get(key := _key(upstream, holder))
        if stored is None or only not in (None, stored.id):
            return None
        record = self._audited(by, "connection.deleted", stored, **details)
        await self._store.commit([Delete(self.records.name, key, version), record])
        await self._announce(AccountChange(upstream, holder, None, stored.id))
        return stored

    async def remove_again(self) -> None:
        """After the store has lost writes."""
        for ended, change in list(self._ended.items()):
            await self.remove(change.upstream, change.holder, by=ITSELF, only=ended, restored=True)

    def _put(self, account: ConnectedAccount, version: str) -> Put:
        indexes = {of_holder(account.holder): "", of_upstream(account.upstream): ""}
        key = _key(account.upstream, account.holder)
        return Put(self.records.name, key, msgspec.json.encode(account), version, None, indexes)

    def _audited(self, actor: str, action: str, account: ConnectedAccount, **details: object) -> Write:
        return self._audit.record(actor, action, account.upstream, principal=account.principal, **details)

    async def _announce(self, change: AccountChange) -> None:
        self._learn(change)
        await self._relay.tell_and_confirm(_TOPIC, change)

    async def _changed_elsewhere(self, change: AccountChange, _serving: Serving) -> None:
        self._learn(change)

    def _learn(self, change: AccountChange) -> None:
        if change.ended is not None:
            self._ended[change.ended] = change
        self.changed.send(change)


def of_holder(holder: str) -> str:
    """The name of an index."""
    return f"holder:{holder}"


def of_upstream(upstream: str) -> str:
    return f"upstream:{upstream}"


def _key(upstream: str, holder: str) -> str:
    return f"{upstream} {holder}"


def _purpose(account: ConnectedAccount) -> tuple[str, ...]:
    return "connection", account.id, account.upstream, account.holder, account.binding, account.issuer or ""
