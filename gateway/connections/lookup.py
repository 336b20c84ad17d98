"""Finds the accounts of one upstream, so that most calls need no read of the store."""

from cachetools import LRUCache
from msgspec import Struct

from gateway.base.signals import Signal
from gateway.connections.credentials import AccountContext, AccountCredentials
from gateway.connections.store import AccountChange
from gateway.settings.upstream import UpstreamSettings
from gateway.store.contract import StoreError

MAX_CACHED = 10_000
# Every process is told of a change at once. This is for a message that is lost.
FRESH_SECONDS = 5.0


class _Found(Struct):
    credentials: AccountCredentials | None
    fresh_until: float
    has_expired: bool


class AccountLookup:
    def __init__(self, context: AccountContext, upstream: str, settings: UpstreamSettings) -> None:
        self.changed: Signal[[str, str | None]] = Signal()
        self._context = context
        self._upstream = upstream
        self._settings = settings
        self._found: LRUCache[str, _Found] = LRUCache(MAX_CACHED)
        context.accounts.changed.connect(self._changed)

    def close(self) -> None:
        self._context.accounts.changed.disconnect(self._changed)
        for found in self._found.values():
            if found.credentials is not None:
                found.credentials.stop_refreshing()

    async def find(self, holder: str) -> AccountCredentials | None:
        found = self._found.get(holder)
        if found is None or self._context.clock.now() >= found.fresh_until:
            try:
                found = await self._read(holder)
            except StoreError:  # what is cached still holds, since nobody can disconnect meanwhile
                if found is None:
                    raise
        return None if found.credentials is None or found.credentials.has_ended else found.credentials

    def has_expired(self, holder: str) -> bool:
        return (found := self._found.get(holder)) is not None and found.has_expired

    async def _read(self, holder: str) -> _Found:
        accounts, changes = self._context.accounts, -1
        while changes != self.changed.count:
            changes = self.changed.count
            account = await accounts.get(self._upstream, holder, even_if_void=True)
        account = account if account and accounts.fits(account, self._settings) else None
        if has_expired := account is not None and account.sealed is None:
            account = None
        earlier = self._found.get(holder)
        credentials = earlier.credentials if earlier else None
        is_same = (credentials.id if credentials else None) == (account.id if account else None)
        if credentials is not None:
            credentials.use(account if is_same else None)
        if not is_same:
            credentials = AccountCredentials(account, self._settings, self._context) if account else None
        found = self._found[holder] = _Found(
            credentials, self._context.clock.now() + FRESH_SECONDS, has_expired
        )
        if earlier is not None and not is_same:
            self.changed.send(holder, account.id if account else None)
        return found

    def _changed(self, change: AccountChange) -> None:
        if change.upstream != self._upstream:
            return
        credentials = found.credentials if (found := self._found.get(change.holder)) else None
        if credentials is None or credentials.id != change.account:
            self._found.pop(change.holder, None)
            if credentials is not None:
                credentials.use(None)
        self.changed.send(change.holder, change.account)
