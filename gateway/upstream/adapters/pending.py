"""The requests in flight on one connection, and which of them a server's message belongs to."""

import asyncio

from msgspec import Struct

from gateway.base.clock import Clock
from gateway.base.deadline import Deadline
from gateway.base.principal import ANONYMOUS
from gateway.protocol.call import INTERACTIVE_METHODS, Call, Caller
from gateway.protocol.errors import RpcError
from gateway.protocol.fields import opened, read
from gateway.protocol.messages import Notification, Request, RequestId
from gateway.protocol.versions import RELATED_TASK_KEY, SUBSCRIPTION_KEY

# A server may ignore a cancellation and go on to ask or log. For this long, nothing that could
# have come from the abandoned call is shown to another principal.
ABANDONED_SECONDS = 60
# A server may also log about a call that it has answered.
AFTERMATH_SECONDS = 10
# Questions that one call sends together arrive within this time.
BURST_SECONDS = 0.1


class PendingRequest(Struct, eq=False):
    call: Call
    deadline: Deadline
    sent_at: float
    questions: dict[RequestId, asyncio.Task[None]] = {}
    asked_at: float = 0.0
    lacked: RpcError | None = None  # a question that the caller had no capability for

    @property
    def is_interactive(self) -> bool:
        return self.call.method in INTERACTIVE_METHODS or self.task_id is not None

    @property
    def task_id(self) -> str | None:
        return read(self.call.params.get("taskId"), str) if self.call.method == "tasks/result" else None


def related_task(message: Request | Notification) -> str | None:
    return read(opened(opened(message.params.get("_meta")).get(RELATED_TASK_KEY)).get("taskId"), str)


class PendingRequests:
    def __init__(self, clock: Clock, *, shared: bool) -> None:
        self.by_id: dict[RequestId | None, PendingRequest] = {}
        self._clock = clock
        self._abandoned: dict[str, float] = {}  # by principal: until when
        self._shared = shared
        self._finished: list[tuple[str, float]] = []  # the same, for the last two whose calls ended

    def abandon(self, caller: Caller) -> None:
        now = self._clock.now()
        self._abandoned = {name: until for name, until in self._abandoned.items() if until > now}
        self._abandoned[caller.principal.id] = now + ABANDONED_SECONDS

    def finish(self, request_id: RequestId) -> None:
        pending = self.by_id.pop(request_id)
        if self._shared and pending.is_interactive:
            principal = pending.call.caller.principal.id
            earlier = [finished for finished in self._finished if finished[0] != principal]
            self._finished = [(principal, self._clock.now() + AFTERMATH_SECONDS), *earlier[:1]]

    def asked(self, pending: PendingRequest) -> None:
        pending.asked_at = self._clock.now()

    def interactive(self) -> list[PendingRequest]:
        return [f for f in self.by_id.values() if f.is_interactive]

    def owner(self, message: Request | Notification, during: RequestId | None) -> PendingRequest | None:
        """The request that raised a message, or None if there is none or its caller would be a guess."""
        if during is not None:
            return self.by_id.get(during)
        if message.method == "notifications/progress":
            return self.by_id.get(read(message.params.get("progressToken"), int))
        if (subscription := opened(message.params.get("_meta")).get(SUBSCRIPTION_KEY)) is not None:
            return self.by_id.get(read(subscription, int))
        candidates = self.interactive()
        if (task_id := related_task(message)) is not None:
            return next((pending for pending in candidates if pending.task_id == task_id), None)
        callers = {(pending.call.caller.principal.id, pending.call.caller.session) for pending in candidates}
        if len(callers) != 1:
            return None
        ((principal, session),) = callers
        now = self._clock.now()
        others = [*self._abandoned.items(), *(self._finished if isinstance(message, Notification) else ())]
        if any(until > now for name, until in others if name != principal):
            return None
        # A call that awaits an answer is taken to be blocked, unless it has only just asked or they all do.
        running = (
            [pending for pending in candidates if not pending.questions]
            or [pending for pending in candidates if now - pending.asked_at < BURST_SECONDS]
            or candidates
        )
        if len(running) > 1 and session is None and (self._shared or principal == ANONYMOUS.id):
            return None  # one name may stand for several callers
        # The caller is certain, and the answer finds its request whichever of its calls carries the
        # question. The likeliest is the newest call, or the first of several that started together.
        return next(pending for pending in running if running[-1].sent_at - pending.sent_at < BURST_SECONDS)
