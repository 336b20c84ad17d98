"""The one shape a request has inside the gateway, whichever era sent it or will serve it."""

import hashlib
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, Protocol, get_args

import msgspec
from msgspec import Raw, Struct

from gateway.base.principal import Principal
from gateway.protocol.capabilities import NO_CAPABILITIES, ClientCapabilities
from gateway.protocol.endpoint import MAIN_ENDPOINT, Endpoint
from gateway.protocol.errors import INTERNAL_ERROR, INVALID_PARAMS, NoAnswer, Refusal, RpcError, quoted
from gateway.protocol.fields import Fields, fields_of, read, require
from gateway.protocol.messages import Notification
from gateway.protocol.versions import MODERN, Era

if TYPE_CHECKING:
    from gateway.base.in_flight import Reservation

LogLevel = Literal["debug", "info", "notice", "warning", "error", "critical", "alert", "emergency"]
SEVERITY: dict[str | None, int] = {level: rank for rank, level in enumerate(get_args(LogLevel))}

# The requests during which a server may ask its client something (2026-07-28 MRTR, "Supported Requests").
INTERACTIVE_METHODS = frozenset({"tools/call", "prompts/get", "resources/read"})
# How long a person has to answer a server's question.
ANSWER_SECONDS = 600.0
REQUEST_STATE_SECONDS = 3600.0
OUTCOME_KEY = "mcp-gateway/outcome"
_NULL, _NO_ARGUMENTS = Raw(b"null"), Raw(b"{}")
_JUDGED_KEYS = frozenset({"name", "arguments", "uri", "ref", "type", "requestState", "inputResponses"})
_FOLDED_KEYS = {key.casefold(): key for key in _JUDGED_KEYS}


class Caller(Struct, frozen=True):
    principal: Principal
    version: str
    capabilities: ClientCapabilities
    endpoint: Endpoint = MAIN_ENDPOINT
    session: str | None = None
    info: Raw | None = None
    log_level: str | None = None

    @property
    def era(self) -> Era:
        return "modern" if self.version == MODERN else "legacy"


def is_as_severe(message: Notification, level: str) -> bool:
    return SEVERITY.get(read(message.params.get("level"), str), 0) >= SEVERITY[level]


# For what the gateway asks of a server on its own account. No credential can spell this id.
GATEWAY = Caller(Principal(""), MODERN, NO_CAPABILITIES)


class Question(Struct, frozen=True):
    """A server's request to its client: elicitation, sampling or roots."""

    method: str
    params: Fields = {}


# Never blocks: one slow reader must not stall a process that others share.
Notify = Callable[[Notification], None]
Ask = Callable[[Question], Awaitable[Fields]]


def ignore(_notification: Notification) -> None:
    """For a call that nobody is listening to."""


def always() -> bool:
    return True


class Call(Struct, frozen=True):
    caller: Caller
    method: str
    params: Fields = {}  # without `_meta`
    meta: Fields = {}  # without the keys that describe the client's own hop
    notify: Notify = ignore
    # Set if the caller can be asked while the call is open. Otherwise a question ends the call
    # with `input_required`, and the answer comes in a retry.
    ask: Ask | None = None
    mirrored: Mapping[str, str] | None = None  # `Mcp-Param-*` headers, if the caller's era has them
    size: int = 0  # of the request, in bytes
    destination: str | None = None  # if it is approved: the only upstream, or handler, that it may go to
    reservation: "Reservation | None" = None  # counts its result; the gateway's own requests have none
    only_connects: bool = False  # it was made to the gateway's `connect` tool, whatever now has that name
    was_wrapped: bool = False  # in `tools__call`, so its client has not seen which tool it is
    sent_arguments: Raw | None = None  # if a guard has changed them
    # False once its answer can no longer arrive. In the legacy era, hanging up does not cancel a call.
    is_awaited: Callable[[], bool] = always

    @property
    def arguments(self) -> Raw:
        given = self.params.get("arguments", _NULL)
        return _NO_ARGUMENTS if given == _NULL else given

    @property
    def is_later_round(self) -> bool:
        return "requestState" in self.params or "inputResponses" in self.params

    def arguments_digest(self) -> str:
        """Of what the client sent. The same for equal arguments, which a retry may encode differently."""
        arguments = read(sent := self.sent_arguments or self.arguments, dict[str, Any])
        canonical = msgspec.json.encode(sent if arguments is None else arguments, order="sorted")
        return hashlib.sha256(canonical).hexdigest()


def answers_in(call: Call) -> dict[str, Fields]:
    return (
        require(call.params, "inputResponses", dict[str, Fields]) if "inputResponses" in call.params else {}
    )


def require_plain_keys(params: Fields) -> None:
    """A server that ignores the case of keys would take `Name` for the `name` that was judged."""
    for key in params.keys() - _JUDGED_KEYS:
        if (folded := key.casefold()) in _FOLDED_KEYS:
            raise RpcError(
                INVALID_PARAMS, f"The parameter {quoted(key)} must be spelled '{_FOLDED_KEYS[folded]}'"
            )


class Result(Struct, frozen=True):
    fields: Fields  # without `resultType`
    kind: str = "complete"  # or "input_required", or "task"
    # The tool's `outputSchema` is not an object's, so legacy clients get its output inside one.
    boxed: bool = False
    labels: tuple[str, ...] = ()  # that it gave its caller, and gives again if it is stored and read back


Handler = Callable[[Call], Awaitable[Result]]
P = ParamSpec("P")
Traceable = Callable[Concatenate[Call, P], Awaitable[Result]]


class Traced(Protocol):
    def __call__(self, handler: Traceable[P], upstream: str | None = None) -> Traceable[P]:
        """`handler` inside a span: of a client's request, or of one to `upstream`."""


def untraced(handler: Traceable[P], upstream: str | None = None) -> Traceable[P]:
    return handler


def refusal_result(refusal: Refusal) -> Result:
    """A tool result a model can read. It has no `structuredContent`, which the TypeScript SDK
    would check against the tool's `outputSchema` even on an error."""
    content = [{"type": "text", "text": refusal.text}]
    return Result(fields_of(content=content, isError=True, _meta={OUTCOME_KEY: refusal.details}))


def refusal_error(refusal: Refusal) -> RpcError:
    """The same for a method that has no way to report failure in its result."""
    return NoAnswer(INTERNAL_ERROR, refusal.text, {OUTCOME_KEY: refusal.details})
