"""Notices, records and accepts changes to what upstreams define."""

from collections.abc import Sequence
from dataclasses import dataclass

from gateway.catalog.pins.changes import Consequences, ToolChanges
from gateway.catalog.pins.store import PinStore
from gateway.features.core import Core
from gateway.features.feature import Feature
from gateway.features.telemetry import TelemetryFeature
from gateway.telemetry.metrics import Gauge


@dataclass(kw_only=True)
class PinsFeature(Feature):
    store: PinStore
    changes: ToolChanges


async def open_pins(
    core: Core, telemetry: TelemetryFeature, consequences: Sequence[Consequences]
) -> PinsFeature:
    changes = ToolChanges(core.settings.activity.retention, core.store, core.clock)
    pins = PinStore(
        changes, consequences, core.settings.server.base_url, core.audit, core.relay, core.store, core.clock
    )
    pins.recorded.connect(
        lambda change: telemetry.metrics.tool_changes.labels(change.upstream, change.kind).inc()
    )
    return PinsFeature(
        gauges=[
            Gauge(
                "mcp_gateway_pending_tool_changes",
                "Changes that no admin has accepted.",
                changes.count_pending,
            )
        ],
        store=pins,
        changes=changes,
    )
