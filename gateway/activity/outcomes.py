"""How the end of a call reads in its event. There is no I/O here."""

import asyncio

from msgspec import Raw, Struct

from gateway.activity.events import Outcome, Ran
from gateway.base.errors import RequestError
from gateway.base.redaction import MAX_DOCUMENT_BYTES
from gateway.protocol.call import Result
from gateway.protocol.errors import UNSENT, Denied, NoAnswer, PeerError, Refusal, RpcError
from gateway.protocol.fields import raw, read
from gateway.store.contract import StoreError

MAX_ERROR_BLOCKS = 10
_TRUE = raw(True)
_REFUSED: dict[str, Outcome] = {
    "denied": "denied",
    "expired": "denied",
    "blocked": "denied",
    "over_budget": "denied",
    "pending_approval": "pending_approval",
    "cancelled": "cancelled",
    "rate_limited": "rate_limited",
}


class Failure(Struct, frozen=True):
    """Why a call gave no good result. It is not masked yet."""

    text: str | None
    code: str | None = None
    is_servers: bool = False  # the words are a server's, which may repeat the arguments
    ran: Ran | None = None  # if its cause knows


class _Block(Struct):
    text: str = ""


def outcome_of(end: Result | BaseException) -> Outcome:
    if isinstance(end, Result):
        if end.kind == "complete":
            return "tool_error" if end.fields.get("isError") == _TRUE else "ok"
        return "task" if end.kind == "task" else "input_required"
    if isinstance(end, asyncio.CancelledError):
        return "cancelled"
    if isinstance(end, Refusal):
        return _REFUSED.get(end.code, "upstream_error")
    if isinstance(end, Denied):
        return "denied"
    if isinstance(end, RpcError) and not isinstance(end, PeerError | NoAnswer):
        return "invalid"
    return "upstream_error"


def failure_of(end: Result | BaseException) -> Failure:
    """Of a result, only if the tool has reported an error in it."""
    if isinstance(end, Result):
        return Failure(_text_in(end.fields.get("content")), is_servers=True)
    if isinstance(end, Refusal):
        return Failure(
            None if end.code == "pending_approval" else end.cause, end.code, ran=end.details.get("ran")
        )
    if isinstance(end, PeerError):
        return Failure(f"{end.message} (error {end.code})", is_servers=True)
    if isinstance(end, RpcError | RequestError):
        return Failure(str(end))
    if isinstance(end, asyncio.CancelledError):
        return Failure("Its caller cancelled it, went away or lost its credential, or the gateway stopped")
    if isinstance(end, StoreError):
        return Failure("The gateway's store was unavailable")
    return Failure("The gateway failed on this request; its log has the cause")


def ran_of(outcome: Outcome, failure: Failure | None, *, invoked: bool) -> Ran:
    """`invoked` says that the call got as far as its tool, which may still have turned it away."""
    if failure and failure.ran:
        return failure.ran
    code = failure.code if failure else None
    if code == "outcome_unknown":
        return "maybe"
    if not invoked or code in UNSENT or (outcome == "tool_error" and failure and not failure.is_servers):
        return "no"
    return "yes" if outcome in ("ok", "tool_error", "input_required", "task") else "maybe"


def _text_in(content: Raw | None) -> str | None:
    if content is not None and len(content) > MAX_DOCUMENT_BYTES:
        return f"[{len(content)} bytes]"
    blocks = (read(block, _Block) for block in (read(content, list[Raw]) or [])[:MAX_ERROR_BLOCKS])
    return "\n".join(block.text for block in blocks if block and block.text) or None
