"""Asks a client that takes URL elicitation to open the page where its person confirms a call, and waits for
their verdict. The client's answer says only whether waiting is worth it: an agent could forge it."""

import asyncio
from contextlib import suppress

from gateway.approvals.decision import Decision
from gateway.approvals.waiting import Wait, Waiting
from gateway.base.clock import Clock
from gateway.protocol.call import Call, Question, Result, answers_in
from gateway.protocol.elicitation import accepts, for_legacy, url_question
from gateway.protocol.errors import PeerError
from gateway.protocol.fields import fields_of, read
from gateway.settings.model import ApprovalSettings

# The official clients allow ten rounds, and the tool may need some. The first fit any client's timeout.
SHORT_ROUNDS, MAX_ROUNDS = 4, 8
SHORT_SECONDS, LONG_SECONDS = 3.0, 20.0
# A legacy call stays open meanwhile, and the official TypeScript client gives up after 60 s.
LEGACY_SECONDS = 50.0
_KEY = "confirm"


def round_in(call: Call, decision: Decision) -> int | None:
    """If it is the retry of a modern call. Its state is not sealed, since it gives only time to wait."""
    state = read(call.params.get("requestState"), str)
    return next((number for number in range(MAX_ROUNDS) if state == _state(decision, number)), None)


class ConfirmRequests:
    def __init__(self, settings: ApprovalSettings, waiting: Waiting, clock: Clock) -> None:
        self._settings = settings
        self._waiting = waiting
        self._clock = clock

    def seconds_for(self, call: Call, decision: Decision) -> float:
        """How long this request may wait for the person."""
        if call.ask is not None:
            return max(LEGACY_SECONDS, self._settings.wait or 0)
        if (number := round_in(call, decision)) is None:
            return 0
        return SHORT_SECONDS if number < SHORT_ROUNDS else self._settings.wait or LONG_SECONDS

    async def ask(self, call: Call, decision: Decision, wait: Wait) -> Result | None:
        """The end of this round, or None once there is no more to wait for."""
        if call.ask is not None:
            await self._ask_legacy(call, decision, wait)
            return None
        if (number := round_in(call, decision)) is None:
            asking = fields_of(inputRequests={_KEY: _question(decision)}, requestState=_state(decision, 0))
            return Result(asking, "input_required")
        if (answer := answers_in(call).get(_KEY)) is not None and not accepts(answer):
            return None
        if await self._until_decided(wait) or number + 1 == MAX_ROUNDS:
            return None
        return Result(fields_of(requestState=_state(decision, number + 1)), "input_required")

    async def _ask_legacy(self, call: Call, decision: Decision, wait: Wait) -> None:
        """They may decide elsewhere while the client still shows the question, which is then withdrawn."""
        question, completion = for_legacy(_question(decision))
        accepted = asyncio.create_task(_is_accepted(call, question))
        decided = asyncio.create_task(self._until_decided(wait))
        try:
            await asyncio.wait([accepted, decided], return_when=asyncio.FIRST_COMPLETED)
            if not accepted.done():
                await decided
            elif accepted.result() and await decided:
                call.notify(completion)
        finally:
            accepted.cancel()
            decided.cancel()
            await asyncio.gather(accepted, decided, return_exceptions=True)

    async def _until_decided(self, wait: Wait) -> bool:
        record = await self._waiting.as_long_as(
            lambda now: now.awaits_confirmation,
            wait.decision_id,
            self._clock.now() + wait.seconds,
            wait.progress,
        )
        return not record.decision.awaits_confirmation


async def _is_accepted(call: Call, question: Question) -> bool:
    assert call.ask is not None
    with suppress(PeerError):
        return accepts(await call.ask(question))
    return False


def _question(decision: Decision) -> Question:
    because = f" {decision.reason}" if decision.reason else ""
    message = f"{decision.tool} needs your confirmation.{because} Open this page to approve or deny it."
    return url_question(decision.review_url, message)


def _state(decision: Decision, number: int) -> str:
    return f"{decision.id}.{_KEY}.{number}"
