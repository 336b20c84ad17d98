"""Runs an approved call, one round at a time, in a task that outlives the request that set it off."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from copy import copy

import structlog
from msgspec import Struct
from msgspec.structs import replace

from gateway.activity.events import Outcome
from gateway.activity.outcomes import failure_of, outcome_of
from gateway.activity.recorder import CallRecord, Recorder
from gateway.approvals.checks import ApprovalChecks
from gateway.approvals.decision import DecisionRecord, IllegalTransition, Run, Stale, StoredResult
from gateway.approvals.executions import interrupted, interruption_of
from gateway.approvals.receipts import not_sent, refusal_for
from gateway.approvals.store import DecisionStore, Revised
from gateway.approvals.voiding import Voiding
from gateway.auth.revocations import IsWithdrawn
from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.errors import RequestError
from gateway.base.in_flight import BytesInFlight
from gateway.base.principal import Principal
from gateway.catalog.builtin import error_result
from gateway.cluster.relay import Relay
from gateway.pipeline.call import ToolCall
from gateway.pipeline.chain import Pipeline
from gateway.pipeline.router import as_rpc_error
from gateway.policy.guard_model import fingerprints_of
from gateway.protocol.call import Call, Caller, refusal_result
from gateway.protocol.capabilities import client_capabilities
from gateway.protocol.errors import UNSENT, PeerError, Refusal
from gateway.protocol.fields import Fields, fields_of, opened, read
from gateway.protocol.messages import ErrorBody
from gateway.store.contract import StoreError, Write
from gateway.store.probe import MAX_REFUSALS, SAFE_BYTES

log = structlog.get_logger()

# The approver saw the arguments and nothing else, so of `_meta` only these go along.
_HARMLESS_META = ("progressToken", "traceparent", "tracestate")
STORE_RETRIES, STORE_RETRY_SECONDS = 600, 1.0
_LOST = "The gateway process that was running it stopped"
_STOPPED = "The credential that was running it was revoked or removed"
_STORE_FAILED = "The gateway's store failed while it ran"
_UNSENT = (*UNSENT, "denied", "over_budget")  # the refusals of a call that certainly did not run


class DecisionState(Struct, frozen=True):
    record: DecisionRecord
    stored: StoredResult | None = None  # if it is at hand


class OriginalRequest(Struct):
    """The request that opened the decision. While it is still there, the call's event is that request's."""

    record: CallRecord | None  # None once it has gone


class Runner:
    def __init__(
        self,
        decisions: DecisionStore,
        voiding: Voiding,
        checks: ApprovalChecks,
        execute: Pipeline,
        recorder: Recorder,
        relay: Relay,
        clock: Clock,
        calls: Background,
        in_flight: BytesInFlight,
    ) -> None:
        self._decisions = decisions
        self._voiding = voiding
        self._checks = checks
        self._execute = execute
        self._recorder = recorder
        self._relay = relay
        self._clock = clock
        self._calls = calls
        self._in_flight = in_flight
        self._running: Counter[str] = Counter()
        self._sending: dict[asyncio.Timeout, Principal] = {}  # each can be cut short

    async def advance(
        self, call: Call, record: DecisionRecord, original: OriginalRequest, answers: Fields | None = None
    ) -> asyncio.Future[DecisionState | None]:
        """Start the call, or resume it with `answers`. The future gives None if another request did."""
        caller = replace(call.caller, capabilities=call.caller.capabilities.without_tasks())
        if (run := record.run) is not None:
            capabilities = client_capabilities(run.capabilities, "modern")
            caller = replace(caller, version=run.version, capabilities=capabilities, session=run.session)
        params = {"arguments": record.decision.arguments}
        if run is not None:
            params |= fields_of(inputResponses=answers or None, requestState=run.state)
        meta = {key: call.meta[key] for key in _HARMLESS_META if key in call.meta}
        approved = Call(caller, "tools/call", params, meta, call.notify, size=len(record.decision.arguments))
        ended: asyncio.Future[DecisionState | None] = asyncio.get_running_loop().create_future()
        try:
            checked = await self._checks.before_run(record, approved)
        except Stale as stale:
            if (current := await self._voiding.cancel(record, stale)).decision.status == "cancelled":
                raise refusal_for(current) from None
            ended.set_result(None)  # as when another request has just run it, and so used up its budget
            return ended
        except Refusal as refusal:
            raise not_sent(record, refusal) from None
        with self._in_flight.reservation(caller.principal.id) as reservation:
            checked.request = replace(checked.request, reservation=reservation)
            reservation.keep_for(self._calls.spawn(self._round(checked, record, original, ended)))
        return ended

    async def stop_all(self, is_withdrawn: IsWithdrawn) -> None:
        for scope, principal in list(self._sending.items()):
            if await is_withdrawn(principal) and scope in self._sending and not scope.expired():
                scope.reschedule(0)

    async def check(self, decision_id: str) -> None:
        """The due job of a decision: reading it expires it, and a run whose process has gone is lost."""
        record = await self._decisions.get(decision_id)
        if record is None or record.decision.status != "running" or (run := record.run) is None:
            return
        here = run.node == self._relay.node
        if not (decision_id in self._running if here else await self._relay.is_alive(run.node)):
            lost = interrupted(self._recorder, record.after("lose", note=_LOST))
            await self._decisions.change(decision_id, lambda now: lost if now == record else (now, ()))

    async def _round(
        self,
        call: ToolCall,
        seen: DecisionRecord,
        original: OriginalRequest,
        ended: asyncio.Future[DecisionState | None],
    ) -> None:
        decision_id = seen.decision.id
        self._running[decision_id] += 1
        try:
            if (record := await self._begin(call.request.caller, seen)) is not None:
                before = copy(call.record)
                try:
                    revised, stored, outcome = await self._perform(call, record)
                except Refusal as refusal:
                    unsent = not_sent(record, refusal)
                    restored = replace(
                        record.after("ask" if seen.run else "abort"), run=seen.run, requester=seen.requester
                    ).not_run(refusal.code)
                    await self._store(record, restored, None, (), lambda: _give(ended, unsent))
                    return
                event: Sequence[Write] = ()
                if revised.decision.status == "outcome_unknown":
                    call.record.failure = interruption_of(revised)
                if original.record is not None:
                    original.record.take_changes(before, call.record)
                    original.record.decided_by = record.decision.decided_by
                if not revised.decision.is_open:
                    if original.record is None:
                        event = self._recorder.execution(call.record, outcome, stored.result)
                    else:
                        original.record.held_at = None  # so the call has just this event
                        event = self._recorder.take_over(original.record, outcome, stored.result)
                    revised = revised.with_event((original.record or call.record).event)
                await self._store(
                    record,
                    revised,
                    stored,
                    event,
                    lambda: _give(ended, DecisionState(revised, stored)),
                    is_original_event=original.record is not None,
                )
        except StoreError as error:
            _give(ended, error)
        finally:
            self._running -= Counter([decision_id])
            _give(ended, None)

    async def _begin(self, caller: Caller, seen: DecisionRecord) -> DecisionRecord | None:
        """Of all who try with the same approval or the same ticket, one wins."""
        run = Run(
            self._relay.node,
            caller.version,
            caller.capabilities.declared,
            caller.session,
            seen.run.round + 1 if seen.run else 0,
            secrets.token_hex(8),
        )

        def begin(record: DecisionRecord) -> Revised:
            if (record.run and record.run.ticket) != (seen.run and seen.run.ticket):
                raise IllegalTransition(record.decision)
            return replace(
                record.after("resume" if seen.run else "start", note=None),
                run=run,
                requester=caller.principal,
            ), ()

        try:
            return await self._decisions.change(seen.decision.id, begin)
        except IllegalTransition:
            return None

    async def _perform(
        self, call: ToolCall, record: DecisionRecord
    ) -> tuple[DecisionRecord, StoredResult, Outcome]:
        """Raises the Refusal of a call that certainly did not run."""
        assert record.run is not None
        scope, guards = asyncio.timeout(None), fingerprints_of(call.plan.result_guards)
        self._sending[scope] = call.request.caller.principal
        try:
            async with scope:
                result = await self._execute.run(call)
        except TimeoutError:
            if not scope.expired():
                raise
            return record.after("lose", note=_STOPPED), StoredResult(), "cancelled"
        except PeerError as error:
            call.record.failure = failure_of(error)
            return record.after("fail"), StoredResult(None, ErrorBody.of(error), guards), "upstream_error"
        except Refusal as refusal:
            if refusal.code in _UNSENT:
                raise
            if refusal.code == "blocked":
                call.record.failure = failure_of(refusal)
                return record.after("complete"), StoredResult(refusal_result(refusal), None, guards), "denied"
            return record.after("lose", note=refusal.cause), StoredResult(), "upstream_error"
        except RequestError as error:
            result, call.record.failure = error_result(error), failure_of(error)
        except Exception as error:
            note = _STORE_FAILED if isinstance(error, StoreError) else str(as_rpc_error(error))
            return record.after("lose", note=note), StoredResult(), "upstream_error"
        finally:
            del self._sending[scope]
        if result.kind != "input_required":
            return record.after("complete"), StoredResult(result, None, guards), outcome_of(result)
        run = replace(
            record.run,
            ticket=f"{record.decision.id}.{secrets.token_hex(16)}",
            state=read(result.fields.get("requestState"), str),
            questions=opened(result.fields.get("inputRequests")),
        )
        asking = record.after("ask", expires_at=self._clock.moment(self._decisions.settings.expire))
        return replace(asking, run=run), StoredResult(), "input_required"

    async def _store(
        self,
        running: DecisionRecord,
        revised: DecisionRecord,
        stored: StoredResult | None,
        event: Sequence[Write],
        tell: Callable[[], None],
        *,
        is_original_event: bool = False,
    ) -> None:
        """The call has run, so its requester is told even while the store is down.
        `is_original_event` says that the event is that of the original request."""
        result = (
            [self._decisions.results.keep(running.decision, stored)]
            if stored and (stored.result or stored.error)
            else []
        )
        revised, refusals = replace(revised, result_bytes=sum(len(put.value) for put in result)), 0

        def finish(now: DecisionRecord) -> Revised:
            if now.decision.status != "running" or now.run != running.run:
                return now, ()
            return replace(
                revised, sent_at=now.sent_at, may_be_unheard=now.may_be_unheard, ended_at=self._clock.now()
            ), [*result, *event]

        for _ in range(STORE_RETRIES):
            try:
                now = await self._decisions.change(running.decision.id, finish)
                # If it was given up for lost meanwhile, that has recorded the run, but not the request.
                if event and (now is None or (is_original_event and now.decision != revised.decision)):
                    await self._recorder.store(event)
                return
            except StoreError:
                pass
            finally:
                tell()
            await self._clock.sleep(STORE_RETRY_SECONDS)
            is_refused = (
                result and revised.result_bytes > SAFE_BYTES and await self._decisions.takes_small_writes()
            )
            if (refusals := refusals + 1 if is_refused else 0) == MAX_REFUSALS:
                log.error(
                    "the store does not take the result of an approved call", decision_id=running.decision.id
                )
                result.clear()
        log.error("cannot store the outcome of an approved call", decision_id=running.decision.id)
        if event:
            await self._recorder.store(event)


def _give(ended: asyncio.Future[DecisionState | None], outcome: DecisionState | Exception | None) -> None:
    if ended.done():
        return
    if isinstance(outcome, Exception):
        ended.set_exception(outcome)
        ended.exception()  # or asyncio would complain, if the request has gone
    else:
        ended.set_result(outcome)
