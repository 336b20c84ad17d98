"""A record is a write, which goes into the commit of the change that it is about."""

import secrets
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import Struct

from gateway.base.clock import Clock
from gateway.store.contract import Put, Store, time_rank
from gateway.store.table import Table

ITSELF = "gateway"  # the actor of what nobody asked for


class AuditRecord(Struct, frozen=True):
    id: str
    time: datetime
    actor: str
    action: str
    target: str
    details: dict[str, Any]


class AuditLog:
    def __init__(self, retention: float, store: Store, clock: Clock) -> None:
        self._records = Table(store, "audit", AuditRecord)
        self._retention = retention
        self._clock = clock
        self._last = 0.0

    def record(self, actor: str, action: str, target: str, /, **details: object) -> Put:
        """`action` reads like `key.created`. The details must hold no secret."""
        now = self._last = max(self._clock.now(), self._last + 2e-6)  # keeps the order within one commit
        moment = datetime.fromtimestamp(now, UTC)
        record = AuditRecord(f"aud_{secrets.token_hex(12)}", moment, actor, action, target, details)
        names = [
            _index(by, what) for by in (None, actor) for what in (None, action, action.partition(".")[0])
        ]
        indexes = dict.fromkeys(names, time_rank(moment.timestamp()))
        return Put(
            self._records.name, record.id, msgspec.json.encode(record), None, now + self._retention, indexes
        )

    async def newest(
        self, actor: str | None, action: str | None, since: float, until: float, limit: int, after: str | None
    ) -> tuple[list[AuditRecord], str | None]:
        found, position = await self._records.newest(_index(actor, action), limit, after or time_rank(until))
        recent = [record for record in found if record.time.timestamp() >= since]
        return recent, position if len(recent) == len(found) else None


def _index(actor: str | None, action: str | None) -> str:
    return f"{(action or '*').removesuffix('.*')} by {actor or ''}"
