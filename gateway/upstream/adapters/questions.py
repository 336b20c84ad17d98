"""Takes a legacy server's requests to the caller that raised them, and the answers back."""

import asyncio
from collections.abc import Callable

from gateway.base.background import Background
from gateway.pipeline.rounds import MAX_QUESTIONS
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
from gateway.upstream.adapters.pending import Flight, Flights, related_task

Reply = Callable[[Response], None]


class Questions:
    def __init__(self, flights: Flights, timeout: float, background: Background, *, hold_roots: bool) -> None:
        self._flights = flights
        self._timeout = timeout
        self._background = background
        self._hold_roots = hold_roots
        # Asked while no call was open that could carry them: roots, or a task's question.
        self._held: dict[RequestId, tuple[Request, Reply]] = {}

    def receive(self, request: Request, during: RequestId | None, reply: Reply) -> None:
        if request.method == "ping":
            reply(Response(request.id, {}))
        elif flight := self._flights.owner(request, during):
            self._put(flight, request, reply)
        elif during is None and len(self._held) < MAX_QUESTIONS and self._can_wait(request):
            self._held[request.id] = request, reply
        else:
            reason = "The gateway cannot tell which caller this request is for"
            reply(Response.failure(request.id, RpcError(INVALID_REQUEST, reason)))

    def withdraw(self, request_id: RequestId) -> None:
        self._held.pop(request_id, None)
        for flight in self._flights.by_id.values():
            if question := flight.questions.get(request_id):
                question.cancel()

    def forget(self) -> None:
        self._held.clear()

    async def put_held(self, flight: Flight) -> None:
        """Roots are answered before the call goes out, so that the server has them when it runs."""
        if not self._held or flight.call.ask is None or not flight.is_interactive:
            return
        for request, reply in tuple(self._held.values()):
            if related_task(request) == flight.task_id:
                del self._held[request.id]
                self._put(flight, request, reply)
        if flight.questions and flight.task_id is None:
            await asyncio.wait(flight.questions.values())

    def _can_wait(self, request: Request) -> bool:
        return related_task(request) is not None or (request.method == "roots/list" and self._hold_roots)

    def _put(self, flight: Flight, request: Request, reply: Reply) -> None:
        call = flight.call
        if missing := call.caller.capabilities.missing_for(request.method, request.params):
            flight.lacked = missing_capability(missing)
            refusal = RpcError(METHOD_NOT_FOUND, f"The client does not support {', '.join(missing)}")
        elif call.ask is None:
            refusal = RpcError(INVALID_REQUEST, f"The client cannot be asked during {call.method}")
        elif len(flight.questions) >= MAX_QUESTIONS or request.id in flight.questions:
            refusal = RpcError(INVALID_REQUEST, "Too many open requests, or an id used twice")
        else:
            flight.questions[request.id] = self._background.spawn(self._ask(flight, request, reply))
            flight.questions[request.id].add_done_callback(lambda _: self._settled(flight, request.id))
            self._flights.asked(flight)
            self._set_deadline(flight, None)  # a person's time is not the server's
            return
        reply(Response.failure(request.id, refusal))

    async def _ask(self, flight: Flight, request: Request, reply: Reply) -> None:
        assert flight.call.ask
        # The server's task id means nothing to the client, and must be on the answer.
        task = opened(request.params.get("_meta")).get(RELATED_TASK_KEY)
        question = Question(request.method, with_meta(request.params, RELATED_TASK_KEY, None))
        try:
            reply(Response(request.id, with_meta(await flight.call.ask(question), RELATED_TASK_KEY, task)))
        except RpcError as error:
            reply(Response.failure(request.id, error))
        except asyncio.CancelledError:
            if flight not in self._flights.by_id.values():  # else the server itself withdrew it
                reply(Response.failure(request.id, RpcError(INTERNAL_ERROR, "The call has ended")))
            raise

    def _settled(self, flight: Flight, request_id: RequestId) -> None:
        del flight.questions[request_id]
        if not flight.questions:
            self._set_deadline(flight, asyncio.get_running_loop().time() + self._timeout)

    def _set_deadline(self, flight: Flight, when: float | None) -> None:
        if flight in self._flights.by_id.values() and not flight.deadline.expired():
            flight.deadline.reschedule(when)
