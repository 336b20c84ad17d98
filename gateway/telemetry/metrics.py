"""`/metrics`, for Prometheus. No label takes its value from a caller."""

import asyncio
import os
import tempfile
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest, values
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector

from gateway.activity.events import Event
from gateway.auth.open_requests import OpenRequest
from gateway.base.errors import Forbidden
from gateway.base.in_flight import BytesInFlight
from gateway.http.authentication import Authentication
from gateway.protocol.call import GATEWAY
from gateway.store.contract import StoreError
from gateway.upstream.adapters.context import WhenFull
from gateway.upstream.registry import UpstreamRegistry

MAX_SERIES = 5000  # of the call counter; tools beyond it are counted as OTHER
OTHER = "other"
STORE_SECONDS = 7.0  # less than the 10 s after which Prometheus would take the gateway itself for down
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_SHARED = "PROMETHEUS_MULTIPROC_DIR"
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Gauge(NamedTuple):
    """It is read from the store at each scrape."""

    name: str
    help: str
    read: Callable[[], Awaitable[int]]


@contextmanager
def shared_between_workers() -> Iterator[None]:
    """Processes forked within this count in files that each of them can read, and that outlast them."""
    memory = "/dev/shm"  # a mapped file on a full disk would end its process
    with tempfile.TemporaryDirectory(dir=memory if os.access(memory, os.W_OK) else None) as folder:
        os.environ[_SHARED] = folder
        values.ValueClass = values.get_value_class()  # type: ignore[no-untyped-call]
        yield


class _Sampled(list[Metric]):
    def collect(self) -> list[Metric]:
        return self


class Metrics:
    def __init__(self, in_flight: BytesInFlight) -> None:
        self._in_flight = in_flight
        self._registry = CollectorRegistry()
        self._reloaded = True
        self._calls = Counter(
            "mcp_gateway_tool_calls", "Tool calls.", ("upstream", "tool", "outcome"), registry=self._registry
        )
        self._durations = Histogram(
            "mcp_gateway_tool_call_duration_seconds",
            "The time of tool calls that were not held for approval.",
            ("upstream",),
            buckets=_SECONDS,
            registry=self._registry,
        )
        self._full = {
            outcome: Counter(f"mcp_gateway_upstream_{name}", about, ("upstream",), registry=self._registry)
            for outcome, name, about in (
                ("evicted", "evictions", "Sessions and processes that were ended at max_sessions."),
                ("refused", "refusals", "Calls that were refused at max_sessions."),
            )
        }
        self.rollbacks = Counter(
            "mcp_gateway_store_rollbacks", "Times that the store had lost writes.", registry=self._registry
        )
        self.tool_changes = Counter(
            "mcp_gateway_tool_changes",
            "Changes to definitions.",
            ("upstream", "kind"),
            registry=self._registry,
        )
        ProcessCollector(registry=self._registry)
        self._series: dict[tuple[str, str, str], tuple[Counter, Histogram]] = {}

    def observe(self, event: Event, listed: bool) -> None:
        if event.type != "call":
            return
        key = event.upstream or "", event.tool if listed and event.tool else OTHER, event.outcome
        if key not in self._series:
            key = key if len(self._series) < MAX_SERIES else (key[0], OTHER, key[2])
            self._series[key] = self._calls.labels(*key), self._durations.labels(key[0])
        calls, durations = self._series[key]
        calls.inc()
        if event.decision_id is None:
            durations.observe(event.duration_ms / 1000)

    def note_reload(self, has_succeeded: bool) -> None:
        self._reloaded = has_succeeded

    def count_full(self, upstream: str, outcome: WhenFull) -> None:
        self._full[outcome].labels(upstream).inc()

    def route(
        self,
        upstreams: UpstreamRegistry,
        gauges: Sequence[Gauge],
        check_ready: Callable[[], Awaitable[None]],
        authentication: Authentication,
        *,
        public: bool,
    ) -> web.RouteDef:
        async def scrape(_request: web.Request) -> web.Response:
            return await self._scrape(upstreams, gauges, check_ready)

        async def protected(request: web.Request, open_request: OpenRequest) -> web.Response:
            if not open_request.access.principal.oversees:
                raise Forbidden("This needs the admin or auditor role (server.metrics)")
            return await scrape(request)

        return web.get("/metrics", scrape if public else authentication.require_auth(protected))

    async def _scrape(
        self, upstreams: UpstreamRegistry, gauges: Sequence[Gauge], check_ready: Callable[[], Awaitable[None]]
    ) -> web.Response:
        health = GaugeMetricFamily("mcp_gateway_upstream_up", "1 while it answers.", labels=["upstream"])
        for name, upstream in upstreams.by_name.items():
            for counter in self._full.values():  # from zero, or Prometheus would miss the first increase
                counter.labels(name)
            health.add_metric([name], (upstream.as_last_used_by(GATEWAY)).health.state == "healthy")
        stored, is_ready = [], False
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(STORE_SECONDS):
                stored = [GaugeMetricFamily(gauge.name, gauge.help, await gauge.read()) for gauge in gauges]
                await check_ready()
                is_ready = True
        ready = GaugeMetricFamily("mcp_gateway_ready", "1 while /ready answers 200.", is_ready)
        store = GaugeMetricFamily("mcp_gateway_store_up", "1 while it answers.", bool(stored))
        tasks = GaugeMetricFamily(
            "mcp_gateway_tasks", "Coroutines in this process.", len(asyncio.all_tasks())
        )
        held = GaugeMetricFamily("mcp_gateway_bytes_in_flight", "In this process.", self._in_flight.total)
        reloaded = GaugeMetricFamily(
            "mcp_gateway_config_last_reload_successful", "0 while its files are refused.", self._reloaded
        )
        sampled = _Sampled([health, ready, store, tasks, held, reloaded, *stored])
        body = await asyncio.to_thread(self._render, sampled)
        return web.Response(body=body, headers={"Content-Type": _CONTENT_TYPE})

    def _render(self, sampled: _Sampled) -> bytes:
        counted: Any = self._registry
        if folder := os.environ.get(_SHARED):
            counted = MultiProcessCollector(None, folder)  # type: ignore[no-untyped-call]
        return generate_latest(counted) + generate_latest(sampled)
