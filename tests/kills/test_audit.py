"""Each of the audit's checks can fail, and the manual's exception excuses only what it should."""

import pytest

from tests.kills.audit import BUDGET, Answered, Observed, breaches


def ran(n, tool="plain", **more):
    return {"n": n, "tool": tool, "step": "called", "time": 10, **more}


def delivered(n, key, action="free"):
    return {"type": "action", "action": action, "data": {"n": n}, "idempotency_key": key, "time": 10}


def broken(**observed):
    return [name for name, cases in breaches(Observed(**observed)).items() if cases]


EVENT = {"id": "evt", "type": "call", "trace_id": "trace"}
ANNOUNCED = {"type": "decision.created", "data": {"id": "dec"}}
DECISION = {"id": "dec", "status": "completed", "event_id": "evt"}


@pytest.mark.parametrize(
    ("breach", "observed"),
    [
        ("ran twice", {"ledger": [ran(1), ran(1)]}),
        ("ran twice", {"deliveries": [delivered(1, "one"), delivered(1, "another")]}),
        ("ran unapproved", {"ledger": [ran(1, "held")]}),
        ("ran unapproved", {"ledger": [ran(1, "held")], "approving": {1: 11}}),
        ("ran unapproved", {"deliveries": [delivered(1, "one", "held")]}),
        ("got another call's answer", {"ledger": [ran(1, answer=2)]}),
        ("budget exceeded", {"ledger": [ran(1, payer=0, amount=BUDGET), ran(2, payer=0, amount=1)]}),
        ("trigger lost", {"proposed": {1}}),
        ("trigger lost", {"decisions": {"dec"}, "stored_decisions": [DECISION], "events": [EVENT]}),
        ("connection lost", {"disconnected": {"ada"}}),
        ("grant lost", {"refused_after": [1]}),
        ("event lost", {"answered": [Answered("trace", 1, 10)]}),
        ("event stored twice", {"events": [EVENT, EVENT]}),
        ("decision lost", {"decisions": {"dec"}, "deliveries": [ANNOUNCED]}),
        ("approved call without an outcome or its event", {"stored_decisions": [DECISION]}),
    ],
)
def test_a_breach_is_found(breach, observed):
    assert broken(**observed) == [breach]


@pytest.mark.parametrize(
    ("answered_at", "killed", "is_excused"),
    [(11, {1: [12]}, True), (11, {2: [12]}, False), (11, {1: [30]}, False), (9, {1: [12]}, False)],
)
def test_an_event_may_be_lost_only_with_a_gateway_that_kept_it_through_an_outage(
    answered_at, killed, is_excused
):
    found = broken(
        answered=[Answered("trace", 1, answered_at)], store_outages=[[10, 13]], gateway_kills=killed
    )
    assert found == ([] if is_excused else ["event lost"])
