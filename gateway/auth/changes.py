"""Tells every process that what it has verified may no longer hold."""

from collections.abc import Mapping, Sequence
from datetime import datetime

import msgspec
from msgspec import Struct

from gateway.base.clock import Clock
from gateway.base.signals import Signal
from gateway.store.contract import ABSENT, Put, Record, Store, Write

MAX_RECENT_ENDS = 200

_TABLE = "gateway"
_ENDS, _RIGHTS = "keys-changed", "rights-changed"


class _End(Struct, frozen=True, array_like=True):
    """A change to when a key or a grant ends."""

    made_at: float
    expires_at: datetime | None  # None: it is revoked


_Ends = dict[str, _End]  # by its id


class CredentialChanges:
    def __init__(self, store: Store, clock: Clock) -> None:
        self.signal: Signal[[]] = Signal()
        self._store = store
        self._clock = clock
        self._versions: list[str] | None = None
        self._recent: _Ends = {}  # as made by any process, in case the store should lose them

    async def poll(self) -> None:
        """Learn of the changes that other processes have made."""
        records = await self._store.get_many(_TABLE, [_ENDS, _RIGHTS])
        if self._versions != (versions := [record.version if record else ABSENT for record in records]):
            self._versions, self._recent = versions, _latest(self._recent, _ends_in(records[0]))
            self.signal.send()

    async def commit(self, writes: Sequence[Write]) -> None:
        """For writes that change someone's rights."""
        await self._store.commit([*writes, Put(_TABLE, _RIGHTS, b"")])
        self.signal.send()

    async def commit_ends(self, ends: Mapping[str, datetime | None], writes: Sequence[Write]) -> None:
        """For writes that revoke credentials (None), or set when they expire. Raises Conflict."""
        record = await self._store.get(_TABLE, _ENDS)
        known = _latest(_ends_in(record), self._recent)
        for name, end in ends.items():
            earlier = known[name].made_at if name in known else 0  # perhaps by a clock that is ahead
            known = _latest(known, {name: _End(max(self._clock.now(), earlier + 0.001), end)})
        noted = Put(_TABLE, _ENDS, msgspec.json.encode(known), record.version if record else ABSENT)
        await self._store.commit([*writes, noted])
        self._recent = _latest(self._recent, known)
        self.signal.send()

    def recent_ends(self, prefix: str) -> dict[str, datetime | None]:
        return {name: end.expires_at for name, end in self._recent.items() if name.startswith(prefix)}

    def was_revoked(self, name: str) -> bool:
        return name in self._recent and self._recent[name].expires_at is None


def _ends_in(record: Record | None) -> _Ends:
    return msgspec.json.decode(record.value, type=_Ends) if record and record.value else {}


def _latest(known: _Ends, news: _Ends) -> _Ends:
    """By when each change was made, since news can come from a store that has gone back."""
    ends = dict(sorted([*known.items(), *news.items()], key=lambda item: item[1].made_at))
    return dict(sorted(ends.items(), key=lambda item: item[1].made_at)[-MAX_RECENT_ENDS:])
