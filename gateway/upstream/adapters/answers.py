"""Puts a modern server's questions to a caller that can be asked while its call is open."""

import asyncio

from gateway.protocol.call import Call, Question
from gateway.protocol.errors import INTERNAL_ERROR, PeerError, missing_capability
from gateway.protocol.fields import Fields, read

MAX_QUESTIONS = 32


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
