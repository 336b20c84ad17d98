"""What can go wrong with a request, split by who caused it."""

from typing import Any, Literal

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
HEADER_MISMATCH = -32020
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022
# Only legacy revisions have these two.
RESOURCE_NOT_FOUND = -32002
URL_ELICITATION_REQUIRED = -32042

# Our own, so outside the range that JSON-RPC reserves. It travels under 503 in either era.
STORE_UNAVAILABLE = -31000

# The codes for which revision 2026-07-28 names an HTTP status. The rest travel under 200.
MODERN_STATUS = {
    METHOD_NOT_FOUND: 404,
    HEADER_MISMATCH: 400,
    MISSING_CAPABILITY: 400,
    UNSUPPORTED_VERSION: 400,
    STORE_UNAVAILABLE: 503,
}

RefusalCode = Literal[
    "denied",
    "pending_approval",
    "expired",
    "cancelled",
    "rate_limited",
    "upstream_unavailable",
    "connection_required",
    "outcome_unknown",
    "blocked",
    "over_budget",
]
# The server was never reached, or turned the request away unrun.
UNSENT: tuple[RefusalCode, ...] = ("upstream_unavailable", "connection_required")
_ADVICE: dict[RefusalCode, str] = {
    "denied": "It did not run. Tell the user, and do not try to get the same effect another way.",
    "rate_limited": "Try again shortly.",
    "upstream_unavailable": "The request did not run, so it is safe to try again shortly.",
    "outcome_unknown": "The request may have run. Check whether it took effect before you repeat it.",
}


class RpcError(Exception):
    """A JSON-RPC error. Raised as it is, the gateway found fault with the request."""

    def __init__(self, code: int, message: str, data: Any = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.data = data


class PeerError(RpcError):
    """An error that the other side answered with, to be passed on."""


class Rejection(RpcError):
    """A request turned away before it became a call, with the HTTP status that fits."""

    def __init__(self, code: int, message: str, data: Any = None, *, status: int = 400) -> None:
        super().__init__(code, message, data)
        self.status = status


class NoAnswer(RpcError):
    """The upstream or the store could not be reached. Asking again may work."""


class Denied(RpcError):
    """The caller asked for something it may not use, and is told that there is no such thing."""


class Refusal(Exception):
    """The gateway stopped a call. The text says why, and tells a model what to do next."""

    def __init__(self, code: RefusalCode, cause: str, advice: str | None = None, **details: Any) -> None:
        super().__init__(cause)
        self.code = code
        self.cause = cause
        self.advice = advice  # unless it is the usual for the code
        self.text = f"{cause}{'.' * (not cause.endswith('?'))} {advice or _ADVICE[code]}"
        self.details = {"code": code, **details}


def quoted(text: str) -> str:
    """A peer's text, short enough for an error message."""
    return repr(text if len(text) <= 200 else text[:200] + "…")


def method_not_found(method: str) -> RpcError:
    return RpcError(METHOD_NOT_FOUND, f"Method not found: {quoted(method)}")


def missing_capability(required: dict[str, Any]) -> RpcError:
    return RpcError(
        MISSING_CAPABILITY,
        f"The server needs a capability that this client did not declare: {', '.join(required)}",
        {"requiredCapabilities": required},
    )
