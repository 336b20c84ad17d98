"""Where a requester hands in a call that needs approval, and comes back to collect it."""

import asyncio
from contextlib import suppress
from functools import partial

import structlog
from msgspec.structs import replace

from gateway.activity.recorder import CallRecord
from gateway.approvals.confirm_requests import ConfirmRequests, round_in
from gateway.approvals.decision import ID_PREFIX, DecisionRecord, StoredResult
from gateway.approvals.receipts import not_sent, result_of
from gateway.approvals.request import ApprovalRequest, binding_of
from gateway.approvals.runner import DecisionState, OriginalRequest, Runner
from gateway.approvals.store import DecisionStore
from gateway.approvals.tasks import as_task
from gateway.approvals.trust import DECIDER, TrustStore
from gateway.approvals.voiding import Voiding
from gateway.approvals.waiting import Wait, Waiting, needs_waiting
from gateway.auth.keys import Keys
from gateway.base.clock import Clock
from gateway.base.in_flight import NoRoom
from gateway.pipeline.content import ContentFilters, Origin
from gateway.pipeline.progress import ProgressReporter
from gateway.pipeline.rounds import through_all_rounds
from gateway.policy.labels import Labels, names_of
from gateway.policy.over_budget import OverBudget, denying_quotes
from gateway.protocol.call import Call, Caller, Result, answers_in, refusal_result
from gateway.protocol.errors import INVALID_PARAMS, Refusal, RpcError
from gateway.protocol.fields import Fields, fields_of, raw, read, require, without
from gateway.protocol.messages import ErrorBody
from gateway.store.contract import StoreError

log = structlog.get_logger()

MAX_ARGUMENT_BYTES = 1 << 20
_BAD_STATE = "The requestState was already used, or was not issued for this request"


def resumes_decision(call: Call) -> bool:
    return "requestState" in call.params and (read(call.params["requestState"], str) or "").startswith(
        ID_PREFIX
    )


class Approvals:
    def __init__(
        self,
        decisions: DecisionStore,
        runner: Runner,
        voiding: Voiding,
        trust: TrustStore,
        waiting: Waiting,
        confirm: ConfirmRequests,
        keys: Keys,
        content: ContentFilters,
        labels: Labels,
        base_url: str,
        clock: Clock,
    ) -> None:
        self._decisions = decisions
        self._runner = runner
        self._voiding = voiding
        self._trust = trust
        self._waiting = waiting
        self._confirm = confirm
        self._keys = keys
        self._content = content
        self._labels = labels
        self._base_url = base_url
        self._clock = clock

    async def submit(self, call: Call, request: ApprovalRequest, call_record: CallRecord) -> Result | None:
        """None if earned trust lets the call pass unheld."""
        if len(call.arguments) > MAX_ARGUMENT_BYTES:
            cause = f"This call needs approval, and nobody can review over {MAX_ARGUMENT_BYTES} bytes"
            raise Refusal("denied", cause, rule=request.rule.name)
        call_record.labels, now = names_of(request.labels), self._clock.moment()
        covered, epoch = await request.is_trustable(call, now), await self._decisions.epoch()
        new = request.as_record(call, self._base_url, now, self._decisions.settings.expire, epoch, covered)
        record = None if "requestState" in call.params else await self._decisions.attachable(new.binding)
        if record is not None and (await self._voiding.checked(record)).decision.status == "cancelled":
            record = None
        if (
            record is None
            and new.trust
            and await self._trust.is_earned(new.trust, call_record.labels)
            and covered
        ):
            call_record.decided_by, call_record.trust_id = DECIDER, new.trust.id
            return None
        if "requestState" in call.params:
            raise RpcError(
                INVALID_PARAMS, f"{_BAD_STATE}. This call now needs approval; make it again without one"
            )
        if record is None and denying_quotes(request.plan, request.budgets):
            raise OverBudget(request.plan, request.budgets)  # before anyone is asked in vain
        call_record.decided_by = call_record.trust_id = None  # trust may have passed it, and a budget not
        record = record or await self._decisions.open(replace(new, shadow=call_record.shadow))
        if own := record.decision.id == new.decision.id:
            log.info(
                "call held",
                decision_id=record.decision.id,
                principal=record.decision.principal,
                tool=record.decision.tool,
            )
        # A call that is repeated gets its receipt, which a client that gave up on the question has not had.
        asks = own and record.decision.awaits_confirmation and call.caller.capabilities.url
        return await self._wait(
            call, record, call_record, own=own, repeated_call=not record.decision.is_open, confirms=asks
        )

    async def resume(self, call: Call, tool: str, call_record: CallRecord) -> Result:
        """A retry of the original call, with the answers to its questions."""
        record = await self.owned(call.caller, require(call.params, "requestState", str).partition(".")[0])
        if record is None or record.binding != binding_of(call, tool, record.decision.handler_id):
            raise RpcError(INVALID_PARAMS, _BAD_STATE)
        return await self._wait(
            call, record, call_record, confirms=round_in(call, record.decision) is not None
        )

    async def wait(self, call: Call, record: DecisionRecord, call_record: CallRecord) -> Result:
        """For `action__wait`."""
        return await self._wait(call, record, call_record, self._decisions.settings.wait)

    async def owned(self, caller: Caller, decision_id: str) -> DecisionRecord | None:
        record = await self._decisions.get(decision_id) if len(decision_id) < 100 else None
        mine = (
            record
            and record.decision.principal == caller.principal.id
            and caller.endpoint.has_tool(record.decision.upstream, record.decision.tool)
        )
        return record if mine else None

    async def _wait(
        self,
        call: Call,
        record: DecisionRecord,
        call_record: CallRecord,
        seconds: float | None = None,
        *,
        own: bool = False,
        repeated_call: bool = False,
        confirms: bool = False,
    ) -> Result:
        """The call's result, a question from it, a task, or a raised Refusal."""
        call_record.decision_id, call_record.rule = record.decision.id, record.decision.rule
        if own:
            call_record.held_at = record.decision.created_at
        else:
            call_record.follow_up, call_record.held_arguments = True, record.decision.arguments
        progress, original = (
            ProgressReporter(call, self._clock),
            OriginalRequest(call_record if own else None),
        )
        seconds = self._confirm.seconds_for(call, record.decision) if confirms else seconds
        try:
            async with self._waiting.begin(
                record.decision, self._decisions.settings.hold if seconds is None else seconds, progress
            ) as wait:
                if confirms:
                    if (asking := await self._confirm.ask(call, record.decision, wait)) is not None:
                        return asking
                    call = replace(call, params=without(call.params, "requestState", "inputResponses"))
                    wait = replace(wait, seconds=0)
                return await through_all_rounds(
                    replace(call, notify=progress.pass_on),
                    partial(self._wait_once, wait, call_record, original, repeated_call),
                )
        finally:
            original.record = None

    async def _wait_once(
        self, wait: Wait, call_record: CallRecord, original: OriginalRequest, repeated_call: bool, call: Call
    ) -> Result:
        state = None
        if "requestState" in call.params:
            record = await self._decisions.get(wait.decision_id)
            ticket = record.run.ticket if record and record.run else None
            valid = ticket == require(call.params, "requestState", str)
            if record and valid and record.decision.status == "awaiting_input":
                answers = {key: raw(answer) for key, answer in answers_in(call).items()}
                state = await self.advance(call, record, original, answers)
                valid = state is not None
            if not valid and call.ask is None:  # a legacy client sent none: another just answered first
                raise RpcError(INVALID_PARAMS, _BAD_STATE)
        state = state or await self.collect(call, wait, original)
        record = state.record
        call_record.decided_by = record.decision.decided_by
        if record.decision.status == "awaiting_input" and record.run is not None:
            asked = fields_of(inputRequests=record.run.questions or None, requestState=record.run.ticket)
            return Result(asked, "input_required")
        if record.decision.is_open and call.caller.capabilities.tasks:
            return Result(as_task(state), "task")
        state = await self.hand_over(call, state, may_be_unheard=self._waiting.may_be_unheard(call, wait))
        return result_of(record, state.stored, repeated_call=repeated_call)

    async def collect(
        self, call: Call, wait: Wait, original: OriginalRequest, patience: float | None = None
    ) -> DecisionState:
        """Waits for a verdict or for another request's run, and up to `patience` for one's own.
        A request whose client has gone starts nothing, since its model has been told that it failed."""
        waiting, deadline = self._waiting, self._clock.now() + wait.seconds
        while True:
            record = await waiting.as_long_as(needs_waiting, wait.decision_id, deadline, wait.progress)
            if (
                record.decision.status != "approved"
                or waiting.stopping
                or not await waiting.is_awaited(call, wait)
            ):
                return DecisionState(record)
            if state := await self.advance(call, record, original, patience=patience):
                return state

    async def advance(
        self,
        call: Call,
        record: DecisionRecord,
        original: OriginalRequest,
        answers: Fields | None = None,
        patience: float | None = None,
    ) -> DecisionState | None:
        if await self._keys.has_expired(call.caller.principal):
            raise not_sent(record, Refusal("denied", "The key of this request has expired"))
        try:
            ended = await self._runner.advance(call, record, original, answers)
            await asyncio.wait([ended], timeout=patience)
            return ended.result() if ended.done() else None
        except Refusal as refusal:
            revise = partial(DecisionRecord.not_run, code=refusal.code, is_told=call.is_awaited())
            with suppress(StoreError):
                await self._decisions.change(record.decision.id, lambda now: (revise(now), ()))
            raise

    async def hand_over(
        self, call: Call, state: DecisionState, *, may_be_unheard: bool = False
    ) -> DecisionState:
        """With its result, which from now on counts as sent."""
        record, stored = state.record, state.stored
        if stored is None and record.decision.status in ("completed", "failed"):
            try:
                if call.reservation is not None:
                    await call.reservation.add(record.result_bytes)
            except NoRoom as error:
                raise not_sent(
                    record, Refusal("rate_limited", f"The result cannot be sent just now: {error}")
                ) from None
            stored = await self._decisions.results.get(record.decision.id)
        shown = await self._filtered(call, record, stored) if stored and not state.stored else stored
        is_news = record.sent_at is None or record.may_be_unheard
        if not record.decision.is_open and is_news and call.is_awaited():
            with suppress(StoreError):
                await self._decisions.mark_sent(record.decision, stored, may_be_unheard=may_be_unheard)
        return DecisionState(record, shown)

    async def _filtered(self, call: Call, record: DecisionRecord, stored: StoredResult) -> StoredResult:
        """Its labels are given again, and it passes any guard that has come since it was stored."""
        held = record.decision
        original = Call(call.caller, "tools/call", {"arguments": held.arguments})
        origin = Origin(
            held.upstream,
            call.caller.principal,
            record.subject,
            original,
            fixed=None,
            passed=stored.guards,
            is_private=self._decisions.results.is_confidential(held),
        )
        try:
            if stored.result is None:
                error = stored.error and await self._content.passed(origin, stored.error.as_error())
                return StoredResult(error=ErrorBody.of(error) if error else None)
            result = await self._content.passed(origin, replace(stored.result, labels=()))
        except Refusal as refusal:
            return StoredResult(refusal_result(refusal))
        await self._labels.pass_on(
            call.caller.principal, {*stored.result.labels} - {*result.labels}, held.tool
        )
        return StoredResult(replace(result, labels=result.labels + stored.result.labels))
