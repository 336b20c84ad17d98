"""JSON-RPC messages, and the way from bytes to them."""

from typing import Any

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from gateway.protocol.errors import INVALID_REQUEST, PARSE_ERROR, PeerError, Rejection, RpcError
from gateway.protocol.fields import Fields, encode, opened, raw, read

RequestId = int | str


class _Message(Struct, tag_field="jsonrpc", tag="2.0", omit_defaults=True):
    pass


class Request(_Message):
    id: RequestId
    method: str
    params: Fields = {}


class Notification(_Message):
    method: str
    params: Fields = {}


class ErrorBody(Struct, omit_defaults=True):
    code: int
    message: str
    data: Raw = Raw()

    @classmethod
    def of(cls, error: RpcError) -> "ErrorBody":
        if error.data is None:
            return cls(error.code, error.message)
        return cls(error.code, error.message, raw(error.data))

    @property
    def supported_versions(self) -> list[str]:
        """Those that it names, if it refuses a version."""
        return read(opened(self.data).get("supported"), list[str]) or []

    def as_error(self) -> PeerError:
        return PeerError(self.code, self.message, self.data or None)


class Response(_Message):
    id: RequestId | None
    result: Fields | None = None
    error: ErrorBody | None = None

    @classmethod
    def failure(cls, request_id: RequestId | None, error: RpcError) -> "Response":
        return cls(request_id, error=ErrorBody.of(error))

    def unwrap(self) -> Fields:
        if self.error is not None:
            raise self.error.as_error()
        return self.result or {}


Message = Request | Notification | Response


class _Envelope(Struct):
    jsonrpc: str
    id: RequestId | UnsetType | None = UNSET
    method: str | None = None
    params: Fields | None = None
    result: Fields | None = None
    error: ErrorBody | None = None


_decode = msgspec.json.Decoder(_Envelope | list[Raw]).decode


def parse(data: bytes | bytearray | Raw) -> Message | list[Raw]:
    """One message, or the members of a batch, still encoded."""
    try:
        envelope: _Envelope | list[Raw] = _decode(data)
    except msgspec.ValidationError as error:
        raise Rejection(INVALID_REQUEST, f"Not a JSON-RPC message: {error}") from None
    except ValueError as error:
        raise Rejection(PARSE_ERROR, f"The body is not valid JSON: {error}") from None
    except RecursionError:
        raise Rejection(INVALID_REQUEST, "The JSON is nested too deeply") from None
    return envelope if isinstance(envelope, list) else _message(envelope)


def parse_one(data: bytes | bytearray | Raw) -> Message:
    message = parse(data)
    if isinstance(message, list):
        raise Rejection(INVALID_REQUEST, "Not a JSON-RPC message: expected an object, got an array")
    return message


def _message(envelope: _Envelope) -> Message:
    if envelope.jsonrpc != "2.0":
        raise Rejection(INVALID_REQUEST, 'Not a JSON-RPC message: "jsonrpc" must be "2.0"')
    if envelope.method is None:
        if (envelope.result is None) == (envelope.error is None):
            raise Rejection(
                INVALID_REQUEST, 'Not a JSON-RPC message: it needs "method", or one of "result" and "error"'
            )
        return Response(None if envelope.id is UNSET else envelope.id, envelope.result, envelope.error)
    if envelope.id is UNSET:
        return Notification(envelope.method, envelope.params or {})
    if envelope.id is None:
        raise Rejection(INVALID_REQUEST, 'A request\'s "id" must be a string or an integer, not null')
    return Request(envelope.id, envelope.method, envelope.params or {})


def named_request(cancellation: Notification) -> RequestId | None:
    named = cancellation.params.get("requestId")
    return read(named, int) if (text := read(named, str)) is None else text


def one_line(message: Any) -> bytes:
    """Encode for a line-framed transport.

    A payload passed through may have been pretty-printed. JSON allows a line break only as
    white space between tokens, so removing them changes no value.
    """
    data = encode(message)
    return data.translate(None, b"\r\n") if b"\n" in data or b"\r" in data else data
