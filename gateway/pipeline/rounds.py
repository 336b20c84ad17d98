"""Resolves `input_required` for a caller that can be asked while its call is open."""

import asyncio
from collections.abc import Awaitable

from msgspec.structs import replace

from gateway.protocol.call import Call, Handler, Result
from gateway.protocol.errors import INTERNAL_ERROR, UNSENT, PeerError, Refusal
from gateway.protocol.fields import opened, raw, without
from gateway.store.contract import StoreError
from gateway.upstream.adapters.answers import gather_answers

MAX_ROUNDS = 32
# A round with no questions means "not yet": wait a little longer each time.
IDLE_ROUND_SECONDS = 0.05


def through_all_rounds(call: Call, send: Handler) -> Awaitable[Result]:
    return send(call) if call.ask is None else _rounds(call, send)


async def _rounds(call: Call, send: Handler) -> Result:
    result = await send(call)
    for number in range(1, MAX_ROUNDS + 1):
        if result.kind != "input_required":
            return result
        params = without(call.params, "inputResponses", "requestState")
        if questions := opened(result.fields.get("inputRequests")):
            params["inputResponses"] = raw(await gather_answers(call, questions))
        else:
            await asyncio.sleep(IDLE_ROUND_SECONDS * number)
        if "requestState" in result.fields:
            params["requestState"] = result.fields["requestState"]
        try:
            result = await send(replace(call, params=params))
        except Refusal as refusal:  # this round may not have run, but an earlier one did
            if refusal.code not in UNSENT or "decision_id" in refusal.details:
                raise
            raise Refusal("outcome_unknown", refusal.cause) from None
        except StoreError:
            raise Refusal(
                "outcome_unknown", "The gateway's store failed between two rounds of the call"
            ) from None
    if result.kind == "input_required":
        raise PeerError(INTERNAL_ERROR, f"The server still wanted input after {MAX_ROUNDS} rounds")
    return result
