"""Takes a legacy server's requests to the caller that raised them, and the answers back."""

import asyncio
from collections.abc import Callable

from gateway.base.background import Background
from gateway.protocol.call import Question
from gateway.protocol.errors import (
    INTERNAL_ERROR,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    RpcError,
    missing_capability,
)
from gateway.protocol.fields import opened, with_meta
from gateway.protocol.messages import Request, RequestId, Response
from gateway.protocol.versions import RELATED_TASK_KEY
from gateway.upstream.adapters.answers import MAX_QUESTIONS
from gateway.upstream.adapters.pending import PendingRequest, PendingRequests, related_task

SendResponse = Callable[[Response], None]


class Questions:
    def __init__(
        self, pending: PendingRequests, timeout: float, background: Background, *, hold_roots: bool
    ) -> None:
        self._pending = pending
        self._timeout = timeout
        self._background = background
        self._hold_roots = hold_roots
        # Asked while no call was open that could carry them: roots, or a task's question.
        self._deferred: dict[RequestId, tuple[Request, SendResponse]] = {}

    def receive(self, request: Request, during: RequestId | None, reply: SendResponse) -> None:
        if request.method == "ping":
            reply(Response(request.id, {}))
        elif pending := self._pending.owner(request, during):
            self._put(pending, request, reply)
        elif during is None and len(self._deferred) < MAX_QUESTIONS and self._can_wait(request):
            self._deferred[request.id] = request, reply
        else:
            reason = "The gateway cannot tell which caller this request is for"
            reply(Response.failure(request.id, RpcError(INVALID_REQUEST, reason)))

    def withdraw(self, request_id: RequestId) -> None:
        self._deferred.pop(request_id, None)
        for pending in self._pending.by_id.values():
            if question := pending.questions.get(request_id):
                question.cancel()

    def forget(self) -> None:
        self._deferred.clear()

    async def ask_deferred(self, pending: PendingRequest) -> None:
        """Roots are answered before the call goes out, so that the server has them when it runs."""
        if not self._deferred or pending.call.ask is None or not pending.is_interactive:
            return
        for request, reply in tuple(self._deferred.values()):
            if related_task(request) == pending.task_id:
                del self._deferred[request.id]
                self._put(pending, request, reply)
        if pending.questions and pending.task_id is None:
            await asyncio.wait(pending.questions.values())

    def _can_wait(self, request: Request) -> bool:
        return related_task(request) is not None or (request.method == "roots/list" and self._hold_roots)

    def _put(self, pending: PendingRequest, request: Request, reply: SendResponse) -> None:
        call = pending.call
        if missing := call.caller.capabilities.missing_for(request.method, request.params):
            pending.lacked = missing_capability(missing)
            refusal = RpcError(METHOD_NOT_FOUND, f"The client does not support {', '.join(missing)}")
        elif call.ask is None:
            refusal = RpcError(INVALID_REQUEST, f"The client cannot be asked during {call.method}")
        elif len(pending.questions) >= MAX_QUESTIONS or request.id in pending.questions:
            refusal = RpcError(INVALID_REQUEST, "Too many open requests, or an id used twice")
        else:
            pending.questions[request.id] = self._background.spawn(self._ask(pending, request, reply))
            pending.questions[request.id].add_done_callback(lambda _: self._settled(pending, request.id))
            self._pending.asked(pending)
            pending.deadline.set(None)  # a person's time is not the server's
            return
        reply(Response.failure(request.id, refusal))

    async def _ask(self, pending: PendingRequest, request: Request, reply: SendResponse) -> None:
        assert pending.call.ask
        # The server's task id means nothing to the client, and must be on the answer.
        task = opened(request.params.get("_meta")).get(RELATED_TASK_KEY)
        question = Question(request.method, with_meta(request.params, RELATED_TASK_KEY, None))
        try:
            reply(Response(request.id, with_meta(await pending.call.ask(question), RELATED_TASK_KEY, task)))
        except RpcError as error:
            reply(Response.failure(request.id, error))
        except asyncio.CancelledError:
            if pending not in self._pending.by_id.values():  # else the server itself withdrew it
                reply(Response.failure(request.id, RpcError(INTERNAL_ERROR, "The call has ended")))
            raise

    def _settled(self, pending: PendingRequest, request_id: RequestId) -> None:
        del pending.questions[request_id]
        if not pending.questions:
            pending.deadline.set(self._timeout)
