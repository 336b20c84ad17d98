"""What a requester can ask over MCP about its own decisions. Nothing here decides one."""

from contextlib import suppress
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from gateway.activity.recorder import Trail
from gateway.api.routes import ApiError, not_found
from gateway.approvals.decision import Case, IllegalStep, Status
from gateway.approvals.runner import Attendance, Standing
from gateway.approvals.service import Desk
from gateway.approvals.store import Ledger, Revised
from gateway.approvals.tasks import as_task
from gateway.catalog.builtin import ADDS, READS, BuiltinTool
from gateway.policy.rulebook import InForce
from gateway.protocol.call import Call, Result
from gateway.protocol.errors import Refusal
from gateway.protocol.fields import opened, require
from gateway.store.table import index

MAX_LISTED = 200
# How long a poll waits for the call that it has set off.
POLL_PATIENCE_SECONDS = 1.0
_WITHDRAWN = "Its requester withdrew it"


class Named(Struct):
    decision_id: str


class Nothing(Struct):
    pass


class Summary(Struct):
    id: str
    decision_id: str
    tool: str
    status: Status
    review_url: str
    expires_at: datetime


class Summaries(Struct):
    items: list[Summary]


def approval_tools(desk: Desk, ledger: Ledger, policy: InForce) -> list[BuiltinTool]:
    async def owned(call: Call, named: Named) -> Case:
        if (case := await desk.owned(call.caller, named.decision_id)) is None:
            raise not_found("decision of yours")
        return case

    async def wait(call: Call, named: Named, trail: Trail) -> Result:
        """Wait for a call that is held for approval. Returns that tool's result, a denial, or a new
        receipt; after a receipt, call this again."""
        return await desk.wait(call, await owned(call, named), trail)

    async def pending(call: Call, _: Nothing, trail: Trail) -> Summaries:
        """List your calls that are held for approval, or are approved and not yet collected."""
        cases, _cursor = await ledger.cases.newest(index("open", call.caller.principal.id), MAX_LISTED)
        return Summaries(
            [_summary(case) for case in cases if call.caller.scope in (None, case.decision.upstream)]
        )

    async def cancel(call: Call, named: Named, trail: Trail) -> Summary:
        """Withdraw a held call of yours, so that it never runs."""
        case = await owned(call, named)
        trail.decision_id = case.decision.id
        try:
            return _summary(await ledger.change(case.decision.id, _withdrawn) or case)
        except IllegalStep as error:
            raise ApiError(409, "already_settled", f"{error}, so it cannot be cancelled") from None

    return [
        BuiltinTool("action__wait", wait, ADDS, listed=policy.can_hold, governed=False),
        BuiltinTool(
            "action__pending", pending, READS, listed=policy.can_hold, governed=False, alias="action.pending"
        ),
        BuiltinTool("action__cancel", cancel, ADDS, listed=policy.can_hold, governed=False),
    ]


async def decision_task(desk: Desk, ledger: Ledger, call: Call) -> Result | None:
    """Serves the task methods; `tasks/get` counts as waiting. None if it is not the caller's."""
    if (case := await desk.owned(call.caller, require(call.params, "taskId", str))) is None:
        return None
    decision_id, attendance = case.decision.id, Attendance(own=False)
    if call.method == "tasks/cancel":
        with suppress(IllegalStep):
            await ledger.change(decision_id, _withdrawn)
        return Result({})
    if call.method == "tasks/update":
        case = await ledger.change(decision_id, lambda now: _answered(now, call)) or case
    run = case.run if case.decision.status == "awaiting_input" else None
    try:
        if run is not None and run.questions.keys() <= run.answers.keys():
            await desk.advance(call, case, attendance, run.answers, POLL_PATIENCE_SECONDS)
        standing = await desk.collect(call, decision_id, attendance, 0, POLL_PATIENCE_SECONDS)
    except Refusal:  # it cannot run just now, or no longer may; its status tells which
        standing = Standing(await ledger.get(decision_id) or case)
    if call.method == "tasks/update":
        return Result({})
    standing = await desk.hand_over(standing)
    return Result(
        as_task(standing),
        boxed=bool(standing.ending and standing.ending.result and standing.ending.result.boxed),
    )


def _answered(case: Case, call: Call) -> Revised:
    if case.decision.status != "awaiting_input" or (run := case.run) is None:
        return case, ()
    given = opened(call.params.get("inputResponses"))
    answers = {key: given[keyed] for key in run.questions if (keyed := f"{run.round}.{key}") in given}
    return replace(case, run=replace(run, answers=answers | run.answers)), ()


def _withdrawn(case: Case) -> Revised:
    return case.after("cancel", note=_WITHDRAWN), ()


def _summary(case: Case) -> Summary:
    held = case.decision
    return Summary(held.id, held.id, held.tool, held.status, held.review_url, held.expires_at)
