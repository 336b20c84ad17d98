"""Decisions in the store. Each change is one commit under a version check, with all that it causes."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from weakref import WeakValueDictionary

from msgspec.structs import replace

from gateway.approvals.decision import Case, Decision, Ending
from gateway.approvals.feed import Feed
from gateway.approvals.results import Endings
from gateway.base.clock import Clock
from gateway.protocol.errors import Refusal
from gateway.protocol.fields import encode
from gateway.settings.model import Approvals
from gateway.store.contract import ABSENT, Conflict, Put, Schedule, Store, Unschedule, Write, time_rank
from gateway.store.table import Table, index

QUEUE = "decisions"
# How often a running call's process is checked for life.
RUN_CHECK_SECONDS = 2.0
TURN_SECONDS = 86400.0

Revised = tuple[Case, Sequence[Write]]
# Sees each change before it is committed, from the case as it was (None if new), and may add to it.
Observer = Callable[[Case | None, Case], Awaitable[Revised]]


class Ledger:
    def __init__(
        self, settings: Approvals, retention: float, endings: Endings, store: Store, feed: Feed, clock: Clock
    ) -> None:
        self.settings = settings
        self.observers: list[Observer] = []
        self.on_commit: Callable[[Sequence[Write]], None] = lambda _: None
        self.cases = Table(store, "decisions", Case)
        self.endings = endings
        self._retention = max(retention, endings.life)
        self._store = store
        self._feed = feed
        self._clock = clock
        self._openers: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def get(self, decision_id: str) -> Case | None:
        return await self.change(decision_id, lambda case: (case, ()))

    async def change(self, decision_id: str, revise: Callable[[Case], Revised]) -> Case | None:
        """`revise` may be called again, if another change comes first. Expiry always does."""
        while True:
            case, version = await self.cases.get(decision_id)
            if case is None:
                return None
            with suppress(Conflict):
                if self.has_lapsed(case):
                    await self._commit(case, (case.after("expire"), ()), version)
                    continue
                revised = revise(case)
                return case if revised[0] is case else await self._commit(case, revised, version)

    async def attachable(self, binding: str) -> Case | None:
        """The decision that an identical call belongs to."""
        found, _ = await self.cases.newest(f"binding:{binding}", 1)
        if not found or self.has_lapsed(case := found[0]):
            return None
        fresh = case.sent_at is None or self._clock.now() < case.sent_at + self.settings.dedupe
        young = self._clock.now() < case.decision.expires_at.timestamp() + self.endings.life / 2
        return case if case.decision.is_open or (fresh and young) else None

    async def open(self, new: Case) -> Case:
        """The new case, or the one that an identical call has opened meanwhile."""
        principal = new.decision.principal
        async with self._openers.setdefault(principal, asyncio.Lock()):
            while True:
                # Every opening rewrites this record, so that two cannot both find themselves the first.
                turn = await self._store.get("decision-turns", principal)
                if existing := await self.attachable(new.binding):
                    return existing
                if await self.cases.count(index("pending_approval", principal)) >= self.settings.max_pending:
                    cause = f"You already have {self.settings.max_pending} calls waiting for approval"
                    advice = "This one has not run. Wait for those, or withdraw some with action__cancel."
                    raise Refusal("rate_limited", cause, advice, rule=new.decision.rule)
                expect, expires = turn.version if turn else ABSENT, self._clock.now() + TURN_SECONDS
                with suppress(Conflict):
                    return await self._commit(
                        None, (new, [Put("decision-turns", principal, b"", expect, expires)]), ABSENT
                    )

    async def mark_sent(self, decision: Decision, ending: Ending | None) -> None:
        now, writes = self._clock.now(), self.endings.once_sent(decision, ending)
        await self.change(
            decision.id, lambda case: (case if case.sent_at else replace(case, sent_at=now), writes)
        )

    def has_lapsed(self, case: Case) -> bool:
        decision = case.decision
        return (
            decision.is_open and decision.status != "running" and decision.expires_at <= self._clock.moment()
        )

    async def _commit(self, before: Case | None, revised: Revised, version: str) -> Case:
        case, writes = revised[0], list(revised[1])
        for observer in self.observers if before is None or case.decision != before.decision else ():
            case, more = await observer(before, case)
            writes += more
        decision, now = case.decision, self._clock.now()
        names = [
            index(status, who) for status in (None, decision.status) for who in (None, decision.principal)
        ]
        names += [index("open", decision.principal)] * decision.is_open
        # After these, an identical call starts afresh: it has no result, and nobody decided against it.
        if decision.status not in ("expired", "cancelled") and not (
            decision.status == "failed" and decision.note
        ):
            names.append(f"binding:{case.binding}")
        due = now + RUN_CHECK_SECONDS if decision.status == "running" else decision.expires_at.timestamp()
        record = Put(
            self.cases.name,
            decision.id,
            encode(case),
            version,
            None if decision.is_open else now + self._retention,
            dict.fromkeys(names, time_rank(decision.created_at.timestamp())),
        )
        job = Schedule(QUEUE, decision.id, due) if decision.is_open else Unschedule(QUEUE, decision.id)
        await self._store.commit([record, job, *writes])
        self.on_commit(writes)
        if before is None or case.decision != before.decision:
            await self._feed.publish(decision, created=before is None)
        return case
