"""An upstream with `connect`. Each connected account gets an Upstream of its own, so that no session,
cookie, process, list or failure is shared. This one only turns away whoever has no account."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from gateway.base.principal import Principal
from gateway.protocol.call import GATEWAY, Caller
from gateway.settings.connect import Connect
from gateway.settings.upstream import UpstreamSettings
from gateway.store.contract import StoreError
from gateway.upstream.account_health import Reachability
from gateway.upstream.adapters.context import ConnectionContext
from gateway.upstream.auth.accounts import EVERYONE, Account, holder_for
from gateway.upstream.context import UpstreamContext
from gateway.upstream.errors import Unavailable, UpstreamError, connection_needed
from gateway.upstream.health import CHECK_SECONDS
from gateway.upstream.lists.listing import ListKind
from gateway.upstream.lists.pinning import PinsChanged
from gateway.upstream.lists.views import Cached, Freshness
from gateway.upstream.notifier import Notice, list_changed
from gateway.upstream.retiring import Retiring
from gateway.upstream.server import Upstream
from gateway.upstream.session_keys import SessionKey

MAX_IN_USE = 5000  # accounts, in one process
LOOK_AGAIN_SECONDS = 1.0


class ConnectableUpstream(Upstream):
    health: Reachability

    def __init__(self, name: str, settings: UpstreamSettings, shared: UpstreamContext) -> None:
        assert settings.connect is not None
        super().__init__(name, settings, shared)
        self.connect: Connect = settings.connect
        self.per_principal = True
        self._shared = shared
        self._accounts = shared.open_accounts(name, settings)
        self._accounts.changed.connect(self._account_changed)
        self._by_holder: dict[str, Upstream] = {}
        self._used_at: dict[str, float] = {}
        self._retiring = Retiring()
        self._is_retired = False
        self._successor: Upstream | None = None

    def _health_of(self, context: ConnectionContext) -> Reachability:
        return Reachability(context, self._router.pool, self._router.probe_connection)

    async def for_caller(self, caller: Caller, *, to_cancel: bool = False) -> Upstream:
        holder = holder_for(self.connect, caller.principal)
        account = await self._accounts.find(holder) if holder else None
        if holder == EVERYONE:
            self.health.shared_account_expired(self._accounts.has_expired(holder))
        if self._successor is not None:
            return await self._successor.for_caller(caller, to_cancel=to_cancel)
        if account is None or (account.is_void and not to_cancel) or self._is_retired:
            return self
        upstream = self._by_holder.get(holder)
        if upstream is None or upstream.account is not account:
            upstream = self._open(account)
        self._used_at[holder] = self._clock.now()
        return upstream

    def as_last_used_by(self, caller: Caller) -> Upstream:
        return self._by_holder.get(holder_for(self.connect, caller.principal), self)

    async def try_account(self, holder: str) -> None:
        """Waits as long as a request would for the server to take or refuse it."""
        if (upstream := await self.for_caller(replace(GATEWAY, principal=Principal(holder)))) is not self:
            await upstream.health.settled()

    def failure_of(self, holder: str) -> UpstreamError | None:
        """Why the account does not work, as far as this process has seen."""
        upstream = self._by_holder.get(holder)
        is_down = upstream is not None and upstream.health.state == "down"
        return upstream.health.unavailable() if upstream and is_down else None

    async def until_connected(self, caller: Caller, instead_of: str | None, seconds: float) -> bool:
        """Whether the caller comes to have an account with another id within that time."""
        deadline, changed = self._clock.now() + seconds, asyncio.Event()

        def wake(*_: object) -> None:
            changed.set()

        self._accounts.changed.connect(wake)
        try:
            while (left := deadline - self._clock.now()) > 0:
                changed.clear()
                account = await self._accounts.find(holder_for(self.connect, caller.principal))
                if account is not None and account.id != instead_of and not account.is_void:
                    return True
                await self._clock.wait(changed, min(left, LOOK_AGAIN_SECONDS))
            return False
        finally:
            self._accounts.changed.disconnect(wake)

    async def listing(self, kind: ListKind, caller: Caller, freshness: Freshness) -> Cached:
        return Cached() if caller is GATEWAY else self._parts.unconnected[kind]

    async def why_unlisted(self, kind: ListKind, caller: Caller) -> Unavailable:
        return connection_needed()

    def _key(self, caller: Caller) -> SessionKey:
        raise connection_needed()

    def start(self) -> None:
        super().start()
        self._supervisor.spawn(self._tend_forever())

    def use(self, settings: UpstreamSettings) -> None:
        super().use(settings)
        for upstream in self._running:
            upstream.use(settings)

    def pins_changed(self, change: PinsChanged) -> None:
        for upstream in self._running:
            upstream.pins_changed(change)

    def leave(self) -> None:
        for upstream in self._by_holder.values():
            upstream.leave()

    def retire(self, successor: Upstream | None) -> None:
        self._is_retired, self._successor = True, successor
        super().retire(successor)
        for upstream in self._by_holder.values():
            upstream.retire(successor)

    async def finish_calls(self) -> None:
        await asyncio.gather(*(each.finish_calls() for each in self._running))

    def cut_off(self) -> None:
        for upstream in self._running:
            upstream.cut_off()

    async def cancel_suspended(self, is_withdrawn: Callable[[Principal], Awaitable[bool]]) -> None:
        for upstream in self._running:
            await upstream.cancel_suspended(is_withdrawn)

    async def close(self) -> None:
        self._is_retired = True
        self._accounts.close()
        await self._supervisor.close()
        await asyncio.gather(self._retiring.close(), *(each.close() for each in self._by_holder.values()))
        await super().close()

    @property
    def _running(self) -> list[Upstream]:
        return [*self._by_holder.values(), *self._retiring.upstreams]

    def _open(self, account: Account) -> Upstream:
        self._release(account.holder)
        if len(self._by_holder) >= MAX_IN_USE:
            self._release(min(self._used_at, key=self._used_at.__getitem__))
        shared = replace(self._shared, announce=partial(self._announce, account.holder))
        upstream = Upstream(self.name, self.settings, shared, self._parts.for_account(account))
        self._by_holder[account.holder] = upstream
        upstream.start()
        return upstream

    def _release(self, holder: str) -> None:
        """Its subscriptions wait here, for the holder's next account."""
        if (upstream := self._by_holder.pop(holder, None)) is not None:
            del self._used_at[holder]
            self._retiring.add(upstream, self)

    def _account_changed(self, holder: str, account_id: str | None) -> None:
        upstream = self._by_holder.get(holder)
        if upstream and upstream.account and upstream.account.id != account_id:
            self._release(holder)
        for feature in ("tools", "prompts", "resources"):
            self._announce(holder, Notice(self.name, list_changed(feature)))

    def _announce(self, holder: str, notice: Notice) -> None:
        self._shared.announce(notice if holder == EVERYONE else replace(notice, holder=holder))

    async def _tend_forever(self) -> None:
        """Keeps the account that all share open, for its health, and lets go of those that are not in use."""
        while True:
            with suppress(StoreError):
                await self.for_caller(GATEWAY)
            await self._clock.sleep(CHECK_SECONDS)
            idle_since = self._clock.now() - self.settings.idle_timeout
            for holder, upstream in list(self._by_holder.items()):
                if upstream.is_unused and self._used_at[holder] < idle_since:
                    self._release(holder)
