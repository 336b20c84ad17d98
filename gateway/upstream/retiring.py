"""Upstreams that take no new calls, and are closed once their running ones have ended."""

import asyncio

from gateway.base.background import Background
from gateway.upstream.server import Upstream


class Retiring:
    def __init__(self) -> None:
        self.upstreams: set[Upstream] = set()
        self._waits, self._closings = Background(), Background()

    def add(self, upstream: Upstream, successor: Upstream | None) -> None:
        self.upstreams.add(upstream)
        upstream.retire(successor)
        self._waits.spawn(self._close_when_idle(upstream))

    async def close(self) -> None:
        await self._waits.close()
        await asyncio.gather(self._closings.finish(), *(upstream.close() for upstream in self.upstreams))

    async def _close_when_idle(self, upstream: Upstream) -> None:
        await upstream.finish_calls()
        self.upstreams.remove(upstream)
        self._closings.spawn(upstream.close())
