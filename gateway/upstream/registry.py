"""The life of the configured upstreams: started, replaced when their settings change, and closed."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from gateway.base.background import Background
from gateway.base.principal import Principal
from gateway.catalog.changes import Changes
from gateway.catalog.lists import Catalog
from gateway.protocol.call import GATEWAY
from gateway.settings import upstream as model
from gateway.upstream.server import Shared, Upstream
from gateway.upstream.transports.dialer import check_tls

Wanted = Mapping[str, model.Upstream]


class Roster:
    def __init__(self, catalog: Catalog, changes: Changes, shared: Shared) -> None:
        self._catalog = catalog
        self._changes = changes
        self._shared = shared
        self._retiring: set[Upstream] = set()
        self._waits, self._closings = Background(), Background()

    @property
    def running(self) -> list[Upstream]:
        return [*self._catalog.upstreams.values(), *self._retiring]

    @staticmethod
    def check(wanted: Wanted) -> None:
        """Raises what `use` would. It reads files."""
        for name, settings in wanted.items():
            check_tls(name, settings)

    def use(self, wanted: Wanted) -> list[Upstream]:
        """Returns the new ones, to be started. One whose settings are the same keeps its sessions."""
        before = dict(self._catalog.upstreams)
        kept = {name: old for name, old in before.items() if old.settings == wanted.get(name)}
        new = {name: Upstream(name, wanted[name], self._shared) for name in wanted if name not in kept}
        self._catalog.use([kept.get(name) or new[name] for name in wanted])
        for name in before.keys() - kept.keys():
            self._retiring.add(before[name])
            before[name].retire(new.get(name))
            self._waits.spawn(self._close_when_idle(before[name]))
        return list(new.values())

    def announce_change(self, earlier: list[Upstream]) -> None:
        """Tell every client to read its lists again, once the new upstreams have had time to answer."""

        async def announce() -> None:
            upstreams = [*earlier, *self._catalog.upstreams.values()]
            for upstream in upstreams:
                await upstream.health.settled()
            offered = {"tools"}.union(*(upstream.offer(GATEWAY).features for upstream in upstreams))
            for feature in sorted(offered & {"tools", "prompts", "resources"}):
                self._changes.list_changed(feature, None)

        self._waits.spawn(announce())

    async def cancel_parked(self, is_withdrawn: Callable[[Principal], Awaitable[bool]]) -> None:
        for upstream in self.running:
            await upstream.cancel_parked(is_withdrawn)

    async def close(self) -> None:
        await self._waits.close()
        await asyncio.gather(self._closings.finish(), *(upstream.close() for upstream in self.running))

    async def _close_when_idle(self, upstream: Upstream) -> None:
        await upstream.finish_calls()
        self._retiring.remove(upstream)
        self._closings.spawn(upstream.close())
