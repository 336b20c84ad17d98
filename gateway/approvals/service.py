"""Where a requester hands in a call that needs approval, and comes back to collect it."""

import asyncio
import hashlib
import secrets
from contextlib import suppress
from functools import partial

import msgspec
import structlog
from msgspec import Raw, Struct

from gateway.activity.recorder import CallRecord
from gateway.approvals.decision import ID_PREFIX, Basis, Decision, DecisionRecord
from gateway.approvals.feed import DecisionFeed
from gateway.approvals.receipts import not_sent, result_of
from gateway.approvals.runner import DecisionState, OriginalRequest, Runner
from gateway.approvals.store import DecisionStore
from gateway.approvals.tasks import as_task
from gateway.approvals.trust import DECIDER, TrustStore, basis_of, terms_of
from gateway.approvals.voiding import Voiding
from gateway.auth.keys import Keys
from gateway.base.clock import Clock
from gateway.base.in_flight import NoRoom
from gateway.pipeline.rounds import through_all_rounds
from gateway.policy.arguments import over_arguments
from gateway.policy.conditions import Facts, compiled
from gateway.policy.model import Rule
from gateway.policy.plan import Subject
from gateway.protocol.call import Call, Caller, Result, answers_in
from gateway.protocol.errors import INVALID_PARAMS, Refusal, RpcError
from gateway.protocol.fields import Fields, fields_of, raw, read, require
from gateway.protocol.tools import definition_digest, description_of
from gateway.store.contract import StoreError

log = structlog.get_logger()

MAX_ARGUMENT_BYTES = 1 << 20
_BAD_STATE = "The requestState was already used, or was not issued for this request"


class ApprovalRequest(Struct, frozen=True):
    """A call that a rule says must be approved."""

    subject: Subject
    definition: Raw | None
    rule: Rule
    unevaluated: str | None
    facts: Facts
    destination: str = ""  # see DecisionRecord
    own_list: bool = False  # see Basis
    action: str | None = None
    handler_id: str | None = None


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
        feed: DecisionFeed,
        keys: Keys,
        base_url: str,
        clock: Clock,
    ) -> None:
        self._decisions = decisions
        self._runner = runner
        self._voiding = voiding
        self._trust = trust
        self._feed = feed
        self._keys = keys
        self._base_url = base_url
        self._clock = clock

    async def submit(self, call: Call, request: ApprovalRequest, call_record: CallRecord) -> Result | None:
        """None if earned trust lets the call pass unheld."""
        if len(call.arguments) > MAX_ARGUMENT_BYTES:
            cause = f"This call needs approval, and nobody can review over {MAX_ARGUMENT_BYTES} bytes"
            raise Refusal("denied", cause, rule=request.rule.name)
        covered = await _is_trustable(call, request) if request.rule.earn_trust else None
        new = self._new_record(call, request, await self._decisions.epoch(), covered)
        record = None if "requestState" in call.params else await self._decisions.attachable(new.binding)
        if record is not None and (await self._voiding.checked(record)).decision.status == "cancelled":
            record = None
        if record is None and new.trust and await self._trust.is_earned(new.trust) and covered:
            call_record.decided_by, call_record.trust_id = DECIDER, new.trust.id
            return None
        if "requestState" in call.params:
            raise RpcError(INVALID_PARAMS, _BAD_STATE)
        record = record or await self._decisions.open(new)
        if own := record.decision.id == new.decision.id:
            log.info(
                "call held",
                decision_id=record.decision.id,
                principal=record.decision.principal,
                tool=record.decision.tool,
            )
        return await self.wait(call, record, call_record, own=own, repeated_call=not record.decision.is_open)

    async def resume(self, call: Call, tool: str, call_record: CallRecord) -> Result:
        """A retry of the original call, with the answers to its questions."""
        record = await self.owned(call.caller, require(call.params, "requestState", str).partition(".")[0])
        if record is None or record.binding != _binding(call, tool, record.decision.handler_id):
            raise RpcError(INVALID_PARAMS, _BAD_STATE)
        return await self.wait(call, record, call_record)

    async def owned(self, caller: Caller, decision_id: str) -> DecisionRecord | None:
        record = await self._decisions.get(decision_id) if len(decision_id) < 100 else None
        mine = (
            record
            and record.decision.principal == caller.principal.id
            and caller.endpoint.has_tool(record.decision.upstream, record.decision.tool)
        )
        return record if mine else None

    async def wait(
        self,
        call: Call,
        record: DecisionRecord,
        call_record: CallRecord,
        *,
        own: bool = False,
        repeated_call: bool = False,
    ) -> Result:
        """The call's result, a question from it, a task, or a raised Refusal."""
        call_record.decision_id, call_record.rule = record.decision.id, record.decision.rule
        if own:
            call_record.held_at = record.decision.created_at
        else:
            call_record.follow_up, call_record.held_arguments = True, record.decision.arguments
        original = OriginalRequest(call_record if own else None)
        try:
            return await through_all_rounds(
                call, partial(self._wait_once, record.decision.id, call_record, original, repeated_call)
            )
        finally:
            original.record = None

    async def _wait_once(
        self,
        decision_id: str,
        call_record: CallRecord,
        original: OriginalRequest,
        repeated_call: bool,
        call: Call,
    ) -> Result:
        state = None
        if "requestState" in call.params:
            record = await self._decisions.get(decision_id)
            ticket = record.run.ticket if record and record.run else None
            valid = ticket == require(call.params, "requestState", str)
            if record and valid and record.decision.status == "awaiting_input":
                answers = {key: raw(answer) for key, answer in answers_in(call).items()}
                state = await self.advance(call, record, original, answers)
                valid = state is not None
            if not valid and call.ask is None:  # a legacy client sent none: another just answered first
                raise RpcError(INVALID_PARAMS, _BAD_STATE)
        state = state or await self.collect(call, decision_id, original, self._decisions.settings.hold)
        record = state.record
        call_record.decided_by = record.decision.decided_by
        if record.decision.status == "awaiting_input" and record.run is not None:
            asked = fields_of(inputRequests=record.run.questions or None, requestState=record.run.ticket)
            return Result(asked, "input_required")
        if record.decision.is_open and call.caller.capabilities.tasks:
            return Result(as_task(state), "task")
        return result_of(record, (await self.hand_over(call, state)).stored, repeated_call=repeated_call)

    async def collect(
        self,
        call: Call,
        decision_id: str,
        original: OriginalRequest,
        hold: float,
        patience: float | None = None,
    ) -> DecisionState:
        """Wait up to `hold` for a verdict or for another request's run, and `patience` for one's own."""
        deadline = self._clock.now() + hold
        with self._feed.watching(decision_id) as woken:
            while True:
                woken.clear()
                if (record := await self._decisions.get(decision_id)) is None:
                    raise RpcError(INVALID_PARAMS, "The decision is no longer kept")
                status, left = record.decision.status, deadline - self._clock.now()
                if status == "approved" and not self._feed.stopping:
                    if state := await self.advance(call, record, original, patience=patience):
                        return state
                elif status in ("pending_approval", "running") and left > 0 and not self._feed.stopping:
                    await self._clock.wait(woken, left)
                else:
                    return DecisionState(record)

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
        ended = await self._runner.advance(call, record, original, answers)
        await asyncio.wait([ended], timeout=patience)
        return ended.result() if ended.done() else None

    async def hand_over(self, call: Call, state: DecisionState) -> DecisionState:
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
        if not record.decision.is_open and record.sent_at is None:
            with suppress(StoreError):
                await self._decisions.mark_sent(record.decision, stored)
        return DecisionState(record, stored)

    def _new_record(
        self, call: Call, request: ApprovalRequest, epoch: str, covered: bool | None
    ) -> DecisionRecord:
        principal, rule, decision_id = call.caller.principal, request.rule, ID_PREFIX + secrets.token_hex(12)
        caller, subject = call.caller, request.subject
        defined = basis_of(rule, principal, request.definition, request.handler_id, epoch)
        trust = terms_of(rule, principal.id, subject.name, request.action, defined, request.destination)
        basis = Basis(
            definition_digest(request.definition),
            subject.hints,
            caller.version,
            caller.capabilities.declared,
            caller.session,
            request.own_list,
        )
        decision = Decision(
            id=decision_id,
            principal=principal.id,
            owner=principal.owner,
            upstream=subject.upstream,
            tool=subject.name,
            description=description_of(request.definition),
            arguments=call.arguments,
            handler_id=request.handler_id,
            rule=rule.name,
            reason=rule.reason,
            unevaluated=request.unevaluated,
            approvers=rule.approvers,
            quorum=rule.quorum,
            owner_may_approve=rule.lets_owner_approve(principal),
            trust_id=trust.id if trust else None,
            trust_after=rule.earn_trust.after if rule.earn_trust else None,
            trust_when=rule.earn_trust.when if rule.earn_trust else None,
            trust_would_cover=covered,
            review_url=f"{self._base_url}/console/decisions/{decision_id}",
            created_at=self._clock.moment(),
            expires_at=self._clock.moment(self._decisions.settings.expire),
        )
        return DecisionRecord(
            decision,
            principal,
            _binding(call, subject.name, request.handler_id),
            trust,
            destination=request.destination,
            basis=basis,
            epoch=epoch,
        )


def _binding(call: Call, tool: str, handler_id: str | None) -> str:
    return hashlib.sha256(
        msgspec.json.encode((call.caller.principal.id, tool, handler_id, call.arguments_digest()))
    ).hexdigest()


async def _is_trustable(call: Call, request: ApprovalRequest) -> bool:
    when = request.rule.earn_trust.when if request.rule.earn_trust else None
    if request.unevaluated is not None or when is None:
        return request.unevaluated is None
    return await over_arguments(call.arguments, partial(compiled(when).evaluate, request.facts)) is True
