"""What a requester can ask over MCP about its own decisions. Nothing here decides one."""

from contextlib import suppress
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from gateway.activity.recorder import CallRecord
from gateway.approvals.decision import ID_PREFIX, DecisionRecord, IllegalTransition, Status
from gateway.approvals.runner import DecisionState, OriginalRequest
from gateway.approvals.service import Approvals
from gateway.approvals.store import DecisionStore, Revised
from gateway.approvals.tasks import as_task
from gateway.approvals.waiting import Wait
from gateway.base.errors import WrongState, not_found
from gateway.catalog.builtin import ADDS, READS, BuiltinTool
from gateway.policy.current import CurrentPolicy
from gateway.protocol.call import Call, Result
from gateway.protocol.errors import Refusal
from gateway.protocol.fields import Fields, fields_of, opened, require
from gateway.store.table import index

MAX_LISTED = 200
# How long a poll waits for the call that it has set off.
POLL_PATIENCE_SECONDS = 1.0
_WITHDRAWN = "Its requester withdrew it"


class DecisionId(Struct):
    decision_id: str


class NoArguments(Struct):
    pass


class DecisionSummary(Struct):
    id: str
    decision_id: str
    tool: str
    status: Status
    review_url: str
    expires_at: datetime


class DecisionSummaries(Struct):
    items: list[DecisionSummary]


def approval_tools(
    approvals: Approvals, decisions: DecisionStore, policy: CurrentPolicy
) -> list[BuiltinTool]:
    async def owned(call: Call, named: DecisionId) -> DecisionRecord:
        if (record := await approvals.owned(call.caller, named.decision_id)) is None:
            raise not_found("decision of yours")
        return record

    async def wait(call: Call, named: DecisionId, call_record: CallRecord) -> Result:
        """Wait for a call that is held for approval. Returns that tool's result, a denial, or a new
        receipt; after a receipt or a timeout, call this again."""
        return await approvals.wait(call, await owned(call, named), call_record)

    async def pending(call: Call, _: NoArguments, call_record: CallRecord) -> DecisionSummaries:
        """List your calls that are held for approval, or are approved and not yet collected."""
        records, _cursor = await decisions.records.newest(
            index("open", call.caller.principal.id),
            MAX_LISTED,
            keep=lambda record: call.caller.endpoint.has_tool(record.decision.upstream, record.decision.tool),
        )
        return DecisionSummaries(list(map(_summary, records)))

    async def cancel(call: Call, named: DecisionId, call_record: CallRecord) -> DecisionSummary:
        """Withdraw a held call of yours, so that it never runs."""
        record = await owned(call, named)
        call_record.decision_id = record.decision.id
        try:
            return _summary(await decisions.change(record.decision.id, _withdrawn) or record)
        except IllegalTransition as error:
            raise WrongState("already_settled", f"{error}, so it cannot be cancelled") from None

    return [
        BuiltinTool("action__wait", wait, ADDS, listed=policy.can_hold, governed=False),
        BuiltinTool(
            "action__pending", pending, READS, listed=policy.can_hold, governed=False, alias="action.pending"
        ),
        BuiltinTool("action__cancel", cancel, ADDS, listed=policy.can_hold, governed=False),
    ]


async def decision_task(approvals: Approvals, decisions: DecisionStore, call: Call) -> Result | None:
    """Serves the task methods; `tasks/get` counts as waiting. None if it is not the caller's."""
    task_id = require(call.params, "taskId", str)
    if not task_id.startswith(ID_PREFIX) or (record := await approvals.owned(call.caller, task_id)) is None:
        return None
    decision_id, original, wait = record.decision.id, OriginalRequest(None), Wait(record.decision.id, 0)
    if call.method == "tasks/cancel":
        with suppress(IllegalTransition):
            await decisions.change(decision_id, _withdrawn)
        return Result({})
    if call.method == "tasks/update":
        record = await decisions.change(decision_id, lambda now: _answered(now, call)) or record
    run = record.run if record.decision.status == "awaiting_input" else None
    told: Fields = {}
    try:
        if run is not None and run.questions.keys() <= run.answers.keys():
            await approvals.advance(call, record, original, run.answers, POLL_PATIENCE_SECONDS)
        state = await approvals.collect(call, wait, original, POLL_PATIENCE_SECONDS)
    except Refusal as refusal:  # it cannot run just now, or no longer may; its status tells which
        state = DecisionState(await decisions.get(decision_id) or record)
        if "url" in refusal.details:
            told = fields_of(
                statusMessage=f"{refusal.cause}. This call goes on after a visit to {refusal.details['url']}"
            )
        elif refusal.code == "over_budget":
            told = fields_of(statusMessage=f"It is approved, but cannot run. {refusal.cause}")
    if call.method == "tasks/update":
        return Result({})
    state = await approvals.hand_over(call, state)
    return Result(
        as_task(state) | told,
        boxed=bool(state.stored and state.stored.result and state.stored.result.boxed),
    )


def _answered(record: DecisionRecord, call: Call) -> Revised:
    if record.decision.status != "awaiting_input" or (run := record.run) is None:
        return record, ()
    given = opened(call.params.get("inputResponses"))
    answers = {key: given[keyed] for key in run.questions if (keyed := f"{run.round}.{key}") in given}
    return replace(record, run=replace(run, answers=answers | run.answers)), ()


def _withdrawn(record: DecisionRecord) -> Revised:
    return record.after("cancel", note=_WITHDRAWN), ()


def _summary(record: DecisionRecord) -> DecisionSummary:
    held = record.decision
    return DecisionSummary(held.id, held.id, held.tool, held.status, held.review_url, held.expires_at)
