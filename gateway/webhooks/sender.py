"""Makes one attempt at a delivery."""

import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

import aiohttp
from msgspec import UNSET, Struct, UnsetType

from gateway.base.clock import Clock
from gateway.base.redaction import Redactor
from gateway.outbound.addresses import (
    Resolve,
)
from gateway.outbound.faults import connection_fault
from gateway.outbound.guarded import GuardedClient
from gateway.outbound.proxies import Proxies
from gateway.outbound.retry_after import retry_after
from gateway.outbound.tls import trusting
from gateway.settings.webhooks import DeclaredHandler, Webhooks

RESPONSE_BYTES = 1024
# The status has decided by then, so a body that dawdles is not waited for.
BODY_SECONDS = 1.0
_HEADERS = {"Content-Type": "application/json"}


class Attempt(Struct, frozen=True):
    time: datetime
    duration_ms: float = 0
    status: int | None = None
    response: str | None = None  # its start
    error: str | None = None  # why there was none
    retry_after: float | UnsetType = UNSET  # the seconds that it asked the gateway to wait

    @property
    def succeeded(self) -> bool:
        return self.status is not None and 200 <= self.status < 300


class Sender:
    def __init__(
        self, settings: Webhooks, proxies: Proxies, resolve: Resolve, redactor: Redactor, clock: Clock
    ) -> None:
        self._timeout = settings.timeout
        self._redactor = redactor
        self._clock = clock
        tls = trusting(settings.ca, "webhooks.ca", and_system=True) if settings.ca else None
        self._client = GuardedClient(settings.networks(), tls, proxies, resolve)
        self.declare(settings.handlers)

    def declare(self, handlers: Sequence[DeclaredHandler]) -> None:
        self._declared = {handler.url for handler in handlers}

    async def close(self) -> None:
        await self._client.aclose()

    async def send(self, url: str, headers: dict[str, str], body: bytes) -> Attempt:
        moment, started = self._clock.moment(), time.perf_counter()
        status = response = error = wait = None
        try:
            async with (
                self._clock.timeout(self._timeout),
                await self._client.request(
                    "POST", url, _HEADERS | headers, body, may_be_unknown=url in self._declared
                ) as answer,
            ):
                status, wait = answer.status, retry_after(answer.headers, self._clock.now())
                response = await self._start_of(answer)
        except TimeoutError:
            error = None if status else f"no answer within {self._timeout:g} s"
        except (aiohttp.ClientError, OSError, ValueError) as failure:
            error = connection_fault(failure)
        duration = round((time.perf_counter() - started) * 1000, 1)
        return Attempt(moment, duration, status, response, error, wait or UNSET)

    async def _start_of(self, answer: aiohttp.ClientResponse) -> str:
        start = b""
        with suppress(TimeoutError, aiohttp.ClientError):
            async with self._clock.timeout(BODY_SECONDS):
                while len(start) < 2 * RESPONSE_BYTES and (
                    chunk := await answer.content.read(RESPONSE_BYTES)
                ):
                    start += chunk
        return self._redactor.text(start.decode(errors="replace"), 4 * RESPONSE_BYTES)[:RESPONSE_BYTES]
