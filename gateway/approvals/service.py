"""Where a requester hands in a call that needs approval, and comes back to collect it."""

import asyncio
import hashlib
import secrets
from contextlib import suppress
from functools import partial

import msgspec
import structlog
from msgspec import Raw, Struct

from gateway.activity.recorder import Trail
from gateway.approvals.decision import ID_PREFIX, Basis, Case, Decision
from gateway.approvals.feed import Feed
from gateway.approvals.receipts import not_sent, result_of
from gateway.approvals.runner import Attendance, Runner, Standing
from gateway.approvals.store import Ledger
from gateway.approvals.tasks import as_task
from gateway.approvals.trust import DECIDER, TrustBook, terms_of
from gateway.approvals.voiding import Voiding
from gateway.auth.keys import Keys
from gateway.base.clock import Clock
from gateway.pipeline.rounds import through_all_rounds
from gateway.policy.arguments import over_arguments
from gateway.policy.conditions import Facts, compiled
from gateway.policy.model import Rule
from gateway.policy.rulebook import Subject
from gateway.protocol.call import Call, Caller, Result
from gateway.protocol.errors import INVALID_PARAMS, Refusal, RpcError
from gateway.protocol.fields import Fields, fields_of, raw, read, require
from gateway.protocol.tools import definition_digest, description_of
from gateway.store.contract import StoreError
from gateway.upstream.adapters.suspended import answers_in

log = structlog.get_logger()

MAX_ARGUMENT_BYTES = 1 << 20
_BAD_STATE = "The requestState was already used, or was not issued for this request"


class Request(Struct, frozen=True):
    """A call that a rule says must be approved."""

    subject: Subject
    definition: Raw | None
    rule: Rule
    unevaluated: str | None
    facts: Facts
    destination: str = ""  # see Case
    own_list: bool = False  # see Basis
    action: str | None = None
    handler_id: str | None = None


def resumes_decision(call: Call) -> bool:
    return "requestState" in call.params and (read(call.params["requestState"], str) or "").startswith(
        ID_PREFIX
    )


class Desk:
    def __init__(
        self,
        ledger: Ledger,
        runner: Runner,
        voiding: Voiding,
        trust: TrustBook,
        feed: Feed,
        keys: Keys,
        base_url: str,
        clock: Clock,
    ) -> None:
        self._ledger = ledger
        self._runner = runner
        self._voiding = voiding
        self._trust = trust
        self._feed = feed
        self._keys = keys
        self._base_url = base_url
        self._clock = clock

    async def submit(self, call: Call, request: Request, trail: Trail) -> Result | None:
        """None if earned trust lets the call pass unheld."""
        if len(call.arguments) > MAX_ARGUMENT_BYTES:
            cause = f"This call needs approval, and nobody can review over {MAX_ARGUMENT_BYTES} bytes"
            raise Refusal("denied", cause, rule=request.rule.name)
        new = self._new_case(call, request)
        case = None if "requestState" in call.params else await self._ledger.attachable(new.binding)
        if case is not None and (await self._voiding.checked(case)).decision.status == "cancelled":
            case = None
        if (
            case is None
            and new.trust
            and await self._trust.is_earned(new.trust)
            and await _is_trustable(call, request)
        ):
            trail.decided_by, trail.trust_id = DECIDER, new.trust.id
            return None
        if "requestState" in call.params:
            raise RpcError(INVALID_PARAMS, _BAD_STATE)
        case = case or await self._ledger.open(new)
        if own := case.decision.id == new.decision.id:
            log.info(
                "call held",
                decision_id=case.decision.id,
                principal=case.decision.principal,
                tool=case.decision.tool,
            )
        return await self.wait(call, case, trail, own=own, repeated_call=not case.decision.is_open)

    async def resume(self, call: Call, tool: str, trail: Trail) -> Result:
        """A retry of the original call, with the answers to its questions."""
        case = await self.owned(call.caller, require(call.params, "requestState", str).partition(".")[0])
        if case is None or case.binding != _binding(call, tool, case.decision.handler_id):
            raise RpcError(INVALID_PARAMS, _BAD_STATE)
        return await self.wait(call, case, trail)

    async def owned(self, caller: Caller, decision_id: str) -> Case | None:
        case = await self._ledger.get(decision_id) if len(decision_id) < 100 else None
        mine = (
            case
            and case.decision.principal == caller.principal.id
            and caller.scope in (None, case.decision.upstream)
        )
        return case if mine else None

    async def wait(
        self, call: Call, case: Case, trail: Trail, *, own: bool = False, repeated_call: bool = False
    ) -> Result:
        """The call's result, a question from it, a task, or a raised Refusal."""
        trail.decision_id, trail.rule = case.decision.id, case.decision.rule
        attendance = Attendance(own)
        try:
            return await through_all_rounds(
                call, partial(self._wait_once, case.decision.id, trail, attendance, repeated_call)
            )
        finally:
            attendance.own = False

    async def _wait_once(
        self, decision_id: str, trail: Trail, attendance: Attendance, repeated_call: bool, call: Call
    ) -> Result:
        standing = None
        if "requestState" in call.params:
            case = await self._ledger.get(decision_id)
            ticket = case.run.ticket if case and case.run else None
            valid = ticket == require(call.params, "requestState", str)
            if case and valid and case.decision.status == "awaiting_input":
                answers = {key: raw(answer) for key, answer in answers_in(call).items()}
                standing = await self.advance(call, case, attendance, answers)
                valid = standing is not None
            if not valid and call.ask is None:  # a legacy client sent none: another just answered first
                raise RpcError(INVALID_PARAMS, _BAD_STATE)
        standing = standing or await self.collect(call, decision_id, attendance, self._ledger.settings.hold)
        case = standing.case
        trail.decided_by = case.decision.decided_by
        if case.decision.status == "awaiting_input" and case.run is not None:
            asked = fields_of(inputRequests=case.run.questions or None, requestState=case.run.ticket)
            return Result(asked, "input_required")
        if case.decision.is_open and call.caller.capabilities.tasks:
            return Result(as_task(standing), "task")
        return result_of(case, (await self.hand_over(standing)).ending, repeated_call=repeated_call)

    async def collect(
        self, call: Call, decision_id: str, attendance: Attendance, hold: float, patience: float | None = None
    ) -> Standing:
        """Wait up to `hold` for a verdict or for another request's run, and `patience` for one's own."""
        deadline = self._clock.now() + hold
        with self._feed.watching(decision_id) as stirred:
            while True:
                stirred.clear()
                if (case := await self._ledger.get(decision_id)) is None:
                    raise RpcError(INVALID_PARAMS, "The decision is no longer kept")
                status, left = case.decision.status, deadline - self._clock.now()
                if status == "approved" and not self._feed.stopping:
                    if standing := await self.advance(call, case, attendance, patience=patience):
                        return standing
                elif status in ("pending_approval", "running") and left > 0 and not self._feed.stopping:
                    await self._clock.wait(stirred, left)
                else:
                    return Standing(case)

    async def advance(
        self,
        call: Call,
        case: Case,
        attendance: Attendance,
        answers: Fields | None = None,
        patience: float | None = None,
    ) -> Standing | None:
        if await self._keys.has_expired(call.caller.principal):
            raise not_sent(case, "denied", "The key of this request has expired")
        ended = await self._runner.advance(call, case, attendance, answers)
        await asyncio.wait([ended], timeout=patience)
        return ended.result() if ended.done() else None

    async def hand_over(self, standing: Standing) -> Standing:
        """With its ending, which from now on counts as sent."""
        case, ending = standing.case, standing.ending
        if ending is None and case.decision.status in ("completed", "failed"):
            ending = await self._ledger.endings.get(case.decision.id)
        if not case.decision.is_open and case.sent_at is None:
            with suppress(StoreError):
                await self._ledger.mark_sent(case.decision, ending)
        return Standing(case, ending)

    def _new_case(self, call: Call, request: Request) -> Case:
        principal, rule, decision_id = call.caller.principal, request.rule, ID_PREFIX + secrets.token_hex(12)
        caller, subject = call.caller, request.subject
        defined = bytes(request.definition or b"") + (request.handler_id or "").encode()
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
            owner_may_approve=rule.owner_may_approve,
            trust_id=trust.id if trust else None,
            review_url=f"{self._base_url}/console/decisions/{decision_id}",
            created_at=self._clock.moment(),
            expires_at=self._clock.moment(self._ledger.settings.expire),
        )
        return Case(
            decision,
            principal,
            _binding(call, subject.name, request.handler_id),
            trust,
            destination=request.destination,
            basis=basis,
        )


def _binding(call: Call, tool: str, handler_id: str | None) -> str:
    return hashlib.sha256(
        msgspec.json.encode((call.caller.principal.id, tool, handler_id, call.arguments_digest()))
    ).hexdigest()


async def _is_trustable(call: Call, request: Request) -> bool:
    when = request.rule.earn_trust.when if request.rule.earn_trust else None
    if request.unevaluated is not None or when is None:
        return request.unevaluated is None
    return await over_arguments(call.arguments, partial(compiled(when).evaluate, request.facts)) is True
