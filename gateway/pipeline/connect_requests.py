"""Asks a client that takes URL elicitation to open the page where its person connects an account, and then
makes the call again. The link is the same for everyone, so passing it on gains nobody anything."""

from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gateway.base.clock import Clock
from gateway.base.sealing import Sealer
from gateway.pipeline.progress import ProgressReporter
from gateway.protocol.call import ANSWER_SECONDS, Call, Handler, Question, Result, answers_in, refusal_result
from gateway.protocol.elicitation import accepts, for_legacy, url_question
from gateway.protocol.errors import INVALID_PARAMS, PeerError, Refusal, RpcError
from gateway.protocol.fields import fields_of, read, without
from gateway.upstream.auth.accounts import has_person_to_connect
from gateway.upstream.connectable import ConnectableUpstream
from gateway.upstream.lists.naming import SEPARATOR
from gateway.upstream.lists.unconnected import CONNECT
from gateway.upstream.registry import UpstreamRegistry

# A round ends within the official clients' timeout, and there are fewer than the ten that they allow.
WAIT_SECONDS, MAX_ROUNDS = 30.0, 8
MAX_QUESTIONS = 2  # to connect, and perhaps once more for a scope
_PREFIX, _KEY = "connect.", "connect"


class _Asked(Struct, frozen=True):
    upstream: str
    account: str | None  # the one that would not do
    questions: int
    rounds: int


class ConnectRequests:
    def __init__(self, upstreams: UpstreamRegistry, sealer: Sealer, clock: Clock) -> None:
        self._upstreams = upstreams
        self._sealer = sealer
        self._clock = clock

    def around(self, handler: Handler) -> Handler:
        def handle(call: Call) -> Awaitable[Result]:
            return self._call(call, handler) if call.caller.capabilities.url else handler(call)

        return handle

    async def _call(self, call: Call, handler: Handler) -> Result:
        if (asked := self._resumed(call)) is not None:
            answer = answers_in(call).get(_KEY)
            call = replace(call, params=without(call.params, "requestState", "inputResponses"))
            with self._reporting(call) as call:
                asked = await self._wait(call, asked, answer is None or accepts(answer), WAIT_SECONDS)
        while True:
            try:
                return await handler(
                    replace(call, only_connects=True) if asked and _is_connect(call) else call
                )
            except Refusal as refusal:
                if refusal.code != "connection_required":
                    raise
                if (after := self._next(call, refusal, asked)) is None:
                    if call.method == "tools/call":
                        return refusal_result(refusal)
                    raise
                question = None if asked and after.questions == asked.questions else _question(refusal)
            if call.ask is None:
                state = self._sealer.seal(msgspec.json.encode(after).decode(), _purpose(call), ANSWER_SECONDS)
                asking = fields_of(inputRequests=question and {_KEY: question}, requestState=_PREFIX + state)
                return Result(asking, "input_required")
            with self._reporting(call) as call:
                asked = await self._ask(call, after, question)
            if not call.is_awaited():
                raise Refusal("cancelled", "The client has hung up", "It did not run.")

    @contextmanager
    def _reporting(self, call: Call) -> Iterator[Call]:
        """Gives the call to go on with."""
        progress = ProgressReporter(call, self._clock)
        with progress.reporting("Waiting for an account to be connected"):
            yield replace(call, notify=progress.pass_on)

    def _next(self, call: Call, refusal: Refusal, asked: _Asked | None) -> _Asked | None:
        """None if the caller is to have the refusal."""
        upstream = self._upstreams.by_name.get(refusal.details["upstream"])
        if call.is_later_round or not isinstance(upstream, ConnectableUpstream):
            return None
        if not has_person_to_connect(upstream.connect, call.caller.principal):
            return None
        account = upstream.as_last_used_by(call.caller).account
        now = _Asked(upstream.name, account.id if account else None, 1, 1)
        if asked is None:
            return now
        questions = asked.questions + (now.account not in (None, asked.account))
        is_over = questions > MAX_QUESTIONS or asked.rounds >= MAX_ROUNDS
        return None if is_over else replace(now, questions=questions, rounds=asked.rounds + 1)

    async def _ask(self, call: Call, asked: _Asked, question: Question | None) -> _Asked:
        """A legacy client, which is also told when it is over (2025-11-25 elicitation)."""
        assert call.ask is not None
        completion = None
        if question is not None:
            question, when_over = for_legacy(question)
            with suppress(PeerError):
                completion = when_over if accepts(await call.ask(question)) else None
        asked = await self._wait(call, asked, completion is not None, WAIT_SECONDS * MAX_ROUNDS)
        if completion is not None:
            call.notify(completion)
        return asked

    async def _wait(self, call: Call, asked: _Asked, accepted: bool, seconds: float) -> _Asked:
        upstream = self._upstreams.by_name.get(asked.upstream)
        if not accepted or not isinstance(upstream, ConnectableUpstream):
            return replace(asked, rounds=MAX_ROUNDS)
        connected = await upstream.until_connected(call.caller, asked.account, seconds)
        return asked if connected or call.ask is None else replace(asked, rounds=MAX_ROUNDS)

    def _resumed(self, call: Call) -> _Asked | None:
        state = read(call.params.get("requestState"), str)
        if state is None or not state.startswith(_PREFIX):
            return None
        if (opened := self._sealer.open(state.removeprefix(_PREFIX), _purpose(call))) is None:
            raise RpcError(INVALID_PARAMS, "The requestState has expired, or was not issued for this request")
        return msgspec.json.decode(opened, type=_Asked)


def _question(refusal: Refusal) -> Question:
    return url_question(refusal.details["url"], f"{refusal.cause}. Open this page to connect.")


def _is_connect(call: Call) -> bool:
    return (read(call.params.get("name"), str) or "").split(SEPARATOR, 1)[-1] == CONNECT


def _purpose(call: Call) -> tuple[str, ...]:
    return "connect", call.caller.principal.id, call.method
