"""Holds what happened against each guarantee. There is no I/O here."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.auth.oauth_server.tokens import GRACE_SECONDS

BUDGET = 20
CATCH_UP_SECONDS = 2.0  # after the store is back, for a gateway to store the events that have waited


class Answered(NamedTuple):
    trace: str
    port: int
    time: float


@dataclass
class Observed:
    # By the clients.
    answered: list = field(default_factory=list)
    decisions: set = field(default_factory=set)  # of which an agent has a receipt
    approving: dict = field(default_factory=dict)  # when the first approval of each number was sent
    proposed: set = field(default_factory=set)  # the numbers whose trigger was promised
    disconnected: set = field(default_factory=set)
    refused_after: list = field(
        default_factory=list
    )  # seconds from the first try of a refresh to its refusal
    counts: Counter = field(default_factory=Counter)
    # By the upstreams and the webhook's handler.
    ledger: list = field(default_factory=list)
    deliveries: list = field(default_factory=list)
    # In the store, at the end.
    events: list = field(default_factory=list)
    stored_decisions: list = field(default_factory=list)
    # The kills.
    store_outages: list = field(default_factory=list)
    gateway_kills: dict = field(default_factory=dict)  # times, by port


def breaches(seen):
    """For each guarantee, the cases that break it."""
    steps = Counter((line["n"], line["step"]) for line in seen.ledger)
    actions = [each for each in seen.deliveries if each["type"] == "action"]
    keys, spent = defaultdict(set), Counter()
    for each in actions:
        keys[each["data"]["n"]].add(each["idempotency_key"])
    for line in seen.ledger:
        spent[line.get("payer")] += line.get("amount", 0)
    held = [(line["n"], line["time"]) for line in seen.ledger if line["tool"].startswith("held")]
    held += [(each["data"]["n"], each["time"]) for each in actions if each["action"] == "held"]
    announced = {each["data"]["id"] for each in seen.deliveries if each["type"] == "decision.created"}
    events = Counter(event["trace_id"] for event in seen.events if event["type"] == "call")
    event_ids = {event["id"] for event in seen.events}
    return {
        "ran twice": [step for step, count in steps.items() if count > 1]
        + [n for n in keys if len(keys[n]) > 1],
        "ran unapproved": [n for n, time in held if time < seen.approving.get(n, float("inf"))],
        "got another call's answer": [
            line for line in seen.ledger if line.get("answer") not in (None, line["n"])
        ],
        "budget exceeded": [payer for payer, amount in spent.items() if amount > BUDGET],
        "trigger lost": [*seen.proposed - keys.keys(), *seen.decisions - announced],
        "connection lost": sorted(seen.disconnected),
        "grant lost": [seconds for seconds in seen.refused_after if seconds < GRACE_SECONDS],
        "event lost": [each for each in without_event(seen) if not waited_in_memory(each, seen)],
        "event stored twice": [trace for trace, count in events.items() if trace and count > 1],
        "decision lost": sorted(seen.decisions - {each["id"] for each in seen.stored_decisions}),
        "approved call without an outcome or its event": [
            each["id"]
            for each in seen.stored_decisions
            if each["status"] == "running"
            or (
                each["status"] in ("completed", "failed", "outcome_unknown")
                and each["event_id"] not in event_ids
            )
        ],
    }


def without_event(seen):
    recorded = {event["trace_id"] for event in seen.events if event["type"] == "call"}
    return [each for each in seen.answered if each.trace not in recorded]


def waited_in_memory(answered, seen):
    """The manual's exception: the store was down, and the gateway did not outlive that."""
    return any(
        down <= answered.time <= up + CATCH_UP_SECONDS
        and down <= kill <= _last_up(up, seen) + CATCH_UP_SECONDS
        for down, up in seen.store_outages
        for kill in seen.gateway_kills.get(answered.port, ())
    )


def _last_up(up, seen):
    """Outages that follow closely count as one."""
    for later_down, later_up in seen.store_outages:
        if up <= later_down <= up + CATCH_UP_SECONDS:
            up = later_up
    return up


def coverage(seen):
    """A run in which any of these is zero has shown nothing about it."""
    return {
        "answered calls": len(seen.answered),
        "questions answered": sum(line.get("answer") is not None for line in seen.ledger),
        "approved calls run": sum(
            line["tool"].startswith("held") and line["step"] == "called" for line in seen.ledger
        ),
        "payments": sum("amount" in line for line in seen.ledger),
        "triggers promised": len(seen.proposed) + len(seen.decisions),
        **seen.counts,
    }


def exceptions(seen):
    """What the manual allows."""
    return {
        "events that waited for the store in a gateway that was killed": sum(
            waited_in_memory(each, seen) for each in without_event(seen)
        ),
        "grants whose refresh could not be repeated in time": sum(
            s >= GRACE_SECONDS for s in seen.refused_after
        ),
    }
