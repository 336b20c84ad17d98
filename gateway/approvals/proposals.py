"""Carries out an approved proposal. It needs nothing from its requester, so it runs at once."""

from collections.abc import Awaitable, Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gateway.activity.recorder import Recorder
from gateway.approvals.checks import ApprovalChecks
from gateway.approvals.decision import Decision, DecisionRecord, Stale, StoredResult
from gateway.approvals.executions import settled
from gateway.approvals.results import ResultStore
from gateway.approvals.store import Save
from gateway.pipeline.chain import Pipeline
from gateway.policy.guard_model import fingerprints_of
from gateway.protocol.call import GATEWAY, Call, Result
from gateway.protocol.errors import Refusal
from gateway.store.contract import Write


class Delivery(Struct):
    """How a proposed action stands with its handler, for those who see the decision but not its trigger."""

    handler_disabled: bool
    status: str | None  # of its trigger, while it has one
    note: str | None  # why that is dead


FindDelivery = Callable[[Decision], Awaitable[Delivery]]


class Proposals:
    def __init__(
        self, checks: ApprovalChecks, execute: Pipeline, results: ResultStore, recorder: Recorder
    ) -> None:
        self._checks = checks
        self._execute = execute
        self._results = results
        self._recorder = recorder

    async def conclude(self, record: DecisionRecord, save: Save) -> DecisionRecord:
        """The last vote, the trigger, the result and the event are one commit, which the last step makes.
        So a Conflict passes back through the steps, to whoever casts the vote again."""
        held, saved = record.decision, None
        if held.handler_id is None or held.status != "approved":
            return await save(record, ())

        async def commit(result: Result, writes: Sequence[Write]) -> None:
            nonlocal saved
            event = self._recorder.execution(call.record, "ok", result)
            kept = self._results.keep(
                held, StoredResult(result, None, fingerprints_of(call.plan.result_guards))
            )
            done = record.after("start").after("complete", trigger_id=call.record.trigger_id)
            saved = await save(done.with_event(call.record.event), [*writes, *event, kept])

        try:
            caller = replace(GATEWAY, principal=await self._checks.requester(record))
            request = Call(caller, "tools/call", {"arguments": held.arguments}, size=len(held.arguments))
            call = replace(await self._checks.before_run(record, request), commit=commit)
            await self._execute.run(call)
            stale = Stale("The action no longer has the handler that was approved")  # unless it has committed
        except Stale as error:
            stale = error
        except Refusal as refusal:
            stale = Stale(refusal.cause, denied=refusal.code in ("denied", "over_budget"))
        voided = record.voided(stale)
        return saved or await save(voided, settled(self._recorder, voided))
