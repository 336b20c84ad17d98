"""The changes that have been found, as they are stored."""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Literal

from msgspec import Raw, Struct
from msgspec.structs import replace

from gateway.base.clock import Clock
from gateway.protocol.fields import encode
from gateway.store.contract import Put, Store, Write, time_rank
from gateway.store.table import Table, index
from gateway.upstream.lists.pinning import PinKind

# superseded: the server has moved on to another version, or gone back, before anyone accepted it.
Status = Literal["pending", "accepted", "superseded"]


class ToolChange(Struct, frozen=True, kw_only=True):
    id: str
    status: Status = "pending"
    upstream: str
    kind: PinKind
    tool: str | None  # `<upstream>__<original name>`, also of a prompt
    change: Literal["added", "changed", "removed"]
    before: Raw  # the server's own definition, without overrides; the text of instructions; or null
    after: Raw
    loosened: tuple[str, ...] = ()  # the annotations that now claim less risk
    # Whom the server first listed it to, unless that was the gateway itself.
    seen_by: str | None = None
    capabilities: tuple[str, ...] = ()
    withheld: bool = False  # it is pending, and its upstream has `pin: enforce`
    review_url: str = ""
    created_at: datetime
    accepted_by: str | None = None  # null for what needs no acceptance, such as a removal
    resolved_at: datetime | None = None

    @property
    def target(self) -> str:
        return self.tool or self.upstream


Consequences = Callable[[ToolChange], Sequence[Write]]  # to commit together with a new change


class ToolChanges:
    def __init__(self, retention: float, store: Store, clock: Clock) -> None:
        self.records = Table(store, "tool-changes", ToolChange)
        self._retention = retention
        self._clock = clock

    def put(self, change: ToolChange, version: str | None = None) -> Put:
        names = [
            index(status, whose) for status in (None, change.status) for whose in (None, change.upstream)
        ]
        expires = None if change.status == "pending" else self._clock.now() + self._retention
        indexes = dict.fromkeys(names, time_rank(change.created_at.timestamp()))
        return Put(self.records.name, change.id, encode(change), version, expires, indexes)

    async def count_pending(self) -> int:
        return await self.records.count(index("pending"))

    def resolved(self, change: ToolChange, status: Status, by: str | None = None) -> ToolChange:
        return replace(change, status=status, accepted_by=by, resolved_at=self._clock.moment())
