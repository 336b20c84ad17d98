"""The activity event, and how it is found again."""

from datetime import datetime
from typing import Literal

from msgspec import Raw, Struct

from gateway.base.principal import Kind, Role

LOG = "activity"

Outcome = Literal[
    "ok",
    "tool_error",
    "input_required",
    "task",
    "denied",
    "pending_approval",
    "rate_limited",
    "cancelled",
    "upstream_error",
    "invalid",
]


class Facts(Struct, omit_defaults=True):
    """What else policy knew of the call, so that another policy can be tried on it."""

    kind: Kind = "user"
    owner: str | None = None
    groups: tuple[str, ...] = ()
    roles: tuple[Role, ...] = ()
    read_only: bool = False
    destructive: bool = True
    idempotent: bool = False
    open_world: bool = True


class Event(Struct, kw_only=True):
    id: str
    type: Literal["call", "execution"] = "call"
    time: datetime  # when the call ended
    principal: str
    credential: str | None
    upstream: str | None
    tool: str | None  # `<upstream>__<original name>`; the name as sent, if it led nowhere
    outcome: Outcome
    rule: str | None = None
    decision_id: str | None = None
    decided_by: str | None = None
    duration_ms: float
    protocol_version: str
    request_bytes: int
    response_bytes: int
    trace_id: str | None
    arguments: Raw
    facts: Facts | None = None


def tags(*, principal: str | None, tool: str | None, outcome: str | None) -> tuple[str, ...]:
    """The log's tags for these values, likely rarest first."""
    found = []
    if tool is not None:
        found.append(f"tool:{tool}".replace("\0", " "))
    if principal is not None:
        found.append(f"principal:{principal}")
    if outcome is not None:
        found.insert(len(found) if outcome == "ok" else 0, f"outcome:{outcome}")
    return tuple(found)
