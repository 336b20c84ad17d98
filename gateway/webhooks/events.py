"""The events that handlers subscribe to. Each trigger commits together with its cause."""

from msgspec.structs import replace

from gateway.activity.events import Event, without_arguments
from gateway.activity.recorder import Recorder
from gateway.approvals.decision import DecisionRecord
from gateway.catalog.pins.changes import ToolChange
from gateway.protocol.fields import raw
from gateway.store.contract import Write
from gateway.webhooks.handlers import Handlers
from gateway.webhooks.triggers import Triggers

MAX_COPIED_BYTES = 32 << 20  # of one call's arguments, for all handlers together


def call_triggers(triggers: Triggers, handlers: Handlers, event: Event) -> list[Write]:
    # A handler that answers with `trigger__complete` must not set itself off again.
    if "tool_call.completed" not in handlers.subscribers or event.upstream == "trigger":
        return []
    if len(event.arguments) * len(handlers.subscribers["tool_call.completed"]) > MAX_COPIED_BYTES:
        event = without_arguments(event)
    return triggers.announcing(
        "tool_call.completed",
        lambda: event,
        lambda viewer: viewer.is_admin or viewer.id == event.principal,
        principal=event.principal,
        decision_id=event.decision_id,
    )


def change_triggers(triggers: Triggers, change: ToolChange) -> list[Write]:
    return triggers.announcing("tool.changed", lambda: change, lambda viewer: viewer.is_admin, principal=None)


async def decision_triggers(
    triggers: Triggers, recorder: Recorder, before: DecisionRecord | None, record: DecisionRecord
) -> list[Write]:
    held = record.decision
    if before is not None and (
        before.decision.status != "pending_approval" or held.status == "pending_approval"
    ):
        return []
    return triggers.announcing(
        "decision.created" if before is None else "decision.resolved",
        lambda: replace(held, arguments=raw(recorder.redacted(held.tool, held.arguments))),
        held.is_announced_to,
        principal=held.principal,
        decision_id=held.id,
    )
