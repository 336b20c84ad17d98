"""The stored results of approved calls."""

from collections.abc import Container

import msgspec

from gateway.approvals.decision import Decision, StoredResult
from gateway.base.clock import Clock
from gateway.base.sealing import Sealer
from gateway.protocol.fields import encode
from gateway.settings.model import ApprovalSettings
from gateway.store.contract import Put, Store

MIN_SECONDS = 86400.0
_TABLE = "decision-endings"


class ResultStore:
    """A confidential tool's result holds a secret or a memory. It is encrypted, and kept only for
    `approvals.dedupe` once it has been sent."""

    def __init__(
        self,
        settings: ApprovalSettings,
        confidential: Container[str],
        sealer: Sealer,
        store: Store,
        clock: Clock,
    ) -> None:
        self.life = max(MIN_SECONDS, settings.expire, settings.dedupe)
        self._dedupe = settings.dedupe
        self._confidential = confidential
        self._sealer = sealer
        self._store = store
        self._clock = clock

    def is_confidential(self, decision: Decision) -> bool:
        return decision.tool in self._confidential

    def keep(self, decision: Decision, stored: StoredResult, life: float | None = None) -> Put:
        value, life = encode(stored), life or self.life
        if self.is_confidential(decision):
            value = self._sealer.seal(value.decode(), ("ending", decision.id), life).encode()
        return Put(_TABLE, decision.id, value, expires=self._clock.now() + life)

    def once_sent(self, decision: Decision, stored: StoredResult | None) -> list[Put]:
        return (
            [self.keep(decision, stored, self._dedupe)] if stored and self.is_confidential(decision) else []
        )

    async def get(self, decision_id: str) -> StoredResult | None:
        if (record := await self._store.get(_TABLE, decision_id)) is None:
            return None
        plain = record.value.startswith(b"{")
        value = record.value if plain else self._sealer.open(record.value.decode(), ("ending", decision_id))
        return None if value is None else msgspec.json.decode(value, type=StoredResult)
