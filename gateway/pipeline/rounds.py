"""Resolves `input_required` for a caller that can be asked while its call is open."""

import asyncio
from collections.abc import Awaitable

from msgspec.structs import replace

from gateway.protocol.call import Call, Handler, Question, Result
from gateway.protocol.errors import INTERNAL_ERROR, PeerError, Refusal, missing_capability
from gateway.protocol.fields import Fields, opened, raw, read, without

MAX_ROUNDS = 32
MAX_QUESTIONS = 32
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
            if refusal.code != "upstream_unavailable" or "decision_id" in refusal.details:
                raise
            raise Refusal("outcome_unknown", refusal.cause) from None
    if result.kind == "input_required":
        raise PeerError(INTERNAL_ERROR, f"The server still wanted input after {MAX_ROUNDS} rounds")
    return result


async def gather_answers(call: Call, requests: Fields) -> dict[str, Fields]:
    """Ask them all at once. The modern revision cannot tell a server that a question failed, so
    the first failure ends the call."""
    questions = [question for request in requests.values() if (question := read(request, Question))]
    if len(questions) < len(requests) or len(questions) > MAX_QUESTIONS:
        raise PeerError(INTERNAL_ERROR, f"The server sent malformed input requests, or over {MAX_QUESTIONS}")
    for question in questions:
        if missing := call.caller.capabilities.missing_for(question.method, question.params):
            raise missing_capability(missing)
    if call.ask is None:
        raise PeerError(INTERNAL_ERROR, "The server asked for input where this client cannot be asked")
    asking = [asyncio.ensure_future(call.ask(question)) for question in questions]
    try:
        return dict(zip(requests, await asyncio.gather(*asking), strict=True))
    finally:
        for task in asking:
            task.cancel()
