"""Calls by outcome over time, and latency by tool."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from datetime import UTC, datetime
from itertools import accumulate
from typing import get_args

from msgspec import Struct, field

from gateway.activity.events import Outcome
from gateway.activity.filters import Filter, Series
from gateway.activity.histogram import Histogram
from gateway.activity.index import ActivityIndex
from gateway.activity.periods import DAY, Period, PeriodKey, Sample

MAX_BUCKETS = 60
MAX_TOOLS = 20
_STEPS = (1, 5, 15, 60, 300, 900, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600)


class Bucket(Struct):
    start: datetime
    outcomes: dict[Outcome, int]
    calls: dict[Outcome, int]


class Latency(Struct):
    tool: str
    calls: int
    median_ms: float
    p95_ms: float
    max_ms: float


class Summary(Struct):
    events: int
    complete: bool  # if not, the newest events are not counted yet
    outcomes: dict[Outcome, int]  # of events
    calls: dict[Outcome, int]  # a held call counts once: as `pending_approval` until it has ended
    bucket_seconds: int
    buckets: list[Bucket]
    latency: list[Latency]  # of the busiest tools


async def summarize(index: ActivityIndex, wanted: Filter, now: float) -> Summary:
    complete = await index.try_catch_up()
    progress, end = await index.progress(), min(wanted.until, now)
    tally = _Tally(progress.narrowed(wanted), min(wanted.since, end), end)
    level = dict.fromkeys(progress.roots(tally.wanted), True)
    while level:
        below: dict[PeriodKey, bool] = {}
        async for place, period in index.periods(level):
            below |= tally.add(place, period, level[place])
        level = below
    return tally.summary(complete=complete)


class _Durations(Struct):
    exact: list[Sample] = []
    binned: Histogram = field(default_factory=Histogram)

    @property
    def calls(self) -> int:
        return len(self.exact) + sum(self.binned.counts)

    def latency(self, tool: str) -> Latency:
        counts = Counter([sample[2] for sample in self.exact])
        slowest = max([self.binned.slowest, *counts])
        counts.update(dict(self.binned.durations()))
        ordered = sorted(counts)
        ranks = list(accumulate(map(counts.__getitem__, ordered)))
        median, p95 = (ordered[bisect_left(ranks, share * ranks[-1])] for share in (0.5, 0.95))
        return Latency(tool, ranks[-1], median, p95, slowest)


class _Counts(Struct):
    events: Counter[Outcome] = field(default_factory=Counter)
    calls: Counter[Outcome] = field(default_factory=Counter)

    def add(self, series: Series, samples: int) -> None:
        self.events[series.outcome] += samples * series.is_event
        self.calls[series.outcome] += samples * series.calls

    def merge(self, other: "_Counts") -> None:
        self.events += other.events
        self.calls += other.calls

    def as_reported(self) -> tuple[dict[Outcome, int], dict[Outcome, int]]:
        events, calls = (
            {outcome: counts[outcome] for outcome in get_args(Outcome) if counts[outcome]}
            for counts in (self.events, self.calls)
        )
        return events, calls


class _Tally:
    def __init__(self, wanted: Filter, start: float, end: float) -> None:
        self.wanted = wanted
        least = (end - start) / MAX_BUCKETS
        self._step = next((step for step in _STEPS if step >= least), DAY * math.ceil(least / DAY))
        self._first, self._last = int(start // self._step), int(end // self._step)
        self._counts: defaultdict[int, _Counts] = defaultdict(_Counts)
        self._durations: defaultdict[str, _Durations] = defaultdict(_Durations)

    def add(self, place: PeriodKey, period: Period, with_durations: bool) -> dict[PeriodKey, bool]:
        """Returns the parts that have to be added instead, and whether their durations are still needed."""
        wanted, step = self.wanted, self._step
        bucket = self._counts[place.start // step] if place.start // step == (place.end - 1) // step else None
        for series, samples in period.samples_for(place, wanted):
            if bucket is not None:
                bucket.add(series, len(samples))
            else:
                for _, time, _ in samples:
                    self._counts[int(time // step)].add(series, 1)
            if with_durations and series.timed and series.tool:
                self._durations[series.tool].exact += samples
        totals = period.totals_for(wanted)
        is_exact = wanted.tool is None or not any(series.any_tool for series in totals)
        if is_exact and place.is_within(wanted):
            for series, total in totals.items():
                if with_durations and series.timed and series.tool:
                    self._durations[series.tool].binned.add(total.durations)
                if bucket is not None:
                    bucket.add(series, total.calls)
            if bucket is not None:
                return {}
            with_durations = False
        return {part: with_durations for part in period.parts_with(place, totals) if part.overlaps(wanted)}

    def summary(self, *, complete: bool) -> Summary:
        buckets, totals = {number: _Counts() for number in range(self._first, self._last + 1)}, _Counts()
        for number, counts in self._counts.items():
            if counts.events or counts.calls:
                buckets[min(number, self._last)].merge(counts)  # another process's clock may be ahead
                totals.merge(counts)
        busiest = sorted(self._durations.items(), key=lambda item: (-item[1].calls, item[0]))[:MAX_TOOLS]
        return Summary(
            totals.events.total(),
            complete,
            *totals.as_reported(),
            self._step,
            [
                Bucket(datetime.fromtimestamp(n * self._step, UTC), *found.as_reported())
                for n, found in buckets.items()
            ],
            [durations.latency(tool) for tool, durations in busiest],
        )
