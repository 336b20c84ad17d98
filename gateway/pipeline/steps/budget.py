"""Reserves a call's cost before it runs, and gives that back if it certainly did not."""

import asyncio
import hashlib
from contextlib import suppress

from gateway.activity.outcomes import outcome_of
from gateway.base.background import end_of
from gateway.base.clock import Clock
from gateway.catalog.builtin import BuiltinTool
from gateway.pipeline.call import Next, OptionalStep, ToolCall
from gateway.policy.arguments import over_arguments
from gateway.policy.budgets import BudgetReservation, Budgets, Charge, charges_of
from gateway.policy.over_budget import OverBudget, approvable_budgets
from gateway.protocol.call import REQUEST_STATE_SECONDS, Result
from gateway.protocol.errors import INVALID_PARAMS, UNSENT, Refusal, RpcError
from gateway.protocol.fields import Fields, encode, read
from gateway.store.contract import Conflict, Store, StoreError


async def charges_for(call: ToolCall) -> list[Charge]:
    facts = call.plan, call.request.caller.principal, call.circumstances
    if (arguments := call.short_arguments()) is not None:
        return charges_of(arguments, *facts)
    return await over_arguments(call.request.arguments, charges_of, *facts)


class PaidRounds:
    """A round that ends in a question pays for one answer. An answer that is sent again is a new call."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._clock = clock

    async def take(self, call: ToolCall) -> bool:
        if not call.request.is_later_round:
            return False
        if await self._add(call, call.request.params, -1) >= 0:
            return True
        await self._add(call, call.request.params, 1)
        return False

    async def grant(self, call: ToolCall, state_in: Fields) -> None:
        with suppress(StoreError):
            await self._add(call, state_in, 1)

    async def _add(self, call: ToolCall, state_in: Fields, rounds: int) -> int:
        """A server may give no requestState, so the arguments are in the name too."""
        request, state = call.request, read(state_in.get("requestState"), str)
        same = (request.caller.principal.id, call.plan.subject.name, call.record.decision_id, state)
        name = f"paid:{hashlib.sha256(encode((*same, request.arguments_digest()))).hexdigest()[:32]}"
        return await self._store.increment(name, rounds, expires=self._clock.now() + REQUEST_STATE_SECONDS)


def budget(budgets: Budgets, rounds: PaidRounds) -> OptionalStep:
    async def step(call: ToolCall, next: Next) -> Result:
        reservation = None if await rounds.take(call) else await reserve(call)
        try:
            result = await next(call)
        except Exception as error:
            if _did_not_run(call, error):
                await give_back(call, reservation)
            raise
        if result.kind == "input_required":
            await rounds.grant(call, result.fields)
        elif isinstance(call.tool, BuiltinTool) and outcome_of(result) == "tool_error":
            await give_back(call, reservation)
        return result

    async def reserve(call: ToolCall) -> BudgetReservation:
        approved = approvable_budgets(call.plan).intersection(call.approved_over)
        reserving = budgets.reserve(await charges_for(call), approved)
        try:
            await end_of(reserving)
        except asyncio.CancelledError:
            reserving.add_done_callback(lambda done: done.exception() or budgets.give_back(done.result()))
            raise
        if (reservation := reserving.result()).refused:
            raise OverBudget(call.plan, reservation.refused)
        return reservation

    async def give_back(call: ToolCall, reservation: BudgetReservation | None) -> None:
        with suppress(StoreError):
            await (budgets.give_back(reservation) if reservation else rounds.grant(call, call.request.params))

    return OptionalStep(step, lambda plan: bool(plan.budgets))


def _did_not_run(call: ToolCall, error: Exception) -> bool:
    if type(error) is RpcError:  # the gateway has refused a requestState
        return error.code == INVALID_PARAMS and "requestState" in call.request.params
    return isinstance(error, Conflict) or (isinstance(error, Refusal) and error.code in UNSENT)
