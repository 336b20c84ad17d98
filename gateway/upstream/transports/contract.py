"""The one interface of all transports. Each translates its library's exceptions into UpstreamError."""

from collections.abc import Callable, Mapping
from typing import Protocol

from gateway.base.in_flight import Reservation
from gateway.base.principal import Principal
from gateway.protocol.messages import Notification, Request, RequestId, Response

Headers = Mapping[str, str]


class Peer(Protocol):
    def receive(
        self, transport: "Transport", message: Request | Notification, during: RequestId | None
    ) -> None:
        """`during` is the request on whose own stream the message came, where there is such a thing."""

    def ended(self, transport: "Transport", reason: str) -> None: ...


class Transport(Protocol):
    peer: Peer | None
    # All requests share one channel, so abandoning one tells the server nothing.
    multiplexed: bool

    @property
    def alive(self) -> bool: ...

    @property
    def session(self) -> str | None:
        """The id under which another transport could go on where this one stops."""

    def use_session(self, session: str | None, headers: Headers) -> None:
        """Go on with that session. With None, leave the present one open for whoever takes it over."""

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
