"""The configured upstreams: started, replaced when their settings change, and closed."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from gateway.base.background import Background
from gateway.base.principal import Principal
from gateway.base.signals import Signal
from gateway.protocol.call import GATEWAY
from gateway.protocol.endpoint import Endpoint
from gateway.settings.upstream import UpstreamSettings
from gateway.upstream.connectable import ConnectableUpstream
from gateway.upstream.context import UpstreamContext
from gateway.upstream.lists.pinning import PinsChanged
from gateway.upstream.network import own_proxies, tls_context
from gateway.upstream.notifier import Notice, list_changed
from gateway.upstream.retiring import Retiring
from gateway.upstream.server import Upstream

Wanted = Mapping[str, UpstreamSettings]


class UpstreamRegistry:
    def __init__(self, shared: UpstreamContext) -> None:
        self.by_name: dict[str, Upstream] = {}  # in the order of the configuration
        self.changed: Signal[[]] = Signal()
        self._shared = shared
        self._retiring, self._waits = Retiring(), Background()

    @property
    def running(self) -> list[Upstream]:
        return [*self.by_name.values(), *self._retiring.upstreams]

    def serving(self, endpoint: Endpoint) -> list[Upstream]:
        names = self.by_name if endpoint.upstreams is None else endpoint.upstreams
        return [self.by_name[name] for name in names if name in self.by_name]

    def start(self) -> None:
        for upstream in self.by_name.values():
            upstream.start()

    @staticmethod
    def check(wanted: Wanted) -> None:
        """Raises what `use` would. It reads files."""
        for name, settings in wanted.items():
            tls_context(name, settings)
            own_proxies(settings)

    def use(self, wanted: Wanted) -> list[Upstream]:
        """Returns the new ones, to be started. One keeps its sessions unless its settings require others."""
        before = dict(self.by_name)
        kept = {
            name: old
            for name, old in before.items()
            if name in wanted and old.settings.shares_sessions_with(wanted[name])
        }
        for name, old in kept.items():
            if repr(old.settings) != repr(wanted[name]):  # the order of overrides counts
                old.use(wanted[name])
        new = {name: self._upstream(name, wanted[name]) for name in wanted if name not in kept}
        self.by_name = {name: kept.get(name) or new[name] for name in wanted}
        self.changed.send()
        for name in before.keys() - kept.keys():
            self._retiring.add(before[name], new.get(name))
        return list(new.values())

    def pins_changed(self, change: PinsChanged) -> None:
        if (upstream := self.by_name.get(change.upstream)) is None:
            return
        # A running child keeps its version, and two of them would each report the other's as a change.
        upstream.definitions.acceptances += change.accepted and not upstream.dialer.spawns
        upstream.pins_changed(change)
        if change.accepted and upstream.definitions.is_enforced and change.kind != "instructions":
            self._shared.announce(Notice(upstream.name, list_changed(f"{change.kind}s")))

    def announce_change(self, earlier: list[Upstream]) -> None:
        """Tell every client to read its lists again, once the new upstreams have had time to answer."""

        async def announce() -> None:
            upstreams = [*earlier, *self.by_name.values()]
            for upstream in upstreams:
                await upstream.health.settled()
            offered = {"tools"}.union(*(upstream.possible_features(GATEWAY) for upstream in upstreams))
            for feature in sorted(offered & {"tools", "prompts", "resources"}):
                self._shared.announce(Notice(None, list_changed(feature)))

        self._waits.spawn(announce())

    async def cancel_suspended(self, is_withdrawn: Callable[[Principal], Awaitable[bool]]) -> None:
        for upstream in self.running:
            await upstream.cancel_suspended(is_withdrawn)

    async def close(self) -> None:
        await self._waits.close()
        await asyncio.gather(self._retiring.close(), *(each.close() for each in self.by_name.values()))

    def _upstream(self, name: str, settings: UpstreamSettings) -> Upstream:
        return (ConnectableUpstream if settings.connect else Upstream)(name, settings, self._shared)
