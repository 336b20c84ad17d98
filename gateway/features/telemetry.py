"""Metrics, traces, and events on standard output."""

import os
from dataclasses import dataclass

import structlog

from gateway.activity.recorder import EventObserver
from gateway.features.core import Core
from gateway.features.feature import Feature
from gateway.protocol.call import Traced, untraced
from gateway.telemetry.event_lines import EventLines
from gateway.telemetry.metrics import Metrics

log = structlog.get_logger()


@dataclass(kw_only=True)
class TelemetryFeature(Feature):
    metrics: Metrics
    observers: list[EventObserver]
    traced: Traced


async def open_telemetry(core: Core) -> TelemetryFeature:
    metrics, observers = Metrics(core.in_flight), list[EventObserver]()
    core.rollbacks.noticed.connect(metrics.rollbacks.inc)
    core.reload_ended.connect(metrics.note_reload)
    if core.settings.activity.stdout:
        lines = EventLines()
        core.stack.push_async_callback(lines.close)
        observers.append(lines.observe)
    return TelemetryFeature(metrics=metrics, observers=[*observers, metrics.observe], traced=_tracing(core))


def _tracing(core: Core) -> Traced:
    if not any(os.environ.get(f"OTEL_EXPORTER_OTLP_{name}") for name in ("ENDPOINT", "TRACES_ENDPOINT")):
        return untraced
    try:
        from gateway.telemetry.tracing import Tracing
    except ImportError:
        log.warning('no traces are sent; that needs an extra: pip install ".[otel]"')
        return untraced
    tracing = Tracing(core.settings.server.name, core.redactor)
    core.stack.push_async_callback(tracing.close)
    return tracing.around
