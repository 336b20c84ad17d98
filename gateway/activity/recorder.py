"""Turns a finished `tools/call` into its event."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from msgspec import Raw, Struct, field
from msgspec.json import decode
from msgspec.structs import astuple, replace

from gateway.activity.error_text import masked_error, secrets_in
from gateway.activity.events import (
    LOG,
    Event,
    Facts,
    Finding,
    Outcome,
    Ran,
    Settlement,
    Shadow,
    new_id,
    without_arguments,
)
from gateway.activity.filters import decode_indexed
from gateway.activity.journal import Journal
from gateway.activity.outcomes import Failure, failure_of, ran_of
from gateway.base.clock import Clock
from gateway.base.redaction import MASK, Redactor
from gateway.protocol.call import Call, Result
from gateway.protocol.errors import UNSENT
from gateway.protocol.fields import encode, opened, raw, read, size_of
from gateway.protocol.tools import Hints
from gateway.settings.model import Activity
from gateway.store.contract import Append, Write

MAX_TOOL_NAME = 256
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")
_MASK = raw(MASK)


EventObserver = Callable[[Event, bool], None]  # also told whether its tool is listed
Consequences = Callable[[Event], Sequence[Write]]  # to commit together with the event


class CallRecord(Struct):
    """What the steps learn about a call, for its event."""

    call: Call
    upstream: str | None = None
    tool: str | None = None
    rule: str | None = None
    decision_id: str | None = None
    decided_by: str | None = None
    trust_id: str | None = None  # the earned trust that let it pass
    held_at: datetime | None = None  # see Event
    follow_up: bool = False
    held_arguments: Raw | None = None  # of the call that it follows up, whose error it may get
    invoked: bool = False
    trigger_id: str | None = None  # of the action that it proposed
    failure: Failure | None = None  # unless its result says it all
    labels: tuple[str, ...] = ()  # its principal's, if they were looked up
    confirm: bool = False  # its verdict was that
    labels_given: tuple[str, ...] = ()  # by a built-in tool itself
    guards: tuple[Finding, ...] = ()
    withholds_arguments: bool = False  # a guard has yet to pass them, or has objected without saying where
    shadow: tuple[Shadow, ...] = ()
    hints: Hints | None = None
    listed: bool = False  # if not, the tool's name is only the caller's word
    event: Event | None = None  # once it has one, which may have gone with another commit
    started: float = field(default_factory=time.perf_counter)
    last_masked: tuple[Raw, Any] | None = None

    def masked(self, arguments: Raw, redactor: Redactor) -> Any:
        """A label shows them as the event does, and they are masked only once."""
        if self.last_masked is None or self.last_masked[0] is not arguments:
            self.last_masked = arguments, redactor.document(arguments)
        return self.last_masked[1]

    def note(self, findings: Iterable[Finding]) -> None:
        """Those of one guard add up, over all of the call's messages."""
        noted = {astuple(each)[:3]: each for each in self.guards}
        for new in findings:
            old = noted.get(key := astuple(new)[:3])
            noted[key] = replace(new, finds=dict(Counter(old.finds) + Counter(new.finds))) if old else new
        self.guards = tuple(noted.values())

    def take_changes(self, before: "CallRecord", after: "CallRecord") -> None:
        """What the steps have noted in another record of the same call."""
        for name in self.__struct_fields__:
            if (value := getattr(after, name)) is not getattr(before, name):
                setattr(self, name, self.guards + value if name == "guards" else value)


class Recorder:
    def __init__(
        self,
        settings: Activity,
        journal: Journal,
        redactor: Redactor,
        clock: Clock,
        *,
        kept: Mapping[str, tuple[str, ...]],
        observers: Sequence[EventObserver],
        consequences: Sequence[Consequences],
    ) -> None:
        """`kept` has, for some tools, the only arguments to keep."""
        self._observers = observers
        self._consequences = consequences
        self._keep = settings.arguments
        self._kept = {_letters(tool): keys for tool, keys in kept.items()}
        self._journal = journal
        self._redactor = redactor
        self._clock = clock

    def has_room(self, call: Call) -> bool:
        """False while the store is down and the backlog is full: the call may not start."""
        return not self._journal.is_stuck(self._expected_size(call))

    def keeps_up_with(self, call: Call) -> bool:
        return not self._journal.is_full(self._expected_size(call))

    def record(
        self, record: CallRecord, outcome: Outcome, result: Result | None = None
    ) -> asyncio.Future[None]:
        """Await the future before replying. The event is written even if nobody does."""
        return self._journal.add(self.take_over(record, outcome, result), self._shortened)

    def take_over(self, record: CallRecord, outcome: Outcome, result: Result | None) -> list[Write]:
        """The event of a call, for whoever will commit it together with something else."""
        event = self._event(record, outcome, result)
        for observe in self._observers:
            observe(event, record.listed)
        return self._writes(event)

    def store(self, event: Sequence[Write]) -> asyncio.Future[None]:
        return self._journal.add(event, self._shortened)

    def execution(self, record: CallRecord, outcome: Outcome, result: Result | None) -> list[Write]:
        """The event of an approved call that ran outside its own request, to commit with its decision."""
        event = self._event(record, outcome, result)
        event.type = "execution"
        return self._writes(event)

    def settlement(self, settled: Settlement) -> list[Write]:
        """To commit with its decision."""
        return [Append(LOG, self._clock.now(), encode(settled))]

    def committed(self, writes: Sequence[Write]) -> None:
        """Tell the observers of any execution among writes that have been stored."""
        for write in writes:
            if (
                isinstance(write, Append)
                and write.log == LOG
                and decode_indexed(write.value).type == "execution"
            ):
                event = decode(write.value, type=Event)
                for observe in self._observers:
                    observe(event, True)

    def _expected_size(self, call: Call) -> int:
        return call.size if self._keep == "full" else 0

    def _shortened(self, writes: Sequence[Write]) -> list[Write]:
        assert isinstance(writes[0], Append)
        return self._writes(without_arguments(decode(writes[0].value, type=Event)))

    def _event(self, record: CallRecord, outcome: Outcome, result: Result | None) -> Event:
        call, now = record.call, self._clock.now()
        principal = call.caller.principal
        tool = record.tool or read(call.params.get("name"), str)
        if tool is not None and (record.tool is None or len(tool) > MAX_TOOL_NAME):
            tool = self._redactor.text(tool, MAX_TOOL_NAME)
        trace = _TRACEPARENT.match(read(call.meta.get("traceparent"), str) or "") if call.meta else None
        failure = record.failure or (failure_of(result) if result and outcome == "tool_error" else None)
        record.event = Event(
            id=new_id(now),
            time=datetime.fromtimestamp(now, UTC),
            principal=principal.id,
            credential=principal.credential,
            upstream=record.upstream,
            tool=tool,
            outcome=outcome,
            rule=record.rule,
            decision_id=record.decision_id,
            decided_by=record.decided_by,
            duration_ms=round((time.perf_counter() - record.started) * 1000, 3),
            protocol_version=call.caller.version,
            request_bytes=call.size,
            response_bytes=size_of(result.fields) if result else 0,
            trace_id=trace[1] if trace else None,
            arguments=raw(self._arguments(record, tool)),
            facts=_facts(record),
            owner=principal.owner,
            guards=record.guards,
            shadow=record.shadow,
            held_at=record.held_at,
            follow_up=record.follow_up,
            code=failure.code if failure else None,
            error=self._error(failure, record.held_arguments or call.arguments) if failure else None,
            ran=_ran(record, outcome, failure),
        )
        return record.event

    def _error(self, failure: Failure, arguments: Raw) -> str | None:
        if not failure.text or (failure.is_servers and self._keep == "none"):
            return None
        if (secrets := secrets_in(arguments)) is None and failure.is_servers:
            return f"[{len(failure.text)} characters]"
        return masked_error(failure.text, secrets or set(), self._redactor)

    def redacted(self, tool: str | None, arguments: Raw) -> Any:
        return self._redactor.document(self._kept_of(tool, arguments))

    def _kept_of(self, tool: str | None, arguments: Raw) -> Raw:
        if (kept := self._kept.get(_letters(tool or ""))) is None:
            return arguments
        return raw({key: value if key in kept else _MASK for key, value in opened(arguments).items()})

    def _arguments(self, record: CallRecord, tool: str | None) -> Any:
        call = record.call
        if record.withholds_arguments and self._keep != "none":
            return f"[{len(call.arguments)} bytes]"
        if self._keep == "redacted":
            return record.masked(self._kept_of(tool, call.arguments), self._redactor)
        return call.arguments if self._keep == "full" else None

    def _writes(self, event: Event) -> list[Write]:
        writes: list[Write] = [Append(LOG, event.time.timestamp(), encode(event))]
        for consequences in self._consequences:
            writes += consequences(event)
        return writes


def _facts(record: CallRecord) -> Facts | None:
    if record.hints is None:
        return None
    who = record.call.caller.principal
    facts = Facts(
        who.kind, who.owner, who.groups, who.roles, who.personal, who.owner_roles, *astuple(record.hints)
    )
    facts.labels, facts.confirm = record.labels, record.confirm
    return facts


def _ran(record: CallRecord, outcome: Outcome, failure: Failure | None) -> Ran | None:
    """A request that only waited for a held call cannot say, unless it was told of an attempt to run it."""
    only_waited = record.follow_up or (record.held_at and not record.invoked and outcome != "denied")
    if only_waited and not (failure and failure.code in (*UNSENT, "over_budget", "outcome_unknown")):
        return None
    return ran_of(outcome, failure, invoked=record.invoked)


@lru_cache(maxsize=4096)
def _letters(tool: str) -> str:
    """So that a misspelling such as `memory.remember` is as private as the tool that was meant."""
    return re.sub(r"[\W_]", "", tool.lower())
