"""`POST /slack/interactions`, for an app that does not use Socket Mode."""

from urllib.parse import parse_qsl

import msgspec
import structlog
from aiohttp import web
from slack_sdk import signature

from gateway.base.clock import Clock
from gateway.base.errors import InvalidRequest
from gateway.http.bodies import json_response, read_body
from gateway.http.errors import HttpError
from gateway.settings.slack import INTERACTIONS_PATH
from gateway.slack.interactions import Interactions

log = structlog.get_logger()

WARNING_SECONDS = 60.0  # between two, since anyone can cause them
MAX_BODY_BYTES = 256 << 10  # a press comes with its whole message


class _SignatureClock(signature.Clock):
    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def now(self) -> float:
        return self._clock.now()


def interactions_route(secret: str, interactions: Interactions, clock: Clock) -> web.RouteDef:
    verifier = signature.SignatureVerifier(secret, _SignatureClock(clock))
    warned_at = 0.0

    async def handle(request: web.Request) -> web.Response:
        nonlocal warned_at
        stamp, signed = (
            request.headers.get(f"X-Slack-{name}") for name in ("Request-Timestamp", "Signature")
        )
        is_signed = signed and stamp and len(stamp) < 20
        body = await read_body(request.clone(client_max_size=MAX_BODY_BYTES)) if is_signed else b""
        if not (is_signed and verifier.is_valid(body, stamp, signed)):
            if is_signed and clock.now() > warned_at + WARNING_SECONDS:
                warned_at = clock.now()
                log.warning("a request from Slack was refused; check slack.signing_secret and the clock")
            raise HttpError(
                401, "invalid_signature", "It is not signed by Slack, or is over five minutes old"
            )
        form = dict(parse_qsl(body.decode()))
        try:
            payload = msgspec.json.decode(form["payload"]) if "payload" in form else form
        except (ValueError, RecursionError):
            raise InvalidRequest("The payload is not JSON") from None
        answer = await interactions.answer(payload)
        return web.Response() if answer is None else json_response(answer)

    return web.post(INTERACTIONS_PATH, handle)
