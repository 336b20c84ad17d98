"""Tells an agent, with the result of its next call, of the approved calls that it has not collected."""

from collections.abc import Awaitable
from contextlib import suppress

from msgspec import Raw
from msgspec.structs import replace

from gateway.approvals.decision import UNCOLLECTED, DecisionRecord
from gateway.approvals.feed import Change
from gateway.approvals.receipts import reminder_of
from gateway.approvals.store import DecisionStore
from gateway.pipeline.call import Next, ToolCall
from gateway.protocol.call import Caller, Result
from gateway.protocol.fields import fields_of, raw, read, with_meta
from gateway.store.contract import StoreError
from gateway.store.table import index

META_KEY = "mcp-gateway/uncollected"
MAX_AT_ONCE = 5
MAX_PRINCIPALS = 10_000


class Reminders:
    """Every process knows who may have such a call, so that nobody else's calls read the store."""

    def __init__(self, decisions: DecisionStore) -> None:
        self._decisions = decisions
        self._due: dict[str, set[str | None]] = {}  # by principal: the endpoints that have nothing to mention

    async def load(self) -> None:
        records, _ = await self._decisions.records.newest(index("uncollected"), MAX_PRINCIPALS)
        for record in reversed(records):
            self._add(record.decision.principal)

    def notice(self, change: Change) -> None:
        if change.decision.status in UNCOLLECTED:
            self._add(change.decision.principal)

    def step(self, call: ToolCall, next: Next) -> Awaitable[Result]:
        caller = call.request.caller
        done = self._due.get(caller.principal.id)
        return next(call) if done is None or caller.endpoint.name in done else self._reminding(call, next)

    async def _reminding(self, call: ToolCall, next: Next) -> Result:
        result = await next(call)
        content = read(result.fields.get("content"), list[Raw]) if result.kind == "complete" else None
        if content is None or not (records := await self._take(call.request.caller)):
            return result
        told = [{"type": "text", "text": reminder_of(record.decision)} for record in records]
        ids = raw([record.decision.id for record in records])
        fields = result.fields | fields_of(content=[*content, *told])
        return replace(result, fields=with_meta(fields, META_KEY, ids))

    async def _take(self, caller: Caller) -> list[DecisionRecord]:
        """Each is mentioned once, by one process."""
        principal, taken = caller.principal.id, list[DecisionRecord]()
        done = self._due.get(principal)
        with suppress(StoreError):  # the call has run, and its result matters more
            found, more = await self._decisions.records.newest(index("uncollected", principal), MAX_AT_ONCE)
            here = [
                each for each in found if caller.endpoint.has_tool(each.decision.upstream, each.decision.tool)
            ]
            for record in here:
                if await self._decisions.mark_mentioned(record):
                    taken.append(record)
            # Unless news has come meanwhile, or the next call has more to mention.
            if done is not None and self._due.get(principal) is done and not (more and here):
                done.add(caller.endpoint.name)
                if len(here) == len(found):
                    del self._due[principal]
        return taken

    def _add(self, principal: str) -> None:
        self._due.pop(principal, None)
        self._due[principal] = set()
        if len(self._due) > MAX_PRINCIPALS:
            del self._due[next(iter(self._due))]
