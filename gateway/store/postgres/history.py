"""Notices that PostgreSQL has lost commits, as it does when a standby that lags is promoted.

A connection leads to one run of one server, so each new connection is checked before it is used. The first
to reach a new run records the revisions that the last run has left. No later write can then hide a loss.
"""

import asyncio
import operator
import secrets
from collections.abc import Iterable, Sequence
from datetime import datetime

from gateway.base.signals import Signal
from gateway.store.contract import EPOCH, Put, StoreError
from gateway.store.postgres.commits import APPLY, NAMED_SLOTS, WRITER_SLOTS, Commit
from gateway.store.postgres.connecting import Connection

_IF_NEW_RUN = "FROM state WHERE started <> pg_postmaster_start_time()"
_BEGIN_RUN = f"""
    WITH last AS (SELECT started {_IF_NEW_RUN} FOR UPDATE),
    begun AS (UPDATE state SET started = pg_postmaster_start_time() FROM last)
    INSERT INTO runs SELECT started, revisions FROM last, revisions
    ON CONFLICT (started) DO UPDATE SET revisions = excluded.revisions"""  # if a backup has come back to it
_LEFT_OF_RUN = """
    SELECT started,
        CASE WHEN started = $1 THEN revisions ELSE (SELECT revisions FROM runs WHERE started = $1) END
    FROM state, revisions"""


class LossDetector:
    def __init__(self) -> None:
        self.moved: Signal[[]] = Signal()  # so a connection from before may lead to a former primary
        self._run: datetime | None = None
        self._seen = _nothing()  # the highest revision of each slot, in that run
        self._has_lost = False  # and the epoch does not say so yet
        self._checking = asyncio.Lock()

    @property
    def seen(self) -> Sequence[int]:
        return tuple(self._seen)

    def note(self, run: datetime, revisions: Iterable[tuple[int, int]]) -> None:
        if run != self._run:
            raise StoreError("PostgreSQL has restarted, or has a new primary")
        for slot, revision in revisions:
            self._seen[slot] = max(self._seen[slot], revision)

    async def check(self, connection: Connection) -> None:
        """Begins a new epoch if something that this process has seen is gone."""
        async with self._checking:
            before = self.seen
            if await connection.fetchval(
                f"SELECT true {_IF_NEW_RUN}"
            ):  # a read-only database can still be read
                await connection.execute(_BEGIN_RUN)
            ((run, left),) = await connection.fetch(_LEFT_OF_RUN, self._run)
            has_moved = self._run not in (None, run)
            if is_behind(left or _nothing(), self._seen if has_moved else before):
                self._has_lost, self._seen = True, _nothing()
            self._run = run
            if has_moved:
                self.moved.send()
            if self._has_lost:
                commit = Commit([Put(*EPOCH, secrets.token_hex(8).encode())])
                raised = await connection.fetchval(APPLY, *commit.arguments(0))
                self.note(run, zip(commit.slots, raised, strict=True))
                self._has_lost = False


def is_behind(revisions: Sequence[int], seen: Sequence[int]) -> bool:
    return any(map(operator.lt, revisions, seen))


def _nothing() -> list[int]:
    return [0] * (NAMED_SLOTS + WRITER_SLOTS)
