"""A delivery's body, and its two signatures."""

import base64
import hmac
import re
import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct

SECRET_PREFIX = "whsec_"
TOLERANCE_SECONDS = 300
TIMESTAMP, SIGNATURE, IDEMPOTENCY_KEY = "X-Cortex-Timestamp", "X-Cortex-Signature", "X-Cortex-Idempotency-Key"
PREVIOUS_SIGNATURE = "X-Cortex-Signature-Previous"


class Callbacks(Struct, frozen=True):
    complete: str
    reverse: str


class TriggerEnvelope(Struct, frozen=True):
    trigger_id: str
    idempotency_key: str
    type: str  # "action", or the event's name
    action: str | None
    created_at: datetime
    principal: str | None
    decision_id: str | None
    data: Any
    callbacks: Callbacks


class InvalidDelivery(ValueError):
    pass


def signed_headers(secrets: Sequence[str], key: str, body: bytes, now: float) -> dict[str, str]:
    """`secrets` has the current one, and during a rotation the previous one after it."""
    timestamp = str(int(now))
    headers = {TIMESTAMP: timestamp, IDEMPOTENCY_KEY: key, "webhook-id": key, "webhook-timestamp": timestamp}
    standard = []
    for name, secret in zip((SIGNATURE, PREVIOUS_SIGNATURE), secrets, strict=False):
        headers[name] = _signature(secret, timestamp, body)
        decoded = base64.b64decode(secret.removeprefix(SECRET_PREFIX))
        digest = hmac.digest(decoded, f"{key}.{timestamp}.".encode() + body, "sha256")
        standard.append(f"v1,{base64.b64encode(digest).decode()}")
    return headers | ({"webhook-signature": " ".join(standard)} if standard else {})


def verify(
    secret: str, headers: Mapping[str, str], body: bytes, *, now: float | None = None
) -> TriggerEnvelope:
    """The envelope of an authentic, recent delivery. Otherwise raises InvalidDelivery.

    `body` must be the request's bytes as they came, not JSON that was parsed and written again.
    """
    if not secret:
        raise InvalidDelivery("there is no secret to check with")
    given = {name.lower(): value for name, value in headers.items()}
    timestamp = given.get(TIMESTAMP.lower(), "")
    if not re.fullmatch(r"[0-9]{1,12}", timestamp):
        raise InvalidDelivery(f"{TIMESTAMP} is missing or malformed")
    if abs((time.time() if now is None else now) - int(timestamp)) > TOLERANCE_SECONDS:
        raise InvalidDelivery(f"{TIMESTAMP} is more than {TOLERANCE_SECONDS} seconds off")
    expected = _signature(secret, timestamp, body).encode()
    offered = [
        given.get(name.lower(), "").encode(errors="replace") for name in (SIGNATURE, PREVIOUS_SIGNATURE)
    ]
    if not any(hmac.compare_digest(expected, signature) for signature in offered):
        raise InvalidDelivery("the signature does not match")
    try:
        return msgspec.json.decode(body, type=TriggerEnvelope)
    except ValueError as error:
        raise InvalidDelivery(f"the body is no envelope: {error}") from None


def _signature(secret: str, timestamp: str, body: bytes) -> str:
    return "sha256=" + hmac.digest(secret.encode(), f"{timestamp}.".encode() + body, "sha256").hex()
