"""Decides which era a POST speaks, and checks a modern request against its own headers."""

from collections.abc import Iterable
from functools import lru_cache

from msgspec import Raw, Struct

from gateway.protocol import headers as names
from gateway.protocol import versions
from gateway.protocol.call import SEVERITY
from gateway.protocol.capabilities import ClientCapabilities, client_capabilities
from gateway.protocol.errors import (
    INVALID_PARAMS,
    INVALID_REQUEST,
    UNSUPPORTED_VERSION,
    Rejection,
    RpcError,
    quoted,
)
from gateway.protocol.fields import Fields, opened, read
from gateway.protocol.headers import from_header, mismatch
from gateway.protocol.messages import Message, Notification, Request

_VERSION, _METHOD, _NAME = names.VERSION.lower(), names.METHOD.lower(), names.NAME.lower()


class Legacy(Struct, frozen=True):
    version: str | None  # from the header, which older revisions do not send


class Modern(Struct, frozen=True):
    request: Request
    meta: Fields
    capabilities: ClientCapabilities
    info: Raw | None
    log_level: str | None
    mirrored: dict[str, str]


class Accepts(Struct, frozen=True):
    json: bool
    stream: bool
    names_stream: bool  # and not merely by wildcard


def mcp_headers(headers: Iterable[tuple[str, str]]) -> dict[str, str]:
    """The `Mcp-*` headers, by lower-case name. A repeated one is refused, since a proxy that
    reads the first copy and a server that reads the last would disagree."""
    found: dict[str, str] = {}
    for name, value in headers:
        if name[0] in "Mm" and (key := name.lower()).startswith("mcp-"):
            if key in found:
                raise mismatch(f"{quoted(name)} appears more than once")
            found[key] = value.strip(" \t")
    return found


def stated_version(headers: dict[str, str]) -> str | None:
    version = headers.get(_VERSION)
    if version is not None and version not in versions.SUPPORTED:
        requested = version.encode(errors="replace").decode()[:100]
        raise Rejection(
            UNSUPPORTED_VERSION,
            f"Unsupported protocol version {quoted(requested)}; supported: {', '.join(versions.SUPPORTED)}",
            {"supported": versions.SUPPORTED, "requested": requested},
        )
    return version


def classify(headers: dict[str, str], body: Message | list[Raw]) -> Legacy | Modern | None:
    """None stands for a modern notification, which needs no handling."""
    meta = opened(body.params.get("_meta")) if isinstance(body, Request) else {}
    claimed = read(meta.get(versions.VERSION_KEY), str)
    if claimed is not None and claimed != headers.get(_VERSION):
        raise mismatch(f"{names.VERSION} must equal the version in params._meta, {quoted(claimed)}")
    version = stated_version(headers)
    if version != versions.MODERN:
        return Legacy(version)
    if isinstance(body, Notification):
        return None
    if not isinstance(body, Request):
        raise Rejection(INVALID_REQUEST, f"Revision {version} takes one request or notification per POST")
    if claimed is None and body.method == "initialize":
        return Legacy(None)  # a handshake that proposes a version too new for one
    if claimed is None or versions.CAPABILITIES_KEY not in meta:
        key = versions.CAPABILITIES_KEY if claimed else versions.VERSION_KEY
        raise Rejection(INVALID_PARAMS, f"params._meta must have the key '{key}'")
    _check_routing_headers(headers, body)
    return _modern(headers, body, meta)


def _check_routing_headers(headers: dict[str, str], request: Request) -> None:
    if _METHOD not in headers:
        raise mismatch(f"{names.METHOD} is required")
    if headers[_METHOD] != request.method:
        raise mismatch(f"{names.METHOD} differs from the body's method, {quoted(request.method)}")
    key = names.NAMED_BY.get(request.method)
    name = read(request.params.get(key), str) if key else None
    if name is None:
        return
    if _NAME not in headers:
        raise mismatch(f"{names.NAME} is required for {request.method}")
    if from_header(headers[_NAME]) != name:
        raise mismatch(f"{names.NAME} differs from params.{key}, {quoted(name)}")


def _modern(headers: dict[str, str], request: Request, meta: Fields) -> Modern:
    del meta[versions.VERSION_KEY]
    try:
        capabilities = client_capabilities(meta.pop(versions.CAPABILITIES_KEY), "modern")
    except RpcError as error:
        raise Rejection(error.code, error.message) from None
    stated_level = meta.pop(versions.LOG_LEVEL_KEY, None)
    level = read(stated_level, str)
    if stated_level is not None and level not in SEVERITY:
        raise Rejection(INVALID_PARAMS, f"'{versions.LOG_LEVEL_KEY}' is not a log level")
    mirrored = {name: value for name, value in headers.items() if name.startswith(names.PARAM_PREFIX)}
    return Modern(request, meta, capabilities, meta.pop(versions.CLIENT_INFO_KEY, None), level, mirrored)


@lru_cache(maxsize=64)
def accepts(header: str) -> Accepts:
    """Read an `Accept` header. The most specific range decides, and q=0 refuses (RFC 9110, 12.5.1)."""
    wanted: dict[str, bool] = {}
    for item in (header or "*/*").lower().replace(" ", "").split(","):
        media, *parameters = item.split(";")
        wanted[media] = not any(p.startswith("q=") and not p[2:].strip("0.") for p in parameters)

    def admits(kind: str, subtype: str) -> bool:
        return wanted.get(f"{kind}/{subtype}", wanted.get(f"{kind}/*", wanted.get("*/*", False)))

    return Accepts(
        admits("application", "json"), admits("text", "event-stream"), wanted.get("text/event-stream", False)
    )
