"""What the connections to one upstream share, and what they report to the rest of it."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Literal

from msgspec import Raw, Struct, field

from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.signals import Signal
from gateway.protocol.call import Caller, Handler
from gateway.protocol.messages import Notification
from gateway.settings.upstream import UpstreamSettings
from gateway.upstream.adapters.hangs import HangEvents
from gateway.upstream.transports.dialer import Dialer

if TYPE_CHECKING:
    from gateway.upstream.adapters.connection import Connection

WhenFull = Literal["evicted", "refused"]  # what became of someone at `max_sessions`


class ConnectionEvents:
    """What an upstream's connections report outside any call."""

    def __init__(self) -> None:
        self.opened: list[Callable[[Connection], Awaitable[None]]] = []  # awaited before its first call
        self.list_changed: Signal[[Connection, str]] = Signal()  # with the feature
        self.full: Signal[[WhenFull]] = Signal()
        self.notified: Signal[[Connection, Notification]] = Signal()
        self.interrupted: Signal[[Connection]] = Signal()  # for a while, so changes may have been missed
        self.hangs = HangEvents()


class ConnectionContext(Struct, frozen=True):
    """What all connections to one upstream share."""

    name: str
    topic: str  # what other processes know it by: its name, with the id of a connected account
    settings: UpstreamSettings
    destination: str  # a fingerprint of the settings that decide where calls go
    per_principal: bool  # see CredentialSource
    on_demand: bool  # it serves one holder's account, so the gateway keeps nothing open for itself
    dialer: Dialer
    events: ConnectionEvents
    gateway_info: Raw
    clock: Clock
    background: Background
    confirm_definition: Callable[[Handler, Caller, str, str], Awaitable[None]]  # of a tool, by its digest
    on_close: ExitStack
    # A server's `timeout` passes in real time, also when a test moves `clock`.
    real_time: Clock = field(default_factory=Clock)
