"""Keeps a legacy server's call open while a modern caller goes away to answer its questions."""

import asyncio
import secrets
from collections import Counter, deque
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from gateway.base.background import Background
from gateway.base.clock import Clock, Timer
from gateway.base.principal import Principal
from gateway.protocol.call import ANSWER_SECONDS, Call, Handler, Question, Result, answers_in
from gateway.protocol.errors import INVALID_PARAMS, RpcError
from gateway.protocol.fields import Fields, fields_of, read, without
from gateway.protocol.messages import Notification
from gateway.upstream.errors import OutcomeUnknown

MAX_SUSPENDED = 2000
MAX_SUSPENDED_PER_PRINCIPAL = 200
MAX_MISSED_NOTIFICATIONS = 100
# Questions that a server sends together arrive one by one. This gathers them into one round.
GATHER_SECONDS = 0.02
_ABANDON = "mcp-gateway/abandon"  # a parameter of a retry


class BackgroundCall:
    """A call that runs in the background, with the questions that it is waiting on."""

    def __init__(self, call: Call, handler: Handler, background: Background) -> None:
        self.principal = call.caller.principal  # of its latest round
        self._open: dict[str, tuple[Question, asyncio.Future[Fields]]] = {}
        self._woken = asyncio.Event()
        self._attending: Call | None = call
        self._missed: deque[Notification] = deque(maxlen=MAX_MISSED_NOTIFICATIONS)
        # Whoever collects the result gets the exception too.
        self.task = background.spawn(
            _run(handler, replace(call, notify=self._notify, ask=self._ask)), expected=(Exception,)
        )
        self.task.add_done_callback(lambda _: self._woken.set())
        if call.reservation is not None:
            call.reservation.keep_for(self.task)

    @property
    def questions(self) -> dict[str, Question]:
        return {key: question for key, (question, answer) in self._open.items() if not answer.done()}

    def answer(self, responses: dict[str, Fields]) -> None:
        for key in responses.keys() & self.questions.keys():
            self._open[key][1].set_result(responses[key])

    async def attend(self, call: Call) -> None:
        """Pass its notifications to `call` until it has finished or has something to ask."""
        self._attending, self.principal = call, call.caller.principal
        try:
            while self._missed:
                self._notify(self._missed.popleft())
            while not self.task.done() and not self.questions:
                self._woken.clear()
                await self._woken.wait()
                if self.questions:
                    await asyncio.sleep(GATHER_SECONDS)
        finally:
            self._attending = None

    async def _ask(self, question: Question) -> Fields:
        key, answer = secrets.token_hex(6), asyncio.get_running_loop().create_future()
        self._open[key] = Question(question.method, without(question.params, "elicitationId")), answer
        self._woken.set()
        try:
            fields: Fields = await answer
            return fields
        finally:
            del self._open[key]

    def _notify(self, notification: Notification) -> None:
        call = self._attending
        if call is None:
            self._missed.append(notification)
        elif notification.method != "notifications/progress":
            call.notify(notification)
        elif (token := call.meta.get("progressToken")) is not None:  # each retry brings its own
            call.notify(Notification(notification.method, {**notification.params, "progressToken": token}))


async def _run(handler: Handler, call: Call) -> Result:
    return await handler(call)


def suspended_on(call: Call) -> str | None:
    """The process that holds the call which this one retries."""
    node, dot, _ = (read(call.params.get("requestState"), str) or "").partition(".")
    return node if dot else None


def abandoning(call: Call, asking: Result) -> Call | None:
    """The retry that ends a suspended call, on whichever process has it, instead of answering it."""
    state = read(asking.fields.get("requestState"), str)
    retry = replace(call, params=call.params | fields_of(requestState=state or "", **{_ABANDON: True}))
    return retry if suspended_on(retry) else None


class SuspendedCalls:
    def __init__(self, node: str, clock: Clock, background: Background) -> None:
        self._node = node
        self._clock = clock
        self._background = background
        self._suspended: dict[str, tuple[BackgroundCall, Timer]] = {}
        self._counts: Counter[str] = Counter()

    def begin(self, call: Call, handler: Handler) -> BackgroundCall:
        return BackgroundCall(call, handler, self._background)

    async def start(self, call: Call, handler: Handler) -> Result:
        return await self._next_round(self.begin(call, handler), call)

    async def resume(self, handle: str, call: Call) -> Result:
        if _ABANDON in call.params:
            self.abandon(handle)
            raise RpcError(INVALID_PARAMS, "The call was abandoned")
        answers = answers_in(call)
        live = self.take(handle)  # a handle works once, so a replayed retry cannot answer twice
        if live is None:
            raise RpcError(INVALID_PARAMS, "This requestState was already used, or its call has ended")
        live.answer(answers)
        return await self._next_round(live, call)

    async def _next_round(self, live: BackgroundCall, call: Call) -> Result:
        try:
            await live.attend(call)
        except asyncio.CancelledError:
            live.task.cancel()
            raise
        if live.task.cancelled():
            raise OutcomeUnknown("was disconnected")
        if live.task.done():
            return live.task.result()
        handle = f"{self._node}.{secrets.token_hex(16)}"
        self.suspend(handle, live)
        return Result(fields_of(inputRequests=live.questions, requestState=handle), "input_required")

    def suspend(self, handle: str, live: BackgroundCall) -> None:
        if (
            len(self._suspended) >= MAX_SUSPENDED
            or self._counts[live.principal.id] >= MAX_SUSPENDED_PER_PRINCIPAL
        ):
            live.task.cancel()
            raise OutcomeUnknown("asked for input, but too many calls are already waiting for an answer")
        self._counts[live.principal.id] += 1
        self._suspended[handle] = live, self._clock.call_later(ANSWER_SECONDS, lambda: self.abandon(handle))

    def peek(self, handle: str) -> BackgroundCall | None:
        return self._suspended[handle][0] if handle in self._suspended else None

    def take(self, handle: str) -> BackgroundCall | None:
        if handle not in self._suspended:
            return None
        live, timer = self._suspended.pop(handle)
        timer.cancel()
        self._counts -= Counter([live.principal.id])
        return live

    def abandon(self, handle: str) -> None:
        if live := self.take(handle):
            live.task.cancel()

    async def abandon_all(self, is_withdrawn: Callable[[Principal], Awaitable[bool]]) -> None:
        for handle, (live, _) in list(self._suspended.items()):
            if await is_withdrawn(live.principal):
                self.abandon(handle)
