"""Decisions in the store. Each change is one commit under a version check, with all that it causes."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Literal
from weakref import WeakValueDictionary

from msgspec.structs import replace

from gateway.approvals.decision import ANY_GROUP, CANCELLABLE, Decision, DecisionRecord, Status, StoredResult
from gateway.approvals.feed import DecisionFeed
from gateway.approvals.results import ResultStore
from gateway.base.clock import Clock
from gateway.protocol.errors import Refusal
from gateway.protocol.fields import encode
from gateway.settings.model import ApprovalSettings
from gateway.store.contract import ABSENT, Put, Schedule, Store, Unschedule, Write, time_rank
from gateway.store.probe import takes_small_writes
from gateway.store.retry import retry_on_conflict
from gateway.store.table import Table, index

QUEUE = "decisions"
# How often a running call's process is checked for life.
RUN_CHECK_SECONDS = 2.0
TURN_SECONDS = 86400.0

_ROLLED_BACK = "The gateway's store lost its latest writes, so what became of this call is not known"

State = Status | Literal["tool_error"]  # what decisions are listed by
Revised = tuple[DecisionRecord, Sequence[Write]]
# The writes to commit with a change of a decision: from the record as it was (None if new) to the new one.
Observer = Callable[[DecisionRecord | None, DecisionRecord], Awaitable[Sequence[Write]]]
Save = Callable[[DecisionRecord, Sequence[Write]], Awaitable[DecisionRecord]]
# Is given a change that the observers have seen, and may take it further before it saves it.
Conclude = Callable[[DecisionRecord, Save], Awaitable[DecisionRecord]]


def for_owner(state: State | None, owner: str) -> str:
    """The index of the decisions of a user's agents."""
    return f"{state or 'any'}+{owner}"


def for_approvers(state: State | None, groups: Sequence[str]) -> list[str]:
    """The indexes of the decisions that members of these groups may decide."""
    return [f"{state or 'any'}/{group}" for group in groups]


def _of_personal_agents(person: str) -> str:
    """The index of their undecided calls, which share one bound, since a person can have many agents."""
    return f"personal pending:{person}"


class DecisionStore:
    def __init__(
        self,
        settings: ApprovalSettings,
        retention: float,
        results: ResultStore,
        store: Store,
        feed: DecisionFeed,
        clock: Clock,
        *,
        record_ending: Callable[[DecisionRecord | None, DecisionRecord], Revised],
        observers: Sequence[Observer],
        on_commit: Callable[[Sequence[Write]], None],
    ) -> None:
        self.settings = settings
        self.records = Table(store, "decisions", DecisionRecord)
        self.results = results
        self._record_ending = record_ending
        self._observers = observers
        self._on_commit = on_commit
        self._retention = max(retention, results.life)
        self._store = store
        self._feed = feed
        self._clock = clock
        self._openers: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def get(self, decision_id: str) -> DecisionRecord | None:
        return await self.change(decision_id, lambda record: (record, ()))

    @retry_on_conflict
    async def change(
        self, decision_id: str, revise: Callable[[DecisionRecord], Revised], conclude: Conclude | None = None
    ) -> DecisionRecord | None:
        """`revise` may be called again, if another change comes first. Expiry and a new epoch always do."""
        record, version = await self.records.get(decision_id)
        if record is None:
            return None
        if (ended := await self._ended_by_itself(record)) is not None:
            await self._commit(record, (ended, ()), version)
            return await self.change(decision_id, revise, conclude)
        revised = revise(record)
        return record if revised[0] is record else await self._commit(record, revised, version, conclude)

    async def attachable(self, binding: str) -> DecisionRecord | None:
        """The decision that an identical call belongs to."""
        found, _ = await self.records.newest(f"binding:{binding}", 1)
        if not found or self.has_lapsed(record := found[0]):
            return None
        fresh = record.sent_at is None or self._clock.now() < record.sent_at + self.settings.dedupe
        young = self._clock.now() < record.decision.expires_at.timestamp() + self.results.life / 2
        return record if record.decision.is_open or (fresh and young) else None

    async def open(self, new: DecisionRecord) -> DecisionRecord:
        """The new record, or the one that an identical call has opened meanwhile."""
        async with self._openers.setdefault(new.requester.charged_to, asyncio.Lock()):
            return await self._open(new)

    @retry_on_conflict
    async def _open(self, new: DecisionRecord) -> DecisionRecord:
        principal = new.requester.charged_to
        # Every opening rewrites this record, so that two cannot both find themselves the first.
        turn = await self._store.get("decision-turns", principal)
        if existing := await self.attachable(new.binding):
            return existing
        waiting = (
            _of_personal_agents(principal) if new.requester.personal else index("pending_approval", principal)
        )
        if await self.records.count(waiting) >= self.settings.max_pending:
            cause = f"You already have {self.settings.max_pending} calls waiting for approval"
            advice = "This one has not run. Wait for those, or withdraw some with action__cancel."
            raise Refusal("rate_limited", cause, advice, rule=new.decision.rule)
        expect, expires = turn.version if turn else ABSENT, self._clock.now() + TURN_SECONDS
        return await self._commit(
            None, (new, [Put("decision-turns", principal, b"", expect, expires)]), ABSENT
        )

    async def end_those_of_earlier_epochs(self) -> None:
        epoch = await self.epoch()
        for status in CANCELLABLE if epoch else ():
            async for record in self.records.every(index(status)):
                if record.epoch != epoch:
                    await self.get(record.decision.id)

    async def mark_sent(
        self, decision: Decision, stored: StoredResult | None, *, may_be_unheard: bool
    ) -> None:
        def mark(record: DecisionRecord) -> Revised:
            if record.sent_at is None:
                sent = replace(record, sent_at=self._clock.now(), may_be_unheard=may_be_unheard)
                return sent, self.results.once_sent(decision, stored)
            is_heard_now = record.may_be_unheard and not may_be_unheard
            return replace(record, may_be_unheard=False) if is_heard_now else record, ()

        await self.change(decision.id, mark)

    async def mark_mentioned(self, seen: DecisionRecord) -> bool:
        """False if it has moved on, or another request has mentioned it."""
        is_first = False

        def mention(record: DecisionRecord) -> Revised:
            nonlocal is_first
            is_first = record.needs_mention and record.decision.status == seen.decision.status
            return replace(record, mentioned=record.decision.status) if is_first else record, ()

        return await self.change(seen.decision.id, mention) is not None and is_first

    def has_lapsed(self, record: DecisionRecord) -> bool:
        decision = record.decision
        return (
            decision.is_open and decision.status != "running" and decision.expires_at <= self._clock.moment()
        )

    async def epoch(self) -> str:
        return await self._store.epoch()

    async def takes_small_writes(self) -> bool:
        return await takes_small_writes(self._store)

    async def _ended_by_itself(self, record: DecisionRecord) -> DecisionRecord | None:
        if record.decision.status in CANCELLABLE and record.epoch != await self.epoch():
            return record.after("lose", note=_ROLLED_BACK)
        return record.expired() if self.has_lapsed(record) else None

    async def _commit(
        self, before: DecisionRecord | None, revised: Revised, version: str, conclude: Conclude | None = None
    ) -> DecisionRecord:
        record, ending = self._record_ending(before, revised[0])
        writes = [*revised[1], *ending]
        is_news = before is None or record.decision != before.decision
        for observer in self._observers if is_news else ():
            writes += await observer(before, record)

        async def save(final: DecisionRecord, more: Sequence[Write]) -> DecisionRecord:
            await self._store.commit([*self._writes(final, version), *writes, *more])
            self._on_commit([*writes, *more])
            if is_news:
                await self._feed.publish(final.decision, created=before is None)
            return final

        return await (conclude(record, save) if conclude else save(record, ()))

    def _writes(self, record: DecisionRecord, version: str) -> list[Write]:
        decision, now = record.decision, self._clock.now()
        states: list[State | None] = [None, decision.status]
        if decision.outcome == "tool_error":
            states.append("tool_error")
        names = []
        for state in states:
            names += [index(state), index(state, decision.principal)]
            names += [] if decision.confirmer else for_approvers(state, decision.approvers or [ANY_GROUP])
            names += [for_owner(state, decision.owner)] if decision.owner else []
        names += [index("open", decision.principal)] * decision.is_open
        names += [index("uncollected"), index("uncollected", decision.principal)] * record.needs_mention
        if record.requester.personal and decision.status == "pending_approval":
            names.append(_of_personal_agents(record.requester.charged_to))
        # After these, an identical call starts afresh: it has no result, and nobody decided against it.
        if decision.status not in ("expired", "cancelled") and not (
            decision.status == "failed" and decision.note
        ):
            names.append(f"binding:{record.binding}")
        due = now + RUN_CHECK_SECONDS if decision.status == "running" else decision.expires_at.timestamp()
        put = Put(
            self.records.name,
            decision.id,
            encode(record),
            version,
            None if decision.is_open else now + self._retention,
            dict.fromkeys(names, time_rank(decision.created_at.timestamp())),
        )
        job = Schedule(QUEUE, decision.id, due) if decision.is_open else Unschedule(QUEUE, decision.id)
        return [put, job]
