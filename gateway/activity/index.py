"""Keeps the index of activity in the store. It follows the log, so a call does not pay for it."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress

import msgspec
import structlog
from msgspec import Struct
from msgspec.structs import replace

from gateway.activity.events import LOG
from gateway.activity.filters import EVERYONE, Filter, Series, agents_scope, decode_indexed, principal_scope
from gateway.activity.periods import (
    DAY,
    Additions,
    NewSamples,
    Period,
    PeriodKey,
    Positions,
    Sample,
    packed,
    unpacked,
)
from gateway.base.clock import Clock
from gateway.store.contract import DERIVED, Conflict, Delete, Put, Store, StoreError, time_rank
from gateway.store.retry import retry_on_conflict
from gateway.store.table import Table

log = structlog.get_logger()

FOLLOW_SECONDS = 3.0
CATCH_UP_SECONDS = 10.0
SLICE = 500  # events to read at a time, and periods
MAX_BATCH_EVENTS, MAX_BATCH_DAYS = 20_000, 1000  # in one commit; the days of each principal count

_TABLE = f"{DERIVED}activity"
_PROGRESS = "progress"
_BY_END = "end"


class Checkpoint(Struct):
    position: int = 0  # of the last event that is indexed
    days: dict[int, Positions] = {}  # by their start
    trimmed: float = 0  # events from before this time are gone, though some totals still count them

    def roots(self, wanted: Filter) -> dict[PeriodKey, Positions]:
        days = {
            PeriodKey(scope, 0, start): span for scope in wanted.scopes for start, span in self.days.items()
        }
        return {place: span for place, span in days.items() if place.overlaps(wanted)}

    def narrowed(self, wanted: Filter) -> Filter:
        return replace(wanted, since=max(wanted.since, self.trimmed))


class ActivityIndex:
    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._clock = clock
        self._progress = Table(store, _TABLE, Checkpoint)
        self._writing = asyncio.Lock()
        self._batch = MAX_BATCH_EVENTS  # less after a commit has failed, in case that was for its size

    async def progress(self) -> Checkpoint:
        return (await self._read_progress())[0]

    async def _read_progress(self) -> tuple[Checkpoint, str]:
        stored, version = await self._progress.get(_PROGRESS)
        if stored is not None and stored.trimmed > self._clock.now():  # by a clock that was far ahead
            stored.trimmed = 0
        return stored or Checkpoint(), version

    async def periods(self, places: Iterable[PeriodKey]) -> AsyncIterator[tuple[PeriodKey, Period]]:
        """An empty one for each place that has none. Other work goes on between them."""
        rest = list(places)
        while rest:
            records = await self._store.get_many(_TABLE, [place.key for place in rest[:SLICE]])
            for place, record in zip(rest, records, strict=False):
                yield place, unpacked(record.value) if record else Period()
                await asyncio.sleep(0)
            del rest[: len(records)]

    async def follow_forever(self) -> None:
        while True:
            await self._clock.sleep(FOLLOW_SECONDS)
            with suppress(StoreError, Conflict):  # the latter if another process is doing it
                while await self._advance():
                    pass

    @retry_on_conflict
    async def catch_up(self) -> None:
        while await self._advance():
            pass

    async def try_catch_up(self) -> bool:
        with suppress(StoreError, TimeoutError):  # as when the store is full, or after an import
            async with asyncio.timeout(CATCH_UP_SECONDS):
                await self.catch_up()
            return True
        return False

    async def trim(self, before: float) -> None:
        """Removes the events from before that time. It makes room first, since the store may be full."""
        await self._store.trim(LOG, before=before)
        ended = f"{time_rank(before)}\1"
        while True:
            page = await self._store.scan(_TABLE, _BY_END, limit=SLICE, after=ended, descending=True)
            if not page.records:
                break
            await self._store.commit([Delete(_TABLE, record.key) for record in page.records], durable=False)
        await self._note_trimmed(before)

    @retry_on_conflict
    async def _note_trimmed(self, before: float) -> None:
        async with self._writing:
            progress, version = await self._read_progress()
            if progress.trimmed < before > min(progress.days, default=before):
                days = {start: span for start, span in progress.days.items() if start + DAY > before}
                await self._commit(replace(progress, days=days, trimmed=before), version, [])

    async def _advance(self) -> bool:
        """Index a batch of events. True if more are waiting."""
        async with self._writing:
            progress, version = await self._read_progress()
            scopes, count, more = await self._read_batch(progress)
            if not count:
                return False
            writes = await self._added(progress, scopes)
            try:
                await self._commit(progress, version, writes)
            except StoreError as error:
                if self._batch == MAX_BATCH_EVENTS:
                    log.warning("cannot index activity; trying again with less", reason=str(error))
                self._batch = max(count // 4, 1)
                raise
            self._batch = (
                min(self._batch + self._batch // 8 + 1, MAX_BATCH_EVENTS) if more else MAX_BATCH_EVENTS
            )
            return more

    async def _read_batch(self, progress: Checkpoint) -> tuple[dict[str, Additions], int, bool]:
        """Also how many events that is, and whether there are more."""
        days: set[tuple[str, float]] = set()
        found: defaultdict[tuple[str, Series], list[Sample]] = defaultdict(list)  # by principal
        newest, count = await self._store.read(LOG, limit=1, descending=True), 0
        while newest and progress.position < newest[0].position:
            if count >= self._batch or len(days) >= MAX_BATCH_DAYS:
                return _by_scope(found), count, True
            entries = await self._store.read(LOG, limit=min(SLICE, self._batch), after=progress.position)
            if not entries:
                break
            for entry in entries:
                event = decode_indexed(entry.value)
                for series, time in event.samples(entry.time):
                    found[event.principal, series].append((entry.position, time, event.duration_ms))
                    days.add((event.principal, time // DAY))
            progress.position, count = entries[-1].position, count + len(entries)
        return _by_scope(found), count, False

    async def _added(self, progress: Checkpoint, scopes: dict[str, Additions]) -> list[Put]:
        level: dict[PeriodKey, Additions] = defaultdict(dict)
        for scope, new in scopes.items():
            for series, samples in new.items():
                for day, own in samples.by_part(0, DAY).items():
                    level[PeriodKey(scope, 0, day * DAY)][series] = own
                    progress.days[day * DAY] = own.widened(progress.days.get(day * DAY))
            await asyncio.sleep(0)
        writes = []
        while level:
            below: dict[PeriodKey, Additions] = {}
            async for place, period in self.periods(level):
                below |= period.add(place, level[place])
                writes.append(Put(_TABLE, place.key, packed(period), indexes={_BY_END: time_rank(place.end)}))
            level = below
        return writes

    async def _commit(self, progress: Checkpoint, version: str, writes: list[Put]) -> None:
        own = Put(_TABLE, _PROGRESS, msgspec.json.encode(progress), version)
        await self._store.commit([own, *writes], durable=False)


def _by_scope(found: dict[tuple[str, Series], list[Sample]]) -> dict[str, Additions]:
    scopes: defaultdict[str, Additions] = defaultdict(lambda: defaultdict(NewSamples))
    for (principal, series), samples in found.items():
        scopes[principal_scope(principal)][series] += samples
        if series.owner is not None:
            scopes[agents_scope(series.owner)][series] += samples
        scopes[EVERYONE][replace(series, owner=None)] += samples
    for scope in scopes.values():
        for samples in scope.values():
            samples.sort()
    return scopes
