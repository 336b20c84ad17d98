"""Tells an agent, with the result of its next call, of the approved calls that it has not collected."""

from collections.abc import Awaitable
from contextlib import suppress

from msgspec import Raw
from msgspec.structs import replace

from gateway.approvals.decision import RAN, DecisionRecord
from gateway.approvals.feed import DecisionChange, DecisionFeed
from gateway.approvals.receipts import reminder_of
from gateway.approvals.store import DecisionStore
from gateway.base.clock import Clock
from gateway.protocol.call import Call, Caller, Handler, Result
from gateway.protocol.fields import fields_of, raw, read, with_meta
from gateway.settings.model import SHORTEST_TIMEOUT
from gateway.store.contract import StoreError
from gateway.store.table import index

META_KEY = "mcp-gateway/uncollected"
MAX_AT_ONCE, MAX_EXAMINED = 5, 50
HANDOVER_SECONDS = 1.0  # from the end of a run until its own request has noted that the result is sent
MAX_PRINCIPALS = 10_000
_NO_CONTENT = Raw(b"[]")


class Reminders:
    """Every process knows who may have such a call, so that nobody else's calls read the store."""

    def __init__(self, decisions: DecisionStore, feed: DecisionFeed, clock: Clock) -> None:
        self._decisions = decisions
        self._feed = feed
        self._clock = clock
        self._due: dict[str, set[str | None]] = {}  # by principal: the endpoints that have nothing to mention

    async def load(self) -> None:
        records, _ = await self._decisions.records.newest(index("uncollected"), MAX_PRINCIPALS)
        for record in reversed(records):
            self._add(record.decision.principal)

    def notice(self, change: DecisionChange) -> None:
        if change.decision.status in ("approved", *RAN):
            self._add(change.decision.principal)

    def around(self, call_tool: Handler) -> Handler:
        """It wraps the whole call, since a refusal skips the steps and needs the reminder too."""

        def handle(call: Call) -> Awaitable[Result]:
            done = self._due.get(call.caller.principal.id)
            is_due = done is not None and call.caller.endpoint.name not in done
            return self._reminding(call, call_tool) if is_due else call_tool(call)

        return handle

    async def _reminding(self, call: Call, call_tool: Handler) -> Result:
        began, result = self._clock.now(), await call_tool(call)
        is_heard = call.is_awaited() and self._clock.now() - began < SHORTEST_TIMEOUT
        records = await self._take(call.caller, is_heard) if result.kind == "complete" else []
        if not records or (content := read(result.fields.get("content", _NO_CONTENT), list[Raw])) is None:
            return result
        told = [{"type": "text", "text": reminder_of(record.decision)} for record in records]
        ids = raw([record.decision.id for record in records])
        fields = result.fields | fields_of(content=[*content, *told])
        return replace(result, fields=with_meta(fields, META_KEY, ids))

    async def _take(self, caller: Caller, is_heard: bool) -> list[DecisionRecord]:
        """Each is mentioned once, by one process, but an answer that may not be heard does not count."""
        principal, taken = caller.principal.id, list[DecisionRecord]()
        done = self._due.get(principal)
        with suppress(StoreError):  # the call has run, and its result matters more
            found, _ = await self._decisions.records.newest(index("uncollected", principal), MAX_EXAMINED)
            here = [
                each for each in found if caller.endpoint.has_tool(each.decision.upstream, each.decision.tool)
            ]
            ready = [each for each in here if not self._is_being_collected(each)][:MAX_AT_ONCE]
            if ready and not is_heard:
                return ready
            for record in ready:
                if await self._decisions.mark_mentioned(record):
                    taken.append(record)
            # Unless news has come meanwhile, or the next call may have more to mention.
            if done is not None and self._due.get(principal) is done and len(ready) == len(here):
                done.add(caller.endpoint.name)
                if len(here) == len(found):
                    del self._due[principal]
        return taken

    def _is_being_collected(self, record: DecisionRecord) -> bool:
        has_just_ended = self._clock.now() < (record.ended_at or 0) + HANDOVER_SECONDS
        return has_just_ended or self._feed.is_watched(record.decision.id)

    def _add(self, principal: str) -> None:
        self._due.pop(principal, None)
        self._due[principal] = set()
        if len(self._due) > MAX_PRINCIPALS:
            del self._due[next(iter(self._due))]
