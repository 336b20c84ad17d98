"""Whatever happens to a decision, in whatever order: it never runs unapproved, and never twice."""

import asyncio
import random
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from typing import get_args

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from msgspec import Raw

from gateway.approvals.decision import Decision, DecisionRecord, IllegalTransition, Transition, Vote
from gateway.base.principal import Principal
from tests.support.harness import FAY, GUS
from tests.support.wire import receipt_of

NOW = datetime(2026, 1, 1, tzinfo=UTC)


class Table(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        names = dict.fromkeys(("id", "principal", "owner", "upstream", "tool", "rule", "review_url"), "x")
        decision = Decision(**names, arguments=Raw(b"{}"), quorum=2, created_at=NOW, expires_at=NOW)
        self.case, self.steps, self.approvers = DecisionRecord(decision, Principal("x"), ""), [], set()

    @rule(by=st.sampled_from("abc"), verdict=st.sampled_from(["approve"] * 5 + ["deny"]))
    def vote(self, by, verdict):
        with suppress(IllegalTransition):
            self.case = self.case.after_vote(Principal(by), Vote(by, verdict, None, NOW), NOW)
            self.approvers.add(by) if verdict == "approve" else self.steps.append("deny")

    @rule(
        step=st.sampled_from(
            [s for s in get_args(Transition) if s not in ("approve", "deny")] + ["start", "ask", "resume"] * 3
        )
    )
    def step(self, step):
        with suppress(IllegalTransition):
            self.case = self.case.after(step)
            self.steps.append(step)

    @invariant()
    def runs_only_approved_and_once(self):
        sent = self.steps.count("start") - self.steps.count("abort")
        if self.case.decision.status == "running" or "start" in self.steps:
            assert len(self.approvers) >= 2 and self.steps[0] == "start" and sent in (0, 1)
        assert self.steps.count("resume") <= self.steps.count("ask")
        assert not {"deny", "expire", "cancel", "complete", "fail", "lose"} & set(self.steps[:-1])


TestTable = Table.TestCase


async def test_the_same_holds_for_racing_requests_on_two_gateways(serve_with_approval, clock):
    chance = random.Random(2026)
    first = await serve_with_approval(quorum=2, approvals={"dedupe": "30d"})
    gateways = [first, await serve_with_approval(first.server, quorum=2, approvals={"dedupe": "30d"})]
    held = {n: receipt_of(await first.wire("modern").call("up__echo", n=n)) for n in range(1, 31)}

    def act(gateway, n):
        moves = [
            lambda: gateway.decide(held[n], token=FAY),
            lambda: gateway.decide(held[n], token=GUS),
            lambda: gateway.wire("modern").collect(held[n]),
            lambda: gateway.wire("legacy").call("up__echo", n=n),
            lambda: gateway.decide(held[n], "deny"),
            lambda: gateway.wire("modern").call("action__cancel", decision_id=held[n]),
        ]
        return chance.choices(moves, [8, 8, 8, 8, 1, 1])[0]()

    for _ in range(6):
        await asyncio.gather(*(act(chance.choice(gateways), n) for n in held for _ in range(2)))
        clock.advance(800)
    decisions = (await first.get("/v1/decisions"))["items"]
    completed = [item for item in decisions if item["status"] == "completed"]
    assert Counter(run["n"] for run in first.runs()) == {item["arguments"]["n"]: 1 for item in completed}
    assert all([vote["verdict"] for vote in item["votes"]] == ["approve"] * 2 for item in completed)
    assert 5 < len(completed) < 30
