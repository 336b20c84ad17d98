"""The activity event."""

import random
import re
from datetime import datetime
from typing import Literal

from msgspec import Raw, Struct
from msgspec.json import Decoder
from msgspec.structs import replace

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
Ran = Literal["yes", "no", "maybe"]


class Facts(Struct, omit_defaults=True):
    """What else policy knew of the call, so that another policy can be tried on it."""

    kind: Kind = "user"
    owner: str | None = None
    groups: tuple[str, ...] = ()
    roles: tuple[Role, ...] = ()
    personal: bool = False
    owner_roles: tuple[Role, ...] = ()
    read_only: bool = False
    destructive: bool = True
    idempotent: bool = False
    open_world: bool = True
    labels: tuple[str, ...] = ()  # if they were looked up
    confirm: bool = False  # the verdict was `confirm`


class Finding(Struct, frozen=True):
    """What one guard did to a call. It never has the text."""

    guard: str
    check: str  # arguments or results
    action: str  # mask, cut, replace, block or flag
    finds: dict[str, int]


class Shadow(Struct, frozen=True):
    """What a rule that decides nothing would have done."""

    rule: str
    effect: str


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
    owner: str | None = None  # of the principal, if that is an agent
    code: str | None = None  # the outcome code, if the gateway stopped the call
    error: str | None = None  # why it failed; masked, and cut short
    ran: Ran | None = None  # None if only its decision can say
    guards: tuple[Finding, ...] = ()
    shadow: tuple[Shadow, ...] = ()
    # A held call has several events. The request that left it waiting and its execution both have the time
    # of its decision. Every other request for it is a follow-up.
    held_at: datetime | None = None
    follow_up: bool = False


class Settlement(Struct, kw_only=True):
    """That a held call has ended without running. It is in the log for the counts only, and is no event."""

    type: Literal["settlement"] = "settlement"
    principal: str
    owner: str | None
    upstream: str | None
    tool: str
    rule: str
    outcome: Outcome
    held_at: datetime | None
    shadow: tuple[Shadow, ...] = ()


decode_event = Decoder(Event).decode


def new_id(now: float) -> str:
    """It starts with the millisecond, so that the event can be found with no index of ids."""
    return f"evt_{int(now * 1000):011x}{random.getrandbits(52):013x}"


def time_in(event_id: str) -> float | None:
    match = re.fullmatch(r"evt_([0-9a-f]{11})[0-9a-f]{13}", event_id)
    return int(match[1], 16) / 1000 if match else None


def without_arguments(event: Event) -> Event:
    """With their size instead."""
    return replace(event, arguments=Raw(b'"[%d bytes]"' % len(event.arguments)))
