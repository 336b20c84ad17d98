"""The newest events that match a filter."""

import heapq
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import get_args

from gateway.activity.events import LOG, Event, Outcome, decode_event, time_in
from gateway.activity.filters import Filter
from gateway.activity.index import SLICE, ActivityIndex, Checkpoint
from gateway.activity.periods import PeriodKey, Positions
from gateway.store.contract import LogEntry, Store
from gateway.store.table import MAX_PAGE_BYTES

FindEvent = Callable[[str], Awaitable[Event | None]]


async def newest(
    store: Store, index: ActivityIndex, wanted: Filter, limit: int, after: int | None
) -> tuple[list[LogEntry], int | None]:
    """A page, and where the next starts. It is short only if events are large."""
    found: list[LogEntry] = []
    size = 0
    async with aclosing(_matching(store, index, wanted, limit + 1, after)) as entries:
        async for entry in entries:
            if len(found) == limit or size >= MAX_PAGE_BYTES:
                return found, found[-1].position
            found.append(entry)
            size += len(entry.value)
    return found, None


async def _matching(
    store: Store, index: ActivityIndex, wanted: Filter, expected: int, after: int | None
) -> AsyncGenerator[LogEntry]:
    progress, size = await index.progress(), min(expected, SLICE)
    wanted = progress.narrowed(wanted)
    while after is None or after > progress.position:  # the newest are not indexed yet
        if not (entries := await store.read(LOG, limit=size, after=after, descending=True)):
            return
        for entry in filter(wanted.admits_entry, entries):
            yield entry
        after, size = entries[-1].position, SLICE
    search = _Search(index, progress, wanted, after)
    while positions := await search.next(min(expected, SLICE)):
        while positions:
            read = await store.read_at(LOG, positions)
            del positions[: len(read)]
            for entry in filter(None, read):
                yield entry


async def find_event(store: Store, index: ActivityIndex, event_id: str) -> Event | None:
    moment, position = time_in(event_id), None
    while moment is not None:
        wanted = Filter(outcomes=frozenset(get_args(Outcome)), since=moment - 0.001, until=moment + 0.002)
        entries, position = await newest(store, index, wanted, 100, position)
        for event in (decode_event(entry.value) for entry in entries):
            if event.id == event_id:
                return event
        if position is None:
            break
    return None


class _Search:
    """Finds positions in the index, newest first, opening a period only when the next may be in it."""

    def __init__(self, index: ActivityIndex, progress: Checkpoint, wanted: Filter, after: int) -> None:
        self._index = index
        self._wanted = wanted
        self._after = after
        # Two heaps, with positions negated. A period is under the last position in it.
        self._found: list[int] = []
        self._unopened: list[tuple[int, PeriodKey]] = []
        self._leaves = 0
        self._note(progress.roots(self._wanted))

    async def next(self, count: int) -> list[int]:
        positions: list[int] = []
        while len(positions) < count and (self._found or self._unopened):
            if self._found and (not self._unopened or self._found[0] < self._unopened[0][0]):
                positions.append(-heapq.heappop(self._found))
            else:
                await self._open_some()
        return positions

    async def _open_some(self) -> None:
        """The more that it has already needed, the more at once."""
        at_once = min(1 + self._leaves, len(self._unopened))
        places = [heapq.heappop(self._unopened)[1] for _ in range(at_once)]
        async for place, period in self._index.periods(places):
            self._leaves += not period.totals
            self._note(period.parts_with(place, period.totals_for(self._wanted)))
            for series, samples in period.samples_for(place, self._wanted):
                if series.is_event:
                    self._found += [-sample[0] for sample in samples if sample[0] < self._after]
        heapq.heapify(self._found)

    def _note(self, places: dict[PeriodKey, Positions]) -> None:
        for place, (first, last) in places.items():
            if first < self._after and place.overlaps(self._wanted):
                heapq.heappush(self._unopened, (-last, place))
