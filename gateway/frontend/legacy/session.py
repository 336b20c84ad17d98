"""One legacy client's session: what is stored of it, and what of it lives in this process."""

import asyncio
import secrets
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from msgspec import Raw, Struct, field

from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.cluster.relay import Relay
from gateway.http.reply import Reply
from gateway.protocol import versions
from gateway.protocol.call import ANSWER_SECONDS, Caller, Question, is_as_severe
from gateway.protocol.capabilities import client_capabilities
from gateway.protocol.endpoint import Endpoint
from gateway.protocol.errors import INTERNAL_ERROR, PeerError
from gateway.protocol.fields import Fields, fields_of, read
from gateway.protocol.messages import Message, Notification, Request, RequestId, Response

MAX_STREAMS = 4
MAX_MISSED = 32
TO_CLIENT = "to client"  # the relay topic for a message that another process is to put on its stream


class SessionState(Struct, frozen=True, omit_defaults=True):
    principal: str
    endpoint: str | None = field(name="scope")  # its name
    version: str = versions.UNSTATED
    capabilities: Raw = Raw(b"{}")
    info: Raw = Raw()
    log_level: str | None = None
    subscriptions: tuple[str, ...] = ()
    stream_node: str | None = None  # the process with its newest stream

    @property
    def bound_to(self) -> tuple[str, str | None]:
        return self.principal, self.endpoint


class Watch(Struct, frozen=True):
    rights: Principal  # under which it was allowed
    stop: Callable[[], object]


class Session:
    def __init__(
        self,
        session_id: str | None,
        principal: Principal,
        endpoint: Endpoint,
        state: SessionState,
        relay: Relay,
        clock: Clock,
    ) -> None:
        """A session without an id lasts for one request."""
        self.id = session_id
        # As of its latest request here. Only the id is stored, since groups belong to a credential.
        self.principal = principal
        self.endpoint = endpoint
        self.state = state
        self.watches: dict[str, Watch] = {}  # by resource URI
        self.ended = False
        self._relay = relay
        self._clock = clock
        self._streams: dict[Reply, asyncio.Event] = {}
        self._missed: deque[Notification] = deque(maxlen=MAX_MISSED)
        self._running: dict[asyncio.Task[Response], RequestId] = {}
        self._questions: dict[RequestId | None, asyncio.Future[Response]] = {}

    @property
    def in_use(self) -> bool:
        return bool(self._streams or self._running)

    @property
    def has_stream(self) -> bool:
        return bool(self._streams)

    @property
    def streams_here(self) -> bool:
        return self.state.stream_node == self._relay.node

    @property
    def streams_elsewhere(self) -> bool:
        return self.state.stream_node in self._relay.peers

    @property
    def key(self) -> str | None:
        """Names it to upstreams. An adopted id may later be another principal's, and this may not."""
        return self.id and f"{self.id} {self.state.principal}"

    def caller(self, principal: Principal) -> Caller:
        state = self.state
        capabilities = client_capabilities(state.capabilities, "legacy")
        return Caller(
            principal,
            state.version,
            capabilities,
            self.endpoint,
            self.key,
            state.info or None,
            state.log_level,
        )

    def run(
        self, request_id: RequestId, work: Coroutine[Any, Any, Response], calls: Background
    ) -> asyncio.Task[Response]:
        """A request belongs to the session, not to its POST: only a cancellation stops it."""
        task = calls.spawn(work)
        self._running[task] = request_id
        task.add_done_callback(self._running.pop)
        return task

    def cancel(self, request_id: RequestId | None) -> bool:
        tasks = [task for task, running_id in self._running.items() if running_id == request_id]
        for task in tasks:
            task.cancel()
        return bool(tasks)

    async def stream(self, reply: Reply, *, carries_answers: bool = False) -> None:
        """Send on `reply` until the session or the gateway ends, or newer streams replace it."""
        if len(self._streams) >= MAX_STREAMS:
            next(iter(self._streams.values())).set()
        done = self._streams[reply] = asyncio.Event()
        try:
            while self._missed:
                reply.send(self._missed.popleft())
            if not self.ended:
                await done.wait()
            if carries_answers and self._running:
                await asyncio.wait(self._running)
        finally:
            del self._streams[reply]

    def send(self, message: Message) -> bool:
        """On the newest stream only: a message must not arrive twice."""
        if self.streams_elsewhere:
            self._relay.tell(TO_CLIENT, (self.id, message), self.state.stream_node)
            return True
        return self.send_here(message)

    def send_here(self, message: Message) -> bool:
        return any(reply.send(message) for reply in reversed(self._streams))

    def notify_if_newest(self, reply: Reply, notification: Notification) -> None:
        """For what every stream hears by itself."""
        if reply is next(reversed(self._streams), None) and not self.streams_elsewhere:
            reply.send(notification)

    def notify(self, notification: Notification) -> None:
        """Every process hears these, so only one passes them on. With no stream, they wait for the next."""
        if self.streams_elsewhere or not self._wants(notification):
            return
        if not self.send_here(notification) and notification not in self._missed:
            self._missed.append(notification)

    def notify_on(self, reply: Reply | None, notification: Notification) -> None:
        if self._wants(notification):
            self._send_on(reply, notification)

    async def ask(self, reply: Reply | None, question: Question) -> Fields:
        params = question.params
        if read(params.get("mode"), str) == "url" and "elicitationId" not in params:
            params = params | fields_of(elicitationId=secrets.token_hex(16))
        request = Request(f"gateway-{secrets.token_hex(8)}", question.method, params)
        if self.id is None or not self._send_on(reply, request):
            raise PeerError(
                INTERNAL_ERROR, "The server has a question, and the client has no stream open to get it"
            )
        answer = self._questions[request.id] = asyncio.get_running_loop().create_future()
        try:
            async with self._clock.timeout(ANSWER_SECONDS):
                response: Response = await answer
            return response.unwrap()
        except TimeoutError:
            raise PeerError(
                INTERNAL_ERROR, f"The client did not answer within {ANSWER_SECONDS:g} s"
            ) from None
        finally:
            del self._questions[request.id]
            if answer.cancelled():
                self._send_on(reply, Notification("notifications/cancelled", fields_of(requestId=request.id)))

    def answered(self, response: Response) -> bool:
        if (answer := self._questions.get(response.id)) and not answer.done():
            answer.set_result(response)
        return answer is not None

    def adopt(self, state: SessionState) -> None:
        self.state = state
        if self.streams_elsewhere:  # which has sent them
            self._missed.clear()

    def hang_up(self) -> None:
        for done in self._streams.values():
            done.set()

    def end(self) -> None:
        self.ended = True
        self.hang_up()
        for task in self._running:
            task.cancel()
        self.stop_watching()

    def stop_watching(self) -> None:
        while self.watches:
            self.watches.popitem()[1].stop()

    def _send_on(self, reply: Reply | None, message: Message) -> bool:
        return (reply is not None and reply.send(message)) or self.send(message)

    def _wants(self, notification: Notification) -> bool:
        level = self.state.log_level
        return (
            level is None
            or notification.method != "notifications/message"
            or is_as_severe(notification, level)
        )
