"""The one interface of all transports. Each translates its library's exceptions into UpstreamError."""

import itertools
import random
from collections.abc import Callable, Mapping
from typing import Protocol

from msgspec import Struct

from gateway.base.in_flight import Reservation
from gateway.base.principal import Principal
from gateway.protocol.messages import Notification, Request, RequestId, Response
from gateway.upstream.errors import UpstreamError

Headers = Mapping[str, str]
Mask = Callable[[bytearray], bytearray]  # takes an account's token out of what its server has sent

# Long and random: see Channel._unreadable. Below 2**31 at first, for servers with small integers.
request_ids = itertools.count(random.randrange(10**8, 10**9))


class Resumable(Struct, frozen=True):
    """All that another process needs to go on with a legacy HTTP session."""

    session: str
    version: str
    cookies: tuple[str, ...] = ()


class Peer(Protocol):
    def receive(
        self, transport: "Transport", message: Request | Notification, during: RequestId | None
    ) -> None:
        """`during` is the request on whose own stream the message came, where there is such a thing."""

    def ended(self, transport: "Transport", reason: UpstreamError) -> None: ...


class Transport(Protocol):
    peer: Peer | None
    # All requests share one channel, so abandoning one tells the server nothing.
    multiplexed: bool
    responses: int  # counted if it is multiplexed, late ones too

    @property
    def alive(self) -> bool: ...

    @property
    def session(self) -> str | None:
        """Its id, if an HTTP server has named one."""

    def resumable(self, version: str) -> Resumable | None: ...

    def resume(self, resumable: Resumable | None) -> None:
        """Go on with that session. With None, leave the present one open for whoever takes it over."""

    def explain(self, error: UpstreamError) -> None:
        """Add to a failure whatever else the server has let slip."""

    async def request(
        self,
        request: Request,
        headers: Headers,
        principal: Principal | None = None,
        reservation: Reservation | None = None,
    ) -> Response:
        """It goes with that principal's credential, if each request carries one.
        `reservation` counts the response."""

    async def send(
        self, message: Notification | Response, headers: Headers, principal: Principal | None = None
    ) -> None: ...

    async def listen(self, headers: Headers, opened: Callable[[], None]) -> bool:
        """Pass on what a legacy server sends outside any request, until that stream ends.

        False if there is no such stream to open.
        """

    async def close(self) -> None: ...
